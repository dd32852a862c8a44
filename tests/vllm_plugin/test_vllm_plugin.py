"""The parts of the vLLM plugin that need no vLLM. The rest is in tests/real_vllm."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from moefuse import Activation, Routing
from moefuse.vllm_plugin import rules, support
from tests.support.cases import expected_route


@pytest.mark.parametrize("version", ["0.32.0", "0.35.1rc1.dev4+g1234", "0.32.0+cpu"])
def test_known_releases(version):
    support.check_version(version)


@pytest.mark.parametrize("version", ["0.31.2", "0.4.0", "0.36.0", "1.33.0", "dev"])
def test_other_releases_are_refused(version):
    with pytest.raises(ValueError, match=f"vLLM {version}; install a release from"):
        support.check_version(version)


def test_the_entry_point_imports_nothing_until_it_is_called():
    code = "import sys, moefuse.vllm_plugin; sys.exit(bool({'torch', 'vllm'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("targets", [None, ["qkv_proj", "experts"], ["w2"], ["layers.0.experts"]])
def test_lora_on_experts_is_refused(targets):
    support.check_lora(SimpleNamespace(target_modules=["qkv_proj"]), "layers.0.experts")
    with pytest.raises(ValueError, match="LoRA on experts"):
        support.check_lora(SimpleNamespace(target_modules=targets), "layers.0.experts")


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
