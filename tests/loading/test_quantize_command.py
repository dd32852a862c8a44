"""`moefuse quantize`: the values that it writes, as moefuse and as others read them."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForPreTraining,
)

import moefuse
from moefuse import formats
from moefuse.checkpoints import Checkpoint
from moefuse.checkpoints.export import output_folder
from moefuse.hf.tokenizer import load_tokenizer
from moefuse.layers import packing
from tests.support import stored_formats
from tests.support.checkpoint_files import (
    FIXTURES,
    add_tokenizer,
    change_config,
    change_tensors,
    expected,
)
from tests.support.models import (
    ALL_FAMILIES,
    relative_error,
    save_random_model,
    tiny_config,
)

pytestmark = pytest.mark.usefixtures("cpu_kernels")

IDS = torch.arange(3, 93, 3).view(2, 15)
# The families that transformers can read in no packed layout, with a part of the reason given.
REFUSED = dict.fromkeys(["granitemoe", "gpt_oss", "mistral4"], "unquantized stacks")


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
    [
        ("mixtral", "int4", 128),
        ("mixtral", "int4", 160),
        ("mixtral", "int4-row-sym", 100),
        ("llama", "int8-g32", 128),
    ],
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


@pytest.mark.parametrize("family", [name for name in ALL_FAMILIES if name not in REFUSED])
def test_transformers_with_the_compressed_tensors_library_runs_each_family(
    command, source, out, family
):
    require_library()
    # In bfloat16 throughout, as published: 5.17 casts no tensor that it renames.
    save_random_model(source, family).bfloat16().save_pretrained(source)
    assert "and in transformers" in command("quantize", source, out, "--device", "cpu")[2]
    # 5.17 cannot run DeepSeek-V4 in bfloat16, quantized or not.
    is_broken = family == "deepseek_v4" and transformers.__version__.startswith("5.17.")
    assert_transformers_agrees(out, as_written=not is_broken)


@pytest.mark.parametrize(
    ("family", "scheme", "as_stored"),
    [
        ("qwen3_moe", "int4-row-sym", True),
        ("olmoe", "int8", True),
        ("llama", "int4-g32", True),
        ("mixtral", "int4", False),  # stacks, for which it wants the names w1, w3 and w2
        ("nemotron_h", "int4", False),
    ],
)
def test_transformers_with_the_compressed_tensors_library_runs_other_schemes_and_sources(
    quantize, source, out, family, scheme, as_stored
):
    require_library()
    stock = save_random_model(source, family, tie_word_embeddings=family != "nemotron_h")
    stock.bfloat16().save_pretrained(source, save_original_format=as_stored)
    assert quantize("--quantize", scheme) == 0
    assert torch.equal(logits(out), logits(source, quantize=scheme))
    assert_transformers_agrees(out)


def save_multimodal_model(folder, **changes):
    text = tiny_config("qwen3_5_moe_text", **changes).to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(folder)


def test_transformers_with_the_compressed_tensors_library_runs_a_multimodal_model(
    quantize, source, out
):
    require_library()
    save_multimodal_model(source)
    assert quantize() == 0
    assert_transformers_agrees(out, AutoModelForCausalLM, AutoModelForImageTextToText)


def assert_transformers_agrees(folder, *classes, as_written=True):
    ours = logits(folder, activation_dtype="float")

    def errors(auto, dtype):
        stock, report = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        return (stock(IDS).logits - ours).norm(dim=-1) / ours.norm(dim=-1)

    def widen(tensors):
        tensors |= {
            name: each.float() for name, each in tensors.items() if each.is_floating_point()
        }

    # As written it runs in bfloat16, whose rounding can give a token another expert.
    classes = classes or [AutoModelForCausalLM]
    if as_written:
        assert all(errors(auto, torch.bfloat16).median() < 0.05 for auto in classes)
    change_tensors(folder, widen)
    assert all(errors(auto, torch.float32).max() < 1e-4 for auto in classes)


@pytest.mark.parametrize(
    ("family", "scheme", "changes", "reason"),
    [
        *((family, "int4", {}, reason) for family, reason in REFUSED.items()),
        ("mixtral", "int4-g64", {}, "zero points"),
        ("mixtral", "int4", {"intermediate_size": 160}, "one group size"),
        ("llama", "int8", {"intermediate_size": 200}, "short last group"),
    ],
)
def test_transformers_with_the_compressed_tensors_library_refuses_what_it_would_get_wrong(
    command, source, out, family, scheme, changes, reason
):
    require_library()
    save_random_model(source, family, **changes)
    status, _, said = command("quantize", source, out, "--device", "cpu", "--quantize", scheme)
    assert status == 0 and "runs in moefuse only" in said and reason in said
    auto = AutoModelForPreTraining if family == "mistral4" else AutoModelForCausalLM
    with pytest.raises(ValueError, match=reason):
        auto.from_pretrained(out)
    assert '"num_bits": 5' not in (out / "config.json").read_text()  # which would gain nothing


def test_the_compressed_tensors_library_lets_no_class_load_a_refused_model(quantize, source, out):
    require_library()
    save_multimodal_model(source, moe_intermediate_size=96)
    assert quantize() == 0
    for auto in AutoModelForCausalLM, AutoModelForImageTextToText:
        with pytest.raises(ValueError, match="one group size"):
            auto.from_pretrained(out)


def test_the_last_line_says_where_the_result_runs(command, source, out):
    save_random_model(source, "granitemoe")
    assert "moefuse only" in command("quantize", source, out, "--device", "cpu")[2].splitlines()[-1]
    assert "stacks" in AutoConfig.from_pretrained(out).transformers_weights


def test_a_vision_tower_that_the_source_had_quantized_is_an_obstacle(command, source, out):
    save_random_model(source, "llama")
    tower = stored_formats.named("visual.fc", stored_formats.fp8(128, 128)[0])
    change_tensors(source, lambda tensors: tensors.update(tower))
    change_config(source, lambda config: config.update(quantization_config=stored_formats.FP8))
    assert "source's format" in command("quantize", source, out, "--device", "cpu")[2]


def test_a_setting_is_also_written_as_the_oldest_transformers_reads_it(quantize, source, out):
    save_random_model(source, "minimax_m2")

    def as_published(config):
        config.pop("partial_rotary_factor", None)
        config.update(rotary_dim=16, rope_parameters=None)

    change_config(source, as_published)
    assert quantize() == 0
    assert AutoConfig.from_pretrained(out).rope_parameters["partial_rotary_factor"] == 0.5


def test_experts_stored_in_five_bits_are_held_in_four(command, quantize, source, out):
    save_random_model(source, "olmoe")
    assert quantize() == 0
    packed = load_file(out / "model.safetensors")[
        "model.layers.0.mlp.experts.0.up_proj.weight_packed"
    ]
    assert packed.shape == (128, 128 * 5 // 32)
    stored, direct = (
        json.loads(command("inspect", *model, "--json")[1])["modules"]
        for model in ([out], [source, "--quantize", "int4"])
    )
    assert [each["bytes"] for each in stored] == [each["bytes"] for each in direct]
    assert "stored in 5 bits" in str(stored)


def released_checkpoints():
    """Those in tests/stored, and those in the folder that MOEFUSE_TEST_STORED names."""
    roots = [
        FIXTURES.with_name("stored"),
        *map(Path, filter(None, [os.environ.get("MOEFUSE_TEST_STORED")])),
    ]
    found = [[path.parent for path in sorted(root.glob("*/*/config.json"))] for root in roots]
    assert all(found)
    return [folder for folders in found for folder in folders]


@pytest.mark.parametrize("folder", released_checkpoints(), ids=lambda path: path.name)
def test_what_each_release_wrote_still_gives_its_logits(folder):
    ids, stored = expected(folder)
    model = moefuse.load(folder, device="cpu", dtype="float32", activation_dtype="float")
    assert relative_error(model(ids).logits, stored) < 1e-5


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


@pytest.mark.filterwarnings("ignore:only the language model")
def test_shards_come_with_the_tokenizer_and_unused_tensors(quantize, source, out, monkeypatch):
    save_random_model(source, "deepseek_v3", num_nextn_predict_layers=1)
    add_tokenizer(source, 96, chat_template="w7")
    spare = {"model.layers.2.eh_proj.weight": torch.randn(4, 4)}
    spare |= {"visual.fc.weight": torch.randn(4, 4), "visual.fc.bias": torch.randn(4)}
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
