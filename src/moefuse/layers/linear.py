"""A dense layer with a packed weight."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import formats, ops
from moefuse.backends import Packed
from moefuse.formats import ActivationFormat, QuantizedWeight, Weight
from moefuse.layers import packing
from moefuse.ops.checks import FLOATS, check_tensor
from moefuse.spec import MAX_SIDE, check_flag, check_size


class Linear(packing.PackedModule, nn.Linear):
    """`x @ weight.T + bias`, run as a single expert. It has no `weight` attribute.

    It subclasses `nn.Linear` because engines find the layers to shard by that class.
    """

    _data: Tensor
    _order: Tensor | None
    _activations: ActivationFormat | None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("build a Linear with Linear.from_quantized or Linear.from_dense")

    @classmethod
    def from_quantized(
        cls,
        weight: QuantizedWeight,
        bias: Tensor | None = None,
        *,
        activation_dtype: str | None = None,
        batch_invariant: bool = False,
    ) -> "Linear":
        """Pack a quantized weight [out, in] without changing a value."""
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(f"weight must be a QuantizedWeight, not {type(weight).__name__}")
        activations = formats.parse_activations(activation_dtype)
        linear = pack_linear(weight, bias, weight.codes.device, activations)
        return linear._set_batch_invariant(batch_invariant)

    @classmethod
    def from_dense(
        cls,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        quantize: str | None = None,
        activation_dtype: str | None = None,
        batch_invariant: bool = False,
    ) -> "Linear":
        """Pack a float weight [out, in], quantizing it if asked."""
        check_tensor("weight", weight, ("out", "in"), FLOATS)
        _check_shape(weight.shape)
        scheme = None if quantize is None else formats.parse_scheme(quantize)
        prepared = weight if scheme is None else packing.quantize(weight, scheme)
        activations = formats.parse_activations(activation_dtype)
        linear = pack_linear(prepared, bias, weight.device, activations)
        return linear._set_batch_invariant(batch_invariant)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim in (0, 2):
            return ops.run_linear(x, self)
        *leading, width = x.shape
        y = ops.run_linear(x.reshape(math.prod(leading), width), self)
        return y.view(*leading, self.out_features)

    def extra_repr(self) -> str:
        layout = self._weight.layout
        return f"{super().extra_repr()}, {layout.format}, backend={layout.backend}"

    def _hold(self, weight: Packed) -> None:
        self._weight = weight
        _, self._description = ops.flatten_matrix(weight)
        self.register_buffer("_data", weight.data, persistent=False)
        self.register_buffer("_order", weight.order, persistent=False)

    def _set_batch_invariant(self, wanted: bool) -> "Linear":
        check_flag("batch_invariant", wanted)
        if wanted:
            self._hold(packing.batch_invariant(self._weight))
        return self

    def _packed(self) -> Packed:
        weight, bias = self._weight, self.bias
        if bias is None:
            return weight
        return Packed(weight.layout, weight.data, bias.contiguous(), weight.order)

    def _flattened(self) -> tuple[list[Tensor | None], str]:
        return [self._data, self._packed().bias, self._order], self._description

    def _device(self) -> torch.device:
        return self._data.device

    def _move(self, device: torch.device) -> None:
        self._hold(packing.move(self._weight, device, self._activations))


def _check_shape(shape: Sequence[int]) -> None:
    if len(shape) != 2:
        raise ValueError(f"weight must have the shape [out, in], not {list(shape)}")
    if 0 in shape:
        raise ValueError(f"weight must not be empty, but has the shape {list(shape)}")
    for size, things in zip(shape, ("rows", "columns"), strict=True):
        check_size("weight", size, MAX_SIDE, things, "split it into several layers")


def pack_linear(
    weight: Weight,
    bias: Tensor | None,
    device: torch.device,
    activations: ActivationFormat | None = None,
) -> Linear:
    shape = formats.shape_of(weight)
    _check_shape(shape)
    if bias is not None:
        check_tensor("bias", bias, shape[:1], FLOATS)
        bias = nn.Parameter(bias.detach().to(device, copy=True), requires_grad=False)
    packer = packing.Packer(1, device, activations)
    weight, order = packing.sort_columns(formats.to_device(weight, device))
    stacked = formats.map_tensors(weight, lambda tensor: tensor[None, None])
    packer.add(slice(0, 1), stacked, None if order is None else order[None])

    linear = Linear.__new__(Linear)
    nn.Module.__init__(linear)
    linear.out_features, linear.in_features = shape
    linear.register_parameter("bias", bias)
    linear._activations = activations
    linear._hold(packer.finish())
    return linear
