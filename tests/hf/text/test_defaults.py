"""What `generate` and `serve` take from generation_config.json."""

import json
import math
import warnings

import pytest
import torch
import transformers
from transformers import GenerationConfig

from moefuse import CheckpointError
from moefuse.checkpoints import Checkpoint
from moefuse.hf import configs
from moefuse.runtime.requests import Request, Sampling
from moefuse.runtime.sampler import sample
from moefuse.runtime.sequence import Chunk, Sequence
from tests.support.tokenizers import byte_tokenizer, codec_of

END_ID = 256


@pytest.fixture
def read(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    return lambda **fields: codec_of(tmp_path, **fields).defaults


def test_the_tokenizers_end_token_joins_those_of_either_config(read, tmp_path):
    config = {"model_type": "qwen3_moe", "vocab_size": 300, "eos_token_id": 7}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read().ends == read(top_k=1).ends == {7, END_ID}
    assert read(eos_token_id=[0, 5, 9999]).ends == {0, 5, END_ID}
    assert read(eos_token_id=0).ends == {0, END_ID}


def test_a_whole_number_may_be_written_with_or_without_a_point(read, tmp_path):
    config = {"model_type": "qwen3_moe", "vocab_size": 300, "eos_token_id": 7.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read().ends == {7, END_ID}
    defaults = read(eos_token_id=[5.0], bad_words_ids=[[2.0]], repetition_penalty=2, top_k=3.0)
    assert defaults.ends == {5, END_ID} and defaults.sampling.logit_bias == {2: -math.inf}
    for_generate = configs.generation_config(Checkpoint(tmp_path, None))
    assert (
        transformers.RepetitionPenaltyLogitsProcessor(for_generate.repetition_penalty).penalty == 2
    )
    assert transformers.TopKLogitsWarper(for_generate.top_k).top_k == 3


def test_do_sample_decides_the_default_temperature(read):
    assert read().sampling == Sampling(temperature=1)
    for samples, temperature in (True, 0.7), (None, 0.7), (False, 0):
        defaults = read(do_sample=samples, temperature=0.7, top_k=20.0, presence_penalty=1)
        assert defaults.sampling == Sampling(temperature=temperature, top_k=20, presence_penalty=1)
        assert defaults.greedy == Sampling(presence_penalty=1)


def test_bans_biases_and_least_lengths(read):
    defaults = read(
        suppress_tokens=[1, 9999],
        bad_words_ids=[[2], [END_ID]],
        sequence_bias=[[[3], -1.5], [[1], 9.0]],
        min_length=10,
    )
    assert defaults.sampling.logit_bias == {1: -math.inf, 2: -math.inf, 3: -1.5}
    assert (defaults.min_tokens(4), defaults.min_tokens(40)) == (6, 0)
    assert read(min_length=10, min_new_tokens=2).min_tokens(4) == 2


@pytest.mark.parametrize(
    ("name", "value", "processor", "more"),
    [
        *(("no_repeat_ngram_size", size, "NoRepeatNGram", ()) for size in (1, 2, 4)),
        ("bad_words_ids", [[1, 0], [0, 0, 0], [2], [END_ID]], "NoBadWords", (END_ID,)),
        ("sequence_bias", [[[1], -1.0], [[2, 1], 3.0], [[1, 2, 1], -1.5]], "SequenceBias", ()),
        ("begin_suppress_tokens", [0, 1, 2], "SuppressTokensAtBegin", (3,)),
    ],
)
def test_rules_about_runs_of_tokens_choose_as_transformers_does(read, name, value, processor, more):
    request = Request(0, [0, 2, 1], 60, sampling=read(**{name: value}).greedy)
    sequence = Sequence(request, list(request.prompt))
    reference = getattr(transformers, f"{processor}LogitsProcessor")(value, *more)
    tokens, changed = sequence.tokens, 0
    for logits in torch.randn(60, 1, 300, generator=torch.Generator().manual_seed(0)):
        logits[0, :3] += 6  # so that runs repeat
        tokens.append(sample(logits, [Chunk(sequence, 0, len(tokens), {})])[0].item())
        assert tokens[-1] == reference(torch.tensor([tokens[:-1]]), logits).argmax()
        changed += tokens[-1] != logits.argmax()
    assert changed


@pytest.mark.parametrize(
    "fields",
    [
        GenerationConfig._get_default_generation_params() | {"do_sample": True, "top_k": 0},
        {"use_cache": False, "cache_implementation": "gone", "compile_config": {"mode": "a"}},
        {"num_return_sequences": 4, "max_new_tokens": 0, "early_stopping": "yes"},
        {"pad_token_id": "<pad>", "top_k": -1, "stop_strings": None, "chat_format": "chatml"},
    ],
)
def test_what_changes_no_answer_is_passed_over_in_silence(read, fields):
    plain = read()
    with warnings.catch_warnings(action="error"):
        assert read(**fields) == plain


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", each) for each in ("0.01", -1, math.nan, True, [1])),
        *(("top_p", 1.5), ("top_k", 2.5), ("top_k", math.inf), ("repetition_penalty", 0)),
        *(("do_sample", "false"), ("stop_strings", [1]), ("suppress_tokens", ["a"])),
        *(("guidance_scale", 3), ("bad_words_ids", [1, 2]), ("sequence_bias", [[1, 2]])),
    ],
)
def test_what_cannot_work_is_refused_by_name(read, name, value):
    with pytest.raises(CheckpointError, match=f"generation_config.json.* {name}"):
        read(**{name: value})


def test_another_way_to_search_is_not_dropped_in_silence(read):
    with pytest.warns(match="generation_config.json sets num_beams, typical_p"):
        read(num_beams=4, typical_p=0.5)
