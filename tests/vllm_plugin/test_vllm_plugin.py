"""The parts of the vLLM plugin that need no vLLM. The rest is in tests/real_vllm."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from moefuse import Activation, Routing
from moefuse.vllm_plugin import forward, probing, rules, support
from tests.support.cases import expected_route


def test_the_entry_point_imports_nothing_until_it_is_called():
    code = "import sys, moefuse.vllm_plugin; sys.exit(bool({'torch', 'vllm'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("targets", [None, ["qkv_proj", "experts"], ["w2"], ["layers.0.experts"]])
def test_lora_on_experts_is_refused(targets):
    support.check_lora(SimpleNamespace(target_modules=["qkv_proj"]), "layers.0.experts")
    with pytest.raises(ValueError, match="LoRA on experts"):
        support.check_lora(SimpleNamespace(target_modules=targets), "layers.0.experts")


def test_a_loader_that_takes_rows_is_followed():
    def loader(parameter, stored):
        parameter.data.copy_(torch.cat([stored[4:8], stored[8:9], stored[1:3]]))

    assert probing.rows_taken(loader, (10, 3), 7) == [slice(4, 9), slice(1, 3)]


@pytest.mark.parametrize(
    "loader",
    [
        lambda parameter, stored: parameter.copy_(stored[:2].flip(1)),
        lambda parameter, stored: parameter.copy_(stored[:2] * 2),
        lambda parameter, stored: parameter.copy_(stored[:2] + stored[2:]),
        lambda parameter, stored: parameter[:1].copy_(stored[:1]),
        lambda parameter, stored: parameter.load_row_parallel_weight(stored),
    ],
    ids=["columns", "scaled", "summed", "unfilled", "raises"],
)
def test_other_loaders_are_not(loader):
    assert probing.rows_taken(loader, (4, 3), 2) is None


@pytest.mark.parametrize(
    "use",
    [
        lambda weight: torch.nn.functional.linear(torch.ones(1, 2), weight),
        lambda weight: torch.cat([torch.ones(2, 2), weight]),
        lambda weight: torch.ones(1, 2) @ weight,
        lambda weight: weight.T,
        lambda weight: weight[2:],
    ],
    ids=["linear", "cat", "matmul", "T", "slice"],
)
def test_a_use_of_a_packed_layers_weight_is_refused_by_name(use):
    weight = forward.NoWeight(torch.empty(0, dtype=torch.float16), False)
    weight.module = "layers.0.o_proj"
    assert (weight.dtype, weight.device.type) == (torch.float16, "cpu")
    assert type(weight.new_empty(0)) is torch.Tensor
    with pytest.raises(ValueError, match=r"reads layers\.0\.o_proj\.weight"):
        use(weight)


def activation_of(name, limit=None, alpha=None, beta=None):
    settings = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    return rules.activation_of(SimpleNamespace(activation=SimpleNamespace(value=name), **settings))


def test_activations():
    assert activation_of("silu", 10.0) == Activation("silu", 10.0)
    assert activation_of("relu2_no_mul") == Activation("relu2")
    assert activation_of("swigluoai") == Activation("gpt_oss", 7.0, 1.702)
    assert activation_of("swigluoai_uninterleave", 5.0, 1.5, 1.0) == Activation("gpt_oss", 5.0, 1.5)


@pytest.mark.parametrize(
    "settings",
    [("situ",), ("swiglustep",), ("gelu", 7.0), ("silu", None, 2.0), ("swigluoai", 5.0)],
    ids=str,
)
def test_other_activations_are_refused(settings):
    with pytest.raises(ValueError, match="activation"):
        activation_of(*settings)


class FusedTopKBiasRouter:
    """Under the name of one of vLLM's, with any rule."""

    bias_vl = None

    def __init__(self, routing, bias):
        self.select_experts = lambda x, logits: expected_route(logits, routing, bias)


def test_routing_is_fused_only_if_the_router_agrees():
    layer = SimpleNamespace(
        top_k=2,
        global_num_experts=8,
        hidden_size=4,
        params_dtype=torch.float32,
        scoring_func="sigmoid",
        renormalize=True,
        use_grouped_topk=True,
        num_expert_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
        e_score_correction_bias=torch.rand(8),
        custom_routing_function=None,
        moe_config=SimpleNamespace(has_hash_routing=False),
    )
    rule = {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "group_score": "top2_sum"}

    def found(**changes):
        router = FusedTopKBiasRouter(Routing(2, **rule | changes), layer.e_score_correction_bias)
        return rules.routing_of(layer, router, torch.device("cpu"))

    assert found(routed_scale=2.5) == Routing(2, routed_scale=2.5, **rule)
    for changes in ({}, {"routed_scale": 2.5, "top_groups": 1}):
        with pytest.raises(rules.OtherRule, match="does not compute"):
            found(**changes)
