"""What the native step cannot answer goes to the stock layers, and says so."""

import copy
import weakref

import pytest
import torch
from torch import nn

import moefuse
from moefuse.hf.planning import report_once
from moefuse.models import decoders
from tests.support.cases import worst_row_error
from tests.support.native import cache_of, load_pair, native_only, with_cache

EXACT = 2e-5
IDS = torch.arange(3, 23).view(2, 10)


@pytest.fixture(autouse=True)
def _forget_reports():
    report_once.cache_clear()


@pytest.fixture
def pair(tmp_path):
    model, stock = load_pair(tmp_path, "qwen2_moe")
    with native_only(model):
        model(IDS)
    return model, stock


@pytest.mark.parametrize("name", ["hidden_states", "router_logits"])
def test_recorded_outputs(pair, name, caplog):
    model, stock = pair
    outputs = [each(IDS, **{f"output_{name}": True})[name] for each in (model, model, stock)]
    for ours, expected in zip(*outputs[1:], strict=True):
        assert worst_row_error(ours, expected) < EXACT
    assert caplog.text.count(f"because output_{name} is set") == 1
    with native_only(model):
        model(IDS)


def test_a_cache_passes_between_the_step_and_the_stock_layers(pair):
    model, stock = pair
    output = model(IDS[:, :4], use_cache=True)
    cache, pieces = with_cache(model, cache_of(model, output)), [output.logits]
    for turn, token in enumerate(IDS[:, 4:].split(1, 1)):
        pieces.append(model(token, output_hidden_states=turn % 3 == 1, **cache).logits)
    expected = stock(IDS, use_cache=True)
    assert worst_row_error(torch.cat(pieces, 1), expected.logits) < EXACT
    caches = cache_of(model, output), cache_of(stock, expected)
    for ours, theirs in zip(*(each.layers for each in caches), strict=True):
        assert worst_row_error(ours.keys, theirs.keys) < EXACT
        assert worst_row_error(ours.values, theirs.values) < EXACT


def test_a_copied_cache_goes_its_own_way(pair):
    model, stock = pair
    cache = cache_of(model, model(IDS[:, :8], use_cache=True))
    twin = copy.deepcopy(cache)
    with native_only(model):
        model(IDS[:, 8:9], **with_cache(model, cache))
        model(IDS[:, :1], **with_cache(model, twin))
        logits = model(IDS[:, 9:], **with_cache(model, cache)).logits
    assert worst_row_error(logits, stock(IDS).logits[:, 9:]) < EXACT
    assert (cache.get_seq_length(), twin.get_seq_length()) == (10, 9)


@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_a_sequence_outgrows_its_sliding_window(family, tmp_path, caplog):
    model, stock = load_pair(tmp_path, family, sliding_window=14, use_sliding_window=True)
    options = {"eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    with native_only(model):
        model.generate(IDS, max_new_tokens=4, **options)
    ours, expected = (each.generate(IDS, max_new_tokens=12, **options) for each in (model, stock))
    assert worst_row_error(torch.stack(ours.logits), torch.stack(expected.logits)) < EXACT
    assert "sliding window" in caplog.text


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"attention_mask": torch.zeros(2, 1, 10, 10)}, "attention_mask"),
        ({"position_ids": torch.arange(10)[None] % 6, "use_cache": False}, "several sequences"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_other_kinds_of_attention(pair, given, reason, caplog):
    model, stock = pair
    assert worst_row_error(model(IDS, **given).logits, stock(IDS, **given).logits) < EXACT
    assert reason in caplog.text


def test_a_static_cache(pair, caplog):
    options = {"max_new_tokens": 5, "cache_implementation": "static"}
    assert torch.equal(*(each.generate(IDS, **options) for each in pair))
    assert "StaticCache" in caplog.text


def add_hook(layer):
    layer.self_attn.o_proj.register_forward_hook(lambda module, inputs, output: 2 * output)


def replace_module(layer):
    layer.self_attn.v_proj = nn.Sequential(layer.self_attn.v_proj, nn.Tanh())


def replace_forward(layer):
    layer.mlp.forward = torch.tanh


def replace_parameter(layer):
    layer.input_layernorm.weight = nn.Parameter(torch.full((128,), 2.0), requires_grad=False)


def replace_data(layer):
    layer.input_layernorm.weight.data = torch.full((128,), 2.0)


def change_setting(layer):
    layer.self_attn.scaling = 0.01


def shorten_stack(layer):
    layer.self_attn.config.num_hidden_layers = 1


def edit_in_place(layer):
    layer.self_attn.q_proj.bias.mul_(-3)


@pytest.mark.parametrize(
    "change",
    [
        add_hook,
        replace_module,
        replace_forward,
        replace_parameter,
        replace_data,
        change_setting,
        shorten_stack,
        edit_in_place,
    ],
)
def test_a_change_to_the_model_takes_effect(pair, change):
    model, stock = pair
    before = model(IDS).logits
    for each in pair:
        change(each.model.layers[1])
    after = model(IDS).logits
    assert worst_row_error(after, stock(IDS).logits) < EXACT < worst_row_error(after, before)


def test_a_copy_has_its_own_step_and_a_deleted_model_is_freed(tmp_path):
    model, stock = load_pair(tmp_path, "mixtral")
    model(IDS)
    twin = copy.deepcopy(model)
    model.model.norm.weight.zero_()
    with native_only(twin):
        logits = twin(IDS).logits
    assert worst_row_error(logits, stock(IDS).logits) < EXACT
    head = weakref.ref(twin.lm_head._data)
    del twin
    assert head() is None


def test_a_hook_added_while_generating_takes_effect(pair):
    def generate(model):
        def add_later(ids, scores):
            if ids.shape[1] == IDS.shape[1] + 2:
                add_hook(model.model.layers[0])
            return scores

        options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
        return model.generate(IDS, max_new_tokens=5, logits_processor=[add_later], **options).logits

    assert worst_row_error(*(torch.stack(generate(each)) for each in pair)) < EXACT


def test_gradients_are_never_cut_silently(pair):
    embeddings = torch.randn(1, 3, 128, requires_grad=True)
    with pytest.raises(RuntimeError, match="moefuse"):
        pair[0](inputs_embeds=embeddings).logits.sum().backward()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"head_dim": 24}, "multiples of 16"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_a_model_that_the_step_cannot_run(changes, reason, tmp_path, caplog):
    model, stock = load_pair(tmp_path, "mixtral", **changes)
    assert worst_row_error(model(IDS).logits, stock(IDS).logits) < EXACT
    assert reason in caplog.text


def test_a_family_row_that_no_longer_matches_transformers(tmp_path, monkeypatch, caplog):
    _, stock = load_pair(tmp_path, "granitemoe")
    monkeypatch.setitem(decoders.DECODERS, "granitemoe", decoders.Decoder())
    model = moefuse.load(tmp_path, device="cpu")
    assert worst_row_error(model(IDS).logits, stock(IDS).logits) < EXACT
    assert "differs from transformers" in caplog.text
