"""The gated delta net, from its projections to its gated output.

A single token takes one launch, with a program for each value head. A prompt takes the chunked
form (Yang et al., "Gated Delta Networks"): one launch solves each tile's triangular system, and a
second carries the state from tile to tile, both on the tensor cores.

A value head's state is its matrix, and then its own copy of the last queries, keys and values
before the convolution. No two programs therefore share any.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.attention import PagedBatch, Run
from moefuse.backends.decoder import DeltaInputs, DeltaNetWeights
from moefuse.backends.gpu import is_on_hopper, mlp, norm
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import (
    follow_previous_kernel,
    operand,
    store_rounded,
    wait_for_product,
)
from moefuse.spec import Activation, GatedDeltaNet

_NARROWEST = 64  # of a padded head; on sm_90, Triton 3.6 miscompiles `_solve_kernel` for 16
_TILE = 64  # tokens whose updates of the state are solved together
_LEVELS = tl.constexpr(_TILE.bit_length() - 1)  # of blocks within a tile, each twice the last
_STRIP = 32  # columns of a state that one program carries through a prompt


@dataclass(frozen=True)
class _Sizes:
    key_heads: int
    heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int
    padded_key: int
    padded_value: int
    padded_taps: int
    state: int  # floats of a value head
    strip: int = _STRIP
    epsilon: float = GatedDeltaNet.EPSILON
    tile: int = _TILE

    @staticmethod
    def of(kind: GatedDeltaNet) -> "_Sizes":
        widths = kind.key_dim, kind.value_dim
        key, value = (max(_NARROWEST, triton.next_power_of_2(each)) for each in widths)
        return _Sizes(
            *(kind.key_heads, kind.value_heads, kind.group, *widths, kind.taps),
            *(key, value, triton.next_power_of_2(kind.taps)),
            state=kind.state // kind.value_heads,
        )


@triton.jit
def _channels(
    inputs_at: tl.tuple,
    strides: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    FIELD: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Of a value head's queries, keys or values: where they are at `row`, their places in a row of
    its history and among the convolution's channels, and which columns are real."""
    key_head = head // SIZES.group
    if FIELD == 2:
        column = tl.arange(0, SIZES.padded_value)[None, :]
        own, inside = head % SIZES.group * SIZES.value_dim + column, column < SIZES.value_dim
        channel = head * SIZES.value_dim + column
    else:
        column = tl.arange(0, SIZES.padded_key)[None, :]
        own, inside, channel = column, column < SIZES.key_dim, key_head * SIZES.key_dim + column
    at = (
        inputs_at[FIELD]
        + row.to(tl.int64) * strides[2 * FIELD]
        + key_head * strides[2 * FIELD + 1]
        + own
    )
    first: tl.constexpr = FIELD * SIZES.key_dim
    return at, strides[2 * FIELD], first + column, first * SIZES.key_heads + channel, inside


