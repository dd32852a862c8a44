"""A model on two ranks with CUDA. On a machine with one GPU, they share it."""

import os

import pytest
import torch

import moefuse
from moefuse.hf.planning import lone_engine
from moefuse.runtime.completion import complete
from moefuse.runtime.requests import Request
from tests.support.checkpoint_files import FIXTURES, expected
from tests.support.models import relative_error
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu
# One for the fused decode step and one for the stock layers, both with shared experts.
FOLDERS = FIXTURES / "gptq_qwen2_moe_4b", FIXTURES / "ct_deepseek_v3_w4a16_g32"


def answers(backend):
    rank, device = int(os.environ["RANK"]), "cuda"
    if torch.cuda.device_count() < 2:
        # NCCL refuses two ranks on one GPU, unless it takes them for different machines.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        device = "cuda:0"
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
