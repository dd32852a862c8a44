"""The families that a `ModelSpec` describes, one row each: what their modules do not show."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from moefuse.checkpoints import CheckpointError


class Multipliers(NamedTuple):
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float | None = None


def _same_window(config: Any, layer: int) -> int | None:
    return config.sliding_window


def _window_by_layer(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


def _granite(config: Any) -> Multipliers:
    keys = "embedding_multiplier", "residual_multiplier", "logits_scaling"
    for key in (*keys, "attention_multiplier"):
        value = getattr(config, key)  # transformers accepts these, and then cannot multiply
        if value is None or not abs(value) < 1 << 63:
            raise CheckpointError(f"config.json's {key} must be a number below 2^63, not {value}")
    return Multipliers(*(getattr(config, key) for key in keys))


def _gemma(config: Any) -> Multipliers:
    return Multipliers(logit_softcap=config.final_logit_softcapping)  # its embedding scales itself


@dataclass(frozen=True)
class Decoder:
    window: Callable[[Any, int], int | None] = lambda config, layer: None
    multipliers: Callable[[Any], Multipliers] = lambda config: Multipliers()
    interleaves: Callable[[Any], bool] = lambda config: False  # the rotary embedding's pairs
    gain_offset: float = 0.0  # of every norm but a delta net's
    activation_key: str = "hidden_act"


_DELTA_NET = Decoder(gain_offset=1.0)
_DEEPSEEK_V3 = Decoder(interleaves=lambda config: bool(config.rope_interleave))

DECODERS = {
    "llama": Decoder(),
    "mistral": Decoder(_same_window),
    "mixtral": Decoder(_same_window),
    "granitemoe": Decoder(multipliers=_granite),
    "qwen2": Decoder(_window_by_layer),
    "qwen2_moe": Decoder(_window_by_layer),
    "qwen3": Decoder(_window_by_layer),
    "qwen3_moe": Decoder(_same_window),
    "qwen3_next": _DELTA_NET,
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "gpt_oss": Decoder(_window_by_layer),
    "deepseek_v2": Decoder(interleaves=lambda config: True),
    "deepseek_v3": _DEEPSEEK_V3,
    "glm4_moe": Decoder(),
    "glm4_moe_lite": _DEEPSEEK_V3,
    "minimax_m2": Decoder(),
    "gemma4_text": Decoder(_window_by_layer, _gemma, activation_key="hidden_activation"),
}
