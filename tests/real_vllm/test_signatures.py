"""What the plugin takes from vLLM is in the source of an official release, which is not run.

MOEFUSE_VLLM_SOURCE names the folder that holds that release's `vllm` package.
"""

import ast
import functools
import os
import re
from pathlib import Path

import pytest

from moefuse import vllm_plugin
from moefuse.vllm_plugin import releases, rules

PLUGIN, OURS = Path(vllm_plugin.__file__).parent, vllm_plugin.__name__
MOE, LAYERS = "vllm.model_executor.layers.fused_moe", "vllm.model_executor.layers"
EXPERTS = f"{MOE}.routed_experts:RoutedExperts"
# The classes that the plugin's variables can have, by file.
VARIABLES = {
    "choice": {
        "engine": "VllmConfig",
        "engine.model_config": "ModelConfig",
        "engine.device_config": "DeviceConfig",
        "own": "QuantizationConfig",
        "mapper": "WeightsMapper",
    },
    "config": {"super()": "QuantizationConfig"},
    "experts": {
        "layer": "RoutedExperts",
        "layer.expert_map_manager": "ExpertMapManager",
        "moe": "FusedMoEConfig",
        "self.moe": "FusedMoEConfig",
        "engine": "VllmConfig",
        "engine.aux_output_config": "AuxOutputConfig",
        "engine.compilation_config": "CompilationConfig",
        "self._engine.compilation_config": "CompilationConfig",
        "runner": "MoERunner",
        "context": "ForwardContext",
        "envs": "envs",
    },
    "head": {"engine": "VllmConfig", "engine.model_config": "ModelConfig"},
    "linear": {
        "layer": "QKVParallelLinear ParallelLMHead",
        "shard": "VocabParallelEmbeddingShardIndices",
    },
    "rules": {
        "layer": "RoutedExperts",
        "layer.moe_config": "FusedMoEConfig",
        "router": "FusedMoERouter",
    },
    "stock": {"config": "QuantizationConfig", "current_platform": "Platform"},
    "stored": {
        "load": "LoadConfig",
        "envs": "envs",
        "DefaultModelLoader(load)": "DefaultModelLoader",
    },
    "support": {
        "config": "VllmConfig",
        "config.model_config": "ModelConfig",
        "parallel": "ParallelConfig",
        "load": "LoadConfig",
        "offload": "OffloadConfig",
        "offload.uva": "UVAOffloadConfig",
        "offload.prefetch": "PrefetchOffloadConfig",
        "lora": "LoRAConfig",
    },
}
# Each method of a base class that we do not override, under the reason why that is right.
LEFT_TO_VLLM = {
    "config:MoefuseConfig": {
        "forwarded to the checkpoint's own config, as test_start.py sees": (
            "get_cache_scale_mapper get_kv_cache_dtype get_linear_format get_from_keys "
            "get_from_keys_or"
        ),
    },
    "experts:MoefuseExpertsMethod": {
        "not asked of experts": "embedding tie_weights",
        "for --quantization-config, which we refuse": "dequantize_weight",
        "says no, and vLLM refuses by it": "supports_eplb supports_expert_substitution",
        "for vLLM's own kernels and loader": (
            "supports_internal_mk mk_can_overlap_shared_experts uses_weight_scale_2_pattern"
        ),
        "we take any ids, and pad nothing that vLLM sees": (
            "topk_indices_dtype maybe_roundup_sizes skip_forward_padding has_unpadded_output"
        ),
        "for the log": "method_name",
    },
    "linear:MoefuseLinearMethod": {
        "an embedding is never ours, nor a head that is not stored": "embedding tie_weights",
        "for --quantization-config, and for FP8 that vLLM's method holds": "dequantize_weight",
    },
}


def path_of(module):
    root = (
        Path(os.environ["MOEFUSE_VLLM_SOURCE"]) if module.startswith("vllm") else PLUGIN.parents[1]
    )
    path = root.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@functools.cache
def parsed(module):
    return ast.parse(path_of(module).read_text())


def nodes(tree, *kinds):
    return [node for node in ast.walk(tree) if isinstance(node, kinds)]


def bound_names(tree):
    names = {node.name for node in nodes(tree, ast.FunctionDef, ast.ClassDef)}
    names |= {node.asname or node.name for node in nodes(tree, ast.alias)}
    return names | {node.id for node in nodes(tree, ast.Name) if isinstance(node.ctx, ast.Store)}


