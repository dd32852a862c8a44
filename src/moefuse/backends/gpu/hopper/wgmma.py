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


def _eight_bit(sum_type: str, constraint: str, types: str, options: str) -> str:
    sums = ", ".join(f"%{index}" for index in range(32))
    outputs = ", ".join(f'"+{constraint}"(sums[{index}])' for index in range(32))
    instruction = f"wgmma.mma_async.sync.aligned.m64n64k32.{types}"
    return f"""
template <bool ADDS>
inline void wgmma({sum_type} (&sums)[32], const uint32 (&a)[4], uint64 b) {{
  asm volatile("{instruction} {{{sums}}}, {{%32, %33, %34, %35}}, %36, %37{options};"
               : {outputs}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADDS)));
}}"""


def header() -> str:
    """sums [64, N] += a [64, 32 bytes] times b [32 bytes, N]; a uint64 describes shared memory."""
    types = ("BFloat16", "bf16"), ("Float16", "f16")
    overloads = [_overloads(*names, tile_n) for names in types for tile_n in TILE_N_SIZES]
    overloads.append(_eight_bit("float", "f", "f32.e4m3.e4m3", ", 1, 1"))
    overloads.append(_eight_bit("int", "r", "s32.s8.u8", ""))
    return '#pragma once\n#include "numbers.cuh"\n' + "\n".join(overloads) + "\n"
