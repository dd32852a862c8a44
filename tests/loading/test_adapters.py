"""A PEFT LoRA gives PEFT's logits on every path, or is refused by name."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import moefuse
from moefuse import layers
from moefuse.hf import planning
from moefuse.models import walker
from tests.support import engines
from tests.support.cases import ON_GPU
from tests.support.checkpoint_files import FIXTURES, add_tokenizer, expected
from tests.support.mock_hub import HUB_ID, serving
from tests.support.models import greedy_tokens, relative_error, save_random_model
from tests.support.ranks import run_ranks, slow

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("cpu_kernels")

IDS = torch.arange(3, 93, 3).view(2, 15)
EXACT = {"device": "cpu", "activation_dtype": "float"}
FLAGS = "--device", "cpu", "--activation-dtype", "float"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
Q = "base_model.model.model.layers.0.self_attn.q_proj"
PATTERNS = {
    "rank_pattern": {"v_proj": 2, r"layers\.1\..*_proj": 6},
    "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 3, "proj": 99, "up_proj": 1},
}
_MLP = "gate_proj", "up_proj", "down_proj"
CASES = {
    "qwen2_moe": {
        "target_modules": [f"{each}_proj" for each in "qkvo"]
        + ["shared_expert_gate", *(f"shared_expert.{each}" for each in _MLP)],
        **PATTERNS,
    },
    "deepseek_v3": {
        "target_modules": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
        + [f"{block}.{each}" for block in ("mlp", "shared_experts") for each in _MLP],
        "use_rslora": True,
    },
    "granitemoe": {"target_modules": r".*\.1\.self_attn\.[ko]_proj"},
}


def save_pair(folder, family):
    """Gives PEFT's own model, as it loads what it saved."""
    stock = save_random_model(folder / "model", family, eos_token_id=None)
    add_tokenizer(folder / "model", 96)
    plain = stock(IDS).logits
    config = peft.LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, **CASES[family])
    adapted = peft.get_peft_model(stock, config)
    adapted.save_pretrained(folder / "lora")
    adapted = peft.PeftModel.from_pretrained(adapted.unload(), folder / "lora")
    assert relative_error(plain, adapted(IDS).logits) > 0.05
    return adapted.requires_grad_(False)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    return folder / "model", folder / "lora", save_pair(folder, "qwen2_moe")


@pytest.mark.parametrize("family", CASES)
def test_every_path_gives_peft_s_answer(tmp_path, caplog, family):
    stock = save_pair(tmp_path, family)
    planning.report_once.cache_clear()
    dtype = "float16" if ON_GPU else "float32"
    model = moefuse.load(tmp_path / "model", adapter=tmp_path / "lora", dtype=dtype)
    logits = model(IDS.to(model.device)).logits
    assert relative_error(logits, stock(IDS).logits) < engines.TOLERANCE
    engine, requests = planning.serving_engine(model, engines.SMALL), engines.requests_of([9, 4], 4)
    engines.assert_as_stock(stock, requests, engines.answer(engine, requests))
    if not ON_GPU:
        assert greedy_tokens(model, [5, 9], 5) == greedy_tokens(stock, [5, 9], 5)
        assert ("a LoraLinear stands" in caplog.text) == (family in engines.FUSED)


def test_a_gpu_s_fused_step_does_not_join_adapted_projections(saved):
    _, weights = walker.walk(moefuse.load(saved[0], adapter=saved[1], **EXACT))
    own = weights.layers[0].attention
    assert layers.join_linears([own.query, own.key, own.value]) is None


def test_an_adapter_beside_the_weights_applies_to_the_commands(saved, command, tmp_path):
    model, lora, stock = saved
    for folder in model, lora:
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    answer = [f"w{id}" for id in greedy_tokens(stock, [5, 9], 6)]
    for source in [tmp_path], [model, "--adapter", lora]:
        _, out, err = command("generate", *source, "w5 w9", "--max-new-tokens", 6, *FLAGS)
        assert out.split() == answer and "a LoRA" in err
    plain, adapted = (json.loads(command("inspect", it, "--json")[1]) for it in (model, tmp_path))
    values = sum(each.numel() for each in load_file(lora / WEIGHTS).values())
    assert adapted["bytes"] - plain["bytes"] == values * (2 if ON_GPU else 4)
    assert "PEFT adapter" in command("quantize", tmp_path, tmp_path / "out")[0]
    assert "only one can be" in command("inspect", tmp_path, "--adapter", lora)[0]
    assert f"load {model}, and give this as the adapter" in command("inspect", lora)[0]


