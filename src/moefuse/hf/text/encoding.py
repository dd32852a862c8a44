"""From text to ids, with or without control tokens in chosen places."""

import re
import secrets
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Tokenizer

from moefuse.checkpoints.errors import one_line

_CHARACTERS_IN_A_TOKEN = 5  # a first guess
_TOKENS_AT_A_CUT = 64  # a word that is cut short may take more tokens than it does whole


class TextError(ValueError):
    """The template or the tokenizer refuses a prompt."""


def encode(tokenizer: Any, text: str, framed: bool = True, limit: int | None = None) -> list[int]:
    """`framed` adds what the tokenizer puts around a text, such as its first token.

    A text beyond `limit` tokens may be read only far enough to show that it is.
    """
    return _within(
        limit,
        text,
        lambda part: tokenizer(part, add_special_tokens=framed, verbose=False).input_ids,
    )


def _within(limit: int | None, text: str, to_ids: Callable[[str], list[int]]) -> list[int]:
    size = len(text) if limit is None else _CHARACTERS_IN_A_TOKEN * limit
    while True:
        try:
            ids = to_ids(text[:size])
        except BaseException as error:
            # `tokenizers` panics when a long run of like characters defeats its regular expression.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise TextError(f"the tokenizer cannot read the prompt: {one_line(error)}") from error
        if limit is None or size >= len(text) or len(ids) > limit + _TOKENS_AT_A_CUT:
            return ids
        size *= 2


class ControlTokens:
    """Encodes a text in which only some spellings of control tokens are such tokens.

    The others are *masked* on their way through the template: their first character is replaced
    by a number that nobody can guess. Each true one is then renamed to another such number, for a
    twin of the tokenizer that knows control tokens by those names alone. So the text is still
    encoded in one piece, with the merges and the leading spaces that it would have anywhere.

    transformers' `sanitize_control_tokens` is missing from 5.17, and encodes piece by piece.
    """

    def __init__(self, tokenizer: Any, ids: dict[str, int]) -> None:
        self._tokenizer, self._ids = tokenizer, ids
        self._reserved = set(ids.values()) - {tokenizer.unk_token_id}  # which text may well give
        self._pattern = re.compile(_any_of(list(ids)) if ids else "(?!)")
        self._masks = {ord(text[0]): _secret() for text in ids}
        self._names = {text: f"({_secret()})" for text in ids}
        if tokenizer.is_fast:
            self._twin, self._original_ids = self._make_twin()

    def mask_beginnings(self, text: str, spared: re.Pattern[str]) -> str:
        """Every sign that could begin one, whatever the template puts after it.

        `spared` has one group. Letters are spared too, since they also spell roles and keys.
        """
        signs = {code: mask for code, mask in self._masks.items() if not chr(code).isalnum()}
        pieces = spared.split(self.mask_tokens(text))
        pieces[::2] = (piece.translate(signs) for piece in pieces[::2])
        return "".join(pieces)

    def mask_tokens(self, text: str) -> str:
        return self._pattern.sub(lambda match: match[0].translate(self._masks), text)

    def unmask(self, text: str) -> str:
        for code, mask in self._masks.items():
            text = text.replace(mask, chr(code))
        return text

    def find(self, text: str) -> list[str]:
        return self._pattern.findall(text)

    def encode(self, masked: str, framed: bool, limit: int | None) -> list[int]:
        tokenizer, text = self._tokenizer, self.unmask(masked)
        true = self.find(masked)
        if self.find(text) == true:
            ids = encode(tokenizer, text, framed, limit)
            # A normalizer or a vocabulary of whole words can find more than were spelled.
            found = sum(id in self._reserved for id in ids)
            if found <= len(true) + framed * tokenizer.num_special_tokens_to_add():
                return ids
        if not tokenizer.is_fast:
            return self._encode_by_pieces(masked, framed)
        renamed = self.unmask(self._pattern.sub(lambda match: self._names[match[0]], masked))
        return _within(limit, renamed, lambda part: self._encode_renamed(part, framed))

    def _make_twin(self) -> tuple[Any, dict[int | None, int]]:
        """It shares the original's vocabulary, but numbers added tokens in its own way."""
        original = self._tokenizer.backend_tokenizer
        twin, added = Tokenizer(original.model), original.get_added_tokens_decoder()
        for stage in "normalizer", "pre_tokenizer", "post_processor":
            if getattr(original, stage) is not None:
                setattr(twin, stage, getattr(original, stage))
        for id, token in added.items():
            if name := self._names.get(token.content):
                spaces = {"lstrip": token.lstrip, "rstrip": token.rstrip}
                added[id] = AddedToken(name, normalized=False, **spaces)
        twin.add_tokens(list(added.values()))
        return twin, {twin.token_to_id(token.content): id for id, token in added.items()}

    def _encode_renamed(self, text: str, framed: bool) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._twin.encode_batch_fast([text], add_special_tokens=framed)
        ids, model = [], self._twin.model
        for id, is_frame in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if is_frame:
                ids.append(id)
            elif id in self._original_ids:
                ids.append(self._original_ids[id])
            elif id in self._reserved:  # the vocabulary has it as a word too
                ids += [each.id for part in model.id_to_token(id) for each in model.tokenize(part)]
            else:
                ids.append(id)
        return ids

    def _encode_by_pieces(self, masked: str, framed: bool) -> list[int]:
        """As tokenizers that are written in Python do anyway."""
        tokenizer, ids = self._tokenizer, []
        for at, piece in enumerate(re.split(f"({self._pattern.pattern})", masked)):
            if at % 2:
                ids.append(self._ids[piece])
            else:
                pieces = tokenizer.tokenize(self.unmask(piece), split_special_tokens=True)
                ids += tokenizer.convert_tokens_to_ids(pieces)
        return tokenizer.build_inputs_with_special_tokens(ids) if framed else ids


def _secret() -> str:
    """Digits, which no filter of a template and no normalizer changes."""
    return str(10**14 + secrets.randbelow(9 * 10**14))


def _any_of(texts: list[str]) -> str:
    """A pattern for the longest of them, as a trie: a thousand alternatives would be slow."""
    if len(texts) == 1:
        return re.escape(texts[0])
    rests: dict[str, list[str]] = {}
    for text in filter(None, texts):
        rests.setdefault(text[0], []).append(text[1:])
    branches = [re.escape(first) + _any_of(rest) for first, rest in rests.items()]
    branches += [""] * ("" in texts)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
