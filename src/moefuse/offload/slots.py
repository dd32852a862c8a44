"""A pool of slots on the GPU, which the expert kernels take for a bank."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from moefuse import backends
from moefuse.backends import Bank, Packed
from moefuse.backends.gpu.layout import geometry
from moefuse.formats import ActivationFormat
from moefuse.layers.banks import map_matrices
from moefuse.offload.fetch import fetch
from moefuse.offload.mailbox import Plan
from moefuse.ops import mixtures


def kind_of(bank: Bank) -> Hashable:
    """Equal for banks whose experts fit the same slots."""
    matrices = ((each.layout, each.bias is None, each.order is None) for each in bank.matrices)
    return bank.activation, *matrices


def slot_bytes(bank: Bank) -> int:
    rows = (each for matrix in bank.matrices for each in (matrix.bias, matrix.order))
    codes = sum(geometry(matrix.layout).expert_bytes for matrix in bank.matrices)
    return codes + sum(each[0].nbytes for each in rows if each is not None)


class Slots:
    def __init__(
        self, like: Bank, count: int, device: torch.device, activations: ActivationFormat | None
    ) -> None:
        self.count, self._backend = count, backends.select(device)
        self.is_batch_invariant = like.down.layout.batch_invariant

        def rows(tensor: Tensor | None) -> Tensor | None:
            return (
                None
                if tensor is None
                else tensor.new_zeros(count, *tensor.shape[1:], device=device)
            )

        def empty(matrix: Packed) -> Packed:
            chosen = self._backend.choose_activations(matrix.layout.format, activations)
            layout = dataclasses.replace(
                matrix.layout, backend=self._backend.name, activations=chosen
            )
            # Zeros, since a call without any expert still multiplies the first by nothing.
            data = torch.zeros(
                count, geometry(layout).expert_bytes, dtype=torch.uint8, device=device
            )
            return Packed(layout, data, rows(matrix.bias), rows(matrix.order))

        self.bank = dataclasses.replace(map_matrices(like, empty), members=None)
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def fetch(self, source: Bank, fetches: Tensor) -> None:
        for matrices in zip(source.matrices, self.bank.matrices, strict=True):
            fetch(fetches, *matrices)

    def run(self, source: Bank, plan: Plan, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Carries a plan out, and gives the sum of the experts that it has placed."""
        _, waves, places, lists = plan
        self.fetch(source, lists[0])
        if waves.number == 1:
            return self._multiply(x, weights, ids, places)
        total = torch.zeros_like(x, dtype=torch.float32)

        def add(wave: int) -> None:  # the other waves' places then lie outside the bank
            total.add_(self._multiply(x, weights, ids, places - wave * self.count))

        for wave in range(1, waves.number):
            steps = partial(add, wave - 1), partial(self.fetch, source, lists[wave])
            if self._stream is not None and 2 * waves.size <= self.count:
                self._beside_fetch(*steps)
            else:
                for step in steps:
                    step()
        add(waves.number - 1)
        return total

    def _beside_fetch(self, multiply: Callable[[], None], fetch: Callable[[], None]) -> None:
        """The fetch starts first, since a persistent GEMM would leave it no multiprocessor."""
        assert self._stream is not None
        trunk = torch.cuda.current_stream()
        self._stream.wait_stream(trunk)
        try:
            with torch.cuda.stream(self._stream):
                fetch()
            multiply()
        finally:
            trunk.wait_stream(self._stream)

    def _multiply(self, x: Tensor, weights: Tensor, ids: Tensor, places: Tensor) -> Tensor:
        # A part of the sum can overflow float16 while the whole fits.
        out = torch.empty_like(x, dtype=torch.float32 if x.dtype == torch.float16 else x.dtype)
        if self.bank.up is None:
            self._backend.experts(x, self.bank, weights, ids, places, out)
        else:
            mixtures.run(x, (self.bank,), weights, ids, places, out)
        return out
