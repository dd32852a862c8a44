"""Holds an answer to a grammar, through llguidance."""

import json
from collections.abc import Iterable
from typing import Any

import llguidance

from moefuse.checkpoints.errors import one_line
from moefuse.hf.text.grammar import GrammarError

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Guide:
    """One answer's way through its grammar: the engine's `Constraint`.

    If the grammar proves too complex on the way, only an end is allowed, and `is_met` stays false.
    """

    def __init__(self, matcher: llguidance.LLMatcher, ends: frozenset[int]) -> None:
        self._matcher, self._ends, self._taken = matcher, ends, 0
        self.is_met = False  # by the tokens before the latest

    def __reduce__(self) -> tuple[Any, ...]:
        """Other ranks get None, since they take the tokens that rank 0 chooses."""
        return type(None), ()

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._ends)

    def allowed(self, tokens: list[int], start: int) -> bytearray:
        matcher, new = self._matcher, tokens[start + self._taken :]
        matcher.consume_tokens(new)
        self._taken += len(new)
        bits = bytearray(matcher.compute_bitmask())
        has_failed = matcher.is_error()
        self.is_met = not has_failed and matcher.is_accepting()
        for end in self._ends:
            bits[end // 8] &= ~(1 << end % 8)
            bits[end // 8] |= (self.is_met or has_failed) << end % 8
        return bits


class Compiler:
    """Making one takes a second or two, in which no other thread runs."""

    def __init__(
        self, tokenizer: Any, vocabulary: int, ends: frozenset[int], markers: Iterable[int]
    ) -> None:
        self._ends, self._problem = ends, ""
        try:
            self._tokenizer = _convert(tokenizer, vocabulary, ends, set(markers))
        except ValueError as error:  # all else may still work
            self._problem = f"this model's tokenizer cannot be constrained: {one_line(error)}"

    def compile(self, grammar: str) -> Guide:
        """Other threads run meanwhile."""
        if self._problem:
            raise GrammarError(self._problem)
        source = llguidance.LLMatcher.grammar_from_lark(grammar)
        matcher = llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # which shows a grammar that nothing satisfies
        if problems := [matcher.get_error()] * matcher.is_error() + matcher.get_grammar_warnings():
            line = problems[0].partition("\n")[0]
            raise GrammarError(line.rpartition("JSON schema: ")[2])
        return Guide(matcher, self._ends)


def _convert(
    tokenizer: Any, vocabulary: int, ends: frozenset[int], markers: set[int]
) -> llguidance.LLTokenizer:
    """Markers become special, so that they stand only where the grammar names them."""
    if not tokenizer.is_fast or not ends:
        raise ValueError("it has no tokenizer.json, or no end token")
    saved = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
    for token in saved["added_tokens"]:
        token["special"] |= token["id"] in markers
    size = max(vocabulary, len(tokenizer))
    return llguidance.LLTokenizer(json.dumps(saved), n_vocab=size, eos_token=min(ends))
