"""What the plugin takes from vLLM is in the source of an official release, which is not run.

MOEFUSE_VLLM_SOURCE names the folder that holds that release's `vllm` package.
"""

import ast
import functools
import os
from pathlib import Path

import pytest

from moefuse import vllm_plugin
from moefuse.vllm_plugin import rules

PLUGIN = Path(vllm_plugin.__file__).parent
MOE, LAYERS = "vllm.model_executor.layers.fused_moe", "vllm.model_executor.layers"
EXPERTS, MOE_CONFIG = f"{MOE}.routed_experts.RoutedExperts", f"{MOE}.config.FusedMoEConfig"
CONFIG = f"{LAYERS}.quantization.base_config.QuantizationConfig"
ENGINE = "vllm.config.vllm.VllmConfig"
# The classes that the plugin's variables can have, by file.
VARIABLES = {
    "choice": {
        "engine": [ENGINE],
        "engine.model_config": ["vllm.config.model.ModelConfig"],
        "engine.device_config": ["vllm.config.device.DeviceConfig"],
        "self.stock": [CONFIG],
        "mapper": ["vllm.model_executor.models.utils.WeightsMapper"],
    },
    "experts": {
        "layer": [EXPERTS],
        "layer.expert_map_manager": [f"{MOE}.expert_map_manager.ExpertMapManager"],
        "moe": [MOE_CONFIG],
        "self.moe": [MOE_CONFIG],
        "engine": [ENGINE],
        "engine.aux_output_config": ["vllm.config.aux_output.AuxOutputConfig"],
        "engine.compilation_config": ["vllm.config.compilation.CompilationConfig"],
        "runner": [f"{MOE}.runner.moe_runner.MoERunner"],
    },
    "linear": {
        "layer": [
            f"{LAYERS}.linear.QKVParallelLinear",
            f"{LAYERS}.vocab_parallel_embedding.ParallelLMHead",
        ],
        "shard": [f"{LAYERS}.vocab_parallel_embedding.VocabParallelEmbeddingShardIndices"],
    },
    "rules": {
        "layer": [EXPERTS],
        "layer.moe_config": [MOE_CONFIG],
        "router": [f"{MOE}.router.fused_moe_router.FusedMoERouter"],
    },
    "stock": {"config": [CONFIG], "current_platform": ["vllm.platforms.interface.Platform"]},
    "support": {
        "config": [ENGINE],
        "config.model_config": ["vllm.config.model.ModelConfig"],
        "parallel": ["vllm.config.parallel.ParallelConfig"],
        "load": ["vllm.config.load.LoadConfig"],
        "offload": ["vllm.config.offload.OffloadConfig"],
        "offload.uva": ["vllm.config.offload.UVAOffloadConfig"],
        "offload.prefetch": ["vllm.config.offload.PrefetchOffloadConfig"],
        "lora": ["vllm.config.lora.LoRAConfig"],
    },
}
SUBCLASSES = {
    "config.MoefuseConfig": CONFIG,
    "experts.MoefuseExpertsMethod": f"{MOE}.fused_moe_method_base.FusedMoEMethodBase",
    "linear.MoefuseLinearMethod": f"{LAYERS}.linear.LinearMethodBase",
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


def lineage(name):
    """A class and then its bases, as far as they are in its module or in forward.py."""
    module, _, short = name.rpartition(".")
    classes = {node.name: node for node in nodes(parsed(module), ast.ClassDef)}
    found = [classes[short]]
    for base in map(ast.unparse, classes[short].bases):
        if base in classes:
            found += lineage(f"{module}.{base}")
        elif base.startswith("forward."):
            found += lineage(f"moefuse.vllm_plugin.{base}")
        elif base == "QuantizeMethodBase":
            found += lineage(f"{LAYERS}.quantization.base_config.{base}")
    return found


def methods(name):
    bodies = (node for each in reversed(lineage(name)) for node in each.body)
    return {node.name: node for node in bodies if isinstance(node, ast.FunctionDef)}


def members(name):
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


def decorators(function):
    return set(map(ast.unparse, function.decorator_list))


@pytest.mark.parametrize("file", sorted(path.stem for path in PLUGIN.glob("*.py")))
def test_imports(file):
    for node in nodes(parsed(f"moefuse.vllm_plugin.{file}"), ast.ImportFrom):
        if node.module.startswith("vllm"):
            assert {each.name for each in node.names} <= bound_names(parsed(node.module))


@pytest.mark.parametrize("subclass", SUBCLASSES)
def test_overridden_methods(subclass):
    ours, theirs = methods(f"moefuse.vllm_plugin.{subclass}"), methods(SUBCLASSES[subclass])
    assert {name for name in theirs if "abstractmethod" in decorators(theirs[name])} <= set(ours)
    for name in (name for name in ours if not name.startswith("_")):
        assert signature(ours[name]) == signature(theirs[name]), name
        for kind in ("property", "classmethod"):
            assert (kind in decorators(ours[name])) == (kind in decorators(theirs[name])), name


@pytest.mark.parametrize("file", VARIABLES)
def test_attributes(file):
    attributes = nodes(parsed(f"moefuse.vllm_plugin.{file}"), ast.Attribute)
    read = [(ast.unparse(n.value), n.attr) for n in attributes if isinstance(n.ctx, ast.Load)]
    for variable, classes in VARIABLES[file].items():
        used = {attribute for owner, attribute in read if owner == variable}
        assert used, f"{file}.py no longer has {variable}"
        assert used <= set().union(*map(members, classes)), variable


@pytest.mark.parametrize("module", [f"{MOE}.routed_experts", "vllm.model_executor.models.gpt_oss"])
def test_calls_to_the_experts_loader(module):
    taken = signature(methods("moefuse.vllm_plugin.experts.MoefuseExpertsMethod")["_load"])[0][2:]
    assert taken == signature(methods(EXPERTS)["weight_loader"])[0]
    calls = [c for c in nodes(parsed(module), ast.Call) if "weight_loader" in ast.unparse(c.func)]
    assert (keywords := {keyword.arg for call in calls for keyword in call.keywords})
    assert keywords <= set(taken)


def test_the_routers_that_we_replace():
    assert set(rules.PLAIN_ROUTERS) <= bound_names(parsed(f"{MOE}.router.router_factory"))
