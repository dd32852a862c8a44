"""How far a timed layer's results are from the float32 reference."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moefuse import backends, formats
from moefuse.backends import Bank, Layout, Packed
from moefuse.formats import ActivationFormat, Weight
from moefuse.layers.banks import map_matrices
from moefuse.spec import LayerShape

_NUDGE = 1e-3  # of a logit: far more than rounding, far less than the usual gap between two
_MORE_TOKENS = 2048  # so that an unlucky token has its like, however few were timed


class Checker:
    """Holds the weights as they were made, so that a fault in packing shows too."""

    def __init__(
        self, shape: LayerShape, bias: Tensor | None, weights: tuple[Weight, Weight] | None
    ) -> None:
        """`weights` is gate and up [E, 2, I, H], and down [E, 1, H, I]; None for routing alone."""
        self._shape, self._bias = shape, bias
        self._reference = backends.named("reference")
        self._bank = weights and Bank(
            self._hold(weights[0]), self._hold(weights[1]), shape.activation
        )

    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._reference.route(logits, self._shape.routing, self._bias)

    def routing_error(self, logits: Tensor, weights: Tensor, ids: Tensor) -> float:
        def by_expert(weights: Tensor, ids: Tensor) -> Tensor:
            experts = torch.arange(self._shape.experts, device=ids.device)
            return (weights[..., None] * (ids[..., None] == experts)).sum(1)

        return self._worst(logits, by_expert(weights, ids), by_expert(*self.route(logits)))

    def layer_error(self, x: Tensor, logits: Tensor, y: Tensor) -> float:
        return self.layer_check(x, logits)(y)

    def layer_check(self, x: Tensor, logits: Tensor) -> Callable[[Tensor], float]:
        """`layer_error` of any number of results, for one run of the reference."""
        assert self._bank is not None
        return partial(self._worst, logits, expected=self._result(self._bank, x, logits))

    def rounding_error(self, x: Tensor, logits: Tensor, activations: ActivationFormat) -> float:
        """The reference's own `layer_error`, if it rounds so, over these tokens and like ones."""
        assert self._bank is not None
        x, logits = (
            torch.cat([each, each.new_empty(_MORE_TOKENS, each.shape[1]).normal_()])
            for each in (x, logits)
        )

        def rounding(matrix: Packed) -> Packed:
            return replace(matrix, layout=replace(matrix.layout, activations=activations))

        rounded = self._result(map_matrices(self._bank, rounding), x, logits)
        return self.layer_error(x, logits, rounded)

    def _result(self, bank: Bank, x: Tensor, logits: Tensor) -> Tensor:
        y = torch.empty_like(x, dtype=torch.float32)
        self._reference.experts(x, bank, *self.route(logits), None, y)
        return y

    def _hold(self, weight: Weight) -> Packed:
        _, parts, rows, columns = formats.shape_of(weight)
        layout = Layout("reference", formats.format_of(weight), parts, rows, columns)
        weight, order = formats.sort_columns(weight)
        data = self._reference.pack(weight, layout)
        return Packed(layout, data, order=None if order is None else order[:, 0])

    def _worst(self, logits: Tensor, actual: Tensor, expected: Tensor) -> float:
        """The largest relative error of any token whose choice of experts is not a near tie."""
        nudge = _NUDGE * torch.randn_like(logits)
        above, below = (
            self.route(each)[1].sort().values for each in (logits + nudge, logits - nudge)
        )
        errors = (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)
        errors = errors.where((above == below).all(1), 0)
        return errors.nan_to_num(torch.inf, torch.inf).max().item()