def lineage(path):
    """A class and then its bases, through any imports, as far as they are vLLM's or ours."""
    module, _, name = path.partition(":")
    for node in nodes(parsed(module), ast.ClassDef):
        if node.name == name:
            bases = (f"{module}:{ast.unparse(base)}" for base in node.bases)
            bases = (base.replace(f"{module}:forward.", f"{OURS}.forward:") for base in bases)
            return [node, *(each for base in bases for each in lineage(base))]
    for node in nodes(parsed(module), ast.ImportFrom):
        is_same_project = (node.module or "").split(".")[0] == module.split(".")[0]
        if is_same_project and name in (each.name for each in node.names):
            return lineage(f"{node.module}:{name}")
    return []


def methods(name):
    bodies = (node for each in reversed(lineage(name)) for node in each.body)
    return {node.name: node for node in bodies if isinstance(node, ast.FunctionDef)}


def members(name):
    if ":" not in name:
        return bound_names(parsed(name))
    found = set(methods(name))
    for each in lineage(name):
        found |= {node.target.id for node in each.body if isinstance(node, ast.AnnAssign)}
        stored = (node for node in nodes(each, ast.Attribute) if isinstance(node.ctx, ast.Store))
        found |= {node.attr for node in stored if ast.unparse(node.value) == "self"}
    return found


def signature(function):
    """Without `self`, since an instance may answer for a static method."""
    given = function.args
    names = [
        each.arg for each in (*given.args, *given.kwonlyargs) if each.arg not in ("self", "cls")
    ]
    return names, len(given.defaults), given.vararg is not None, given.kwarg is not None


def public(names):
    return {name for name in names if not name.startswith("_")}


def decorators(function):
    return set(map(ast.unparse, function.decorator_list))


@pytest.mark.parametrize("file", sorted(path.stem for path in PLUGIN.glob("*.py")))
def test_imports(file):
    for node in nodes(parsed(f"{OURS}.{file}"), ast.ImportFrom):
        if node.module.startswith("vllm"):
            names = {each.name for each in node.names} - bound_names(parsed(node.module))
            assert all(path_of(f"{node.module}.{name}").exists() for name in names)


@pytest.mark.parametrize("subclass", releases.SUBCLASSES)
def test_overridden_methods(subclass):
    ours, theirs = methods(f"{OURS}.{subclass}"), methods(releases.SUBCLASSES[subclass])
    assert {name for name in theirs if "abstractmethod" in decorators(theirs[name])} <= set(ours)
    for name in public(ours):
        assert signature(ours[name]) == signature(theirs[name]), name
        for kind in ("property", "classmethod"):
            assert (kind in decorators(ours[name])) == (kind in decorators(theirs[name])), name


@pytest.mark.parametrize("subclass", releases.SUBCLASSES)
def test_no_method_is_inherited_unawares(subclass):
    ours, theirs = methods(f"{OURS}.{subclass}"), methods(releases.SUBCLASSES[subclass])
    assert public(theirs) - public(ours) == set(" ".join(LEFT_TO_VLLM[subclass].values()).split())


@pytest.mark.parametrize("file", VARIABLES)
def test_the_check_at_the_start_covers_what_we_read(file):
    listed = {re.split("[.:]", path)[-1]: names for path, names in releases.MEMBERS.items()}
    attributes = nodes(parsed(f"{OURS}.{file}"), ast.Attribute)
    read = [(ast.unparse(n.value), n.attr) for n in attributes if isinstance(n.ctx, ast.Load)]
    for variable, classes in VARIABLES[file].items():
        used = {attribute for owner, attribute in read if owner == variable}
        assert used, f"{file}.py no longer has {variable}"
        known = " ".join(listed[each] for each in classes.split()).split()
        assert used - {"__init__", "__new__", "weight"} <= set(known), variable  # that slot is ours


@pytest.mark.parametrize("path", releases.MEMBERS)
def test_members(path):
    assert set(releases.MEMBERS[path].split()) <= members(path)


def test_what_builds_the_layers_that_vllm_reads_directly():
    assert "bf16_linear" in bound_names(parsed(f"{LAYERS}.quantization.dequant_linear"))
    assert '.wo_a"' in path_of("vllm.models.deepseek_v4.attention").read_text()


@pytest.mark.parametrize("module", [f"{MOE}.routed_experts", "vllm.model_executor.models.gpt_oss"])
def test_calls_to_the_experts_loader(module):
    taken = signature(methods(f"{OURS}.experts:MoefuseExpertsMethod")["_load"])[0][2:]
    assert taken == signature(methods(EXPERTS)["weight_loader"])[0]
    calls = [c for c in nodes(parsed(module), ast.Call) if "weight_loader" in ast.unparse(c.func)]
    assert (keywords := {keyword.arg for call in calls for keyword in call.keywords})
    assert keywords <= set(taken)


def test_the_routers_that_we_replace():
    assert set(rules.PLAIN_ROUTERS) <= bound_names(parsed(f"{MOE}.router.router_factory"))
