"""Fused families on a GPU after 4096 tokens: their real attention, two layers and few experts."""

import pytest
import torch

import moefuse
from moefuse.hf import planning
from moefuse.runtime.requests import Limits
from tests.support.engines import answer, requests_of
from tests.support.models import save_random_model

pytestmark = pytest.mark.gpu

PROMPT, ANSWER = 4096, 64


def heads(hidden, queries, keys, **others):
    sizes = {"hidden_size": hidden, "num_attention_heads": queries, "num_key_value_heads": keys}
    return sizes | {"max_position_embeddings": 8192} | others


_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
WIDTHS = {
    "qwen3_moe": heads(2048, 32, 4, head_dim=128),
    "qwen3_5_moe_text": heads(2048, 16, 2, head_dim=256)
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32},
    "gpt_oss": heads(2880, 64, 8, head_dim=64, sliding_window=128),
    "glm4_moe_lite": heads(2048, 20, 20, q_lora_rank=768, qk_nope_head_dim=192, v_head_dim=256)
    | _LATENT,
    "deepseek_v2": heads(2048, 16, 16, qk_nope_head_dim=128, v_head_dim=128) | _LATENT,
    "glm4_moe": heads(4096, 96, 8, head_dim=128, attention_bias=True),
    "gemma4_text": heads(2816, 16, 8, head_dim=256, global_head_dim=512, sliding_window=1024)
    | {"num_global_key_value_heads": 2},
}


@pytest.mark.parametrize("family", WIDTHS)
def test_within_twice_the_error_of_stock_bfloat16(tmp_path, family):
    stock = save_random_model(tmp_path, family, **WIDTHS[family]).requires_grad_(False).cuda()
    limits = Limits(PROMPT + ANSWER, 1, 1500, kv_cache_memory_bytes=1 << 30)
    engine = planning.serving_engine(moefuse.load(tmp_path, dtype="bfloat16"), limits)
    assert "fused" in engine.description
    (request,) = requests_of([PROMPT], ANSWER, scores_prompt=True)
    (tokens,) = answer(engine, [request])
    scores = [*tokens[0].prompt_scores, *(token.score for token in tokens)]
    ids = torch.tensor([*request.prompt, *(token.id for token in tokens)], device="cuda")

    def logprobs(model):
        logits = model(ids[None, :-1], use_cache=False).logits[0].float()
        return logits.log_softmax(1).gather(1, ids[1:, None])[:, 0].cpu()

    exact = logprobs(stock)
    narrow = type(stock).from_pretrained(
        tmp_path, dtype=torch.bfloat16, experts_implementation="eager", use_kernels=False
    )
    allowed = 2 * (logprobs(narrow.requires_grad_(False).cuda()) - exact).abs()
    errors = (torch.tensor([score.logprob for score in scores]) - exact).abs()
    # Quantiles, since in either model a rounding tie between two experts moves the odd token.
    for part in slice(PROMPT - 1), slice(PROMPT - 1, None):
        for share in 0.5, 0.8:
            assert errors[part].quantile(share) <= allowed[part].quantile(share)
