"""A kernel that only reads. PyTorch's reductions stop short of a GPU's bandwidth."""

import triton
import triton.language as tl
from torch import Tensor

_RUN = 8192


@triton.jit
def _largest_kernel(words_at: tl.tensor, largest_at: tl.tensor, RUN: tl.constexpr) -> None:
    run = tl.program_id(0)
    tl.store(largest_at + run, tl.max(tl.load(words_at + run * RUN + tl.arange(0, RUN))))


def largest_of_each_run(words: Tensor) -> Tensor:
    largest = words.new_empty(len(words) // _RUN)
    _largest_kernel[(len(largest),)](words, largest, _RUN, num_warps=8)
    return largest
