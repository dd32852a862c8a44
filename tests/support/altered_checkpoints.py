"""Changes to a checkpoint: damage with the message that names it, and harmless ones."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support import stored_formats
from tests.support.checkpoint_files import (
    change_config,
    change_tensors,
)

AWQ, SHARDED = "awq_deepseek_v2_g64", "awq_mixtral_g32_sharded"
GPTQ, ASYMMETRIC_GPTQ = "gptq_qwen2_moe_4b", "gptq_mixtral_4b_asym_zero0_v1"
COMPRESSED, NVFP4 = "ct_qwen3_moe_w4a16_asym", "modelopt_qwen3_moe_nvfp4"
# Not the first expert of its run, which is read together with its neighbours.
EXPERT = "model.layers.1.mlp.experts.3.up_proj"
EARLY = "model.layers.0.mlp.experts.3.up_proj"  # for the checkpoints that have one layer
UP_SHAPE = 128, 256  # of EARLY in GPTQ
SHARD, INDEX = "model-00002-of-00005.safetensors", "model.safetensors.index.json"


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


def written(name, text):
    return lambda folder: (folder / name).write_text(text)


def with_mxfp8_for(*modules):
    return scheme(quantized_layers={module: {"quant_algo": "MXFP8"} for module in modules})


def with_group(target, bits=4, **fields):
    group = {"targets": [target], "weights": {"num_bits": bits, "group_size": 64}} | fields
    return lambda folder: change_config(
        folder, lambda it: it["quantization_config"]["config_groups"].update(other=group)
    )


def renamed(old, new):
    return lambda folder: (folder / old).rename(folder / new)


def steps(*changes):
    return lambda folder: [change(folder) for change in changes]


def moved_and_linked(place):
    def change(folder):
        (folder / place).mkdir()
        (folder / SHARD).rename(folder / place / "0a1b")
        (folder / SHARD).symlink_to(f"{place}/0a1b")

    return change


def without_shards(folder):
    for path in folder.glob("model-*"):
        path.unlink()


def two_models(folder):
    (folder / "second.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    (folder / "model.safetensors").rename(folder / "first.safetensors")


def repacked(module, write, shape, **options):
    def add(all):
        all.update(stored_formats.named(module, write(*shape, **options)[0]))

    return steps(without(f"{module}."), tensors(add))


def index_of(**places):
    return lambda folder: (folder / INDEX).write_text(json.dumps({"weight_map": places}))


def with_a_part_in(file, prefix):
    def split(folder):
        all = load_file(folder / "model.safetensors")
        places = {name: file if name.startswith(prefix) else "model.safetensors" for name in all}
        save_file({name: all[name] for name in all if places[name] == file}, folder / file)
        without(prefix)(folder)
        index_of(**places)(folder)

    return split


def in_two_parts(folder):
    all = list(load_file(folder / "model.safetensors").items())
    for part in (0, 1):
        save_file(dict(all[part::2]), folder / f"weights_part{part}.SAFETENSORS")
    (folder / "model.safetensors").unlink()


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
    "fraction": (GPTQ, scheme(bits=4.5), "bits must be an integer"),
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
    "empty": (GPTQ, rewritten("model.safetensors", lambda _: b""), "is cut short"),
    "gguf-inside": (GPTQ, rewritten("model.safetensors", lambda _: b"GGUF" * 9), "a GGUF file"),
    "link-outside": (SHARDED, moved_and_linked("../elsewhere"), "outside its folder"),
    "no-shard-or-index": (
        SHARDED,
        steps(renamed(SHARD, "other"), renamed(INDEX, "another")),
        f"{SHARD} is missing",
    ),
    "no-shards": (SHARDED, without_shards, "00001-of-00005.safetensors is missing"),
    "two-models": (GPTQ, two_models, "several sets of weights"),
    "no-part": (
        GPTQ,
        steps(with_a_part_in("norm.safetensors", "model.norm"), renamed("norm.safetensors", "a")),
        "norm.safetensors is missing",
    ),
    "cut-part": (
        GPTQ,
        steps(in_two_parts, rewritten("weights_part1.SAFETENSORS", lambda data: data[:-1])),
        "weights_part1.SAFETENSORS is cut short",
    ),
    "groups-of-16": (
        GPTQ,
        repacked(EARLY, stored_formats.gptq, UP_SHAPE, group_size=16),
        "group_size must be 32, 64",
    ),
    "six-bits": (
        GPTQ,
        steps(repacked(EARLY, stored_formats.gptq, UP_SHAPE, bits=6), scheme(bits=6)),
        "6-bit codes",
    ),
    "wide-awq": (AWQ, replaced(f"{EXPERT}.qweight", lambda it: it.repeat(1, 2)), "8-bit AWQ"),
    "scalar-scale": (GPTQ, replaced(f"{EARLY}.scales", lambda it: it[0, 0]), "must be a matrix"),
    "no-global-scale": (NVFP4, without(f"{EARLY}.weight_scale_2"), "weight_scale_2 is missing"),
    "turned-head": (AWQ, replaced("lm_head.weight", lambda it: it.T[1:]), "lm_head.weight must"),
    "short-norm": (AWQ, replaced("model.norm.weight", lambda it: it[1:]), "norm.weight must"),
    "adapter": (AWQ, written("adapter_config.json", "{}"), "has no adapter_model.safetensors"),
    "adapter-alone": (AWQ, renamed("config.json", "adapter_config.json"), "PEFT adapter"),
    "stray-zero-point": (
        NVFP4,
        replaced(f"{EARLY}.weight_zero_point", lambda _: torch.ones(1)),
        "no use for",
    ),
    "other-configs": (AWQ, config(configuration_files=["config.5.json"]), "configuration_files"),
    "chosen-outside": (AWQ, config(transformers_weights="../a.safetensors"), "outside its folder"),
    "escapes": (AWQ, replaced("a.\x1b[2J\x9b\n", lambda _: torch.ones(2)), r"a.\x1b[2J\x9b\n;"),
    "format-in-use": (NVFP4, with_mxfp8_for("model.layers.0.mlp.experts"), "ModelOpt's MXFP8"),
    "group-in-use": (COMPRESSED, with_group("re:.*experts.*", format="marlin-24"), "marlin-24"),
    "cut-config": (AWQ, rewritten("config.json", lambda data: data[:99]), "is not valid JSON"),
}


def scheme_in_a_side_file(folder):
    side = folder / "quantize_config.json"
    change_config(folder, lambda it: side.write_text(json.dumps(it.pop("quantization_config"))))


def saved_on_windows(data):
    return b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")


stale_index = index_of(**{"lm_head.weight": SHARD})


def beside(stem, *names):
    return lambda folder: save_file(
        {name: torch.ones(2, 2) for name in names}, folder / f"{stem}.safetensors"
    )


def added(*names):
    return tensors(lambda all: all.update({name: torch.ones(2, 2) for name in names}))


def nest(folder, model_type, rename, key="text_config"):
    """Makes the model a part of a multimodal one."""
    inner = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, key: inner}))
    change_tensors(folder, lambda all: all.update({rename(it): all.pop(it) for it in list(all)}))


HARMLESS = {
    "stale-index": (GPTQ, steps(renamed("model.safetensors", "4bit.safetensors"), stale_index)),
    "stale-index-beside-one-file": (GPTQ, stale_index),
    "cut-index-beside-one-file": (GPTQ, steps(stale_index, rewritten(INDEX, lambda it: it[:9]))),
    "stale-index-of-other-shards": (
        SHARDED,
        steps(
            rewritten(INDEX, lambda data: data.replace(b"00005.", b"00019.")),
            rewritten(INDEX, lambda data: data.replace(b"model-00001-of-00019", b"mtp")),
            beside("mtp", "mtp.fc.weight"),
        ),
    ),
    "index-of-one-file-and-another": (GPTQ, with_a_part_in("head.safetensors", "lm_head")),
    "indexed-prediction-layer-removed": (
        GPTQ,
        steps(
            added("mtp.fc.weight"),
            with_a_part_in("mtp.safetensors", "mtp"),
            renamed("mtp.safetensors", "other"),
        ),
    ),
    "unrelated-files": (
        GPTQ,
        steps(
            renamed("model.safetensors", "4bit.safetensors"),
            beside("adapter", "model.layers.0.self_attn.q_proj.lora_A.weight", f"{EARLY}.lora_B"),
            beside("consolidated", "layers.0.attention.wq.weight", "norm.weight"),
            beside("diffusion", "transformer.blocks.0.weight", "model.time_embed.weight"),
            beside("draft_head", "lm_head.weight"),
        ),
    ),
    "unnumbered-parts": (GPTQ, in_two_parts),
    "link-inside": (SHARDED, moved_and_linked("blobs")),
    "prediction-layer": (
        GPTQ,
        added("model.layers.1.eh_proj.weight", "model.layers.1.mlp.gate.weight", "mtp.fc.weight"),
    ),
    "declared-prediction-layer": (
        GPTQ,
        steps(added("model.layers.1.mlp.gate.weight"), config(num_nextn_predict_layers=1)),
    ),
    "chosen-file": (
        GPTQ,
        steps(
            renamed("model.safetensors", "best.safetensors"),
            beside("model", "lm_head.weight"),
            config(transformers_weights="best.safetensors"),
        ),
    ),
    "stale-chosen-file": (GPTQ, config(transformers_weights="original.safetensors")),
    "format-of-skipped-tensors": (
        NVFP4,
        steps(added("mtp.fc.weight", "mtp.fc.weight_scale"), with_mxfp8_for("mtp.fc", "visual")),
    ),
    "group-of-no-tensors": (COMPRESSED, with_group("re:.*visual.*", format="marlin-24")),
    "bits-of-no-tensors": (COMPRESSED, with_group("re:mtp.*", bits=6)),
    "group-of-activations": (COMPRESSED, with_group("Attention", format="dense", weights=None)),
    "quantizers-notes": (
        NVFP4,
        steps(
            added(f"{EARLY}.weight_shape", f"{EARLY}.input_quantizer._amax"),
            replaced(f"{EARLY}.weight_zero_point", lambda _: torch.zeros(1)),
        ),
    ),
    "cache-scales": (GPTQ, added("model.layers.0.self_attn.k_scale")),
    "whole-numbers": (AWQ, config(rope_theta=10000, num_hidden_layers=3.0, mlp_bias=0)),
    "left-by-training": (
        GPTQ,
        config(attention_dropout=None, initializer_range=None, dtype="auto", pad_token_id=10**6),
    ),
    "windows": (AWQ, rewritten("config.json", saved_on_windows)),
    "numbers": (GPTQ, scheme(bits=4.0, group_size="128")),
    "capitals": (AWQ, scheme(quant_method="AWQ", version="GEMM")),
    "side-file": (ASYMMETRIC_GPTQ, scheme_in_a_side_file),
    "file-name": (GPTQ, renamed("model.safetensors", "gptq_model-4bit-128g.safetensors")),
    "no-index": (SHARDED, renamed("model.safetensors.index.json", "other")),
    "symmetric-junk": (GPTQ, replaced(f"{EARLY}.qzeros", torch.zeros_like)),
    "one-without-order": (GPTQ, without(f"{EARLY}.g_idx")),
    "zero-bias": (AWQ, replaced(f"{EXPERT}.bias", lambda _: torch.zeros(192))),
}
