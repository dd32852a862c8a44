"""Random weights must load the kernels as real ones do, or a timing on them means little."""

import pytest
import torch

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.loading import Options, load_checkpoint
from tests.support.models import ALL_FAMILIES, tiny_config

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def random_model(folder, family, **changes):
    tiny_config(family, **changes).save_pretrained(folder)
    options = Options(device="cpu", quantize="int4-g128")
    return load_checkpoint(Checkpoint(folder, None), options, random_weights=True)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_logits_are_finite_and_moderate(tmp_path, family):
    logits = random_model(tmp_path, family)(torch.arange(3, 35)[None]).logits
    assert 0.1 < logits.std() < 10


def test_tokens_spread_over_the_experts_of_a_deep_model(tmp_path):
    model = random_model(tmp_path, "qwen3_moe", num_hidden_layers=32, num_experts=16)
    *_, last = (module for module in model.modules() if isinstance(module, moefuse.FusedMoE))
    seen = []
    last.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[1]))
    model(torch.arange(96)[None])
    counts = seen[0].topk(2).indices.flatten().bincount(minlength=16)
    assert counts.max() < 3 * counts.float().mean()


def test_a_tied_head_does_not_repeat_its_input(tmp_path):
    ids = torch.arange(96)[None]
    answers = random_model(tmp_path, "granitemoe")(ids).logits.argmax(-1)
    assert (answers == ids).float().mean() < 0.2