@triton.jit
def _history_at(
    state_at: tl.tensor, place: tl.tensor, row: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    WIDTH: tl.constexpr = 2 * SIZES.key_dim + SIZES.value_dim
    return state_at + SIZES.key_dim * SIZES.value_dim + row * WIDTH + place


@triton.jit
def _inputs(channels: tl.tuple, run: tl.tuple, token: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Of these tokens [n, 1] of a run: its state, length and position. Earlier ones are history."""
    at, stride, place, _, inside = channels
    state_at, count, start = run
    new = tl.load(at + token * stride, inside & (token >= 0) & (token < count), 0.0)
    old_at = _history_at(state_at, place, token + (SIZES.taps - 1), SIZES)
    return new.to(tl.float32) + tl.load(old_at, inside & (token < 0) & (token >= -start), 0.0)


@triton.jit
def _convolved(
    channels: tl.tuple, run: tl.tuple, filters_at: tl.tensor, token: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    TAPS: tl.constexpr = SIZES.taps
    total = 0.0
    for tap in tl.static_range(TAPS):
        weights = tl.load(filters_at + channels[3] * SIZES.taps + tap, channels[4], 0.0)
        total += weights.to(tl.float32) * _inputs(
            channels, run, token + (tap + 1 - SIZES.taps), SIZES
        )
    return total * tl.sigmoid(total)


@triton.jit
def _unit(rows: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return rows * tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) + SIZES.epsilon)


@triton.jit
def _keep_history(
    fields: tl.tuple, run: tl.tuple, after_at: tl.tensor, SIZES: tl.constexpr
) -> None:
    row = tl.arange(0, SIZES.padded_taps)[:, None]
    token = run[1] + 1 - SIZES.taps + row
    latest = (
        _inputs(fields[0], run, token, SIZES),
        _inputs(fields[1], run, token, SIZES),
        _inputs(fields[2], run, token, SIZES),
    )
    tl.debug_barrier()  # the old history may lie where the new one goes
    for field in tl.static_range(3):
        at = _history_at(after_at, fields[field][2], row, SIZES)
        tl.store(at, latest[field], fields[field][4] & (row < SIZES.taps - 1))


@triton.jit
def _fields(
    inputs_at: tl.tuple, strides: tl.tuple, row: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    return (
        _channels(inputs_at, strides, row, head, 0, SIZES),
        _channels(inputs_at, strides, row, head, 1, SIZES),
        _channels(inputs_at, strides, row, head, 2, SIZES),
    )


@triton.jit
def _gates(
    inputs_at: tl.tuple,
    strides: tl.tuple,
    rule_at: tl.tuple,
    rows: tl.tensor,
    real: tl.tensor,
    head: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Beta, and the logarithm of the decay. Both are zero for a row that is not `real`."""
    rows, key_head, member = rows.to(tl.int64), head // SIZES.group, head % SIZES.group
    logit = tl.load(inputs_at[4] + rows * strides[8] + key_head * strides[9] + member, real, 0.0)
    step = tl.load(inputs_at[5] + rows * strides[10] + key_head * strides[11] + member, real, 0.0)
    step = step.to(tl.float32) + tl.load(rule_at[2] + head).to(tl.float32)
    softplus = tl.maximum(step, 0) + tl.log(1 + tl.exp(-tl.abs(step)))
    rate = tl.exp(tl.load(rule_at[1] + head).to(tl.float32))
    return tl.where(real, tl.sigmoid(logit.to(tl.float32)), 0), tl.where(real, -rate * softplus, 0)


@triton.jit
def _state_at(
    states_at: tl.tensor, slot_at: tl.tensor, head: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    return states_at + (tl.load(slot_at).to(tl.int64) * SIZES.heads + head) * SIZES.state


@triton.jit
def _decode_kernel(
    states_at: tl.tensor,
    slots_at: tl.tuple,
    inputs_at: tl.tuple,
    strides: tl.tuple,
    rule_at: tl.tuple,
    gain_at: tl.tensor,
    epsilon: tl.float32,
    out_at: tl.tensor,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    head, row = tl.program_id(0), tl.program_id(1)
    before_at = _state_at(states_at, slots_at[0] + row, head, SIZES)
    after_at = _state_at(states_at, slots_at[1] + row, head, SIZES)
    line, column = (
        tl.arange(0, SIZES.padded_key)[:, None],
        tl.arange(0, SIZES.padded_value)[None, :],
    )
    inside = column < SIZES.value_dim
    cell, real = line * SIZES.value_dim + column, (line < SIZES.key_dim) & inside
    # An earlier step wrote the state, so it may arrive while the projection still runs.
    state = tl.load(before_at + cell, real, 0.0)
    gain = tl.load(gain_at + column, inside, 0.0).to(tl.float32)
    follow_previous_kernel(ARCHITECTURE)

    token = tl.zeros((1, 1), tl.int32)
    fields, run = _fields(inputs_at, strides, row, head, SIZES), (before_at, 1, SIZES.taps)
    gates_at = inputs_at[3] + row.to(tl.int64) * strides[6] + head // SIZES.group * strides[7]
    gate = tl.load(gates_at + head % SIZES.group * SIZES.value_dim + column, inside, 0.0).to(
        tl.float32
    )
    strength, log_decay = _gates(inputs_at, strides, rule_at, row + token, token == 0, head, SIZES)
    query = _convolved(fields[0], run, rule_at[0], token, SIZES)
    key = _convolved(fields[1], run, rule_at[0], token, SIZES)
    value = _convolved(fields[2], run, rule_at[0], token, SIZES)
    query, key = tl.trans(_unit(query, SIZES)), tl.trans(_unit(key, SIZES))
    state *= tl.exp(log_decay)
    state += key * (strength * (value - tl.sum(state * key, 0, keep_dims=True)))
    out = tl.sum(state * query, 0, keep_dims=True) * SIZES.key_dim**-0.5
    out *= tl.rsqrt(tl.sum(out * out) / SIZES.value_dim + epsilon) * gain * gate * tl.sigmoid(gate)
    store_rounded(
        out_at + (row * SIZES.heads + head) * SIZES.value_dim + column, out, inside, ARCHITECTURE
    )
    _keep_history(fields, run, after_at, SIZES)
    tl.store(after_at + cell, state, real)


@triton.jit
def _inverse(lower: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    """Of one plus a strictly lower triangle, from the inverses of blocks of half the size."""
    row, column = tl.arange(0, SIZES.tile)[:, None], tl.arange(0, SIZES.tile)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        between = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit
def _tile_at(
    buffer_at: tl.tensor, task: tl.tensor, WIDTH: tl.constexpr, SIZES: tl.constexpr
) -> tl.tensor:
    rows = task.to(tl.int64) * SIZES.tile + tl.arange(0, SIZES.tile)[:, None]
    return buffer_at + rows * WIDTH


@triton.jit(do_not_specialize=["sequence", "first_row", "count", "start"])
def _solve_kernel(
    states_at: tl.tensor,
    slots_at: tl.tuple,
    inputs_at: tl.tuple,
    strides: tl.tuple,
    rule_at: tl.tuple,
    tiles_at: tl.tuple,
    sequence: tl.int32,
    first_row: tl.int32,
    count: tl.int32,
    start: tl.int32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """All of a tile that does not depend on the state before it."""
    queries_at, keys_at, recalls_at, values_at, scores_at, decays_at = tiles_at
    TYPE: tl.constexpr = keys_at.dtype.element_ty
    head, task = tl.program_id(0), tl.program_id(1) * SIZES.heads + tl.program_id(0)
    follow_previous_kernel(ARCHITECTURE)
    member, other = tl.arange(0, SIZES.tile)[:, None], tl.arange(0, SIZES.tile)[None, :]
    token, every = tl.program_id(1) * SIZES.tile + member, member >= 0
    fields = _fields(inputs_at, strides, first_row, head, SIZES)
    run = _state_at(states_at, slots_at[0] + sequence, head, SIZES), count, start
    strength, log_decay = _gates(
        inputs_at, strides, rule_at, first_row + token, token < count, head, SIZES
    )
    # Triton 3.6 cannot compile `cumsum` of a column.
    elapsed = tl.sum(tl.where(member >= other, tl.trans(log_decay), 0), 1, keep_dims=True)
    whole = tl.sum(log_decay)
    fades = tl.where(member >= other, tl.exp(tl.minimum(elapsed - tl.trans(elapsed), 0)), 0)
    tl.store(decays_at + task, tl.exp(whole))

    key_column = tl.arange(0, SIZES.padded_key)[None, :]
    keys = _unit(_convolved(fields[1], run, rule_at[0], token, SIZES), SIZES)
    keys = tl.where(token < count, keys, 0)
    at = _tile_at(keys_at, task, SIZES.padded_key, SIZES) + key_column
    store_rounded(at, keys * tl.exp(whole - elapsed), every, ARCHITECTURE)
    keys = operand(keys, TYPE, ARCHITECTURE)
    queries = (
        _unit(_convolved(fields[0], run, rule_at[0], token, SIZES), SIZES) * SIZES.key_dim**-0.5
    )
    at = _tile_at(queries_at, task, SIZES.padded_key, SIZES) + key_column
    store_rounded(at, queries * tl.exp(elapsed), every, ARCHITECTURE)
    scores = tl.dot(operand(queries, TYPE, ARCHITECTURE), tl.trans(keys)) * fades
    store_rounded(_tile_at(scores_at, task, SIZES.tile, SIZES) + other, scores, every, ARCHITECTURE)

    overlaps = tl.where(member > other, tl.dot(keys, tl.trans(keys)) * fades * strength, 0)
    solved = _inverse(overlaps, SIZES) * tl.trans(strength)
    recalls = tl.dot(operand(solved * tl.trans(tl.exp(elapsed)), TYPE, ARCHITECTURE), keys)
    at = _tile_at(recalls_at, task, SIZES.padded_key, SIZES) + key_column
    store_rounded(at, recalls, every, ARCHITECTURE)
    values = operand(_convolved(fields[2], run, rule_at[0], token, SIZES), TYPE, ARCHITECTURE)
    at = (
        _tile_at(values_at, task, SIZES.padded_value, SIZES)
        + tl.arange(0, SIZES.padded_value)[None, :]
    )
    store_rounded(at, tl.dot(operand(solved, TYPE, ARCHITECTURE), values), every, ARCHITECTURE)


@triton.jit
def _tile(
    buffer_at: tl.tensor,
    task: tl.tensor,
    WIDTH: tl.constexpr,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> tl.tensor:
    tile = tl.load(_tile_at(buffer_at, task, WIDTH, SIZES) + tl.arange(0, WIDTH)[None, :])
    return operand(tile, tile.dtype, ARCHITECTURE)


@triton.jit(do_not_specialize=["sequence", "first_row", "count", "start"])
def _carry_kernel(
    states_at: tl.tensor,
    slots_at: tl.tuple,
    inputs_at: tl.tuple,
    strides: tl.tuple,
    out_at: tl.tensor,
    tiles_at: tl.tuple,
    sequence: tl.int32,
    first_row: tl.int32,
    count: tl.int32,
    start: tl.int32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """A strip of one value head's state, through all the tiles."""
    queries_at, keys_at, recalls_at, values_at, scores_at, decays_at = tiles_at
    TYPE: tl.constexpr = keys_at.dtype.element_ty
    head, line = tl.program_id(0), tl.arange(0, SIZES.padded_key)[:, None]
    column = tl.program_id(1) * SIZES.strip + tl.arange(0, SIZES.strip)[None, :]
    inside = column < SIZES.value_dim
    cell, real = line * SIZES.value_dim + column, (line < SIZES.key_dim) & inside
    follow_previous_kernel(ARCHITECTURE)
    before_at = _state_at(states_at, slots_at[0] + sequence, head, SIZES)
    after_at = _state_at(states_at, slots_at[1] + sequence, head, SIZES)
    state = tl.load(before_at + cell, real & (line < tl.where(start > 0, SIZES.key_dim, 0)), 0.0)
    for tile in range(tl.cdiv(count, SIZES.tile)):
        task, old = tile * SIZES.heads + head, operand(state, TYPE, ARCHITECTURE)
        values = tl.load(_tile_at(values_at, task, SIZES.padded_value, SIZES) + column)
        recalled = tl.dot(_tile(recalls_at, task, SIZES.padded_key, SIZES, ARCHITECTURE), old)
        deltas = operand(values.to(tl.float32) - recalled, TYPE, ARCHITECTURE)
        out = tl.dot(_tile(queries_at, task, SIZES.padded_key, SIZES, ARCHITECTURE), old)
        out = tl.dot(_tile(scores_at, task, SIZES.tile, SIZES, ARCHITECTURE), deltas, out)
        token = tile * SIZES.tile + tl.arange(0, SIZES.tile)[:, None]
        at = out_at + (token.to(tl.int64) * SIZES.heads + head) * SIZES.value_dim + column
        store_rounded(at, out, (token < count) & inside, ARCHITECTURE)
        keys = tl.trans(_tile(keys_at, task, SIZES.padded_key, SIZES, ARCHITECTURE))
        state = tl.dot(keys, deltas, state * tl.load(decays_at + task))
        wait_for_product(ARCHITECTURE)
    tl.store(after_at + cell, state, real)
    if tl.program_id(1) == 0:
        fields = _fields(inputs_at, strides, first_row, head, SIZES)
        _keep_history(fields, (before_at, count, start), after_at, SIZES)


def delta_net(
    kind: GatedDeltaNet,
    weights: DeltaNetWeights,
    inputs: DeltaInputs,
    states: Tensor,
    slots: tuple[Tensor, Tensor],
    batch: PagedBatch,
) -> Tensor:
    """[T, value heads * their width]. `slots` name each sequence's state before and after."""
    sizes, (gain, epsilon, _) = _Sizes.of(kind), weights.norm
    given = (
        states,
        slots,
        tuple(inputs),
        tuple(step for each in inputs for step in each.stride()[:2]),
    )
    rule = weights.convolution, weights.log_rates, weights.step_bias
    out = inputs.values.new_empty(len(inputs.values), kind.value_heads * kind.value_dim)
    if batch.singles and (hopper := _hopper_kernel(kind, out)):
        hopper.decode(kind, weights, inputs, (states, *slots), out[: batch.singles])
    elif batch.singles:
        arguments = *given, rule, gain, float(epsilon), out, sizes
        launch(_decode_kernel, (sizes.heads, batch.singles), *arguments, num_warps=8)
    for sequence, run in enumerate(batch.runs[batch.singles :], batch.singles):
        mixed = norm.normalize(_prompt(sizes, given, rule, sequence, run), weights.norm)
        mlp.activate(
            Activation(), inputs.gates[run.rows].flatten(1), mixed.flatten(1), out[run.rows]
        )
    return out


def _hopper_kernel(kind: GatedDeltaNet, like: Tensor) -> Any:
    if not is_on_hopper(like):
        return None
    from moefuse.backends.gpu.hopper import delta_net

    return delta_net if delta_net.takes(kind) else None


def _prompt(
    sizes: _Sizes, given: tuple[Any, ...], rule: tuple[Tensor, ...], sequence: int, run: Run
) -> Tensor:
    """The outputs [tokens, value heads, width], before their norm."""
    like, count = given[2][0], run.rows.stop - run.rows.start
    tiles = triton.cdiv(count, _TILE)
    widths = *[sizes.padded_key] * 3, sizes.padded_value, _TILE
    buffers = (
        *(like.new_empty(tiles * sizes.heads * _TILE, each) for each in widths),
        like.new_empty(tiles * sizes.heads, dtype=torch.float32),
    )
    rest = buffers, sequence, run.rows.start, count, run.start, sizes
    out = like.new_empty(count, sizes.heads, sizes.value_dim)
    launch(_solve_kernel, (sizes.heads, tiles), *given, rule, *rest, num_warps=4, num_stages=1)
    strips = triton.cdiv(sizes.value_dim, sizes.strip)
    launch(_carry_kernel, (sizes.heads, strips), *given, out, *rest, num_warps=4, num_stages=1)
    return out
