"""Writes wgmma.cuh. The instruction lists every accumulator, so each N needs its own text."""

from moefuse.backends.gpu.hopper.plan import TILE_N_SIZES


def _overloads(type_name: str, suffix: str, tile_n: int) -> str:
    count = tile_n // 2
    sums = ", ".join(f"%{index}" for index in range(count))
    left = ", ".join(f"%{count + index}" for index in range(4))
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{tile_n}k16.f32.{suffix}.{suffix}"
    return f"""
template <int TRANSPOSED>
inline void wgmma({type_name}, float (&sums)[{count}], const uint32 (&a)[4], uint64 b) {{
  asm volatile("{instruction} {{{sums}}}, {{{left}}}, %{count + 4}, 1, 1, 1, %{count + 5};"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(TRANSPOSED));
}}
template <int TRANSPOSED>
inline void wgmma({type_name}, float (&sums)[{count}], uint64 a, uint64 b) {{
  asm volatile("{instruction} {{{sums}}}, %{count}, %{count + 1}, 1, 1, 1, 0, %{count + 2};"
               : {outputs}
               : "l"(a), "l"(b), "n"(TRANSPOSED));
}}"""


def _eight_bit(weights: str, types: str, tile_n: int) -> str:
    count, integers = tile_n // 2, types.startswith("s32")
    sum_type, constraint, options = ("int", "r", "") if integers else ("float", "f", ", 1, 1")
    sums = ", ".join(f"%{index}" for index in range(count))
    left = ", ".join(f"%{count + index}" for index in range(4))
    outputs = ", ".join(f'"+{constraint}"(sums[{index}])' for index in range(count))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{tile_n}k32.{types}"
    return f"""
template <bool ADDS>
inline void wgmma({weights}, {sum_type} (&sums)[{count}], const uint32 (&a)[4], uint64 b) {{
  asm volatile("{instruction} {{{sums}}}, {{{left}}}, %{count + 4}, %{count + 5}{options};"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADDS)));
}}"""


def header() -> str:
    """sums [64, N] += a [64, 32 bytes] times b [32 bytes, N]; a uint64 describes shared memory.

    The first argument is the type of the weights. Only 8-bit ones are ever b.
    """
    types = ("BFloat16", "bf16"), ("Float16", "f16")
    overloads = [_overloads(*names, tile_n) for names in types for tile_n in TILE_N_SIZES]
    widened = ("Fp8", "f32.e4m3.e4m3"), ("E5M2", "f32.e5m2.e4m3"), ("Int8", "s32.s8.s8")
    overloads += [_eight_bit(*names, tile_n) for names in widened for tile_n in range(16, 129, 16)]
    overloads.append(_eight_bit("Uint8", "s32.s8.u8", 64))
    return '#pragma once\n#include "quantize.cuh"\n' + "\n".join(overloads) + "\n"
