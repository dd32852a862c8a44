"""A folder as people have it gives the clean result, and a damaged one an error that names why."""

import json
import re

import pytest
import torch

import moefuse
from tests.checkpoint_files import FIXTURES, change_config, change_tensors, copy_of, expected
from tests.models import relative_error

AWQ, SHARDED = "awq_deepseek_v2_g64", "awq_mixtral_g32_sharded"
GPTQ, ASYMMETRIC_GPTQ = "gptq_qwen2_moe_4b", "gptq_mixtral_4b_asym_zero0_v1"
COMPRESSED = "ct_qwen3_moe_w4a16_asym"
# Not the first expert of its run, which is read together with its neighbours.
EXPERT = "model.layers.1.mlp.experts.3.up_proj"
EARLY = "model.layers.0.mlp.experts.3.up_proj"  # for the checkpoints that have one layer
SHARD = "model-00002-of-00005.safetensors"


def tensors(change):
    return lambda folder: change_tensors(folder, change)


def without(prefix):
    def remove(all):
        assert [all.pop(name) for name in list(all) if name.startswith(prefix)]

    return tensors(remove)


def replaced(name, change):
    return tensors(lambda all: all.update({name: change(all.get(name)).contiguous()}))


def config(**changes):
    return lambda folder: change_config(folder, lambda fields: fields.update(changes))


def scheme(**changes):
    return lambda folder: change_config(
        folder, lambda it: it["quantization_config"].update(changes)
    )


def rewritten(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def renamed(old, new):
    return lambda folder: (folder / old).rename(folder / new)


DAMAGE = {
    "no-expert": (AWQ, without(EXPERT), f"{EXPERT}.weight is missing"),
    "no-scales": (AWQ, without(f"{EXPERT}.scales"), f"{EXPERT}.scales is missing"),
    "no-zeros": (COMPRESSED, without(f"{EARLY}.weight_zero"), f"{EARLY}.weight_zero_point is"),
    "no-norm": (AWQ, without("model.norm"), "model.norm.weight is missing"),
    "no-head": (AWQ, without("lm_head"), "lm_head.weight is missing"),
    "unused": (AWQ, replaced("model.extra", lambda _: torch.ones(2)), "no use for model.extra"),
    "unused-bias": (AWQ, replaced(f"{EXPERT}.bias", lambda _: torch.ones(192)), f"{EXPERT}.bias"),
    "unused-layer": (AWQ, config(num_hidden_layers=2), "no use for model.layers.2."),
    "shape": (AWQ, replaced(f"{EXPERT}.qweight", lambda it: it[1:]), f"{EXPERT}.qweight must"),
    "type": (GPTQ, replaced(f"{EARLY}.qweight", torch.Tensor.float), f"{EARLY}.qweight must"),
    "infinite": (GPTQ, replaced(f"{EARLY}.scales", lambda it: it / 0), f"{EARLY}.scales cannot"),
    "order": (GPTQ, replaced(f"{EARLY}.g_idx", lambda it: it + 5), f"{EARLY}.g_idx cannot"),
    "no-scheme": (AWQ, config(quantization_config=None), "has no quantization_config"),
    "gemv": (AWQ, scheme(version="gemv"), "AWQ GEMV"),
    "marlin": (GPTQ, scheme(checkpoint_format="marlin"), "marlin"),
    "other-method": (AWQ, scheme(quant_method="hqq"), "'hqq', which is not supported"),
    "wrong-method": (AWQ, scheme(quant_method="fp8"), "qweight is stored as I32"),
    "sparse": (COMPRESSED, scheme(format="marlin-24"), "marlin-24"),
    "quoted-flag": (ASYMMETRIC_GPTQ, scheme(sym="false"), "sym must be true or false"),
    "no-shard": (SHARDED, renamed(SHARD, "other"), f"{SHARD} is missing"),
    "cut": (SHARDED, rewritten(SHARD, lambda data: data[:-1]), f"{SHARD} is cut short"),
    "pointer": (SHARDED, rewritten(SHARD, lambda _: b"version https://git-lfs"), "git lfs pull"),
    "outside": (
        SHARDED,
        rewritten("model.safetensors.index.json", lambda it: it.replace(b'"model-', b'"../model-')),
        "outside its folder",
    ),
    "activation": (AWQ, config(hidden_act="SILU"), "hidden_act 'SILU' is not known"),
    "quoted-end": (
        AWQ,
        rewritten("generation_config.json", lambda _: b'{"eos_token_id": "2"}'),
        "eos_token_id",
    ),
    "cut-config": (AWQ, rewritten("config.json", lambda data: data[:99]), "is not valid JSON"),
}


@pytest.mark.parametrize(("source", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named(tmp_path, source, damage, message):
    folder = copy_of(FIXTURES / source, tmp_path)
    damage(folder)
    with pytest.raises(moefuse.CheckpointError, match=re.escape(message)):
        moefuse.load(folder)


@pytest.mark.parametrize(("name", "message"), [("a.gguf", "GGUF"), ("pytorch_model.bin", "pickle")])
def test_other_kinds_of_file_are_named(tmp_path, name, message):
    (tmp_path / name).touch()
    with pytest.raises(moefuse.CheckpointError, match=message):
        moefuse.load(tmp_path)


def scheme_in_a_side_file(folder):
    side = folder / "quantize_config.json"
    change_config(folder, lambda it: side.write_text(json.dumps(it.pop("quantization_config"))))


def saved_on_windows(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


HARMLESS = {
    "windows": (AWQ, rewritten("config.json", saved_on_windows)),
    "capitals": (AWQ, scheme(quant_method="AWQ", version="GEMM")),
    "side-file": (ASYMMETRIC_GPTQ, scheme_in_a_side_file),
    "file-name": (GPTQ, renamed("model.safetensors", "gptq_model-4bit-128g.safetensors")),
    "no-index": (SHARDED, renamed("model.safetensors.index.json", "other")),
    "symmetric-junk": (GPTQ, replaced(f"{EARLY}.qzeros", torch.zeros_like)),
    "one-without-order": (GPTQ, without(f"{EARLY}.g_idx")),
    "zero-bias": (AWQ, replaced(f"{EXPERT}.bias", lambda _: torch.zeros(192))),
}


@pytest.mark.parametrize(("source", "change"), HARMLESS.values(), ids=HARMLESS)
def test_harmless_changes_give_the_same_logits(tmp_path, cpu_kernels, source, change):
    folder = copy_of(FIXTURES / source, tmp_path)
    change(folder)
    ids, logits = expected(folder)
    model = moefuse.load(folder, device="cpu", activation_dtype="float")
    assert relative_error(model(ids).logits, logits) < 1e-4
