"""A checkpoint's JSON files as transformers' objects, and the weightless model they describe."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, GenerationConfig
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING as CAUSAL_MODELS
from transformers import __version__ as transformers_version

from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.checkpoints.errors import one_line
from moefuse.hf import ignored_settings, internals
from moefuse.hf.respelling import respelled, respelled_generation
from moefuse.spec import MAX_HIDDEN

# Through these a config could pick code to run, another quantizer or other weights.
_WITHHELD_KEYS = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "fusion_config",
    "quantization_config",
    "compression_config",
    "transformers_weights",
)
# Counts on which time or memory is spent before any tensor can contradict them, by their keys.
_LARGEST = {
    r"(^|_)(layers?|blocks|modules|depth)$": 1 << 10,
    r"(^|_)experts$": 1 << 14,  # Doge names this many even when it is dense
    r"^(hidden_size|d_model|n_embd)$": MAX_HIDDEN,
}
_LONGEST_BUFFER_AXIS, _LARGEST_BUFFER = 1 << 24, 1 << 30
_TIED = "tie_word_embeddings"
# How a trainer or a quantizer last ran `generate`. They change no answer, but can stop or slow one.
_LEFTOVERS = re.compile(
    r"use_cache|cache_(implementation|config)|max_cache_len|(disable_)?compile(_config)?"
    r"|continuous_batching_config|prefill_chunk_size|low_memory|synced_gpus"
)
# These change no single answer either, and are kept unless transformers would refuse them.
_DISPENSABLE = ("early_stopping", "max_new_tokens", "num_return_sequences", "pad_token_id")
# Language models that transformers cannot build alone, each with the family that computes the same
# for text, and the settings that it must then have. They differ in rotating by three positions,
# for time, height and width, and for a text token those are equal.
_TEXT_TWINS: dict[str, tuple[str, dict[str, bool]]] = {
    "qwen3_vl_moe_text": ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": False}),
    "qwen3_omni_moe_text": ("qwen3_moe", {"use_sliding_window": False}),
    "glm4v_moe_text": ("glm4_moe", {"use_qk_norm": False}),
    "qwen3_vl_text": ("qwen3", {"use_sliding_window": False}),
    "qwen2_5_vl_text": ("qwen2", {}),
    "qwen2_vl_text": ("qwen2", {}),
}


def model_config(checkpoint: Checkpoint) -> Any:
    _check_counts(checkpoint.config)
    with _blaming_config():
        fields = _fields(checkpoint)
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"config.json has the model_type {model_type!r}, which transformers "
            f"{transformers_version} does not know, and moefuse never runs a checkpoint's own code"
        )
    with _blaming_config():
        config = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(fields))
        language_model = _language_model(config, fields)
    if language_model is not config:
        _check_stands_alone(config, language_model)
    return language_model


def whole_config(checkpoint: Checkpoint) -> Any:
    """With a multimodal model's other parts. For a checkpoint that `model_config` has accepted."""
    fields = _fields(checkpoint)
    return CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))


def _fields(checkpoint: Checkpoint) -> dict[str, Any]:
    return respelled(_screened(internals.with_infinities(checkpoint.config)))


@contextlib.contextmanager
def _blaming_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each model validates in its own way
        raise CheckpointError(f"config.json is not valid: {one_line(error)}") from error


