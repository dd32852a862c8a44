"""The same experts under every spelling, and models that mix formats, whatever skip lists say."""

import warnings
from functools import partial

import pytest
import torch
from transformers.core_model_loading import Transpose, WeightConverter

import moefuse
from moefuse.checkpoints.experts import ExpertsShape
from moefuse.hf import internals
from tests.support import stored_formats as stored
from tests.support.models import relative_error, save_random_model
from tests.support.stored_experts import (
    COUNT,
    IDS,
    INT4,
    MIXTURES,
    SPELLINGS,
    quantize_model,
    random_stacks,
    read_experts,
    stack_of,
    where,
)
from tests.support.stored_formats import FP8, GPTQ, MODELOPT, compressed, named


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("hidden", [32, 64, 96], ids=["square-down", "square-gate-up", "oblong"])
def test_each_spelling_gives_the_same_experts(tmp_path, spelling, hidden):
    stacks, shape = random_stacks(hidden, 32), ExpertsShape(COUNT, hidden, 32)
    found, _ = read_experts(tmp_path, SPELLINGS[spelling](*stacks), None, shape)
    torch.testing.assert_close(found, [stack[1:] for stack in stacks], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spelling", "message"),
    [("w1", r"experts\.3\.w1\.weight is missing"), ("w13", "w13_weight must hold 4 experts")],
)
def test_a_missing_expert_is_named(tmp_path, spelling, message):
    tensors = SPELLINGS[spelling](*random_stacks(64, 32))
    tensors = {name: it[:3] if it.ndim == 3 else it for name, it in tensors.items()}
    tensors = {name: it for name, it in tensors.items() if ".3." not in name}
    with pytest.raises(moefuse.CheckpointError, match=message):
        read_experts(tmp_path, tensors, None, ExpertsShape(COUNT, 64, 32))


@pytest.mark.parametrize("packed", [False, True], ids=["floats", "mxfp4"])
def test_gpt_oss_interleaves_gate_and_up_even_where_down_is_square(tmp_path, packed):
    write = partial(stored.mxfp4, names=("blocks", "scales")) if packed else stored.floats
    (first, gate_up), (second, down) = stack_of(write, 128, 64), stack_of(write, 64, 64)
    biases = {"gate_up_proj": torch.randn(COUNT, 128), "down_proj": torch.randn(COUNT, 64)}
    tensors = {f"experts.{name}_bias": bias for name, bias in biases.items()}
    for name, parts in zip(biases, (first, second), strict=True):
        name = f"experts.{name}"
        tensors |= named(name, parts, "_") if packed else {name: parts["weight"].mT}
    shape = ExpertsShape(COUNT, 64, 64, has_bias=True, interleaved=True, transposed=True)
    found = read_experts(tmp_path, tensors, {"quant_method": "mxfp4"}, shape)
    inner, outer = biases.values()
    expected = (
        [gate_up[1:, 0::2], gate_up[1:, 1::2], down[1:]],
        [inner[:, 0::2], inner[:, 1::2], outer],
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_blocks(tmp_path, transposed):
    (first, gate_up), (second, down) = (stack_of(stored.fp8, rows, 256) for rows in (512, 256))
    tensors = {}
    for name, parts in ("experts.gate_up_proj", first), ("experts.down_proj", second):
        tensors |= {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}
    tensors = {name: it.mT if transposed else it for name, it in tensors.items()}
    found, _ = read_experts(tmp_path, tensors, FP8, ExpertsShape(COUNT, 256, 256))
    torch.testing.assert_close(found, [*gate_up[1:].chunk(2, 1), down[1:]], rtol=0, atol=0)


def test_stacked_fp8_blocks_that_may_or_may_not_span_gate_and_up_are_refused(tmp_path):
    tensors = named("experts.w13", stack_of(stored.fp8, 192, 128)[0], "_")
    tensors |= named("experts.w2", stack_of(stored.fp8, 128, 96)[0], "_")
    with pytest.raises(moefuse.CheckpointError, match="w13_weight_scale_inv does not show"):
        read_experts(tmp_path, tensors, FP8, ExpertsShape(COUNT, 128, 96))


def test_a_stack_keeps_a_global_scale_for_gate_and_one_for_up(tmp_path):
    (gate, gate_values), (up, up_values), (down, down_values) = (
        stack_of(partial(stored.nvfp4, factor=factor, modelopt=True), 32, 32)
        for factor in (0.001, 0.01, 0.1)
    )
    both = {part: torch.cat([gate[part], up[part]], 1) for part in ("weight", "weight_scale")}
    both["weight_scale_2"] = torch.stack([gate["weight_scale_2"], up["weight_scale_2"]], 1)
    tensors = named("experts.w13", both, "_") | named("experts.w2", down, "_")
    found, _ = read_experts(tmp_path, tensors, MODELOPT, ExpertsShape(COUNT, 32, 32))
    torch.testing.assert_close(found, [gate_values[1:], up_values[1:], down_values[1:]])


@pytest.mark.parametrize(("family", "scheme", "writers", "held"), MIXTURES.values(), ids=MIXTURES)
def test_the_tensors_decide_each_format(tmp_path, cpu_kernels, family, scheme, writers, held):
    logits = quantize_model(tmp_path, family, scheme, writers)
    model = moefuse.load(tmp_path, device="cpu", activation_dtype="float")
    assert relative_error(model(IDS).logits, logits) < 1e-4
    assert all(format in repr(model) for format in held)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "scheme", "writers", "held"), MIXTURES.values(), ids=MIXTURES)
