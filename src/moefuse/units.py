"""Sizes as people read and write them."""

import re


def format_bytes(count: float) -> str:
    for unit, size in ("TB", 1e12), ("GB", 1e9), ("MB", 1e6):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count / 1e3:.2f} kB"


def parse_bytes(name: str, size: int | str) -> int:
    """A count of bytes, or text such as "16GB" (powers of 1000) or "15.5GiB" (powers of 1024)."""
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(f"{name} must be a size such as '16GB', not {type(size).__name__}")
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b?)", str(size).strip().lower())
    if match is None:
        raise ValueError(
            f"{name} must be a size such as '16GB', '15.5GiB' or '800MB', not {size!r}"
        )
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
