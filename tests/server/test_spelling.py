"""How log-probabilities name tokens, and place them in the text."""

import pytest

from moefuse.hf.text import Expected, Reading, Stops
from moefuse.runtime.requests import Request, Score, Token
from moefuse.server.choices import Choice, Usage
from moefuse.server.jobs import Job
from moefuse.server.prompts import Prompt
from moefuse.server.schemas import CompletionBody
from moefuse.server.spelling import Spelling
from tests.support.tokenizers import byte_tokenizer, codec_of, piece_tokenizer


@pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer])
def test_tokens_are_spelled_in_their_own_bytes(make):
    tokenizer = make()
    spelling, ids = Spelling(tokenizer), tokenizer("a b東").input_ids
    assert b"".join(map(spelling.bytes_of, ids)).lstrip() == "a b東".encode()
    assert spelling.label(ids[-1]) == "bytes:\\xb1"


def test_echo_offsets_pass_over_an_added_token_and_its_space(tmp_path):
    tokenizer, text = piece_tokenizer(), "a b a b"
    ids = [tokenizer.eos_token_id, *tokenizer(text).input_ids]
    body = CompletionBody(prompt=text, echo=True, logprobs=0)
    plain = Stops(frozenset()), frozenset(), Reading(Expected())
    job = Job(body, [Prompt(ids, text)], [Request(0, ids, 1)], *plain, only_echoes=True)
    delta = Choice(job, 0, codec_of(tmp_path, tokenizer), Usage(0)).take(
        Token(0, 0, None, [Score(0, [])] * 4)
    )
    assert [each.offset for each in delta.scored] == [0, 0, 1, 3, 5]
