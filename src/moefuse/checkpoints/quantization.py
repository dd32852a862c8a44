"""What a checkpoint's quantization config says that its tensors cannot.

Skip lists are not among those things: they are often incomplete, and the tensors tell.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.spellings import MIXTRAL, USUAL
from moefuse.formats import ActivationFormat

# Configs often name Mixtral's experts as transformers does, and not as they are stored.
_ALIASES = {"block_sparse_moe": "mlp", **dict(zip(MIXTRAL, USUAL, strict=True))}
_MOST_REPEATS, _MOST_SECONDS = 10**5, 1


@dataclass(frozen=True)
class Rule:
    """One way in which the config says that some modules are quantized. None: it does not say."""

    bits: int | None = None
    group_size: int | None = None  # -1 is a whole row
    symmetric: bool | None = None
    shuffled: bool | None = None  # act-order, so a g_idx must be there
    # With neither of these, the rule is for any module that no other names.
    targets: tuple[str, ...] = ()  # patterns of module names
    modules: frozenset[str] = frozenset()  # whole names, of which a config may list thousands

    def names(self, module: str) -> bool:
        spellings = module, ".".join(_ALIASES.get(part, part) for part in module.split("."))
        if not self.modules.isdisjoint(spellings):
            return True
        return any(matches(target, name) for target in self.targets for name in spellings)


@functools.cache  # a config may hold more patterns than the library's own cache does
def _compiled(pattern: str) -> "regex.Pattern[str] | None":
    """None for what is no pattern. Counted repeats are written out, so they must be few."""
    counts = (int(count) or 1 for count in regex.findall(r"\{(\d{1,9})", pattern))
    if math.prod(counts) > _MOST_REPEATS:
        raise _too_costly(pattern)
    try:
        return regex.compile(pattern)
    except regex.error:
        return None
    except RecursionError:
        raise _too_costly(pattern) from None


def matches(pattern: str, name: str) -> bool:
    """From the start of the name, for a pattern that a config gave."""
    compiled = _compiled(pattern)
    try:
        return bool(compiled and compiled.match(name, concurrent=False, timeout=_MOST_SECONDS))
    except TimeoutError:
        raise _too_costly(pattern) from None


def _too_costly(pattern: str) -> CheckpointError:
    return CheckpointError(f"the config's pattern {pattern!r} is too costly to match")


@dataclass(frozen=True)
class Quantization:
    layout: str  # the writer, or for GPTQ "gptq" (zero points stored less one) or "gptq_v2"
    rules: tuple[Rule, ...] = ()
    blocks: tuple[tuple[int, int], ...] = ()  # rows and columns that share a scale, for FP8
    activations: ActivationFormat | None = None  # where it asks for its 8-bit weights' own type
    quantizes_more: bool = False  # activations in any other way, or the key-value cache
    zeros_borrow: bool = True  # in "gptq", the one was taken from whole words of zero points
    module: str = ""  # the one that is being read

    def own(self, rules: Sequence[Rule]) -> Sequence[Rule]:
        """Those that apply to the module. They only decide whether a tensor may be absent."""
        named = [rule for rule in rules if rule.names(self.module)]
        return named or [rule for rule in rules if not (rule.targets or rule.modules)] or rules

    @property
    def group_sizes(self) -> set[int]:
        """A short last group hides the size, so shapes alone do not give it."""
        return {rule.group_size for rule in self.rules if rule.group_size and rule.group_size > 0}

    @property
    def symmetric(self) -> bool:
        """Where modules differ their stored zero points are used, so no pattern is matched."""
        return all(rule.symmetric for rule in self.rules)
