"""The walker, the reference decoder, and the check that stands between a runner and its users."""

import dataclasses

import pytest
import torch
from torch import nn

import moefuse
from moefuse.backends.decoder import Sparse
from moefuse.backends.reference.decoder import decode
from moefuse.hf import planning
from moefuse.models import walker
from moefuse.runtime.engine import Engine
from moefuse.runtime.sizing import for_one
from moefuse.spec import Shard, Unsupported
from tests.support.cases import worst_row_error
from tests.support.engines import FUSED, answer, mixed_requests
from tests.support.models import save_random_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def load(folder, family, options=None, **changes):
    stock = save_random_model(folder, family, **changes).requires_grad_(False)
    return moefuse.load(folder, device="cpu", **options or {}), stock


@pytest.mark.parametrize("family", FUSED)
def test_the_reference_decoder_is_the_stock_model(tmp_path, family):
    (model, stock), ids = load(tmp_path, family), torch.randint(96, (40,))
    expected, embeddings = stock(ids[None]).logits[0], stock.model.embed_tokens(ids[None])
    # A delta net magnifies rounding: its input's last bit can move a token's logits by 1e-4.
    nudged = embeddings * (1 + torch.finfo().eps * torch.randn_like(embeddings))
    rounding = worst_row_error(stock(inputs_embeds=nudged).logits[0], expected)
    assert worst_row_error(decode(*walker.walk(model), ids), expected) < max(1e-5, 3 * rounding)


# Between them, these have every part that a layer can have.
EVERY_PART = "granitemoe", "gpt_oss", "deepseek_v3", "qwen3_next", "minimax_m2", "gemma4_text"


@pytest.mark.parametrize("step", ["native", "Triton"])
@pytest.mark.parametrize("family", EVERY_PART)
def test_a_fused_step_is_the_reference_decoder(tmp_path, family, step):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1 + (family == "deepseek_v3")}
    model, _ = load(tmp_path, family, linear_num_key_heads=1, linear_num_value_heads=2, **heads)
    if step == "native":
        runner = planning.fused_runner(model)
    elif torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off beside a GPU")
    else:
        gpu = pytest.importorskip("moefuse.runtime.runners.gpu", exc_type=ImportError)
        runner = gpu.GpuRunner(*walker.walk(model), model.dtype, True, Shard())
    _, request = mixed_requests([1, 7], 2)
    (tokens,) = answer(Engine(runner, for_one(runner.layout, 16, 4, False), Shard()), [request])
    ids = torch.tensor([*request.prompt, *(token.id for token in tokens)])
    expected = decode(*walker.walk(model), ids[:-1]).log_softmax(1).gather(1, ids[1:, None])[:, 0]
    scores = [*tokens[0].prompt_scores, *(token.score for token in tokens)]
    assert (torch.tensor([score.logprob for score in scores]) - expected).abs().max() < 1e-4


PARTS = {
    "a router's scale": ("mlp.router", "scale", nn.Parameter(torch.ones(4))),
    "an indexer": ("self_attn", "indexer", nn.Linear(128, 4)),
    "a norm's bias": ("input_layernorm", "bias", nn.Parameter(torch.ones(128))),
    "a further norm": ("", "post_mlp_norm", nn.RMSNorm(128)),
}


@pytest.mark.parametrize("part", PARTS)
def test_the_walker_refuses_what_it_does_not_know(tmp_path, part):
    (model, _), (holder, name, value) = load(tmp_path, "qwen2_moe"), PARTS[part]
    setattr(model.model.layers[1].get_submodule(holder), name, value)
    with pytest.raises(Unsupported, match=f"lacks: {name}"):
        walker.walk(model)


def drop_router_bias(model, monkeypatch):
    for layer in model.model.layers:
        layer.mlp.router.bias = nn.Parameter(torch.randn(64))
    monkeypatch.setattr(
        walker, "Sparse", lambda router, bias, *a, **b: Sparse(router, None, *a, **b)
    )


def with_spec(**changes):
    def change(model, monkeypatch):
        spec, walk = walker.walk(model)[0], walker.walk

        def wrong(model):
            own, weights = walk(model)
            return dataclasses.replace(own, **changes), weights

        assert dataclasses.replace(spec, **changes) != spec
        monkeypatch.setattr(walker, "walk", wrong)

    return change


def misplace_single_tokens(model, monkeypatch):
    from moefuse.backends.cpu.decoder import NativeDecoder

    step = NativeDecoder.step

    def shifted(decoder, embeddings, positions, *others):
        return step(decoder, embeddings, positions + 3 * (len(positions) == 1), *others)

    monkeypatch.setattr(NativeDecoder, "step", shifted)


MANY = {"num_experts": 64, "num_experts_per_tok": 8, "mlp_only_layers": []}


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (drop_router_bias, "layer 0"),
        (misplace_single_tokens, "layer 0"),
        (with_spec(residual_scale=0.9), "layer 0"),
        (with_spec(logit_divisor=1.1), "head"),
    ],
)
def test_the_check_finds_a_fault_anywhere_in_a_layer(tmp_path, monkeypatch, fault, place):
    model, _ = load(tmp_path, "qwen3_moe", **MANY)
    fault(model, monkeypatch)
    with pytest.raises(Unsupported, match=f"{place} differs"):
        planning.fused_runner(model)


@pytest.mark.filterwarnings("error")
def test_near_ties_in_a_deep_random_model_are_no_fault(tmp_path):
    sizes = {"n_routed_experts": 64, "num_experts_per_tok": 8, "num_hidden_layers": 12}
    model, _ = load(tmp_path, "glm4_moe_lite", {"dtype": "bfloat16", "quantize": "int4"}, **sizes)
    assert "native" in planning.pick_runner(model, batches=True).description
