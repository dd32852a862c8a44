"""A published model's configs, in the spelling that every allowed release of transformers reads."""

import dataclasses
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from transformers import CONFIG_MAPPING

Fields = dict[str, Any]

# Their makers' names for what transformers has under another.
MODEL_TYPES = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}
# transformers 5.27 derives the first from the second, which earlier releases have, unchanged.
_QWEN4_TWINS = {f"qwen4_moe{part}": f"qwen4_exp{part}" for part in ("", "_text", "_vision")}
# What training leaves behind. It changes no answer, but may be invalid, or slow or break decoding.
_LEFTOVERS = re.compile(
    r"(.*_)?(dropout(_prob|_rate)?|pdrop|(aux|z)_loss_(coef|alpha))|gradient_checkpointing"
    r"|initializer_range|pretraining_tp|use_cache|return_dict|torchscript|problem_type"
    r"|output_(attentions|hidden_states|router_logits)|num_labels|id2label|label2id"
)
_DTYPES = ("float32", "bfloat16", "float16")
# A family reads one of each, and would take its default where the file uses another.
_SYNONYMS = (
    ("rms_norm_eps", "layer_norm_epsilon", "layernorm_epsilon", "layer_norm_eps", "norm_eps"),
    ("hidden_act", "hidden_activation"),
)

# The numbers of a generation config, which transformers does not annotate but checks at first use.
_GENERATION_KINDS = {
    r"temperature|(top|min|typical)_[ph]|.*_(penalty|cutoff)": float,
    r".*_(token_id|tokens|length|size)|top_k|num_.*": int | list[int],
    r"bad_words_ids": list[list[int]],
}


def respelled_generation(fields: Fields) -> Fields:
    def kind(key: str) -> Any:
        found = (each for keys, each in _GENERATION_KINDS.items() if re.fullmatch(keys, key))
        return next(found, None)

    return {key: _as_kind(value, kind(key)) for key, value in fields.items()}


def respelled(fields: Fields) -> Fields:
    """The configs inside a multimodal one too. What is not valid is left for transformers."""
    fields = {
        key: respelled(value) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in fields.items()
        if not _LEFTOVERS.fullmatch(key)
    }
    _drop_idle_values(fields)
    if not isinstance(model_type := fields.get("model_type"), str):
        return fields
    model_type = fields["model_type"] = MODEL_TYPES.get(model_type, model_type)
    if model_type not in CONFIG_MAPPING:
        return respelled(_as_qwen4_exp(fields)) if model_type in _QWEN4_TWINS else fields
    kinds = {field.name: field.type for field in dataclasses.fields(CONFIG_MAPPING[model_type])}
    for names in _SYNONYMS:
        if given := [fields[name] for name in names if fields.get(name) is not None]:
            fields = {name: given[0] for name in names if name in kinds} | fields
    fields = {key: _as_kind(value, kinds.get(key)) for key, value in fields.items()}
    return _TRANSLATIONS[model_type](fields) if model_type in _TRANSLATIONS else fields


def _drop_idle_values(fields: Fields) -> None:
    for key in ("dtype", "torch_dtype"):  # a quantizer may leave "auto", or its own type
        if (dtype := str(fields.pop(key, None)).removeprefix("torch.")) in _DTYPES:
            fields[key] = dtype
    padding, size = fields.get("pad_token_id"), fields.get("vocab_size")
    if isinstance(padding, int) and isinstance(size, int) and padding >= size:
        fields["pad_token_id"] = None  # a trainer added it to the tokenizer alone


def _as_kind(value: Any, kind: Any) -> Any:
    """JSON has one kind of number, and transformers insists on one of three."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    kinds = typing.get_args(kind) if is_union else (kind,)
    if isinstance(value, list):
        items = (typing.get_args(each) for each in kinds if typing.get_origin(each) is list)
        item, *_ = next(items, None) or (None,)
        return [_as_kind(each, item) for each in value]
    if type(value) not in (int, float) or type(value) in kinds or not abs(value) < 1 << 53:
        return value
    fitting = (each(value) for each in (float, int, bool) if each in kinds and each(value) == value)
    return next(fitting, value)


def _as_qwen4_exp(fields: Fields) -> Fields:
    fields = fields | {"model_type": _QWEN4_TWINS[fields["model_type"]]}
    if fields["model_type"] != "qwen4_exp_text":
        return fields
    if kinds := fields.get("layer_types"):
        fields["layer_types"] = [each.replace("indexed_", "full_") for each in kinds]
    defaults = {"n_heads": 4, "kv_heads": 1, "head_dim": 256, "budget": 2048, "compress_ratio": 4}
    return {f"indexer_{key}": value for key, value in defaults.items()} | fields


def _minimax_m2(fields: Fields) -> Fields:
    """transformers 5.17 does not read `rotary_dim`, and rotates whole heads."""
    if fields.get("rotary_dim") is None:
        return fields
    head_dim = fields.get("head_dim", 128)
    return {"partial_rotary_factor": fields["rotary_dim"] / head_dim} | fields


def _mimo_v2_flash(fields: Fields) -> Fields:
    """For most of these keys, transformers assumes the values of the first published model."""
    fields = {"sliding_window": 129} | fields
    if fields.get("sliding_window_size") is not None:  # which does not count the query's own token
        fields["sliding_window"] = fields["sliding_window_size"] + 1
    layers = fields.get("num_hidden_layers")
    for key, published, names in (
        ("layer_types", "hybrid_layer_pattern", ("full_attention", "sliding_attention")),
        ("mlp_layer_types", "moe_layer_freq", ("dense", "sparse")),
    ):
        if fields.get(key) is None and isinstance(fields.get(published), list):
            fields[key] = [names[flag] for flag in fields[published][:layers]]
    if fields.get("rope_parameters") is None and fields.get("rope_scaling") is None:
        part = fields.get("partial_rotary_factor", 0.334)
        thetas = {
            "full_attention": fields.get("rope_theta", 5e6),
            "sliding_attention": fields.get("swa_rope_theta", 1e4),
        }
        fields["rope_parameters"] = {
            kind: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": part}
            for kind, theta in thetas.items()
        }
    return fields


_TRANSLATIONS: dict[str, Callable[[Fields], Fields]] = {
    "minimax_m2": _minimax_m2,
    "mimo_v2_flash": _mimo_v2_flash,
}
