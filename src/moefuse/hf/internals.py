"""Every private name of transformers that moefuse depends on, and the quantizer that uses them.

`from_pretrained` builds the model and loads its small tensors. The quantizer only takes the large
modules out beforehand, so that they are never allocated; the loader puts packed ones in after.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, get_args

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForPreTraining, PreTrainedConfig
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    get_model_conversion_mapping,
)
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from moefuse.checkpoints import CheckpointError
from moefuse.spec import Unsupported

QUANT_METHOD = "moefuse"
# To build a model, transformers swaps torch's default dtype and some of its own methods, and later
# puts back what it found. Two threads that overlapped would leave the swapped ones in place.
BUILDING = threading.RLock()
# Small, and either too decisive to quantize or held by a module that reads their `weight` itself.
_PLAIN_LINEARS = frozenset(
    {"gate", "router", "shared_expert_gate", "weights_proj", "dt_proj", "block_inject_weight"}
)


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated")


def is_router(name: str, module: nn.Module) -> bool:
    """It was a linear layer before transformers 5, and adapters of that time may change it."""
    weight = getattr(module, "weight", None)
    return name.endswith((".gate", ".router")) and isinstance(weight, Tensor) and weight.ndim == 2


def has_fixed_rotation(model: Any) -> bool:
    """Whether a position's rotary embedding is the same however long the sequence is."""
    rope_type = str(getattr(getattr(model.base_model, "rotary_emb", None), "rope_type", ""))
    return "dynamic" not in rope_type and "longrope" not in rope_type


def rotary_embedding(model: Any, layer: int) -> tuple[Tensor, float]:
    """A layer's frequencies, and the factor on its cosines and sines."""
    rotary = model.base_model.rotary_emb
    prefix = "" if hasattr(rotary, "inv_freq") else f"{model.config.layer_types[layer]}_"
    return getattr(rotary, f"{prefix}inv_freq"), getattr(rotary, f"{prefix}attention_scaling")


def epsilon_of(norm: nn.Module) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def output_class(model: Any) -> Any:
    """What a model's `forward` returns."""
    return _output_class(type(model).forward)


@functools.cache
def _output_class(forward: Callable[..., Any]) -> Any:
    named = inspect.signature(forward).return_annotation
    return next(each for each in get_args(named) or [named] if dataclasses.is_dataclass(each))


def feed_forward_name(layer: nn.Module) -> str:
    return "mlp" if hasattr(layer, "mlp") else "block_sparse_moe"


