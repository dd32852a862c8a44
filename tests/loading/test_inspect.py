"""`moefuse inspect`, against what the fixtures are known to hold and what loading them gives."""

import json

import pytest
import torch

import moefuse
from moefuse import formats
from moefuse.checkpoints import Checkpoint
from moefuse.checkpoints.dry_run import DryWeights
from moefuse.checkpoints.headers import Headers
from moefuse.checkpoints.index import Index
from tests.support.altered_checkpoints import DAMAGE
from tests.support.checkpoint_files import FIXTURES, all_checkpoints, copy_of
from tests.support.layout_cases import LAYOUTS, SHAPE
from tests.support.models import save_random_model
from tests.support.stored_formats import named, open_weights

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


_IN_THE_VALUES = ("infinite", "order", "unused-bias", "stray-zero-point")


@pytest.mark.parametrize("case", [case for case in DAMAGE if case not in _IN_THE_VALUES])
@pytest.mark.filterwarnings("ignore:the checkpoint asks")
def test_what_loading_refuses_is_refused_in_the_same_words(command, tmp_path, monkeypatch, case):
    source, damage, _ = DAMAGE[case]
    folder = copy_of(FIXTURES / source, tmp_path)
    damage(folder)
    with pytest.raises(moefuse.CheckpointError) as refusal:
        moefuse.load(folder, device="cpu")
    monkeypatch.delattr(Index, "read")
    assert command("inspect", folder, "--device", "cpu")[0] == f"moefuse: error: {refusal.value}"


@pytest.mark.parametrize(("write", "scheme", "element"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_dry_run_finds_each_layout_s_format(tmp_path, write, scheme, element):
    real = open_weights(tmp_path, named("m", write(*SHAPE)[0]), scheme)
    checkpoint = Checkpoint(tmp_path, None)
    arguments = checkpoint.index(str), checkpoint.quantization, str
    dry, cpu = DryWeights(*arguments), torch.device("cpu")
    loaded = formats.format_of(real.matrix("m", SHAPE, cpu))
    assert formats.format_of(dry.matrix("m", SHAPE, cpu)) == loaded
    assert Headers(*arguments).matrix("m", SHAPE).format == loaded
    dry.check_all_read([])
