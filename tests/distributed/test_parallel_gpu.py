"""A model on two ranks with CUDA. On a machine with one GPU, they share it."""

import os

import pytest
import torch

import moefuse
from moefuse.hf.planning import lone_engine, serving_engine
from moefuse.runtime.completion import complete
from moefuse.runtime.loop import EngineLoop
from moefuse.runtime.requests import Request
from tests.support import engines
from tests.support.checkpoint_files import FIXTURES, expected
from tests.support.models import relative_error, save_random_model
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu
FOLDERS = FIXTURES / "gptq_qwen2_moe_4b", FIXTURES / "ct_deepseek_v3_w4a16_g32"


def own_device():
    if torch.cuda.device_count() > 1:
        return "cuda"
    # NCCL refuses two ranks on one GPU, unless it takes them for different machines.
    host = f"rank-{os.environ['RANK']}"
    os.environ.update(NCCL_HOSTID=host, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    return "cuda:0"


def answers(backend):
    rank, device = int(os.environ["RANK"]), own_device()
    if backend == "gloo":
        address = f"file://{os.environ['_MOEFUSE_RENDEZVOUS']}/own"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
    results = []
    for folder, by_expert in zip(FOLDERS * 2, (False, False, True, True), strict=True):
        options = {"tensor_parallel_size": 2, "expert_parallel": by_expert}
        model = moefuse.load(folder, device=device, dtype="bfloat16", **options)
        ids = expected(folder)[0].to(model.device)
        engine, prompt = lone_engine(model, 24, 24), ids[0, :8].tolist()
        answer = complete(engine, Request(0, prompt, 16)).ids
        whole = model(ids.new_tensor([prompt + answer[:-1]])).logits[0, 7:].float().cpu()
        results.append((model(ids).logits.cpu(), engine.description, answer, whole))
    return results


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_logits_and_generation(backend):
    first, second = run_ranks(2, answers, backend)
    for folder, ours, theirs in zip(FOLDERS * 2, first, second, strict=True):
        logits, description, answer, whole = ours
        assert torch.equal(logits, theirs[0]) and answer == theirs[2]
        assert relative_error(logits, expected(folder)[1]) < 0.03
        assert ("CUDA graph" in description) == (backend == "nccl")
        # Away from the stored inputs, a near tie between two experts may fall either way.
        shortfall = whole.amax(1) - whole[range(16), answer]
        assert (shortfall < 0.1 * whole.std()).sum() >= 14


FAMILIES = "gpt_oss", "glm4_moe_lite", "qwen3_5_moe_text", "gemma4_text"


def family_answers(parent, requests):
    options = {"device": own_device(), "dtype": "float16", "tensor_parallel_size": 2}
    results = []
    for family in FAMILIES:
        engine = serving_engine(moefuse.load(parent / family, **options), engines.SMALL)
        assert "fused" in engine.description and "CUDA graph" in engine.description
        results.append(
            EngineLoop(engine).run() if engine.shard.rank else engines.answer(engine, requests)
        )
    return results


def test_each_kind_of_layer_is_fused_on_two_ranks(tmp_path):
    stocks = [save_random_model(tmp_path / family, family) for family in FAMILIES]
    requests = engines.mixed_requests([90, 30, 1], 8)
    results, _ = run_ranks(2, family_answers, tmp_path, requests)
    for stock, tokens in zip(stocks, results, strict=True):
        engines.assert_as_stock(stock.requires_grad_(False), requests, tokens)