def large_modules(model: Any) -> dict[str, nn.Module]:
    """The modules whose weights moefuse packs. A subclass may compute something else."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    in_float32 = model._keep_in_fp32_modules_strict or ()

    def stays_plain(name: str) -> bool:
        is_pinned = any(re.search(pattern, f"{name}.weight") for pattern in in_float32)
        return is_pinned or not _PLAIN_LINEARS.isdisjoint(name.split("."))

    return {
        name: module
        for name, module in model.named_modules()
        if is_experts(module)
        or (type(module) is nn.Linear and (module is head or not stays_plain(name)))
        or (type(module) is nn.Embedding and module is embedding)
    }


def host_tables(model: Any) -> dict[str, nn.Embedding]:
    """Embeddings too large for a GPU, of which a token needs only a few rows."""
    endings = tuple(getattr(model, "_no_placement_params", None) or ())
    return {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Embedding and f"{name}.weight".endswith(endings)
    }


def initial_vectors(model: Any, module: nn.Module) -> dict[str, Tensor]:
    """The 1-D tensors of one of a weightless `model`'s modules, as training would start them."""

    def made(name: str, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.ndim > 1:
            return tensor
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return torch.full(tensor.shape, not name.endswith("bias"), dtype=dtype, device="cpu")

    twin: Any = copy.copy(module)
    twin._parameters = {name: made(name, each) for name, each in module._parameters.items()}
    twin._buffers = {name: made(name, each) for name, each in module._buffers.items()}
    model._init_weights(twin)
    return twin._parameters | twin._buffers


@register_quantization_config(QUANT_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, source: str | None = None, **other_fields: Any) -> None:
        self.quant_method = QUANT_METHOD  # type: ignore[assignment]
        self.source = source


@register_quantizer(QUANT_METHOD)
class _Quantizer(HfQuantizer):
    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> Any:
        for name in large_modules(model) | host_tables(model):
            model.set_submodule(name, nn.Identity())
        return model

    def is_serializable(self, *arguments: Any, **options: Any) -> bool:
        logging.get_logger("moefuse").warning(  # transformers' error points here
            "a packed model cannot be saved; `moefuse quantize` writes a standard checkpoint"
        )
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return True


def with_infinities(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so a saved config spells it as an object."""
    return PreTrainedConfig._decode_special_floats(fields)


def auto_class(config: Any) -> Any:
    """transformers lists Mistral 4's causal model among those for pre-training only."""
    return AutoModelForPreTraining if config.model_type == "mistral4" else AutoModelForCausalLM


def renamer(model: Any) -> Callable[[str], str]:
    """From a tensor's name on disk to its name in the model."""
    outer = get_checkpoint_conversion_mapping(getattr(model.config, "multimodal_type", None)) or []
    mapping = [*outer, *get_model_conversion_mapping(model)]
    rules = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    # The readers join experts and a table's shards. Any other conversion would be skipped unseen.
    conversions = [
        rule for rule in mapping if isinstance(rule, WeightConverter) and not _only_joins(rule)
    ]
    known = model.state_dict().keys()
    lifts_experts = model.config.model_type == "gemma4_text"  # out of the `moe` of some quantizers
    in_body = {
        name.split(".")[1] for name in known if name.startswith(f"{model.base_model_prefix}.")
    }

    def rename(stored: str) -> str:
        name = stored
        for rule in rules:
            name = rule.rename_source_key(name)[0].replace("model.language_model.", "model.")
        if lifts_experts:
            name = re.sub(r"\.moe\.(experts\.)?", ".experts.", name)
        is_text = not outer or name.startswith(f"{model.base_model_prefix}.layers.")
        if is_text and any(rule.rename_source_key(name)[1] for rule in conversions):
            raise CheckpointError(
                f"{stored} is stored in a form that {model.config.model_type} rearranges while "
                "loading, which is not supported"
            )
        if name not in known and name.partition(".")[0] in in_body:  # DeepSeek-V4 omits "model."
            name = f"{model.base_model_prefix}.{name}"
        # A rule meant for the original names may also catch one that is already the model's.
        return stored if stored in known and name not in known else name

    return rename


def placer(model: Any, tensors: Iterable[str]) -> Callable[[str], tuple[str, bool]]:
    """Where `from_pretrained` itself would put a stored tensor, and whether it would convert it."""
    mapping, known = get_model_conversion_mapping(model), dict.fromkeys(tensors, True)
    rules = [rule for rule in mapping if isinstance(rule, WeightRenaming)]
    conversions = [rule for rule in mapping if isinstance(rule, WeightConverter)]

    def place(stored: str) -> tuple[str, bool]:
        name, source = rename_source_key(stored, rules, conversions, model.base_model_prefix, known)
        return (stored, False) if stored in known and name not in known else (name, bool(source))

    return place


def _only_joins(rule: WeightConverter) -> bool:
    joins = all(isinstance(step, (MergeModulelist, Concatenate)) for step in rule.operations)
    return joins and all(re.search("experts|shard_", pattern) for pattern in rule.source_patterns)


def ignored_patterns(model: Any) -> list[str]:
    """Tensors that old checkpoints hold and that the model computes for itself or never uses."""
    return [r"rotary_emb\.inv_freq$", *(model._keys_to_ignore_on_load_unexpected or ())]


def stock_choices(router: nn.Module, *arguments: Tensor) -> tuple[Tensor, Tensor]:
    """A router's weights and ids. Releases differ on whether the ids come first or last."""
    first, weights, last = router(*arguments)
    return weights, last if first.is_floating_point() else first


def stock_activation(experts: Any, gate: Tensor, up: Tensor) -> Tensor:
    """Experts without a gate see `gate` alone."""
    if not experts.has_gate:
        return experts.act_fn(gate)
    joined = torch.stack([gate, up], 0 if experts.is_concatenated else 1)
    return experts._apply_gate(joined.view(1, -1))[0]


def expert_sizes(experts: Any) -> tuple[int, int, int]:
    """E, H and I."""
    count, rows, columns = experts.down_proj.shape
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)


def mend(model: Any, dtype: torch.dtype) -> None:
    """Corrects the faults that some allowed release is known to have."""
    _mend_types(model, dtype)
    if model.config.model_type == "nemotron_h":  # 5.17 takes a bound that is meant for training
        for module in model.modules():
            if hasattr(module, "time_step_limit"):
                module.time_step_limit = tuple(model.config.time_step_limit)


def _mend_types(model: Any, dtype: torch.dtype) -> None:
    """DeepSeek-V4 mixes float32 with its 16-bit layers, which then refuse it.

    Its norms do so in early releases, and in float16 so does a small linear layer.
    """
    if model.config.model_type == "deepseek_v4":
        for module in model.modules():
            if type(module).__name__.endswith("RMSNorm"):
                module.register_forward_hook(_in_type_of_input)
            elif type(module) is nn.Linear:
                module.to(dtype)


def _in_type_of_input(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output.to(inputs[0].dtype)


def cache_keyword(model: Any) -> str:
    """What this release calls the key-value cache in a model's `forward`."""
    return _cache_keyword(type(model).forward)


@functools.cache
def _cache_keyword(forward: Callable[..., Any]) -> str:
    return "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"


def check_plain_inference(model: Any) -> None:
    """Whoever has asked for more than that gets it from transformers."""
    if model.training:
        raise Unsupported("the model is in training mode")
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        raise Unsupported(f"attn_implementation is {attention!r}")


def set_attention_name(config: Any, name: str) -> None:
    config._attn_implementation_internal = name


def is_output_recorder(hook: Any) -> bool:
    """A hook that `output_hidden_states` and the like leave behind, idle in other calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def with_own_loop(sample: Callable[..., Any], criteria: Callable[..., Any]) -> dict[str, Any]:
    """Members for a subclass, which replace the loop of a greedy or sampled `generate`, and the
    making of its stopping criteria. Each is first given the stock method."""

    def member(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
        def method(model: Any, *arguments: Any, **options: Any) -> Any:
            return own(getattr(model._stock_class, name), model, *arguments, **options)

        return method

    own = {"_sample": sample, "_get_stopping_criteria": criteria}
    return {name: member(name, each) for name, each in own.items()}


def padding_token(generation_config: Any) -> int | None:
    """Once `generate` has filled in its default."""
    token = generation_config._pad_token_tensor
    return None if token is None else int(token)


def show_ranks(model: Any, mesh: Any) -> None:
    """Continuous batching then follows rank 0. With no plan, it takes the config's heads as is."""
    model._device_mesh, model._tp_plan = mesh, {}


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """For a run whose speed does not matter, and in which layers would advise faster kernels."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


@contextlib.contextmanager
def without_progress_bar() -> Iterator[None]:
    previous = logging.set_tqdm_hook(
        lambda create, arguments, options: create(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
