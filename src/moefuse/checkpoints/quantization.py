"""What a checkpoint's quantization config says that its tensors cannot.

Skip lists are not among those things: they are often incomplete, and the tensors tell.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    """One way in which the config says that some modules are quantized. None: it does not say."""

    bits: int | None = None
    group_size: int | None = None  # -1 is a whole row
    symmetric: bool | None = None
    shuffled: bool | None = None  # act-order, so a g_idx must be there


@dataclass(frozen=True)
class Quantization:
    layout: str  # the writer, or for GPTQ "gptq" (zero points stored less one) or "gptq_v2"
    rules: tuple[Rule, ...] = ()
    blocks: tuple[tuple[int, int], ...] = ()  # rows and columns that share a scale, for FP8
    quantizes_activations: bool = False
    zeros_borrow: bool = True  # in "gptq", the one was taken from whole words of zero points

    @property
    def group_sizes(self) -> set[int]:
        """A short last group hides the size, so shapes alone do not give it."""
        return {rule.group_size for rule in self.rules if rule.group_size and rule.group_size > 0}

    @property
    def symmetric(self) -> bool:
        """Where modules differ their stored zero points are used, so no pattern is matched."""
        return all(rule.symmetric for rule in self.rules)
