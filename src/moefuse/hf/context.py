"""What a long context costs: its cache, and attention that grows with the square of a prompt."""

from typing import Any

import torch

from moefuse.distributed import lockstep
from moefuse.hf import internals, native
from moefuse.runtime import memory

# For all heads, of one piece of a prompt. Plain attention holds about 14 bytes for each.
_MOST_SCORES = {"cpu": 1 << 26, "cuda": 1 << 28}
_SHORTEST_PIECE = 128  # below this, reading the weights again for each piece would take over


def piece_length(model: Any, tokens: int) -> int | None:
    """How much of a prompt to give the model at a time, if all of it would cost its square."""
    config = model.config
    squared = (
        internals.attention_name(config) == "eager"
        or (getattr(config, "sliding_window", None) or tokens) < tokens  # needs a mask
        or hasattr(config, "index_topk")  # an indexer scores every pair
        # PyTorch's fused attention on a CPU needs keys and values of one width.
        or (hasattr(config, "kv_lora_rank") and model.device.type == "cpu")
    )
    # A recurrent layer may take up a cached state only for a single new token.
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    recurrent = any(
        word in kind for kind in kinds for word in ("linear", "mamba", "conv", "hybrid")
    )
    if not squared or recurrent or not internals.has_fixed_rotation(model):
        return None
    scores_of_a_token = getattr(config, "num_attention_heads", 1) * tokens
    length = max(_SHORTEST_PIECE, _MOST_SCORES[model.device.type] // scores_of_a_token)
    return length if length < tokens else None


def shortage(model: Any, tokens: int, *, drops_old: bool = True) -> memory.Shortage | None:
    """Of room for one sequence's keys and values. A cache that `drops_old` keeps only a window."""
    config, device, ranks = model.config, model.device, lockstep.shard_of(model).ranks
    # Measuring takes a pass through the model. No known cache has eight values for each hidden one.
    values = 8 * getattr(config, "hidden_size", 0) * getattr(config, "num_hidden_layers", 0)
    if memory.seems_to_fit(tokens * values * model.dtype.itemsize, device, ranks):
        return None
    return memory.shortage(_least_cache_bytes(model, tokens, drops_old), device, ranks)


@torch.inference_mode()
def _least_cache_bytes(model: Any, tokens: int, drops_old: bool) -> int:
    output = model(torch.zeros(1, 1, dtype=torch.int64, device=model.device), use_cache=True)
    total = 0
    for layer in getattr(output.get(internals.cache_keyword(model)), "layers", ()):
        window = getattr(layer, "sliding_window", None) if drops_old else None
        parts = (getattr(layer, name, None) for name in ("keys", "values"))
        for part in {id(each): each for each in parts if isinstance(each, torch.Tensor)}.values():
            # The native step may keep float16 behind a float32 cache.
            size = 2 * part.numel() if native.is_attached(model) else part.nbytes
            total += size * min(tokens, window or tokens)
    return total


def refusal(short: memory.Shortage, tokens: int, way_out: str) -> memory.NotEnoughMemory:
    subject = f"the key-value cache of {tokens} tokens"
    return memory.NotEnoughMemory(f"{short.describe(subject)}; {way_out}")
