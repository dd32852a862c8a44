"""The tensors of a checkpoint that a language model's answer does not depend on."""

import re
from collections.abc import Collection

_ACTIVATION_SCALES = re.compile(
    r"[._]((in|out)put|activation|[qkv]|kv|prob)_(scale|global_scale|zero_point)$|_proj\.[kv]_bias$"
)
_QUANTIZERS_RECORDS = re.compile(r"\.weight_shape$|_quantizer\._amax$")
# Layers for speculative decoding: by their name, or by the tensors that only they have.
_PREDICTION_LAYERS = re.compile(r"(^|\.)mtp(_layers?)?\.")
_PREDICTION_MARK = re.compile(r"((model\.)?layers\.\d+\.)(enorm|eh_proj)\.")
_OTHER_MODALITIES = re.compile(
    r"(model\.|thinker\.)?"
    r"(vision|visual|audio|embed_(vision|audio)|image|multi_modal|mm|talker|code2wav)(_\w+)?(\.|$)"
)


def without_idle(names: Collection[str]) -> list[str]:
    """Less the scales of activations or a cache, a quantizer's notes and prediction layers."""
    kinds = _ACTIVATION_SCALES, _QUANTIZERS_RECORDS, _PREDICTION_LAYERS
    marked = tuple({mark[1] for mark in map(_PREDICTION_MARK.match, names) if mark})
    return [
        name
        for name in names
        if not name.startswith(marked) and not any(kind.search(name) for kind in kinds)
    ]


def is_other_modality(stored_name: str) -> bool:
    return _OTHER_MODALITIES.match(stored_name) is not None
