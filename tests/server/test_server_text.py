"""Streamed text against decoding all the tokens at once."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from moefuse.runtime.batching import Request, Score, Token
from moefuse.server.choices import Choice
from moefuse.server.jobs import Job
from moefuse.server.prompts import Prompt
from moefuse.server.schemas import CompletionBody
from moefuse.server.text import Detokenizer, Spelling, StopFilter
from tests.support.serving import END, byte_tokenizer

TEXT = f"a b 東京 🙂🙂 é{END} a  b\n"


def piece_tokenizer():
    """As Mixtral's: a text's first space is dropped, and unknown characters fall back to bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    merges = [("▁", "a"), ("▁", "b")]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    tokenizer.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END)


each_tokenizer = pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer])


@each_tokenizer
@pytest.mark.parametrize("text", [TEXT, "a東京東 a", "a🙂\n\nb a"])
def test_streaming_splits_no_character_and_loses_no_space(make, text):
    tokenizer = make()
    ids = tokenizer(text).input_ids
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    for cut in range(len(ids)):
        prompt = tokenizer.decode(ids[:cut], skip_special_tokens=True)
        if whole.startswith(prompt):
            detokenizer = Detokenizer(tokenizer, ids[:cut][-4:])
            assert prompt + "".join(map(detokenizer.add, ids[cut:])) == whole


@each_tokenizer
def test_an_answer_that_ends_inside_a_character_keeps_what_came_before(make):
    tokenizer = make()
    detokenizer = Detokenizer(tokenizer)
    text = "".join(map(detokenizer.add, tokenizer("a東京").input_ids[:-2]))
    assert (text, detokenizer.end()) == ("a東", "\N{REPLACEMENT CHARACTER}")


@each_tokenizer
def test_tokens_are_spelled_in_their_own_bytes(make):
    tokenizer = make()
    spelling, ids = Spelling(tokenizer), tokenizer("a b東").input_ids
    assert b"".join(map(spelling.bytes_of, ids)).lstrip() == "a b東".encode()
    assert spelling.label(ids[-1]) == "bytes:\\xb1"


def test_echo_offsets_pass_over_an_added_token_and_its_space():
    tokenizer, text = piece_tokenizer(), "a b a b"
    ids = [tokenizer.eos_token_id, *tokenizer(text).input_ids]
    body = CompletionBody(prompt=text, echo=True, logprobs=0)
    job = Job(body, [Prompt(ids, text)], [Request(0, ids, 1)], [], only_echoes=True)
    delta = Choice(job, 0, tokenizer).take(Token(0, 0, None, [Score(0, [])] * 4))
    assert [each.offset for each in delta.scored] == [0, 0, 1, 3, 5]


def test_the_first_complete_stop_cuts_the_text_however_it_arrives():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stops, pieces = [word(5), word(7)], [word(3) for _ in range(8)]
        text = expected = "".join(pieces)
        for end in range(len(text), 0, -1):
            if ending := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end - max(map(len, ending))]
        filter, sent = StopFilter(stops), ""
        while pieces and not filter.stopped:
            sent += filter.add(pieces.pop(0))
        assert sent + filter.end() == expected
