"""Qwen4's n-gram table, which is stored in shards and stays in host memory."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.loading import Options, load_checkpoint
from tests.support.checkpoint_files import change_config, change_tensors, copy_of
from tests.support.models import QWEN4_FAMILIES, relative_error, save_random_model

IDS = torch.arange(3, 93, 3).view(2, 15)
TABLE = "model.layers.0.ple.ple_embedding.ngram_embedding"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4")
    # A budget below the prompt's length, so that the indexer's choice matters.
    return folder, save_random_model(folder, QWEN4_FAMILIES[0], indexer_budget=8)


def shards_of(tensors):
    return [name for name in tensors if ".shard_" in name]


@pytest.mark.usefixtures("cpu_kernels")
def test_the_table_stays_behind_when_the_model_moves(saved):
    folder, stock = saved
    model = moefuse.load(folder, device="cpu")
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 1e-5
    table = model.get_submodule(TABLE).to("meta", torch.float16)
    assert torch.equal(table.weight, stock.get_submodule(TABLE).weight)
    rows = table(IDS)
    assert (rows.device.type, rows.dtype) == ("meta", torch.float16)


@pytest.mark.gpu
def test_a_model_on_a_gpu_keeps_the_table_on_the_host(saved):
    model = moefuse.load(saved[0], device="cuda")
    assert model.get_submodule(TABLE).weight.device.type == "cpu"
    assert model(IDS.cuda()).logits.isfinite().all()


@pytest.mark.usefixtures("cpu_kernels")
def test_the_table_loads_from_the_multimodal_model_and_survives_quantizing(
    saved, tmp_path, command
):
    text = saved[1].config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    family = text["model_type"].removesuffix("_text")
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = saved[1].model, saved[1].lm_head
    source, out = tmp_path / "source", tmp_path / "out"
    whole.save_pretrained(source)
    logits = moefuse.load(source, device="cpu")(IDS).logits
    assert relative_error(logits, saved[1](IDS).logits) < 1e-5
    assert command("quantize", source, out, "--device", "cpu")[0] == 0
    direct = moefuse.load(source, device="cpu", quantize="int4")
    assert torch.equal(moefuse.load(out, device="cpu")(IDS).logits, direct(IDS).logits)


@pytest.mark.usefixtures("cpu_kernels")
def test_an_fp8_table_stays_fp8(saved, tmp_path, command):
    def to_fp8(tensors):
        for name in shards_of(tensors):
            tensors[name] = (tensors[name] * 50).to(torch.float8_e4m3fn)
        tensors[f"{TABLE}.weight_scale"] = torch.tensor([0.02])

    folder = copy_of(saved[0], tmp_path)
    change_tensors(folder, to_fp8)
    change_config(folder, lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    values = (saved[1].get_submodule(TABLE).weight * 50).to(torch.float8_e4m3fn).float() * 0.02
    with pytest.warns(UserWarning, match="quantized activations"):
        table = moefuse.load(folder, device="cpu").get_submodule(TABLE)
    torch.testing.assert_close(table(torch.arange(len(values))), values)
    modules = json.loads(command("inspect", folder, "--json", "--device", "cpu")[1])["modules"]
    (record,) = (module for module in modules if module["name"] == TABLE)
    assert record["bytes"] == table.weight.nbytes == values.numel()
    change_config(folder, lambda config: config.pop("quantization_config"))
    said = command("quantize", folder, tmp_path / "out", "--device", "cpu")[2]
    assert "the scale of an FP8 table" in said
    assert moefuse.load(tmp_path / "out", device="cpu").get_submodule(TABLE)(IDS).equal(table(IDS))


@pytest.mark.parametrize(
    ("number", "change", "message"),
    [
        (3, None, r"shard_3\.weight is missing"),
        (11, None, "must have 256 rows"),
        (5, lambda shard: shard[:, 1:].clone(), r"shard_5\.weight must have 32 columns"),
        (5, torch.Tensor.half, r"shard_5\.weight must be stored as F32"),
    ],
)
@pytest.mark.usefixtures("cpu_kernels")
def test_a_damaged_table_is_refused(saved, tmp_path, number, change, message):
    def damage(tensors):
        shard = tensors.pop(name := f"{TABLE}.shard_{number}.weight")
        tensors.update({name: change(shard)} if change else {})

    change_tensors(folder := copy_of(saved[0], tmp_path), damage)
    with pytest.raises(moefuse.CheckpointError, match=message):
        moefuse.load(folder, device="cpu")


@pytest.mark.usefixtures("cpu_kernels")
def test_a_table_beyond_the_hosts_memory_is_refused_before_it_is_made(saved, tmp_path):
    folder = copy_of(saved[0], tmp_path)
    change_config(folder, lambda config: config.update(ngram_vocab_size_base=10**11))
    with pytest.raises(MemoryError, match="needs at least"):
        load_checkpoint(Checkpoint(folder, None), Options(device="cpu"), random_weights=True)
