"""Refuses a setting that changes answers, where the installed transformers would ignore it.

A config keeps any key, and which of them a family reads differs from release to release. A key
that the family's source never names is not read, so it must ask for what happens anyway.
"""

import functools
import inspect
import re
import sys
from collections.abc import Collection
from typing import Any, NoReturn

from transformers import __version__ as transformers_version

from moefuse.checkpoints import CheckpointError
from moefuse.spec import Activation, Routing

_SCALES = (
    *("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"),
    *("attention_value_scale", "scale_emb"),
)
_SWITCHES = (
    *("attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"),
    *("clip_qkv", "alibi", "use_alibi"),
)
# The values with which each key asks for nothing.
_NEUTRAL: dict[str, Collection[object]] = {
    **dict.fromkeys(_SCALES, (1,)),
    **dict.fromkeys(_SWITCHES, (0,)),
    "output_gate_type": ("silu", "swish"),
}
_ROTARY_SHARES = ("partial_rotary_factor", "rotary_pct", "rotary_percentage")


def check_model(model: Any) -> None:
    _check(model, _NEUTRAL | _rotation(model))


def check_moe(model: Any, routing: Routing | None, activations: Collection[Activation]) -> None:
    """`routing` and `activations` were compared with the stock code. None: its rule is unknown."""
    if routing is None:
        scorings = _words(type(model).__module__) & {"softmax", "sigmoid"}
        _check(model, {"scoring_func": scorings, "routed_scaling_factor": (1,)})
    else:
        actual = {
            "scoring_func": routing.scoring,
            "norm_topk_prob": routing.renormalize,
            "routed_scaling_factor": routing.routed_scale,
        }
        for key, value in actual.items():  # named in the source or not
            if _stated(model.config).get(key) not in (None, value):
                refuse(model.config, key, [value])
    limits, alphas = zip(*((each.limit or 0, each.alpha) for each in activations), strict=True)
    _check(model, {"swiglu_limit": set(limits), "swiglu_alpha": set(alphas)})


def refuse(config: Any, key: str, computed: Collection[object]) -> NoReturn:
    raise CheckpointError(
        f"config.json sets {key} to {_stated(config)[key]!r}, but transformers "
        f"{transformers_version} runs {config.model_type} as if it were "
        f"{' or '.join(sorted(map(repr, computed)))}; try a newer release, or if the model was "
        "trained without that setting, remove it"
    )


def _stated(config: Any) -> dict[str, Any]:
    rope = vars(config).get("rope_parameters")
    return vars(config) | (rope if isinstance(rope, dict) else {})


def _check(model: Any, computed: dict[str, Collection[object]]) -> None:
    stated = _stated(model.config)
    for key, values in computed.items():
        if stated.get(key) not in (None, *values) and not _is_read(model, key):
            refuse(model.config, key, values)


def _rotation(model: Any) -> dict[str, Collection[object]]:
    """How much of a head is rotated, where all layers agree and heads have no separate part."""
    config = model.config
    widths = {2 * len(each) for name, each in model.named_buffers() if name.endswith(".inv_freq")}
    if len(widths) != 1 or hasattr(config, "qk_rope_head_dim"):
        return {}
    (width,) = widths
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    computed: dict[str, Collection[object]] = {"rotary_dim": (width,)}
    for key in _ROTARY_SHARES:
        share = _stated(config).get(key)
        if not isinstance(share, (int, float)) or abs(share * head - width) >= 2:
            computed[key] = (width / head,)
    return computed


def _is_read(model: Any, key: str) -> bool:
    """A config's class may take the key in under another name."""
    return any(key in _words(type(each).__module__) for each in (model, model.config))


@functools.cache
def _words(module: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", inspect.getsource(sys.modules[module])))
