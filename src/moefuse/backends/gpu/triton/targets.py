"""The steps that differ between GPU generations and the interpreter, whose ARCHITECTURE is 0."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow_previous_kernel(ARCHITECTURE: tl.constexpr) -> None:
    """Call before touching memory. Waits for earlier kernels' writes, and lets the next start."""
    if ARCHITECTURE >= 90:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def follow_and_overlap(ARCHITECTURE: tl.constexpr) -> None:
    """The same for a short kernel between two GEMMs. The second then loads while the first runs."""
    if ARCHITECTURE >= 90:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def wait_for_product(ARCHITECTURE: tl.constexpr) -> None:
    """Else Triton 3.6 rewrites a register operand that the MMA still reads (triton#9433)."""
    if ARCHITECTURE == 90:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0;", "=r", [], tl.int32, False, 1)


@triton.jit
def halves(words: tl.tensor, TYPE: tl.constexpr, ARCHITECTURE: tl.constexpr) -> tl.tensor:
    """Each word as two 16-bit floats along a new last axis."""
    if ARCHITECTURE:  # shifts would hide from the compiler that the register is ready as it is
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], (tl.int16, tl.int16), True, 1
        )
    else:
        low, high = words.to(tl.int16), (words >> 16).to(tl.int16)
    return tl.join(low, high).to(TYPE, bitcast=True)


@triton.jit
def operand(values: tl.tensor, TYPE: tl.constexpr, ARCHITECTURE: tl.constexpr) -> tl.tensor:
    """Values in the type for arithmetic, which the interpreter cannot do in bfloat16."""
    return values.to(TYPE if ARCHITECTURE else tl.float32)


@triton.jit
def store_rounded(
    at: tl.tensor, values: tl.tensor, mask: tl.tensor, ARCHITECTURE: tl.constexpr
) -> None:
    """Store float32 values to the nearest; the interpreter would truncate them to bfloat16."""
    if not ARCHITECTURE and at.dtype.element_ty == tl.bfloat16:
        values = (values.to(tl.int32, bitcast=True) + 0x8000).to(tl.float32, bitcast=True)
    tl.store(at, values, mask)
