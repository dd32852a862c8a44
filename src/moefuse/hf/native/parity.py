"""Compares the native step with the installed transformers, whose layers can change."""

from typing import Any

import torch

from moefuse.hf.native import weights
from moefuse.hf.native.obstacle import Obstacle
from moefuse.hf.native.step import RECORDINGS, Step
from moefuse.spec import Decoder

_TOKENS = 8
# Rounding to int8 or bfloat16 at other places gives up to about 0.02.
_LARGEST_DISTANCE = 0.05


def check_first_layer(model: Any, spec: Decoder) -> None:
    """One layer is quick, and too shallow for a rounding difference to grow."""
    body = model.base_model
    ids = torch.linspace(0, body.embed_tokens.num_embeddings - 1, _TOKENS + 2).long()[None, 1:-1]
    given = dict.fromkeys(RECORDINGS, False) | {"use_cache": False, "return_dict": True}
    every_layer, body.layers = body.layers, body.layers[:1]
    try:
        ours = Step(model, spec, weights.gather(model))(model, {"input_ids": ids, **given}).logits
        theirs = model(input_ids=ids, **given).logits
    finally:
        body.layers = every_layer
    # The median, because a near tie between two experts may fall either way for a token.
    distance = ((ours - theirs).float().norm(dim=-1) / theirs.float().norm(dim=-1)).median()
    if distance > _LARGEST_DISTANCE:
        raise Obstacle(f"its first layer differs from transformers' by {distance:.2g}")
