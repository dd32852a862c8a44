"""The native step against stock transformers, on each family and instruction set."""

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from moefuse.hf import internals
from tests.support.cases import worst_row_error
from tests.support.models import relative_error
from tests.support.native import FAMILIES, OTHERS, cache_of, load_pair, native_only, with_cache
from tests.support.tokenizers import byte_tokenizer

EXACT = 2e-5


@pytest.mark.parametrize("family", FAMILIES + OTHERS)
def test_a_prompt_and_then_single_tokens(cpu_target, family, tmp_path):
    model, stock = load_pair(tmp_path, family)
    ids = torch.randint(96, (2, 150))
    expected = stock(ids).logits
    with native_only(model):
        output = model(ids[:, :70], use_cache=True)
        pieces, cache = [output.logits], with_cache(model, cache_of(model, output))
        for piece in ids[:, 70:].split([1, 2, 74, 1, 1, 1], 1):
            pieces.append(model(piece, **cache).logits)
    assert worst_row_error(torch.cat(pieces, 1), expected) < EXACT
    assert type(output) is type(stock(ids[:, :1]))


@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(4, 4, 16), (6, 2, 48), (7, 1, 80), (32, 1, 16), (2, 1, 256)]
)
def test_head_shapes(cpu_target, queries, keys, width, tmp_path):
    heads = {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": width}
    model, stock = load_pair(tmp_path, "qwen3_moe", attention_bias=True, hidden_size=80, **heads)
    ids = torch.randint(96, (1, 75))
    with native_only(model):
        output = model(ids[:, :-1], use_cache=True)
        last = model(ids[:, -1:], **with_cache(model, cache_of(model, output))).logits
    assert worst_row_error(torch.cat([output.logits, last], 1), stock(ids).logits) < EXACT


def test_a_prompt_of_several_chunks_and_a_cache_that_grows(tmp_path):
    rope = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 1e4}
    model, stock = load_pair(tmp_path, "mixtral", rope_parameters=rope)
    ids = torch.randint(96, (1, 2400))
    kept = torch.tensor([2298, 0, 1100, 0])
    with native_only(model):
        cache = with_cache(model, cache_of(model, model(ids[:, :100], use_cache=True)))
        middle = model(ids[:, 100:-1], logits_to_keep=kept, **cache).logits
        last = model(ids[:, -1:], **cache).logits
    expected = stock(ids).logits[:, [*(kept + 100), -1]]
    assert worst_row_error(torch.cat([middle, last], 1), expected) < EXACT


@pytest.mark.parametrize("tokens", [6, 90])
def test_padding_anywhere(cpu_target, tokens, tmp_path):
    model, stock = load_pair(tmp_path, "granitemoe")
    ids, mask = torch.randint(96, (4, tokens)), torch.ones(4, tokens, dtype=torch.int64)
    mask[0, : tokens // 2] = mask[1, -2:] = mask[2, 1::3] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with native_only(model):
        logits = model(ids, mask, positions).logits
    assert logits.isfinite().all()
    sees_something = mask.cumsum(1) > 0
    expected = stock(ids, mask, positions).logits
    assert worst_row_error(logits[sees_something], expected[sees_something]) < EXACT


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"dtype": "float16"}], ids=str
)
def test_narrow_types_lose_no_more_than_in_the_stock_layers(cpu_target, family, options, tmp_path):
    # With every expert chosen, no rounding can change the routing.
    model, stock = load_pair(tmp_path, family, options, num_experts_per_tok=4)
    ids = torch.randint(96, (4, 40))
    with native_only(model):
        output = model(ids[:, :20], use_cache=True)
        cache = with_cache(model, cache_of(model, output))
        pieces = [model(token, **cache).logits for token in ids[:, 20:].split(1, 1)]
    assert pieces[0].dtype == model.dtype
    expected, layered = stock(ids).logits, model(ids, output_hidden_states=True).logits
    error = relative_error(torch.cat([output.logits, *pieces], 1), expected)
    assert error < 1.1 * relative_error(layered, expected)


def test_embeddings_labels_and_tuples(tmp_path):
    model, stock = load_pair(tmp_path, "granitemoe")
    given = {"inputs_embeds": torch.randn(2, 9, 128), "labels": torch.randint(96, (2, 9))}
    with native_only(model):
        loss, logits = model(**given, use_cache=False, return_dict=False)
    expected = stock(**given)
    assert loss.item() == pytest.approx(expected.loss.item(), rel=EXACT)
    assert worst_row_error(logits, expected.logits) < EXACT


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "typical_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3},
        {"use_cache": False, "no_repeat_ngram_size": 2},
        {"prefill_chunk_size": 4, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "tokenizer": byte_tokenizer(), "stop_strings": ["a"]},
    ],
    ids=str,
)
def test_transformers_own_loop_on_a_padded_batch(options, tmp_path):
    model, stock = load_pair(tmp_path, "qwen2_moe")
    ids, mask = torch.randint(3, 96, (3, 11)), torch.ones(3, 11, dtype=torch.int64)
    mask[0, :7] = mask[2, :1] = 0

    def generate(model):
        torch.manual_seed(1)
        return model.generate(ids, attention_mask=mask, max_new_tokens=12, **options)

    with native_only(model):
        tokens = generate(model)
    assert torch.equal(tokens, generate(stock))


def test_guessed_tokens_are_cropped_from_the_cache(tmp_path):
    model, stock = load_pair(tmp_path, "mixtral")
    ids, options = torch.randint(3, 8, (1, 30)), {"max_new_tokens": 20, "eos_token_id": None}
    with native_only(model):
        tokens = model.generate(ids, prompt_lookup_num_tokens=3, **options)
    assert torch.equal(tokens, stock.generate(ids, **options))


def test_continuous_batching_runs_the_stock_layers(tmp_path):
    model, stock = load_pair(tmp_path, "qwen2_moe")
    if internals.cache_keyword(model) != "cache":
        pytest.importorskip("psutil", reason="older releases size a paged cache with it")
    # The longest prompt takes several batches, so prompts and single tokens share some.
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in (5, 300, 1, 40)]
    config = GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=64)
    results = model.generate_batch(prompts, config, batching, progress_bar=False)
    assert len(results) == len(prompts)
    for result in results.values():
        ids = torch.tensor([result.prompt_ids])
        expected = stock.generate(ids, max_new_tokens=8, eos_token_id=None)[0, ids.shape[1] :]
        assert result.generated_tokens == expected.tolist()
