"""Finds a layer's experts under any of their spellings, and gives them as gate, up and down."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints.projections import Projection, Separate, Stacked, stacked_parts
from moefuse.checkpoints.store import Store, without_zeros
from moefuse.formats import Weight

# The projections before the activation, then down. A single first one holds gate and up together.
_GATED_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("w13", "w2"),
)
_UNGATED_NAMES = (("up_proj", "down_proj"), ("w1", "w2"))
_SEPARATE_PATTERNS = ("{prefix}.{expert}.{name}", "{prefix}.{name}s.{expert}")


@dataclass(frozen=True)
class ExpertsShape:
    """What the model expects of a layer's experts, and how its family lays out a stack of them."""

    count: int
    hidden: int
    width: int
    gated: bool = True
    has_bias: bool = False
    interleaved: bool = False  # where gate and up are one tensor, its rows alternate
    transposed: bool = False  # a stack is [E, in, out], unless its shapes show otherwise


@dataclass(frozen=True)
class StoredExperts:
    read: Callable[[slice], tuple[Weight | None, Weight, Weight]]  # a run of one kind
    kinds: Sequence[Hashable] | None = None  # equal for experts that are stored alike
    biases: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)


def find_experts(
    store: Store, prefix: str, shape: ExpertsShape, device: torch.device
) -> StoredExperts:
    projections = find_projections(store, prefix, shape)
    drop_zeros = store.zeros_are_needless([parts for p in projections for parts in p.matrices])
    halves = (slice(0, shape.width), slice(shape.width, None))
    if shape.interleaved:
        halves = (slice(0, None, 2), slice(1, None, 2))
    joined = shape.gated and len(projections) == 2

    def read(run: slice) -> tuple[Weight | None, Weight, Weight]:
        weights = [projection.read(run, device) for projection in projections]
        *first, down = map(without_zeros, weights) if drop_zeros else weights
        if joined:
            first = [_rows(first[0], half) for half in halves]
        return first[0] if shape.gated else None, first[-1], down

    kinds = [tuple(each.kind(expert) for each in projections) for expert in range(shape.count)]
    if not shape.has_bias:
        return StoredExperts(read, kinds)
    *inner, outer = (projection.bias() for projection in projections)
    if joined:
        inner = [inner[0][:, half] for half in halves]
    return StoredExperts(read, kinds, (inner[0] if shape.gated else None, inner[-1], outer))


def _rows(weight: Weight, rows: slice) -> Weight:
    return formats.map_tensors(weight, lambda tensor: tensor[:, rows])


def find_projections(store: Store, prefix: str, shape: ExpertsShape) -> Sequence[Projection]:
    """The spelling of which most is stored, so that a missing tensor is named in that spelling."""

    def module(pattern: str, name: str, expert: int) -> str:
        return pattern.format(prefix=prefix, name=name, expert=expert)

    def share_stored(spelling: tuple[str | None, Sequence[str]]) -> float:
        pattern, names = spelling
        if pattern is None:
            found = [stacked_parts(store, f"{prefix}.{name}") for name in names]
        else:
            ends = 0, shape.count - 1
            found = [store.parts(module(pattern, name, e)) for name in names for e in ends]
        return sum(map(bool, found)) / len(found)

    all_names = _GATED_NAMES if shape.gated else _UNGATED_NAMES
    spellings = [(pattern, names) for pattern in (*_SEPARATE_PATTERNS, None) for names in all_names]
    pattern, names = max(spellings, key=share_stored)
    joined = shape.gated and len(names) == 2
    first = (2 * shape.width if joined else shape.width, shape.hidden)
    sizes = dict.fromkeys(names[:-1], first) | {names[-1]: (shape.hidden, shape.width)}
    if pattern is not None:
        return [
            Separate(store, [module(pattern, name, e) for e in range(shape.count)], size)
            for name, size in sizes.items()
        ]
    with_halves = names[0] if joined and not shape.interleaved else None
    stacks = [
        Stacked(store, f"{prefix}.{name}", shape.count, size, halves=name == with_halves)
        for name, size in sizes.items()
    ]
    # A square matrix does not show its orientation, but it shares that of its neighbours.
    shown = (answer for stack in stacks if (answer := stack.looks_transposed()) is not None)
    transposed = next(shown, shape.transposed)
    for stack in stacks:
        stack.transposed = transposed
    return stacks
