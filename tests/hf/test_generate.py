"""`model.generate` and `pipeline` through the engine, against stock transformers."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
from transformers import pipeline

import moefuse
from moefuse.hf import generate as engine_loop
from moefuse.hf import planning
from moefuse.runtime import sizing
from tests.support.cases import ON_GPU, gpu_if_any
from tests.support.models import save_random_model
from tests.support.tokenizers import byte_tokenizer

pytestmark = gpu_if_any

TOKENIZER = byte_tokenizer()
IDS = torch.randint(3, 96, (3, 11), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[0] * 7 + [1] * 4, [1] * 11, [0] + [1] * 10])


@pytest.fixture(scope="module", params=["qwen2_moe", "qwen3_next"])
def pair(request, tmp_path_factory):
    """On a GPU the stock layers stand in for stock transformers, so that both round alike."""
    torch.manual_seed(4)  # no two likeliest tokens then come within float16's rounding
    folder, sizes = tmp_path_factory.mktemp("model"), {"num_experts_per_tok": 4}
    stock = save_random_model(folder, request.param, vocab_size=len(TOKENIZER), **sizes)
    if ON_GPU:
        stock = moefuse.load(folder, dtype="float16")
        stock.__class__ = stock._stock_class
    return moefuse.load(folder, dtype=stock.dtype), stock


@contextlib.contextmanager
def through_the_engine(times=1):
    with mock.patch.object(engine_loop, "run", wraps=engine_loop.run) as run:
        yield
    assert run.call_count == times


def generate(model, mask=MASK, **options):
    options = {"max_new_tokens": 8, "attention_mask": mask.to(model.device)} | options
    return model.generate(IDS.to(model.device), **options)


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


def stop_second_row(ids, scores, **options):
    return (torch.arange(3, device=ids.device) == 1) & (ids.shape[1] >= 14)


ENDS = list(range(10, 90))
ORDINARY = [
    {},
    {"eos_token_id": ENDS, "pad_token_id": 1},
    {"eos_token_id": [*range(10, 250), 500], "min_new_tokens": 3},
    {"eos_token_id": list(range(10, 250)), "min_length": 14},
    {"repetition_penalty": 1.5, "suppress_tokens": ENDS, "mask": torch.ones_like(MASK)},
    {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    {"tokenizer": TOKENIZER, "stop_strings": list("abcdefghijklmnopqrstuvwxyz")},
    {"stopping_criteria": [stop_second_row]},
    {"stopping_criteria": [stop_second_row], "eos_token_id": None},
    {"max_new_tokens": 1, "use_cache": False},
]


@pytest.mark.parametrize("options", ORDINARY, ids=lambda options: " ".join(options))
def test_an_ordinary_call_gives_transformers_tokens_and_stream(pair, options):
    streams = Recorder(), Recorder()
    with through_the_engine():
        ours, stock = (
            generate(m, streamer=s, **options) for m, s in zip(pair, streams, strict=True)
        )
    assert ours.tolist() == stock.tolist() and ours.device == stock.device
    assert streams[0].calls == streams[1].calls


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"no_repeat_ngram_size": 2},
        {"logits_processor": [lambda ids, scores: -scores]},
        {"mask": MASK.flip(1)},
        {"position_ids": 2 * torch.arange(11).expand(3, -1).to("cuda" if ON_GPU else "cpu")},
        {"return_dict_in_generate": True},
    ],
    ids=lambda options: " ".join(options),
)
def test_any_other_call_goes_through_transformers_and_says_so(pair, options, caplog):
    planning.report_once.cache_clear()
    with through_the_engine(0):
        ours, stock = (generate(model, **options) for model in pair)
    assert torch.equal(*(getattr(each, "sequences", each) for each in (ours, stock)))
    assert "slower, because" in caplog.text or planning.has_native_step(pair[0])


def test_a_seed_fixes_the_draws_and_rows_differ(pair):
    def draw(seed):
        torch.manual_seed(seed)
        return generate(pair[0], do_sample=True, top_p=0.9, num_return_sequences=2).tolist()

    with through_the_engine(3):
        first = draw(0)
        assert first == draw(0) != draw(1) and first[0] != first[1]


def test_a_pipeline(pair):
    options = {"max_new_tokens": 6, "do_sample": False}
    chats = [pipeline("text-generation", model=each, tokenizer=TOKENIZER) for each in pair]
    with through_the_engine():
        ours, stock = (chat([{"role": "user", "content": "Why?"}], **options) for chat in chats)
    assert ours == stock


def test_a_call_that_fails_or_nests_leaves_the_next_one_right(pair):
    model, expected, inner = pair[0], generate(pair[1]), []

    class Meddler(Recorder):
        def put(self, value):
            if value.ndim == 1:
                thread = threading.Thread(target=lambda: inner.append(generate(model)))
                thread.start()
                thread.join()
                raise KeyboardInterrupt

    threads = torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        generate(model, streamer=Meddler())
    assert torch.get_num_threads() == threads
    assert all(torch.equal(each, expected) for each in (*inner, generate(model), generate(model)))


def test_changes_to_the_model_take_effect(pair):
    before, seen = generate(pair[0]), []
    with pair[0].model.layers[0].register_forward_hook(lambda *call: seen.append(1)):
        generate(pair[0])
    assert len(seen) == 8
    try:
        for model in pair:
            model.model.layers[0].input_layernorm.weight.data = -model.model.layers[
                0
            ].input_layernorm.weight.data
        with through_the_engine():
            after = generate(pair[0])
        assert torch.equal(after, generate(pair[1])) and not torch.equal(after, before)
    finally:
        for model in pair:
            model.model.layers[0].input_layernorm.weight.data.neg_()


def test_logits_that_are_not_finite_raise(tmp_path):
    save_random_model(tmp_path, "llama")
    model = moefuse.load(tmp_path)
    generate(model)
    model.get_input_embeddings().weight[IDS[0, -1]] = torch.nan
    with pytest.raises(ValueError, match="logits are not finite"):
        generate(model)


def test_a_cache_that_could_not_be_made_is_not_used_again(pair):
    model, expected = pair[0], generate(pair[1])
    generate(model)
    ((runner, _),) = model._fast_paths.engines.of(model)._idle[-1:]
    allocate = runner.allocate

    def cut_short(sizes):
        allocate(sizing.for_one(runner.layout, 1, 1, False))
        if sizes.max_model_len > 1:
            raise MemoryError

    with mock.patch.object(runner, "allocate", cut_short), pytest.raises(MemoryError):
        generate(model, max_new_tokens=3000)
    assert torch.equal(generate(model), expected)
