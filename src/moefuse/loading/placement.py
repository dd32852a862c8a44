"""Whether a model's experts stay in host memory, and how the GPU's memory is then divided."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moefuse.backends.gpu.layout import BLOCK_COLUMNS
from moefuse.hf.cache_layout import foresee_layout
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline
from moefuse.runtime import memory, sizing
from moefuse.runtime.sizing import SHORTEST_CONTEXT
from moefuse.units import format_bytes

WORKING_BYTES = 1 << 30  # beside the weights: activations, kernels and a short context
_CONTEXT_SHARE = 4  # unless a context is asked for, it gets at most one part in so many
# Packing and joining the layers' dense weights leaves gaps between them in PyTorch's allocator.
_STRANDED_SHARE, _MOST_STRANDED_BYTES = 0.4, 3 << 29


class Needs(NamedTuple):
    """In bytes, for a model whose experts stay in host memory."""

    experts: int
    all_slots: int  # the experts with the GPU's padding
    fewest_slots: int
    others: int  # the other weights
    spare: int  # for a step
    least_context: int  # a key-value cache that is asked for, or that is just enough to be of use
    usual_context: int
    states: int  # of the further sequences that a server is asked for

    @property
    def least(self) -> int:
        """On the GPU."""
        return self.others + self.spare + self.least_context + self.fewest_slots


@dataclass(frozen=True)
class Placement:
    """In bytes."""

    experts: int  # in host memory; the rest are on the GPU
    others: int
    expert_cache: int
    context: int
    spare: int

    def describe(self) -> str:
        experts, others, cache, context = map(
            format_bytes, (self.experts, self.others, self.expert_cache, self.context)
        )
        share = min(self.expert_cache / self.experts, 1)
        return (
            f"{experts} of experts in host memory; on the GPU, {others} of other weights, {cache} "
            f"to cache {share:.0%} of the experts, and {context} for the context"
        )


def divide(needs: Needs, available: int) -> Placement | None:
    """None if even that does not fit."""
    if needs.least > available:
        return None
    room = available - needs.others - needs.spare
    context = max(needs.least_context, min(needs.usual_context, room // _CONTEXT_SHARE))
    context += min(needs.states, max(0, room - context - needs.fewest_slots) // 2)
    cache = min(max(room - context, needs.fewest_slots), needs.all_slots)
    return Placement(needs.experts, needs.others, cache, room - cache, needs.spare)


def find(needs: Needs, tables: int, options: Options) -> tuple[Placement | None, str]:
    """A placement, or why there is none. The host also holds `tables`."""
    available = available_bytes(options)
    if (placed := divide(needs, available)) is None:
        least = format_bytes(needs.least)
        problem = f"with its experts in host memory, a context and a step, it still needs {least}"
        if options.gpu_memory is not None:
            enough = needs.least + memory.DRIVER_BYTES + torch.cuda.memory_allocated(options.device)
            problem += f", which takes a gpu_memory of {math.ceil(enough / 1e8) / 10}GB"
        return None, problem
    if short := memory.pinned_shortage(needs.experts + tables):
        return None, short.describe("keeping its experts on the host")
    return placed, ""


def available_bytes(options: Options) -> int:
    """What the model may take of its GPU."""
    device, limits = options.device, options.limits
    free = memory.free_on(device)
    if options.serves and not limits.kv_cache_memory_bytes:
        share = limits.gpu_memory_utilization * torch.cuda.mem_get_info(device)[1]
        free = min(free, max(0, int(share) - torch.cuda.memory_allocated(device)))
    return free


def would_offload(weights: int, outline: Outline, options: Options) -> bool:
    """Whether so many bytes of weights leave too little of a GPU, and some of them are experts."""
    device, limits = options.device, options.limits
    if device.type != "cuda" or options.shard.ranks > 1 or memory.is_integrated(device):
        return False
    if outline.blocks is None or not outline.blocks.activations:
        return False
    spare, context = WORKING_BYTES, 0
    if options.serves and not limits.kv_cache_memory_bytes:
        spare = sizing.least_serving_spare(limits, _embedding_shape(outline)[0])
        context = WORKING_BYTES // 4
    room = available_bytes(options) - weights - spare
    # Finding a context's size takes a second, so only if nothing else decides.
    is_long = options.needed_tokens > SHORTEST_CONTEXT
    if room >= context and (limits.max_model_len or limits.kv_cache_memory_bytes or is_long):
        context = _context_bytes(outline, options)[0]
    return room < context


def needs_to_offload(
    modules: Sequence[dict[str, Any]], weights: int, outline: Outline, options: Options
) -> Needs | None:
    """`modules` are a survey's, and are part of `weights`. None if all that stays on the GPU."""
    experts = [each for each in modules if "experts" in each]
    others = weights - sum(each["bytes"] for each in experts)
    all_slots = sum(map(_padded_bytes, experts))
    if not would_offload(others + all_slots, outline, options):
        return None
    latents = (each for each in modules if each["name"].endswith(".kv_b_proj"))
    # A runner keeps these in 16 bits too, to project queries onto the latent.
    widened = sum(2 * each["parameters"] for each in latents if "float" not in each["element"])
    # One slot for each format that a projection comes in.
    slots = {
        (each["name"].rpartition(".")[2], each["format"]): _padded_bytes(each)
        // len(each["experts"])
        for each in experts
    }
    vocabulary, hidden = _embedding_shape(outline)
    spare = sizing.streaming_spare(options.limits, hidden, vocabulary)
    dense = (each["bytes"] for each in modules if each["name"] in outline.inner)
    spare += min(int(_STRANDED_SHARE * sum(dense)), _MOST_STRANDED_BYTES)
    contexts = _context_bytes(outline, options)
    return Needs(
        weights - others, all_slots, sum(slots.values()), others + widened, spare, *contexts
    )


def _embedding_shape(outline: Outline) -> torch.Size:
    return outline.skeleton.get_input_embeddings().weight.shape


def _padded_bytes(record: dict[str, Any]) -> int:
    padded = (math.ceil(size / BLOCK_COLUMNS) * BLOCK_COLUMNS for size in record["shape"])
    return record["bytes"] * math.prod(padded) // math.prod(record["shape"])


def _context_bytes(outline: Outline, options: Options) -> tuple[int, int, int]:
    """The least, the usual, and what further sequences would add."""
    limits = options.limits
    if asked := limits.kv_cache_memory_bytes:
        return asked, asked, 0
    try:
        layout = foresee_layout(outline.config, options.dtype_for(outline.config.dtype))
    except Exception:  # layers that nobody has read may do anything
        return WORKING_BYTES // 4, 4 * WORKING_BYTES, 0
    longest = getattr(outline.config, "max_position_embeddings", None) or sizing.USUAL_CONTEXT
    lengths = [
        max(min(each, longest), options.needed_tokens)
        for each in (SHORTEST_CONTEXT, sizing.USUAL_CONTEXT)
    ]
    if length := limits.max_model_len:  # a server's sequences share the room
        sequences = limits.max_num_seqs or sizing.STREAMED_SEQUENCES if options.serves else 1
        lengths = [length, max(length, min(sequences * length, sizing.USUAL_CONTEXT))]
    least, usual = (
        sizing.streaming_cache_bytes(layout, limits, each, options.serves) for each in lengths
    )
    return least, usual, sizing.room_for_states(layout, limits)
