"""A few seconds of the fuzzer, and each kind of claim that once escaped as another error."""

import json

import pytest
import torch

from tests.support import fuzz_checkpoints
from tests.support.altered_checkpoints import (
    ASYMMETRIC_GPTQ,
    AWQ,
    COMPRESSED,
    EARLY,
    EXPERT,
    GPTQ,
    INDEX,
    SHARD,
    SHARDED,
    config,
    renamed,
    replaced,
    rewritten,
    scheme,
    steps,
)
from tests.support.checkpoint_files import FIXTURES, copy_of
from tests.support.fuzz_checkpoints import READERS, refusal
from tests.support.models import save_random_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")
BILLION = 10**9


def with_pattern(pattern):
    return scheme(dynamic={pattern: {"desc_act": True}})


def claiming_shape(name, shape):
    """For an empty tensor, of which PyTorch would not make one."""

    def change(data):
        end = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:end])
        header[name]["shape"] = shape
        text = json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data[end:]

    return steps(replaced(name, lambda it: it[:0]), rewritten("model.safetensors", change))


CLAIMS = {
    "layers": (GPTQ, config(num_hidden_layers=BILLION), "num_hidden_layers to 1000000000"),
    "inner-layers": (GPTQ, config(text_config={"n_layer": BILLION}), "n_layer to 1000000000"),
    "prediction-layers": (AWQ, config(num_nextn_predict_layers=BILLION), "has over 1024"),
    "experts": (AWQ, config(n_routed_experts=BILLION), "n_routed_experts to 1000000000"),
    "hidden": (GPTQ, config(hidden_size=2**30), "hidden_size to 1073741824"),
    "head": (GPTQ, config(head_dim=BILLION), "inv_freq the shape [500000000]"),
    "vocabulary": (GPTQ, config(vocab_size=BILLION), "must have the shape [1000000000,"),
    "no-width": (GPTQ, config(hidden_size=0, head_dim=64), "a size of 0"),
    "generation": (
        GPTQ,
        rewritten("generation_config.json", lambda _: b'{"watermarking_config": "x"}'),
        "generation_config.json is not valid",
    ),
    "nesting": (GPTQ, scheme(meta=json.loads("[" * 400 + "]" * 400)), "nested more than 32"),
    "digits": (GPTQ, scheme(group_size="9" * 5000), "group_size must be an integer"),
    "block": (AWQ, scheme(quant_method="fp8", weight_block_size=[10**30, 1]), "two sizes"),
    "transforms": (
        COMPRESSED,
        scheme(transform_config={"config_groups": {"a": {"apply": 1}}}),
        "apply must be an object",
    ),
    "endless-pattern": (ASYMMETRIC_GPTQ, with_pattern(r"(.|\w|\w\w?)+(?<!.)"), "too costly"),
    "vast-pattern": (ASYMMETRIC_GPTQ, with_pattern("(a{99999}){99999}"), "too costly"),
    "deep-pattern": (ASYMMETRIC_GPTQ, with_pattern("(" * 2000), "too costly"),
    "empty-tensor": (GPTQ, claiming_shape(f"{EARLY}.scales", [0, 2**63]), "no weight can have"),
    "narrow-shape": (COMPRESSED, replaced(f"{EARLY}.weight_shape", torch.Tensor.char), "must be"),
    "one-word-of-zeros": (
        AWQ,
        steps(scheme(zero_point=False), replaced(f"{EXPERT}.qzeros", lambda it: it[:1, :1])),
        "qzeros must have the shape",
    ),
    "file-name": (
        SHARDED,
        steps(
            renamed(SHARD, "other"), rewritten(INDEX, lambda it: it.replace(b"00002", b"x" * 300))
        ),
        "is missing",
    ),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(("source", "change", "message"), CLAIMS.values(), ids=CLAIMS)
def test_a_claim_is_refused_quickly_and_in_little_memory(tmp_path, source, change, message, reader):
    folder = copy_of(FIXTURES / source, tmp_path)
    change(folder)
    assert message in str(refusal(reader, folder))


@pytest.mark.parametrize(
    "change", [config(num_labels=BILLION), scheme(meta={"dtype": [0]})], ids=["labels", "notes"]
)
def test_fields_that_the_model_never_uses_do_no_harm(tmp_path, change):
    folder = copy_of(FIXTURES / GPTQ, tmp_path)
    change(folder)
    assert refusal("load", folder) is None


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("granitemoe", "residual_multiplier", None),
        ("granitemoe", "logits_scaling", 10**30),
        ("nemotron_h", "routed_scaling_factor", 10**30),
    ],
)
def test_a_factor_that_cannot_multiply_is_refused(tmp_path, family, key, value):
    save_random_model(tmp_path, family)
    config(**{key: value})(tmp_path)
    assert f"{value}" in str(refusal("load", tmp_path)).partition(" must ")[2]


def test_random_damage_gives_only_checkpoint_errors():
    outcomes, faults = fuzz_checkpoints.fuzz(sorted(FIXTURES.iterdir()), range(40))
    assert not faults, "\n".join(faults)
    assert outcomes["load accepted"] and outcomes["load refused"]
