"""What the GPU backends share: the layout, and cutting a long batch into chunks."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefuse.backends.gpu import layout as gpu_layout
from moefuse.backends.interface import Backend, Bank, Layout, Packed
from moefuse.formats import Weight
from moefuse.spec import Routing

# The cap on a chunk's activations before padding. It keeps offsets into them within 32 bits.
CHUNK_BYTES = 1 << 30


@dataclass(slots=True)
class Chosen:
    """Routing that the caller has done."""

    weights: Tensor
    ids: Tensor


@dataclass(slots=True)
class Unrouted:
    """Routing that is still to do."""

    logits: Tensor
    routing: Routing
    bias: Tensor | None
    experts: int  # any more logits are the shared experts' gate, and padding
    shared: int = 0


def _chunks(values_per_token: int, *tensors: Tensor) -> Iterable[Any]:
    step = CHUNK_BYTES // (2 * values_per_token) or 1
    if tensors[0].shape[0] <= step:
        return (tensors,)
    return zip(*(tensor.split(step) for tensor in tensors), strict=True)


class GpuBackend(Backend):
    widest_activations = torch.bfloat16
    most_slots_with_shared = 32  # a lane for each

    def pack(self, weight: Weight, layout: Layout) -> Tensor:
        return gpu_layout.pack(weight, layout)

    def unpack(self, data: Tensor, layout: Layout) -> Weight:
        return gpu_layout.unpack(data, layout)

    def joined_rows(self, layout: Layout) -> int | None:
        return None if layout.format.has_global_scale else gpu_layout.geometry(layout).part_rows

    def experts(
        self,
        x: Tensor,
        bank: Bank,
        weights: Tensor,
        ids: Tensor,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        size = self._values_per_token(bank, ids.shape[1], x.dtype)
        for rows, result, *chosen in _chunks(size, x, out, weights, ids):
            self._layer(rows, bank, Chosen(*chosen), expert_map, result)

    def moe(
        self,
        x: Tensor,
        bank: Bank,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        experts, shared = logits.shape[1], 0
        if bank.down.shared is not None:
            experts, shared = len(bank.down.data), len(bank.down.shared)
        size = self._values_per_token(bank, routing.top_k + shared, x.dtype)
        for rows, result, scores in _chunks(size, x, out, logits):
            choices = Unrouted(scores, routing, bias, experts, shared)
            self._layer(rows, bank, choices, expert_map, result)

    def linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        for rows, result in _chunks(max(weight.layout.rows, weight.layout.columns), x, out):
            self._linear(rows, weight, result)

    def _slot_type(self, token_type: torch.dtype) -> torch.dtype:
        """What a slot's result is kept in, or a type of that size."""
        return token_type

    def _values_per_token(self, bank: Bank, top_k: int, token_type: torch.dtype) -> int:
        """Its scratch memory, in 16-bit values. A slot is one token's choice of one expert."""
        down, reordered = bank.down.layout, bank.gate_up.order is not None
        copies = top_k * (self._slot_type(token_type).itemsize // 2 + reordered)
        if down.activations.is_quantized:  # at most this, for the input's codes and scales
            copies += top_k if reordered else 1
        return top_k * (down.columns + 2 * gpu_layout.BLOCK_COLUMNS) + copies * down.rows

    @abstractmethod
    def _layer(
        self,
        x: Tensor,
        bank: Bank,
        choices: Chosen | Unrouted,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        """One chunk of an MoE layer."""

    @abstractmethod
    def _linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        """One chunk of a dense product."""
