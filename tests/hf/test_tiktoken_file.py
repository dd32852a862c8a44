"""Kimi's tiktoken.model, against byte-pair encoding written out from its definition."""

import base64
import itertools
import json

import pytest

from moefuse import CheckpointError
from moefuse.checkpoints import Checkpoint
from moefuse.hf.tokenizer import load_tokenizer
from tests.support.models import tiny_config

# Some of these span two pieces of the text below, and so must never be used.
_MERGED = ["ll", "He", "llo", "oW", " w", "or", "'s", "12", "34", "123", "  ", "\n\n", "中", "中a"]
TOKENS = [bytes([byte]) for byte in range(256)] + [b"\xe4\xb8", *map(str.encode, _MERGED)]
PIECES = ["Hello", "World's", " ", " work", "123", "45", "中中", "abc", "!\n\n", " é"]
END, CALL = len(TOKENS) + 1, len(TOKENS) + 5


def encoded(piece):
    parts = [bytes([byte]) for byte in piece.encode()]
    while joins := [
        (TOKENS.index(left + right), at)
        for at, (left, right) in enumerate(itertools.pairwise(parts))
        if left + right in TOKENS
    ]:
        rank, at = min(joins)
        parts[at : at + 2] = [TOKENS[rank]]
    return list(map(TOKENS.index, parts))


def tokenizer_of(folder, change=bytes, **settings):
    tiny_config("deepseek_v3").save_pretrained(folder)
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(TOKENS))
    (folder / "tiktoken.model").write_bytes(change(b"".join(lines)))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code was run')")
    usual = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            END: {"content": "[EOS]", "special": True},
            CALL: {"content": "<|tool_call_begin|>", "special": False},
        },
        "eos_token": "[EOS]",
        "chat_template": "{{ messages[0].content }}[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    return load_tokenizer(Checkpoint(folder, None))


def test_text_is_split_and_merged_as_kimi_does(tmp_path):
    tokenizer, text = tokenizer_of(tmp_path), "".join(PIECES) + "<|tool_call_begin|>"
    ids = tokenizer.apply_chat_template([{"role": "user", "content": text}], return_dict=False)
    assert ids == [*itertools.chain(*map(encoded, PIECES)), CALL, END]
    assert tokenizer.decode(ids, skip_special_tokens=True) == text
    assert tokenizer.eos_token_id == END


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"change": lambda data: data[:500]}, "tiktoken.model (is damaged|lacks)"),
        ({"change": lambda data: b"Entry not found"}, "tiktoken.model is damaged"),
        ({"tokenizer_class": "OtherTokenizer"}, "tiktoken.model does not say how text is split"),
        ({"eos_token": "[UNLISTED]"}, "must give each special token its own id"),
    ],
)
def test_what_cannot_be_known_is_refused(tmp_path, changes, message):
    with pytest.raises(CheckpointError, match=message):
        tokenizer_of(tmp_path, **changes)
