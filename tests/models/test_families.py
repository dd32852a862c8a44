"""Each MoE family against stock transformers, and the families that must be refused."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    Qwen3OmniMoeThinkerForConditionalGeneration,
)

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.hf.configs import longest_context
from moefuse.loading import describe_kernels
from moefuse.models import families
from tests.support.altered_checkpoints import added, nest
from tests.support.checkpoint_files import change_tensors
from tests.support.engines import greedy_answer
from tests.support.models import (
    ALL_FAMILIES,
    FAMILIES,
    greedy_tokens,
    relative_error,
    save_random_model,
)

pytestmark = pytest.mark.usefixtures("cpu_kernels")

IDS = torch.arange(3, 93, 3).view(2, 15)
PROMPT = [5, 6, 7]
FURTHER_FAMILIES = [family for family in ALL_FAMILIES if family not in FAMILIES]
_FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
UNLISTED = {
    "phimoe": _FOUR_EXPERTS,
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2, "head_dim": 32},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 64},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1},
}


def load(folder, **options):
    return moefuse.load(folder, **{"device": "cpu"} | options)


def assert_matches(model, stock):
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 1e-5
    assert greedy_tokens(model, PROMPT, 4) == greedy_tokens(stock, PROMPT, 4)


def modules_of(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def test_every_row_of_the_table_has_a_tiny_model():
    assert families.FAMILIES.keys() & CONFIG_MAPPING.keys() <= ALL_FAMILIES.keys()


@pytest.mark.parametrize("family", FURTHER_FAMILIES)
def test_a_listed_family_matches_stock_transformers(tmp_path, family):
    # At this gain a tenth of gpt-oss's values pass its clamp of 7.
    stock = save_random_model(tmp_path, family, expert_gain=8 if family == "gpt_oss" else 1)
    model = load(tmp_path)
    assert_matches(model, stock)
    assert bool(modules_of(model, moefuse.FusedMoE)) == (family != "deepseek_v4")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *UNLISTED.items(),
        ("nemotron_h", {"moe_latent_size": 64}),
        ("deepseek_v4", {"scoring_func": "sigmoid"}),
    ],
)
def test_a_family_with_another_rule_keeps_its_router_and_gets_packed_experts(
    tmp_path, family, changes
):
    stock = save_random_model(tmp_path, family, **changes)
    model = load(tmp_path)
    assert_matches(model, stock)
    assert modules_of(model, moefuse.Experts)
    assert "the model's own router" in describe_kernels(model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("lfm2_moe", {"use_expert_bias": False}), ("olmoe", {"hidden_act": "gelu_pytorch_tanh"})],
)
def test_a_familys_settings_are_followed(tmp_path, family, changes):
    stock = save_random_model(tmp_path, family, **changes)
    assert_matches(load(tmp_path), stock)


def test_lfm2_adds_its_epsilon_to_small_scores(tmp_path):
    stock = save_random_model(tmp_path, "lfm2_moe")
    ours, theirs = (each.model.layers[-1].feed_forward for each in (load(tmp_path), stock))
    x = torch.linalg.pinv(theirs.gate.weight) @ (torch.randn(len(theirs.gate.weight), 5) - 15)
    assert relative_error(ours(x.T[None]), theirs(x.T[None])) < 1e-4


def test_the_language_model_of_a_vision_checkpoint_loads(tmp_path):
    text = save_random_model(tmp_path / "text", "qwen3_5_moe_text").config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = AutoConfig.for_model("qwen3_5_moe", text_config=text, vision_config=vision)
    stock = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    stock.save_pretrained(tmp_path)
    assert relative_error(load(tmp_path)(IDS).logits, stock(IDS).logits) < 1e-5


_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_TEXT = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 4, 4]}
_QWEN3_VL = {"head_dim": 32, "rope_parameters": _ROPE | {"mrope_interleaved": True}}
_ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MULTIMODAL = {
    # transformers renormalizes here whatever the config says.
    "qwen3_vl_moe": _QWEN3_VL | _ROUTED | {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_omni_moe_thinker": _QWEN3_VL | _ROUTED | {"norm_topk_prob": False},
    "glm4v_moe": {
        "rope_parameters": _ROPE | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.5},
        **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        **{"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.5},
    },
    "qwen3_vl": _QWEN3_VL,
    "qwen2_5_vl": {"rope_parameters": _ROPE},
    "qwen2_vl": {"rope_parameters": _ROPE},
}


def save_multimodal_model(folder, family):
    parts = {"text_config": _TEXT | copy.deepcopy(MULTIMODAL[family])}
    parts["vision_config"] = _VISION | {"out_hidden_size": 32, "embed_dim": 32}
    build = AutoModelForImageTextToText.from_config
    if "omni" in family:
        parts["audio_config"] = {"encoder_layers": 1, "d_model": 40, "downsample_hidden_size": 8}
        build = Qwen3OmniMoeThinkerForConditionalGeneration._from_config
    stock = build(AutoConfig.for_model(family, **parts), experts_implementation="eager")
    for tensor in stock.eval().requires_grad_(False).state_dict().values():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor.uniform_(0.5, 1.5)
    stock.save_pretrained(folder)
    return stock


@pytest.mark.parametrize("family", [*MULTIMODAL, "qwen3_omni_moe"])
def test_a_multimodal_model_gives_its_logits_for_text(tmp_path, family):
    stock = save_multimodal_model(tmp_path, family + "_thinker" * (family not in MULTIMODAL))
    if family not in MULTIMODAL:
        nest(tmp_path, family, "thinker.{}".format, "thinker_config")
        added("talker.model.norm.weight", "code2wav.weight")(tmp_path)
    with pytest.warns(UserWarning, match="only the language model is loaded"):
        model = load(tmp_path)
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 1e-5
    assert bool(modules_of(model, moefuse.FusedMoE)) == ("moe" in family)
    positions = stock.config.text_config.max_position_embeddings
    assert longest_context(Checkpoint(tmp_path, None)) == positions
    tokens = greedy_tokens(model, PROMPT, 4)
    logits = stock(torch.tensor([PROMPT + tokens[:-1]])).logits
    assert logits[0, len(PROMPT) - 1 :].argmax(1).tolist() == tokens


@pytest.mark.filterwarnings("ignore:only the language model")
def test_qwen3_vl_loads_and_quantizes_from_its_published_orientation(command, tmp_path):
    def turn(all):
        stacks = [name for name in all if ".experts." in name]
        all.update({name: ours[name].mT.contiguous() for name in stacks})

    source, out = tmp_path / "source", tmp_path / "out"
    stock = save_multimodal_model(source, "qwen3_vl_moe")
    ours = stock.state_dict()
    change_tensors(source, turn)
    assert relative_error(load(source)(IDS).logits, stock(IDS).logits) < 1e-5
    assert command("quantize", source, out, "--device", "cpu")[0] == 0
    assert torch.equal(load(out)(IDS).logits, load(source, quantize="int4")(IDS).logits)


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("ernie4_5_vl_moe", "transformers cannot build its language model"),
        *((name, "packed weights") for name in ("mamba", "mamba2", "falcon_mamba", "rwkv")),
    ],
)
def test_a_family_is_refused_from_its_config_alone(tmp_path, model_type, reason):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(moefuse.CheckpointError, match=f"'{model_type}' is not supported.*{reason}"):
        load(tmp_path)


@pytest.mark.parametrize("family", ["mamba", "rwkv"], ids=["while-built", "while-run"])
def test_an_unknown_dense_family_that_needs_a_packed_weight_is_refused(
    tmp_path, monkeypatch, family
):
    save_random_model(tmp_path, family)
    monkeypatch.setattr(families, "_READ_WEIGHTS", ())
    with pytest.raises(moefuse.CheckpointError, match=f"'{family}' is not supported.*'weight'"):
        load(tmp_path)


@pytest.mark.parametrize("layers", ["layers", "blocks"], ids=["published", "saved-again"])
def test_the_multimodal_family_s_own_names_are_followed(tmp_path, layers):
    stock = save_random_model(tmp_path, "deepseek_v3")
    nest(tmp_path, "kimi_k25", lambda name: f"language_model.{name}".replace("layers", layers))
    assert relative_error(load(tmp_path)(IDS).logits, stock(IDS).logits) < 1e-5


def test_a_tensor_that_the_multimodal_family_rearranges_is_refused(tmp_path):
    AutoConfig.for_model("minimax_m3_vl").save_pretrained(tmp_path)
    name = "language_model.model.layers.0.mlp.gate_proj.weight"
    save_file({name: torch.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(moefuse.CheckpointError, match=r"gate_proj\.weight is stored in a form"):
        load(tmp_path)


def test_deepseek_v4_loads_under_its_makers_names(tmp_path):
    def as_published(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.").replace("embed_tokens", "embed")] = tensors.pop(
                name
            )

    stock = save_random_model(tmp_path, "deepseek_v4")
    change_tensors(tmp_path, as_published)
    assert relative_error(load(tmp_path)(IDS).logits, stock(IDS).logits) < 1e-5


def test_an_unlisted_family_that_needs_a_packed_weight_is_refused(tmp_path, monkeypatch):
    stock = save_random_model(tmp_path, "phimoe", **UNLISTED["phimoe"])
    attention = type(stock.model.layers[0].self_attn)
    monkeypatch.setattr(attention, "forward", lambda self, **_: self.q_proj.weight)
    with pytest.raises(moefuse.CheckpointError, match="'phimoe' is not supported"):
        load(tmp_path)


def test_gpt_oss_reports_router_logits_with_their_bias(tmp_path):
    stock = save_random_model(tmp_path, "gpt_oss")
    ours, theirs = (each(IDS, output_router_logits=True) for each in (load(tmp_path), stock))
    assert relative_error(torch.cat(ours.router_logits), torch.cat(theirs.router_logits)) < 1e-5


@pytest.mark.parametrize("model_type", ["llama4_text", "jetmoe", "dbrx"])
def test_a_family_without_the_experts_interface_is_refused_by_name(tmp_path, model_type):
    extra = {"attn_config": {"rope_theta": 1e4}} if model_type == "dbrx" else {}
    AutoConfig.for_model(model_type, num_hidden_layers=2, **extra).save_pretrained(tmp_path)
    with pytest.raises(moefuse.CheckpointError, match=f"'{model_type}' is not supported"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("attribute", "replacement", "message"),
    [
        ("_apply_gate", lambda self, both: both.chunk(2, -1)[0].clamp(max=40), "an activation"),
        ("state_dict", lambda self: {"down_proj": 0, "output_gain": 0}, "output_gain"),
    ],
)
def test_experts_that_compute_something_else_are_refused(
    tmp_path, monkeypatch, attribute, replacement, message
):
    stock = save_random_model(tmp_path, "phimoe", **UNLISTED["phimoe"])
    monkeypatch.setattr(type(stock.model.layers[0].mlp.experts), attribute, replacement)
    with pytest.raises(moefuse.CheckpointError, match=f"'phimoe' is not supported.*{message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in ("gpt_oss", "nemotron_h", "deepseek_v4")),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in FURTHER_FAMILIES),
    ],
)
def test_a_listed_family_runs_in_bfloat16(tmp_path, family, device):
    stock = save_random_model(tmp_path, family)
    model = load(tmp_path, device=device, dtype="bfloat16")
    expected, logits = stock(IDS).logits, model(IDS.to(device)).logits.float().cpu()
    # The median, because rounding may tip a near tie between two experts for a token.
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03
    assert len(greedy_answer(model, PROMPT, 4)) == 4


def test_deepseek_v4_runs_in_float16(tmp_path):
    stock = save_random_model(tmp_path, "deepseek_v4")
    expected, logits = stock(IDS).logits, load(tmp_path, dtype="float16")(IDS).logits
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.01
