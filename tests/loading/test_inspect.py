"""`moefuse inspect`, against what the fixtures are known to hold and what loading them gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import moefuse
from moefuse import formats
from moefuse.checkpoints import Checkpoint
from moefuse.checkpoints.dry_run import DryWeights
from moefuse.checkpoints.headers import Headers
from moefuse.checkpoints.index import Index
from moefuse.hf import planning
from moefuse.runtime import memory
from tests.support.altered_checkpoints import DAMAGE
from tests.support.checkpoint_files import FIXTURES, all_checkpoints, change_config, copy_of
from tests.support.layout_cases import LAYOUTS, SHAPE
from tests.support.models import save_random_model, tiny_config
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


CONFIGS = FIXTURES.parents[1] / "benchmarks" / "configs"


def test_a_config_alone_gives_active_parameters_and_the_context(inspect, command, monkeypatch):
    """Mixtral: 46.7B parameters, 12.9B active, and 32 layers of 8 key and value heads of 128."""
    folder, token = CONFIGS / "mixtral-8x7b", 32 * 2 * 8 * 128 * 2
    free = 2 * 46_702_792_704 + 2 * (1024 + 32) * token  # half is for the cache and a spare page
    monkeypatch.setattr(memory, "pools", lambda device: [memory.Pool((), free, "here")])
    report = inspect(folder, "--dtype", "bfloat16")
    assert (report["parameters"], report["active_parameters"]) == (46_702_792_704, 12_879_925_248)
    assert report["cache"] == {
        "token_bytes": token,
        "windows": [],
        "state_bytes": 0,
        "context": 1024,
    }
    assert "tokens fit, of the model's 32,768" in command("inspect", folder, "--device", "cpu")[1]


@pytest.mark.parametrize(
    "family", ["gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h", "gemma4_text"]
)
def test_the_cache_is_what_the_engine_takes(inspect, tmp_path, family):
    save_random_model(tmp_path, family)
    layout = planning.pick_runner(moefuse.load(tmp_path, device="cpu"), batches=False).layout
    cache = inspect(tmp_path)["cache"]
    windows = {each["tokens"]: each["token_bytes"] for each in cache["windows"]}
    assert {None: cache["token_bytes"], **windows} == layout.token_bytes
    assert cache["state_bytes"] == (layout.state_bytes or 0)


def test_compressed_keys_count_for_each_token(inspect, tmp_path):
    """One layer keeps a key of 64 and an indexer's of 32 for every 4 tokens."""
    tiny_config("deepseek_v4").save_pretrained(tmp_path)
    assert inspect(tmp_path)["cache"]["token_bytes"] == (64 + 32) * 4 // 4


@pytest.mark.parametrize("folder", all_checkpoints(), ids=lambda folder: folder.name)
def test_a_quantized_config_alone_gives_about_the_size(inspect, tmp_path, folder):
    for path in folder.glob("*config.json"):
        shutil.copy(path, tmp_path)
    if folder.name.startswith("autoround"):  # it states float16 whatever it leaves unquantized
        stored = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].dtype
        stated = dict.fromkeys(["dtype", "torch_dtype"], str(stored).removeprefix("torch."))
        change_config(tmp_path, lambda config: config.update(stated))
    alone, whole = inspect(tmp_path), inspect(folder)
    assert alone["config_alone"] and not whole["config_alone"]
    assert alone["bytes"] == pytest.approx(whole["bytes"], rel=0.1)
