"""The step between a peer's two products: silu(gate) * up.

vLLM's kernel for it lives in its main library, which is too large to carry around. This one
reads and writes the same bytes, which is all that such a kernel's time depends on.
"""

import triton
import triton.language as tl
from torch import Tensor

_RUN = 1024


@triton.jit
def _activate_kernel(
    gate_up_at: tl.tensor,
    hidden_at: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    gates_at = gate_up_at + places // WIDTH * (2 * WIDTH) + places % WIDTH
    inside = places < count
    gate = tl.load(gates_at, mask=inside).to(tl.float32)
    up = tl.load(gates_at + WIDTH, mask=inside).to(tl.float32)
    tl.store(hidden_at + places, gate * tl.sigmoid(gate) * up, mask=inside)


def activate(gate_up: Tensor) -> Tensor:
    """From [T K, 2 I] to [T K, I]."""
    slots, width = len(gate_up), gate_up.shape[1] // 2
    hidden = gate_up.new_empty(slots, width)
    count = slots * width
    _activate_kernel[(triton.cdiv(count, _RUN),)](gate_up, hidden, count, width, _RUN)
    return hidden
