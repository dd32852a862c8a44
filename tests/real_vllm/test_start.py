"""What happens before vLLM builds a model: the check of its release, and the config."""

import copy
import inspect
import pickle
import sys
from unittest import mock

import pytest
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import FusedMoERouter
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from moefuse import vllm_plugin
from moefuse.vllm_plugin import releases, support
from moefuse.vllm_plugin.linear import MoefuseLinearMethod
from tests.real_vllm.engine import AUTO_ROUND, engine_config, served_copy
from tests.support import stored_formats
from tests.support.checkpoint_files import change_config

OVERRIDDEN = {"get_quant_method", "apply_vllm_mapper", "get_checkpoint_weight_mapper"}


@pytest.fixture
def folder(tmp_path):
    return served_copy("awq_mixtral_g32_sharded", tmp_path)


@pytest.fixture
def warned():
    """vLLM's loggers keep their records to themselves."""
    with mock.patch.object(vllm_plugin.log(), "warning") as warning:
        yield lambda: [call.args[0] % call.args[1:] for call in warning.call_args_list]


@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.35.1rc1.dev4+g1234", "0.36.0"])
def test_a_tested_release_passes_in_silence(version, warned):
    releases.check(version)
    assert not warned()


@pytest.mark.parametrize("version", ["0.99.0", "1.2.0", "dev"])
def test_a_newer_release_is_said_once_to_be_untested(folder, monkeypatch, warned, version):
    monkeypatch.setattr("vllm.__version__", version)
    engine_config(folder, quantization=None)
    assert not warned()
    for _ in range(2):
        pickle.loads(pickle.dumps(engine_config(folder).quant_config))
    (message,) = warned()
    assert f"untested with vLLM {version}" in message


@pytest.mark.parametrize("version", ["0.31.2", "0.4.0"])
def test_an_older_release_is_refused(version):
    with pytest.raises(ValueError, match=f"vLLM {version}; install 0.32 or later"):
        releases.check(version)


def without_a_method(patch):
    patch.delattr(FusedMoERouter, "select_experts")


def without_an_instances_attribute(patch):
    patch.setattr(FusedMoERouter, "__init__", lambda self: None)
    patch.delattr(FusedMoERouter, "bias_vl", raising=False)


def without_a_class(patch):
    patch.delitem(sys.modules, "moefuse.vllm_plugin.choice", raising=False)
    patch.delattr(linear, "LinearBase")


def with_a_new_argument(patch):
    patch.setattr(FusedMoEMethodBase, "apply_monolithic", lambda self, layer, x, x_scale: None)


def with_a_new_abstract_method(patch):
    patch.setattr(MoefuseLinearMethod, "__abstractmethods__", frozenset({"warm_up"}))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (without_a_method, "FusedMoERouter has no select_experts"),
        (without_an_instances_attribute, "FusedMoERouter has no bias_vl"),
        (without_a_class, "cannot import name 'LinearBase'"),
        (with_a_new_argument, "FusedMoEMethodBase.apply_monolithic is given x_scale"),
        (with_a_new_abstract_method, "LinearMethodBase needs a method warm_up"),
    ],
)
def test_a_release_that_lacks_what_we_use_is_refused(folder, monkeypatch, change, reason):
    engine_config(folder)
    change(monkeypatch)
    engine_config(folder, quantization=None)
    with pytest.raises(ValueError, match=reason):
        engine_config(folder)


def test_a_release_that_we_cannot_register_with_still_starts(monkeypatch, warned):
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    vllm_plugin.register()
    assert "register_quantization_config" in warned()[0]


@pytest.mark.parametrize(
    ("source", "scheme"),
    [
        ("awq_mixtral_g32_sharded", None),
        ("awq_mixtral_g32_sharded", stored_formats.FP8),
        ("awq_mixtral_g32_sharded", AUTO_ROUND),
        ("gptq_qwen2_moe_4b", None),
        ("ct_qwen3_moe_w4a16_asym", None),
        ("modelopt_qwen3_moe_nvfp4", None),
        ("mxfp4_gpt_oss", None),
    ],
)
def test_the_config_is_the_one_that_vllm_would_make(tmp_path, source, scheme):
    folder = served_copy(source, tmp_path)
    if scheme is not None:
        change_config(folder, lambda config: config.update(quantization_config=scheme))
    own = engine_config(folder, quantization=None, dtype="bfloat16").quant_config
    made = engine_config(folder, dtype="bfloat16").quant_config
    assert "Moefuse" not in type(own).__name__
    for ours in (made, pickle.loads(pickle.dumps(made)), copy.copy(made), copy.deepcopy(made)):
        assert isinstance(ours, type(own)) and ours.get_name() == own.get_name()
        assert vars(ours).keys() == vars(own).keys() | {"_choice"}
        names = (name for name in dir(QuantizationConfig) if not name.startswith("__"))
        found = {
            name: [inspect.getattr_static(each, name) for each in (ours, own)] for name in names
        }
        assert {name for name, (a, b) in found.items() if a != b} - {"_abc_impl"} == OVERRIDDEN


def test_a_part_of_the_config_that_points_back_finds_ours(folder):
    change_config(folder, lambda config: config.update(quantization_config=AUTO_ROUND))
    config = engine_config(folder).quant_config
    assert any(each is config for each in vars(config.config_parser).values())


def test_a_format_is_refused_before_its_weights_are_needed(folder):
    change_config(folder, lambda config: config["quantization_config"].update(quant_method="hqq"))
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    with pytest.raises(ValueError, match="does not support quant_method 'hqq'"):
        engine_config(folder)


def test_load_balancing_is_refused(folder):
    config = engine_config(folder)
    support.check_features(config)
    config.parallel_config.enable_eplb = True  # on a CPU, vLLM refuses the option before we can
    with pytest.raises(ValueError, match="expert load balancing"):
        support.check_features(config)