def test_a_quantized_checkpoint_keeps_its_packed_weights(tmp_path):
    """With a router's LoRA too, as PEFT saved one before transformers 5."""
    folder = FIXTURES / "gptq_qwen2_moe_4b"
    plain, (ids, unadapted), tensors = moefuse.load(folder, **EXACT), expected(folder), {}
    names = {"self_attn.o_proj": "self_attn.o_proj", "mlp.gate": "mlp.router"}
    for stored, name in names.items():
        module = plain.model.layers[0].get_submodule(name)
        rows, columns = module.weight.shape if "gate" in stored else (module.out_features,) * 2
        down, up = torch.randn(2, columns) / 8, torch.randn(rows, 2) / 8
        module.register_forward_hook(lambda _, x, y, a=down, b=up: y + 4 * x[0] @ a.T @ b.T)
        prefix = f"base_model.model.model.layers.0.{stored}"
        tensors |= {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
    save_file(tensors, tmp_path / WEIGHTS)
    (tmp_path / CONFIG).write_text(json.dumps({"r": 2, "target_modules": ["o_proj", "gate"]}))
    model = moefuse.load(folder, adapter=tmp_path, **EXACT)
    wanted = plain(ids).logits
    assert (
        relative_error(model(ids).logits, wanted) < 1e-4 < 0.01 < relative_error(unadapted, wanted)
    )
    ours, theirs = (each.model.layers[0].self_attn.o_proj for each in (model, plain))
    assert ours.base._packed().layout == theirs._packed().layout


def test_an_adapter_from_the_hub(saved, command, monkeypatch, tmp_path):
    model, lora, stock = saved
    with serving(monkeypatch, tmp_path) as hub:
        hub.publish(lora)
        hub.files["chat_template.jinja"] = b"w7 {{ messages[0].content }}"
        assert command("inspect", model, "--adapter", HUB_ID)[0] == 0
        assert hub.downloaded_weights() == []
        logits = moefuse.load(model, adapter=HUB_ID, **EXACT)(IDS).logits
        out = command("generate", model, "w5", "--adapter", HUB_ID, "--max-new-tokens", 6, *FLAGS)[
            1
        ]
    assert out.split() == [f"w{id}" for id in greedy_tokens(stock, [7, 5], 6)]
    assert relative_error(logits, stock(IDS).logits) < 1e-4


def logits_of_two_ranks(model, lora):
    return moefuse.load(model, adapter=lora, tensor_parallel_size=2, **EXACT)(IDS).logits


@slow
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3"])
def test_each_rank_takes_its_part(tmp_path, family):
    wanted = save_pair(tmp_path, family)(IDS).logits
    for logits in run_ranks(2, logits_of_two_ranks, tmp_path / "model", tmp_path / "lora"):
        assert relative_error(logits, wanted) < 1e-4


_ONES = torch.ones(4, 128)
REFUSED = {  # words of the message: settings, and tensors (None drops one)
    "use_dora": ({"use_dora": True}, {}),
    "lora_bias": ({"lora_bias": True}, {}),
    "'pissa'": ({"init_lora_weights": "pissa"}, {}),
    "alora_invocation_tokens": ({"alora_invocation_tokens": [5]}, {}),
    "layer_replication": ({"layer_replication": [[0, 2], [0, 2]]}, {}),
    "of_next_year": ({"of_next_year": 1}, {}),
    "'IA3'": ({"peft_type": "IA3"}, {}),
    "target_parameters": ({"target_parameters": ["mlp.gate.weight"]}, {}),
    "lora_alpha cannot be '8'": ({"lora_alpha": "8"}, {}),
    "does not target": ({"target_modules": ["q_proj"]}, {}),
    "_config.json does not": ({"layers_to_transform": [1]}, {}),
    "need floats [5, ": ({"r": 5}, {}),
    "routed experts": ({}, {Q.replace("self_attn.q_proj", "mlp.experts.lora_A.weight"): _ONES}),
    "lm_head.weight": (
        {"modules_to_save": ["lm_head"]},
        {"base_model.model.lm_head.weight": _ONES},
    ),
    "changes lm_head": ({}, {"base_model.model.lm_head.lora_A.weight": _ONES}),
    "base_layer.bias": ({"bias": "all"}, {f"{Q}.base_layer.bias": _ONES[0]}),
    "lora_B.weight is missing": ({}, {f"{Q}.lora_B.weight": None}),
    "not finite": ({}, {f"{Q}.lora_A.weight": _ONES * torch.inf}),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_is_not_applied_is_refused_by_name(saved, tmp_path, words):
    (model, lora, _), (settings, changes) = saved, REFUSED[words]
    (tmp_path / CONFIG).write_text(json.dumps(json.loads((lora / CONFIG).read_text()) | settings))
    tensors = (load_file(lora / WEIGHTS) | changes).items()
    save_file({name: each for name, each in tensors if each is not None}, tmp_path / WEIGHTS)
    with pytest.raises(moefuse.CheckpointError, match=re.escape(words)):
        moefuse.load(model, adapter=tmp_path)


def test_peft_around_a_packed_model_is_refused_and_leaves_it_whole(saved):
    model = moefuse.load(saved[0], **EXACT)
    before = model(IDS).logits
    for adapt in model.load_adapter, lambda lora: peft.PeftModel.from_pretrained(model, lora):
        with pytest.raises(TypeError, match=r"PeftModel.*adapter="):
            adapt(str(saved[1]))
        assert torch.equal(model(IDS).logits, before)
