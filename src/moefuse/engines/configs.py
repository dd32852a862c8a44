"""A checkpoint's JSON files as transformers' objects, and the weightless model they describe."""

import copy
from typing import Any

import torch
from transformers import CONFIG_MAPPING, GenerationConfig
from transformers import __version__ as transformers_version

from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.checkpoints.errors import one_line
from moefuse.engines import internals

# Through these a config could pick code to run, or another quantizer.
_WITHHELD_KEYS = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "fusion_config",
    "quantization_config",
    "compression_config",
)


def model_config(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"config.json has the model_type {model_type!r}, which transformers "
            f"{transformers_version} does not know, and moefuse never runs a checkpoint's own code"
        )
    try:
        fields = internals.with_infinities(checkpoint.config)
        return _language_model(CONFIG_MAPPING[model_type].from_dict(_screened(fields)))
    except Exception as error:  # each model validates in its own way
        raise CheckpointError(f"config.json is not valid: {one_line(error)}") from error


def _language_model(config: Any) -> Any:
    """Of a multimodal model, only the part that takes and gives text is loaded."""
    text = getattr(config, "text_config", None)
    if text is None:
        return config
    text.dtype = text.dtype or config.dtype
    if getattr(config, "tie_word_embeddings", False):
        text.tie_word_embeddings = True
    return text


def _screened(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _screened(value) if isinstance(value, dict) else value
        for key, value in fields.items()
        if key not in _WITHHELD_KEYS and not key.startswith("_")
    }


def generation_config(checkpoint: Checkpoint) -> GenerationConfig | None:
    fields = checkpoint.generation_config()
    ends = (fields or {}).get("eos_token_id") or []
    if not all(isinstance(end, int) for end in (ends if isinstance(ends, list) else [ends])):
        raise CheckpointError(
            f"generation_config.json's eos_token_id must be integers, not {ends!r}"
        )
    try:
        return None if fields is None else GenerationConfig.from_dict(fields)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"generation_config.json is not valid: {one_line(error)}") from error


def skeleton(config: Any) -> Any:
    """The stock model on the meta device: every name and shape, and no memory."""
    try:
        with torch.device("meta"):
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
