"""Experts that no single call of their backend can run, as several calls. Nothing here reads a
tensor's values on the host, so these too can be captured in a graph."""

import dataclasses
import functools

import torch
from torch import Tensor

from moefuse import backends
from moefuse.backends import Backend, Bank, Packed
from moefuse.backends.reference import activate, look_up

_VALUES_AT_ONCE = 1 << 25  # in the largest of the tensors that have a row for each slot


def is_one_call(banks: tuple[Bank, ...]) -> bool:
    return len(banks) == 1 and banks[0].up is None


def run(
    x: Tensor,
    banks: tuple[Bank, ...],
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor,
) -> None:
    layout = banks[0].down.layout
    backend, local = backends.named(layout.backend), look_up(ids, expert_map)
    step = max(1, _VALUES_AT_ONCE // (ids.shape[1] * max(layout.rows, layout.columns)))
    if layout.batch_invariant and x.is_cpu and any(bank.up is not None for bank in banks):
        step = 1  # PyTorch's activations round differently at the ends of its vectors
    for rows, shares, chosen, result in zip(
        *(tensor.split(step) for tensor in (x, weights, local, out)), strict=True
    ):
        total = torch.zeros_like(rows, dtype=torch.float32)
        for bank in banks:
            total += _run_bank(backend, rows, bank, shares, look_up(chosen, bank.members))
        result.copy_(total)


def _slot_inputs(x: Tensor, matrix: Packed, ids: Tensor) -> Tensor:
    """A row for each slot, in the order of its expert's columns."""
    rows = x[:, None].expand(*ids.shape, -1)
    if matrix.order is not None:
        rows = rows.gather(2, matrix.order[ids.clamp(0, len(matrix.order) - 1)].long())
    return rows.flatten(0, 1).contiguous()


def _run_bank(backend: Backend, x: Tensor, bank: Bank, weights: Tensor, ids: Tensor) -> Tensor:
    # A part of the sum can overflow float16 while the whole fits, and so can the hidden values.
    is_float16 = x.dtype == torch.float16
    part_type = torch.float32 if is_float16 else x.dtype
    if bank.up is None:
        out = torch.empty_like(x, dtype=part_type)
        backend.experts(x, bank, weights, ids, None, out)
        return out

    def multiply(rows: Tensor, matrix: Packed) -> Tensor:
        out = rows.new_empty((len(rows), matrix.layout.rows), dtype=part_type)
        backend.products(rows, dataclasses.replace(matrix, order=None), ids.flatten(), out)
        return out

    gate, up = (multiply(_slot_inputs(x, each, ids), each) for each in (bank.gate_up, bank.up))
    hidden = activate(bank.activation, gate.float(), up.float())
    y = multiply(hidden.to(backend.widest_activations if is_float16 else x.dtype), bank.down)
    used = (ids >= 0) & (ids < len(bank.down.data))
    shares = y.view(*ids.shape, -1) * weights.float().where(used, 0)[..., None]
    return functools.reduce(torch.add, shares.unbind(1))  # `sum` picks its order by the batch
