"""Skip lists and prefixes that mislead. test_stored_experts.py has the other spellings."""

import pytest
import torch

import moefuse
from moefuse.checkpoints.experts import ExpertsShape
from tests.support import stored_formats as stored
from tests.support.models import relative_error
from tests.support.stored_experts import (
    COUNT,
    IDS,
    SPELLINGS,
    quantize_model,
    random_stacks,
    read_experts,
    where,
)

pytestmark = pytest.mark.usefixtures("cpu_kernels")


def formats_of(model):
    linears = (item for item in model.named_modules() if isinstance(item[1], moefuse.Linear))
    return {name: linear._packed().layout.format.element for name, linear in linears}


def test_skipping_mlp_gate_does_not_skip_mlp_gate_up_proj(tmp_path):
    scheme = stored.AWQ | {"modules_to_not_convert": ["mlp.gate"]}
    logits = quantize_model(tmp_path, "phi3", scheme, where(("_proj", stored.awq)))
    model = moefuse.load(tmp_path, device="cpu", activation_dtype="float")
    assert relative_error(model(IDS).logits, logits) < 1e-4
    assert formats_of(model)["model.layers.0.mlp.gate_up_proj"] == "int4"


def test_a_skip_list_without_the_tensors_prefix(tmp_path):
    scheme = stored.AWQ | {"modules_to_not_convert": ["model.layers.0."]}
    writers = where(("moe.gate", None), ("layers.0.", stored.floats), ("layers.1.", stored.awq))
    logits = quantize_model(tmp_path, "mixtral", scheme, writers, "language_model.{}".format)
    model = moefuse.load(tmp_path, device="cpu", activation_dtype="float")
    assert relative_error(model(IDS).logits, logits) < 1e-4
    found = formats_of(model)
    assert [found[f"model.layers.{n}.self_attn.q_proj"] for n in (0, 1)] == ["bfloat16", "int4"]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_under_a_language_model_prefix(tmp_path, spelling):
    stacks = random_stacks(64, 32)
    tensors = {f"language_model.{name}": it for name, it in SPELLINGS[spelling](*stacks).items()}
    weights, shape = stored.open_weights(tmp_path, tensors, None), ExpertsShape(COUNT, 64, 32)
    found = weights.experts("model.experts", shape, torch.device("cpu")).read(slice(0, COUNT))
    torch.testing.assert_close(list(found), stacks, rtol=0, atol=0)


@pytest.mark.parametrize("spelling", ["gate_proj", "stacked"])
def test_an_unknown_prefix_is_an_error_and_never_random_experts(tmp_path, spelling):
    tensors = SPELLINGS[spelling](*random_stacks(64, 32))
    tensors = {f"other.{name}": it for name, it in tensors.items()}
    with pytest.raises(moefuse.CheckpointError, match=r"experts\..* is missing"):
        read_experts(tmp_path, tensors, None, ExpertsShape(COUNT, 64, 32))
