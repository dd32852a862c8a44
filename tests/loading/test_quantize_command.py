"""`moefuse quantize`: the values that it writes, as moefuse and as others read them."""

import json
import os
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import moefuse
from moefuse import formats
from moefuse.checkpoints import Checkpoint
from moefuse.checkpoints.export import output_folder
from moefuse.hf.tokenizer import load_tokenizer
from moefuse.layers import packing
from tests.support.checkpoint_files import add_tokenizer, change_tensors
from tests.support.models import relative_error, save_random_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")

IDS = torch.arange(3, 93, 3).view(2, 15)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def quantize(command, source, out):
    """Gives the exit status, or the message."""
    return lambda *flags: command("quantize", source, out, "--device", "cpu", *flags)[0]


def logits(folder, **options):
    return moefuse.load(folder, **{"device": "cpu"} | options)(IDS).logits


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("mixtral", "int4"),
        ("granitemoe", "int4"),  # stacked experts, and a tied head that is quantized
        ("granitemoe", "int4-g32-sym"),  # one that is not
        ("qwen2_moe", "int4"),
        ("deepseek_v3", "int8-row"),
        ("olmoe", "int8"),
        ("deepseek_v4", "int4-g128"),
        ("gpt_oss", "int4"),
        ("nemotron_h", "int4"),
        ("llama", "int4-row"),
    ],
)
def test_loading_the_result_equals_quantizing_while_loading(quantize, source, out, family, scheme):
    save_random_model(source, family)
    assert quantize("--quantize", scheme) == 0
    assert torch.equal(logits(out), logits(source, quantize=scheme))


@pytest.mark.gpu
def test_quantizing_on_a_gpu_equals_loading_there(command, source, out):
    save_random_model(source, "granitemoe")
    assert command("quantize", source, out, "--device", "cuda")[0] == 0
    ours, theirs = moefuse.load(out), moefuse.load(source, quantize="int4")
    assert torch.equal(ours(IDS.cuda()).logits, theirs(IDS.cuda()).logits)


def test_a_short_last_group_is_written_as_smaller_groups(quantize, source, out):
    save_random_model(source, "mixtral", intermediate_size=160)
    assert quantize("--quantize", "int4-g128") == 0
    scales = load_file(out / "model.safetensors")
    assert scales["model.layers.0.block_sparse_moe.experts.0.w2.weight_scale"].shape == (128, 5)
    assert torch.equal(logits(out), logits(source, quantize="int4-g128"))


@pytest.mark.parametrize(
    ("family", "scheme", "width"),
    [("mixtral", "int4", 160), ("mixtral", "int4-row-sym", 100), ("llama", "int8-g32", 128)],
)
def test_the_compressed_tensors_library_reads_the_same_values(
    quantize, source, out, family, scheme, width
):
    require_library()
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    save_random_model(source, family, intermediate_size=width)
    assert quantize("--quantize", scheme) == 0
    fields = json.loads((out / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(fields)
    decoder = BaseCompressor.get_value_from_registry(config.format)
    stored = load_file(out / "model.safetensors")
    in_use = values_in_use(moefuse.load(source, device="cpu", quantize=scheme))
    packed = [name.removesuffix(".weight_packed") for name in stored if name.endswith("_packed")]
    assert in_use.keys() - set(packed) <= set(config.ignore)
    assert not set(config.ignore).intersection(packed)
    for module in packed:
        parts = {
            name.rpartition(".")[2]: stored[name]
            for name in stored
            if name.startswith(f"{module}.")
        }
        # The library computes in the scales' type, which would round the products.
        parts["weight_scale"] = parts["weight_scale"].float()
        decoded = decoder.decompress(parts, group_of(module, config))["weight"]
        assert torch.equal(decoded, in_use[module]), module


@pytest.mark.parametrize(("family", "scheme"), [("llama", "int4"), ("qwen3_moe", "int8")])
def test_transformers_runs_the_result_through_the_compressed_tensors_library(
    quantize, source, out, family, scheme
):
    require_library()
    save_random_model(source, family, moe_intermediate_size=128)
    assert quantize("--quantize", scheme) == 0
    stock = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    # transformers decodes experts in their scales' type, bfloat16.
    limit = 1e-5 if family == "llama" else 1e-2
    assert relative_error(stock(IDS).logits, logits(out, activation_dtype="float")) < limit


def require_library():
    if os.environ.get("MOEFUSE_TEST_LIBRARIES") is None:  # set, a missing library is a failure
        pytest.importorskip("compressed_tensors")


def group_of(module, config):
    """As the format matches them: a name or a pattern comes before a class."""
    for group in config.config_groups.values():
        patterns = [target[3:] for target in group.targets if target.startswith("re:")]
        if module in group.targets or any(re.match(pattern, module) for pattern in patterns):
            return group
    return next(group for group in config.config_groups.values() if group.targets == ["Linear"])


def values_in_use(model):
    """By the names that Mixtral and Llama have on disk."""
    values = {}
    for name, module in model.named_modules():
        if isinstance(module, moefuse.Linear):
            values[name] = formats.dequantize(packing.unpack(module._packed()))[0, 0]
        elif isinstance(module, moefuse.Experts):
            prefix = name.replace("mlp.experts", "block_sparse_moe")
            for projection, stack in zip(("w1", "w3", "w2"), module.dequantize(), strict=True):
                values |= {f"{prefix}.{e}.{projection}": each for e, each in enumerate(stack)}
    return values


def test_shards_come_with_the_tokenizer_and_unused_tensors(quantize, source, out, monkeypatch):
    save_random_model(source, "deepseek_v3", num_nextn_predict_layers=1)
    add_tokenizer(source, 96, chat_template="w7")
    spare = {"model.layers.2.eh_proj.weight": torch.randn(4, 4)}
    change_tensors(source, lambda tensors: tensors.update(spare))
    monkeypatch.setattr(output_folder, "SHARD_BYTES", 100_000)
    assert quantize() == 0
    shards = list(out.glob("model-*-of-*.safetensors"))
    assert len(shards) > 3
    assert all(shard.stat().st_size < 120_000 for shard in shards)
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert (out / name).read_bytes() == (source / name).read_bytes()
    assert load_tokenizer(Checkpoint(out, None)).chat_template == "w7"
    stored = {name: each for shard in shards for name, each in load_file(shard).items()}
    assert all(torch.equal(stored[name], tensor) for name, tensor in spare.items())
    assert torch.equal(logits(out), logits(source, quantize="int4"))
