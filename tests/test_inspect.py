"""`moefuse inspect`, against what the fixtures are known to hold and what loading them gives."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi
from safetensors import safe_open

import moefuse
from moefuse.checkpoints import hub
from moefuse.checkpoints.index import Index
from tests.checkpoint_files import FIXTURES, all_checkpoints, change_tensors, copy_of
from tests.models import save_random_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")


@pytest.fixture
def inspect(command):
    def run(model, *flags):
        status, out, _ = command("inspect", model, "--json", "--device", "cpu", *flags)
        assert status == 0
        return json.loads(out)

    return run


def assert_describes(report, model):
    """The same formats in each module, and the same bytes but for the backend's padding."""
    for name, module in model.named_modules():
        if isinstance(module, moefuse.Linear):
            matrices = [module._packed()]
        elif isinstance(module, moefuse.Experts):
            matrices = [matrix for bank in module._packed() for matrix in bank.matrices]
            name = name.removesuffix(".experts")
        else:
            continue
        name = name.replace(".shared_experts.", ".shared_expert.")
        shown = [
            each["format"].split("),")[0].removesuffix(")")
            for each in report["modules"]
            if f"{each['name']}.".replace(".shared_experts.", ".shared_expert.").startswith(
                f"{name}."
            )
        ]
        assert set(shown) == {str(each.layout.format).removesuffix(")") for each in matrices}, name
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert 0.75 < report["bytes"] / held < 1.1


@pytest.mark.parametrize("folder", all_checkpoints(), ids=lambda folder: folder.name)
@pytest.mark.filterwarnings("ignore:the checkpoint asks")
def test_the_headers_tell_what_loading_gives(inspect, monkeypatch, folder):
    model = moefuse.load(folder, device="cpu")
    monkeypatch.delattr(Index, "read")
    report = inspect(folder)
    assert_describes(report, model)
    is_shuffled = "actorder" in folder.name and "actorder_weight" not in folder.name
    assert any("act-order" in each["format"] for each in report["modules"]) == is_shuffled


@pytest.mark.parametrize("family", ["granitemoe", "nemotron_h"])
def test_quantizing_while_loading_is_foreseen(inspect, tmp_path, family):
    stock = save_random_model(tmp_path, family)
    report = inspect(tmp_path, "--quantize", "int4")
    assert_describes(report, moefuse.load(tmp_path, device="cpu", quantize="int4"))
    assert report["parameters"] == pytest.approx(stock.num_parameters(), abs=16)  # selection biases


def test_the_table_names_routing_formats_and_backend(command):
    status, out, _ = command("inspect", FIXTURES / "ct_deepseek_v3_w4a16_g32", "--device", "cpu")
    config = json.loads((FIXTURES / "ct_deepseek_v3_w4a16_g32" / "config.json").read_text())
    assert status == 0
    assert f"top {config['num_experts_per_tok']} by sigmoid, with a selection bias" in out
    assert f"best {config['topk_group']} of {config['n_group']} groups" in out
    assert f"times {config['routed_scaling_factor']}" in out
    (row,) = (line for line in out.splitlines() if line.startswith("mlp.experts.down_proj"))
    sizes = (config[key] for key in ("n_routed_experts", "hidden_size", "moe_intermediate_size"))
    assert " x ".join(map(str, sizes)) in row
    assert "int4 (groups of 32, symmetric" in row
    assert any(path in out for path in ("AVX", "NEON", "portable"))


@pytest.mark.parametrize(
    "name", ["model.norm.weight", "model.layers.0.mlp.experts.2.up_proj.weight_scale"]
)
def test_a_missing_tensor_is_named(command, tmp_path, name):
    folder = copy_of(FIXTURES / "ct_qwen3_moe_w4a16_asym", tmp_path)
    change_tensors(folder, lambda tensors: tensors.pop(name))
    assert f"{name} is missing" in command("inspect", folder)[0]


@pytest.mark.parametrize("fixture", ["awq_mixtral_g32_sharded", "gptq_qwen2_moe_4b"])
def test_a_hub_model_is_inspected_without_its_weights(inspect, tmp_path, monkeypatch, fixture):
    source, snapshot = FIXTURES / fixture, tmp_path / "0a1b2c"
    snapshot.mkdir()
    files = [path.name for path in source.iterdir()]

    def download(hub_id, revision, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            shutil.copyfile(path, snapshot / path.name)
        return snapshot

    def header(api, hub_id, file, revision):
        assert revision == snapshot.name
        with safe_open(source / file, "pt") as stored:
            slices = {name: stored.get_slice(name) for name in stored.keys()}  # noqa: SIM118
            tensors = {
                name: SimpleNamespace(dtype=each.get_dtype(), shape=each.get_shape())
                for name, each in slices.items()
            }
        return SimpleNamespace(tensors=tensors)

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(HfApi, "parse_safetensors_file_metadata", header)
    monkeypatch.setattr(HfApi, "list_repo_files", lambda *_, **__: files)
    assert inspect("owner/name") == inspect(source) | {"model": "owner/name"}
    assert not list(snapshot.glob("*.safetensors"))
