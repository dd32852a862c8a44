"""A call of a model's own layers, and a look into the cache that they keep."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.hf import internals
from moefuse.models import parity


class _KeptRows(nn.Module):
    """Not every family takes `logits_to_keep`."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        self.rows: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.head(
            x if self.rows is None else x.flatten(0, -2).index_select(0, self.rows)[None]
        )


class StockLayers:
    """It changes `twin`, and takes one call at a time."""

    def __init__(self, twin: Any) -> None:
        self.model, self.device = twin, twin.device
        self.vocabulary = twin.get_input_embeddings().num_embeddings
        self._keyword = internals.cache_keyword(twin)
        self._takes_positions = "position_ids" in inspect.signature(twin.forward).parameters
        self._head = _KeptRows(twin.get_output_embeddings())
        name = next(name for name, each in twin.named_modules() if each is self._head.head)
        twin.set_submodule(name, self._head)
        for each in "hidden_states", "attentions", "router_logits":
            if getattr(twin.config, f"output_{each}", False):
                setattr(twin.config, f"output_{each}", False)

    def __call__(
        self,
        ids: Tensor,
        positions: Tensor,
        cache: Any,
        kept: Tensor | None = None,
        trace: parity.Trace | None = None,
    ) -> tuple[Tensor, Any]:
        """The logits [rows, vocabulary] after `ids` [B, T], and the cache."""
        self._head.rows = kept
        options = {self._keyword: cache, "use_cache": True, "return_dict": True}
        if self._takes_positions:
            options["position_ids"] = positions
        with parity.traced(self.model, trace):
            output = self.model(ids, **options)
        return output.logits.flatten(0, -2), output.get(self._keyword)

    def probe(self, tokens: int, cache: Any = None) -> Any:
        """The cache after so many first tokens."""
        positions = torch.arange(tokens, device=self.device)[None]
        return self(positions, positions, cache, positions[0, :1])[1]


def contents(cache: Any) -> dict[tuple[Any, ...], Any]:
    """Every value in a cache and in its layers, by a path that is the same in caches like it."""

    def leaves(value: Any, *path: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
        if isinstance(value, dict | list | tuple):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(each, *path, key)
        else:
            yield path, value

    own = {name: value for name, value in vars(cache).items() if name != "layers"}
    return dict(leaves([own, *map(vars, cache.layers)]))


def outline(cache: Any) -> dict[tuple[Any, ...], Any]:
    """All of a cache that the host knows. Where it changes, a recorded step would go wrong."""
    return {
        path: value.shape if isinstance(value, Tensor) else value
        for path, value in contents(cache).items()
        if isinstance(value, Tensor | int | float)
    }