def test_mixtures_on_a_gpu(tmp_path, family, scheme, writers, held):
    logits = quantize_model(tmp_path, family, scheme, writers)
    ours = moefuse.load(tmp_path, device="cuda", dtype="bfloat16")(IDS.cuda()).logits.float().cpu()
    # These inputs were not picked away from ties between experts, so a few tokens may differ.
    assert ((ours - logits).norm(dim=-1) / logits.norm(dim=-1)).median() < 0.03


@pytest.mark.parametrize(
    "rename",
    ["language_model.{}".format, lambda name: name.replace("model.", "model.language_model.")],
    ids=["outside", "inside"],
)
def test_a_language_model_prefix_is_dropped(tmp_path, cpu_kernels, rename):
    logits = quantize_model(tmp_path, "mixtral", GPTQ, where(("experts.", stored.gptq)), rename)
    model = moefuse.load(tmp_path, device="cpu", activation_dtype="float")
    assert relative_error(model(IDS).logits, logits) < 1e-4


def test_quantized_activations_are_mentioned_once(tmp_path, cpu_kernels):
    def with_input_scale(rows, columns):
        parts, values = stored.fp8(rows, columns)
        return parts | {"input_scale": torch.tensor(0.01)}, values

    logits = quantize_model(tmp_path, "qwen3_moe", FP8, where(("_proj", with_input_scale)))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        model = moefuse.load(tmp_path, device="cpu")
        assert relative_error(model(IDS).logits, logits) < 1e-4
    assert sum("asks for quantized activations" in str(each.message) for each in said) == 1


def test_a_quantized_embedding_is_expanded_with_a_warning(tmp_path, cpu_kernels):
    logits = quantize_model(tmp_path, "llama", compressed(INT4), where(("embed", stored.packed)))
    with pytest.warns(UserWarning, match="embed_tokens is quantized"):
        model = moefuse.load(tmp_path, device="cpu")
    assert relative_error(model(IDS).logits, logits) < 1e-4


def test_a_tensor_that_transformers_would_rearrange_is_refused(tmp_path, monkeypatch):
    save_random_model(tmp_path, "llama")
    turned = WeightConverter("q_proj.weight", "q_proj.weight", operations=[Transpose()])
    monkeypatch.setattr(internals, "get_model_conversion_mapping", lambda model: [turned])
    with pytest.raises(moefuse.CheckpointError, match=r"q_proj\.weight is stored in a form"):
        moefuse.load(tmp_path)