def _check_counts(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if key in _WITHHELD_KEYS:
            continue
        if isinstance(value, dict):
            _check_counts(value)
        for pattern, largest in _LARGEST.items():
            if isinstance(value, (int, float)) and value > largest and re.search(pattern, key):
                raise CheckpointError(
                    f"config.json sets {key} to {value}, but no supported model has over {largest}"
                )


def _language_model(config: Any, fields: dict[str, Any]) -> Any:
    """Of a multimodal model, only the part that takes and gives text is loaded."""
    if (thinker := getattr(config, "thinker_config", None)) is not None:
        thinker.dtype = thinker.dtype or config.dtype
        config, fields = thinker, fields.get("thinker_config") or {}
    text = getattr(config, "text_config", None)
    if text is None:
        return config
    text.dtype = text.dtype or config.dtype
    if text.model_type not in _TEXT_TWINS:
        text.multimodal_type = config.model_type  # whose rules may rename the stored tensors
    else:
        text = _text_twin(text)
        # Its default is not the whole model's, so only what the file says counts.
        text.tie_word_embeddings = bool((fields.get("text_config") or {}).get(_TIED))
    if getattr(config, _TIED, False):
        text.tie_word_embeddings = True
    return text


def _text_twin(text: Any) -> Any:
    model_type, fixed = _TEXT_TWINS[text.model_type]
    fields = text.to_dict() | fixed
    del fields["model_type"]
    rope = fields["rope_parameters"].items()
    fields["rope_parameters"] = {
        key: value for key, value in rope if not key.startswith(("mrope_", "interleaved"))
    }
    return CONFIG_MAPPING[model_type].from_dict(fields)


def _check_stands_alone(whole: Any, text: Any) -> None:
    refusal = f"the multimodal family {whole.model_type!r} is not supported"
    if getattr(whole, "is_encoder_decoder", False):
        raise CheckpointError(f"{refusal}: its language model needs its encoder's output")
    if internals.auto_class(text) is AutoModelForCausalLM and type(text) not in CAUSAL_MODELS:
        raise CheckpointError(
            f"{refusal}: transformers cannot build its language model, {text.model_type!r}, "
            "alone, and no other family is known to give the same logits"
        )


def _screened(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _screened(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in _WITHHELD_KEYS and not key.startswith("_")
    }


def generation_config(checkpoint: Checkpoint) -> GenerationConfig | None:
    if (fields := checkpoint.generation_config()) is None:
        return None
    fields = respelled_generation(fields)
    ends = fields.get("eos_token_id") or []
    if not all(isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])):
        raise CheckpointError(
            f"generation_config.json's eos_token_id must be integers, not {ends!r}"
        )
    fields = {key: value for key, value in fields.items() if not _LEFTOVERS.fullmatch(key)}
    with contextlib.suppress(Exception):
        return GenerationConfig.from_dict(fields)
    try:
        return GenerationConfig.from_dict(fields | dict.fromkeys(_DISPENSABLE))
    except Exception as error:  # transformers uses the fields without checking their types
        raise CheckpointError(f"generation_config.json is not valid: {one_line(error)}") from error


def longest_context(checkpoint: Checkpoint) -> int | None:
    positions = getattr(model_config(checkpoint).get_text_config(), "max_position_embeddings", None)
    return positions if isinstance(positions, int) else None


def skeleton(config: Any) -> Any:
    """The stock model on the meta device: every name and shape, and no memory."""
    model = _on_meta_device(config)
    embedding = model.get_input_embeddings()
    for name, module in model.named_modules():
        is_needed = internals.is_experts(module) or module is embedding
        if is_needed and any(0 in each.shape for each in module.parameters()):
            raise CheckpointError(f"config.json gives {name} a size of 0")
    for name, buffer in model.named_buffers():  # most are computed, and so never met in a file
        if buffer.numel() > _LARGEST_BUFFER or max(buffer.shape, default=0) > _LONGEST_BUFFER_AXIS:
            raise CheckpointError(
                f"config.json gives {name} the shape {list(buffer.shape)}, which is too large"
            )
    ignored_settings.check_model(model)
    return model


def _on_meta_device(config: Any) -> Any:
    try:
        with internals.BUILDING, torch.device("meta"):
            return internals.auto_class(config).from_config(
                copy.deepcopy(config), trust_remote_code=False, experts_implementation="eager"
            )
    except Exception as error:
        problem = str(error).partition("\n")[0]  # the rest lists every known model
        if isinstance(error, KeyError):  # a name was looked up, and the message is only that name
            keys = (key for key, value in config.to_dict().items() if (value,) == error.args)
            problem = f"{next(keys, 'the value')} {problem} is not known"
        raise CheckpointError(
            f"config.json does not describe a causal language model of the type "
            f"{config.model_type!r}: {problem}"
        ) from error
