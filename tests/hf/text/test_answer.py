"""Streamed text against decoding all the tokens at once."""

import random

import pytest

from moefuse.hf.text.answer import Detokenizer, StopFilter, Stops
from tests.support.tokenizers import END, byte_tokenizer, codec_of, piece_tokenizer

TEXT = f"a b 東京 🙂🙂 é{END} a  b\n"


each_tokenizer = pytest.mark.parametrize("make", [byte_tokenizer, piece_tokenizer])


@each_tokenizer
@pytest.mark.parametrize("text", [TEXT, "a東京東 a", "a🙂\n\nb a"])
def test_streaming_splits_no_character_and_loses_no_space(tmp_path, make, text):
    tokenizer = make()
    codec = codec_of(tmp_path, tokenizer)
    ids = tokenizer(text).input_ids
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    for cut in range(len(ids)):
        prompt = tokenizer.decode(ids[:cut], skip_special_tokens=True)
        if whole.startswith(prompt):
            answer = codec.answer(Stops(frozenset()), after=ids[:cut])
            assert prompt + "".join(map(answer.add, ids[cut:])) == whole


@each_tokenizer
def test_an_answer_that_ends_inside_a_character_keeps_what_came_before(make):
    tokenizer = make()
    detokenizer = Detokenizer(tokenizer)
    text = "".join(map(detokenizer.add, tokenizer("a東京").input_ids[:-2]))
    assert (text, detokenizer.end()) == ("a東", "\N{REPLACEMENT CHARACTER}")


def said(codec, text, stops=(), **options):
    answer, shown = codec.answer(Stops(frozenset(), stops), **options), ""
    ids = codec.tokenizer(text).input_ids
    while ids and not answer.stopped:
        shown += answer.add(ids.pop(0), is_last=not ids)
    return shown, answer.stopped


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (END, ("ab", True)),
        (f"b{END}", ("a", True)),
        (f"{END}c", ("ab", True)),
        ("bc", ("a", True)),
        (f"{END}x", ("abcd", False)),
        ("<|", ("abcd", False)),
    ],
)
def test_a_stop_string_may_hold_a_special_token_that_is_not_shown(tmp_path, stop, expected):
    assert said(codec_of(tmp_path, byte_tokenizer()), f"ab{END}cd", [stop]) == expected


@pytest.mark.parametrize(
    "pieces",
    [
        ["<think>", "a", "</think>", "b"],
        ["[THINK]", "a", "[/THINK]", "b"],
        ["<|channel>", "thought", "<channel|>", "b"],
        ["<|START_THINKING|>", "a", "<|END_THINKING|>", "<|START_RESPONSE|>", "b"],
        ["<|channel|>", "analysis", "<|message|>", "a", END, "<|start|>", "assistant"],
        ["<|think|>", "a", END, "<|begin|>", "assistant", "<|content|>", "b"],
    ],
    ids=lambda pieces: pieces[0],
)
def test_markers_around_reasoning_stay_while_other_special_tokens_go(tmp_path, pieces):
    tokenizer, text = byte_tokenizer(), "".join(pieces)
    tokenizer.add_tokens(["<pad>", *(each for each in pieces if not each.isalpha())], True)
    codec = codec_of(tmp_path, tokenizer)
    assert said(codec, f"<pad>{text}<pad>")[0] == text
    assert said(codec, f"<pad>{text}", skip_special=False)[0] == f"<pad>{text}"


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
