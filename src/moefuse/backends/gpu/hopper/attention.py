"""Plans and launches single tokens' attention: device/decode_attention.cuh and join_splits.cuh."""

import functools
import math
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.backends.attention import Heads, PagedBatch, PagedLayer
from moefuse.backends.gpu.attention.heads import Sizes, rotary_arguments, window_of
from moefuse.backends.gpu.hopper import driver, sources
from moefuse.backends.gpu.hopper.arguments import ATTENTION
from moefuse.backends.gpu.hopper.launchers import address, head_tensors
from moefuse.backends.gpu.hopper.plan import Launch, round_up

_WARPS = 8
_MOST_MEMBERS = 32  # query heads whose sums fit a CTA's registers
_MULTIPROCESSORS = 132  # of the largest card
_RESIDENT_CTAS = 3 * _MULTIPROCESSORS
_WIDEST = 512
_SHARED_BYTES = 226 << 10  # for the CTAs on a multiprocessor
_Step = tuple[Any, Launch]


class _Tiling(NamedTuple):
    members: int  # query heads of a CTA
    block: int  # tokens in a stage
    stages: int
    most_splits: int

    def shared_bytes(self, sizes: Sizes) -> int:
        """Of AttentionStorage."""
        rows, query = round_up(self.members, 8), sizes.width + sizes.is_latent * sizes.value_width
        stages = self.stages * self.block * 2 * (sizes.width + sizes.value_width + 8)
        scores = _WARPS * 16 // self.block * 4 * (self.block + 4)
        return stages + self.members * 2 * (query + 8) + rows * (scores + 2 * (self.block + 8) + 8)


@functools.cache
def _tiling(sizes: Sizes) -> _Tiling:
    members = max(each for each in range(1, _MOST_MEMBERS + 1) if sizes.group % each == 0)
    # With narrow heads a CTA is bound by its barriers, so two share each multiprocessor.
    block, ctas = (64, 2) if sizes.width + sizes.value_width <= 256 else (32, 1)
    splits = ctas * _MULTIPROCESSORS * members // (sizes.kv_heads * sizes.group)
    # The means of more splits would not fit the join's registers.
    tiling = _Tiling(members, block, 3, max(1, min(_MULTIPROCESSORS, splits)))
    fits = tiling.shared_bytes(sizes) * ctas <= _SHARED_BYTES
    return tiling if fits else tiling._replace(stages=2)


def takes(sizes: Sizes, new: Heads) -> bool:
    """It multiplies 32 columns at a time, and copies heads 16 bytes at a time."""
    fits = all(each % 32 == 0 and each <= _WIDEST for each in (sizes.width, sizes.value_width))
    return fits and not any(
        each.data_ptr() % 16 or (each.stride(0) | each.stride(1)) % 8 for each in new
    )


def kernel_sources(sizes: Sizes, types: tuple[torch.dtype | None, ...]) -> dict[str, str]:
    """`types` are those of the cache, of the three gains, and of the sinks."""
    tiling = _tiling(sizes)
    fields = asdict(sizes) | tiling._asdict() | {"shared_bytes": tiling.shared_bytes(sizes)}
    whole = {name.upper(): value for name, value in fields.items()}
    values = {"WIDTH": sizes.value_width, "PAIRS": 0, "IS_NORMED": sizes.normalizes_values}
    rules = {"KeyRule": whole | {"IS_NORMED": types[2] is not None}, "ValueRule": whole | values}
    # Half of the registers leaves room for the kernels that follow, but not for the most sums.
    sizes_and_bound = whole | {"RESIDENT": 1 + (tiling.members * sizes.value_width <= 24 * _WIDEST)}
    return sources.attention_kernels({"Sizes": sizes_and_bound} | rules, types)


@functools.cache
def _plan(
    sizes: Sizes, types: tuple[Any, ...], tokens: int, index: int
) -> tuple[int, _Step, _Step]:
    """The splits, and each kernel with its launch."""
    kernels, tiling = driver.device(index).load(kernel_sources(sizes, types)), _tiling(sizes)
    heads = tokens * sizes.kv_heads * sizes.group
    tasks = heads // tiling.members
    splits = min(tiling.most_splits, max(1, _RESIDENT_CTAS // tasks))
    attend = Launch(tasks * splits, 32 * _WARPS, tiling.shared_bytes(sizes))
    join = Launch(heads * math.ceil(sizes.value_width / 128), 32 * _WARPS)
    return splits, (kernels["attention"], attend), (kernels["join"], join)


def decode(layer: PagedLayer, new: Heads, batch: PagedBatch, out: Tensor) -> None:
    sizes, index = Sizes.of(layer), out.get_device()
    angles, *gains, epsilon = rotary_arguments(layer)
    types = tuple(None if each is None else each.dtype for each in (out, *gains, layer.sinks))
    splits, attend, join = _plan(sizes, types, batch.singles, index)
    rows = batch.singles * layer.kind.heads * splits
    scratch = out.new_empty(rows * (sizes.value_width + 1), dtype=torch.float32)
    results = scratch.data_ptr(), scratch.data_ptr() + 4 * rows * sizes.value_width, out.data_ptr()
    places = batch.positions, batch.firsts[layer.kind.window], batch.pages, layer.keys, layer.values
    values = ATTENTION.pack(
        *map(address, places),
        *head_tensors((*new, layer.gates)),
        *map(address, (angles, *gains, layer.sinks)),
        *results,
        *(layer.keys.shape[1], window_of(layer), splits, layer.kind.scale, epsilon),
    )
    driver.device(index).run((*attend, values), (*join, values))
