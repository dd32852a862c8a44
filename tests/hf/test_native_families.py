"""Every fused family through `generate` and the engine on a CPU, against stock transformers."""

import pytest
import torch

import moefuse
from moefuse import formats
from moefuse.backends.reference.decoder import decode
from moefuse.hf import planning
from moefuse.models import walker
from moefuse.runtime.requests import Limits
from tests.support.cases import ACT_ORDER, FP8, INT4, NVFP4, random_weight
from tests.support.engines import FUSED, answer, assert_as_stock, mixed_requests
from tests.support.models import save_random_model
from tests.support.native import native_only

pytestmark = pytest.mark.usefixtures("cpu_kernels")


@pytest.fixture(scope="module", params=FUSED)
def saved(request, tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp(request.param)
    stock = save_random_model(folder, request.param).requires_grad_(False)
    ids, mask = torch.randint(3, 96, (3, 40)), torch.ones(3, 40, dtype=torch.int64)
    mask[0, :37] = mask[2, :1] = 0
    call = {"inputs": ids, "attention_mask": mask, "max_new_tokens": 8, "eos_token_id": None}
    return folder, stock, call, stock.generate(**call)


def test_a_padded_batch_past_the_window(saved, cpu_target):
    folder, stock, call, expected = saved
    model = moefuse.load(folder, device="cpu")
    with native_only(model):
        assert torch.equal(model.generate(**call), expected)
        engine, requests = (
            planning.serving_engine(model, Limits(200, 2, 150)),
            mixed_requests([3, 170], 2),
        )
        answers = answer(engine, requests)
    assert "native" in engine.description
    assert_as_stock(stock, requests, answers)


LONG = {
    # So many heads that the context is expanded in several blocks.
    "deepseek_v3": {"num_attention_heads": 32, "num_key_value_heads": 32, "v_head_dim": 224},
    "qwen3_5_moe_text": {"linear_key_head_dim": 48, "linear_value_head_dim": 112},
    "gpt_oss": {"sliding_window": 100},
}


@pytest.mark.parametrize("family", LONG)
def test_a_step_of_several_passes(tmp_path, family):
    stock = save_random_model(tmp_path, family, max_position_embeddings=2048, **LONG[family])
    engine = planning.serving_engine(moefuse.load(tmp_path, device="cpu"), Limits(1300, 3, 1300))
    requests = mixed_requests([5, 1100, 130], 2)
    assert_as_stock(stock.requires_grad_(False), requests, answer(engine, requests))


@pytest.mark.parametrize("kind", [INT4, ACT_ORDER, FP8, NVFP4], ids=str)
def test_absorbing_a_quantized_expansion_changes_no_value(tmp_path, kind):
    save_random_model(tmp_path, "deepseek_v3", kv_lora_rank=256)
    model = moefuse.load(tmp_path, device="cpu")
    for layer in model.model.layers:
        weight, _ = random_weight(kind, (layer.self_attn.kv_b_proj.out_features, 256), "cpu")
        assert formats.dequantize(weight).std() > 0.01
        layer.self_attn.kv_b_proj = moefuse.Linear.from_quantized(weight, activation_dtype="float")
    engine, requests = (
        planning.serving_engine(model, Limits(200, 2, 150)),
        mixed_requests([3, 170], 3),
    )
    assert "native" in engine.description

    def reference(ids, use_cache):
        return type("Output", (), {"logits": decode(*walker.walk(model), ids[0])[None]})

    assert_as_stock(reference, requests, answer(engine, requests))


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_forward_says_that_it_keeps_the_stock_cache(tmp_path, family, caplog):
    planning.report_once.cache_clear()
    stock, ids = save_random_model(tmp_path, family), torch.randint(96, (2, 9))
    torch.testing.assert_close(
        moefuse.load(tmp_path, device="cpu")(ids).logits, stock(ids).logits, atol=1e-4, rtol=0
    )
    assert "keep transformers' cache" in caplog.text
