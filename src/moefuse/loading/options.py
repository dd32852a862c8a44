"""The choices that a user makes when loading, checked before any file is opened."""

import copy
from dataclasses import dataclass, replace

import torch

from moefuse import formats
from moefuse.backends.threads import respect_cpu_quota
from moefuse.checkpoints import Checkpoint
from moefuse.distributed import group
from moefuse.formats import Scheme
from moefuse.layers.packing import check_activations
from moefuse.layers.placement import choose_device, choose_dtype
from moefuse.runtime.memory import DRIVER_BYTES
from moefuse.runtime.requests import Limits
from moefuse.spec import Shard, check_flag
from moefuse.units import format_bytes, parse_bytes

_FEED_FORWARD_NAMES = {"mlp", "feed_forward", "ffn", "fc1", "fc2"}
_ATTENTION_NAMES = {"q_proj", "k_proj", "o_proj"}


@dataclass(frozen=True)
class Recipe:
    """The scheme for each kind of weight. None keeps floats. Routers are never quantized."""

    feed_forward: Scheme | None = None  # experts, shared experts and dense MLPs
    attention: Scheme | None = None  # queries, keys and output
    values: Scheme | None = None  # and any other layer, which may make them
    head: Scheme | None = None

    def inner_scheme(self, module: str) -> Scheme | None:
        """For a module inside a decoder layer."""
        parts = module.split(".")
        if _FEED_FORWARD_NAMES.intersection(parts):
            return self.feed_forward
        return self.attention if parts[-1] in _ATTENTION_NAMES else self.values


def _recipe(quantize: str | None) -> Recipe:
    if quantize is None:
        return Recipe()
    scheme = formats.parse_scheme(quantize)
    if quantize not in ("int4", "int8"):
        return Recipe(scheme, scheme, scheme, None)
    # Attention is a small share of an MoE model's weights, yet over half of int4's loss. Six bits
    # remove nearly all of that, except for the values, and a CPU stores no more than are used.
    eight = formats.parse_scheme("int8")
    six = replace(eight, used_bits=6) if quantize == "int4" else eight
    return Recipe(scheme, six, eight, six)


class Options:
    def __init__(
        self,
        *,
        device: str | int | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        quantize: str | None = None,
        activation_dtype: str | None = None,
        attn_implementation: str | None = None,
        tensor_parallel_size: int = 1,
        expert_parallel: bool = False,
        batch_invariant: bool = False,
        gpu_memory: int | str | None = None,
        limits: Limits | None = None,
        serves: bool = False,
    ) -> None:
        """`limits` are those of the engine to come, which is a server's if it `serves`."""
        respect_cpu_quota()
        self.shard = group.find_shard(tensor_parallel_size, expert_parallel)
        self.device = choose_device(device, self.shard.ranks)
        if self.shard.ranks > 1:  # now, so that the others hear of whatever fails from here on
            group.join(self.shard, self.device)
        self._dtype = dtype
        self.dtype_for(None)  # refuses a bad one now
        self.quantize, self.recipe = quantize, _recipe(quantize)
        self.activations = formats.parse_activations(activation_dtype)
        check_activations(self.activations, self.device)
        self.attn_implementation = attn_implementation
        check_flag("batch_invariant", batch_invariant)
        self.batch_invariant = batch_invariant
        self.gpu_memory = None if gpu_memory is None else parse_bytes("gpu_memory", gpu_memory)
        if gpu_memory is not None and self.device.type != "cuda":
            raise ValueError(
                f"gpu_memory limits a GPU, but the device is '{self.device}'; leave it out"
            )
        if self.gpu_memory is not None and self.gpu_memory <= DRIVER_BYTES:
            raise ValueError(
                f"gpu_memory must be a size over the {format_bytes(DRIVER_BYTES)} that CUDA itself "
                f"takes, such as '16GB', not {gpu_memory!r}"
            )
        self.limits, self.serves = limits or Limits(), serves
        self.needed_tokens = 0  # of a sequence that is known to come

    def needing(self, tokens: int) -> "Options":
        """Unlike `max_model_len`, this never makes the context's room smaller."""
        other = copy.copy(self)
        other.needed_tokens = tokens
        return other

    def serving(self) -> "Options":
        other = copy.copy(self)
        other.serves = True
        return other

    def supposing(self, quantize: str | None, device: torch.device, shard: Shard) -> "Options":
        """For estimates only: no rank is joined."""
        other = copy.copy(self)
        other.quantize, other.recipe = quantize, _recipe(quantize)
        other.device, other.shard = device, shard
        return other

    def following(self, checkpoint: Checkpoint) -> "Options":
        """With the activations that the checkpoint asks for, unless the user chose some."""
        options = copy.copy(self)
        if self.activations is None and checkpoint.quantization is not None:
            options.activations = checkpoint.quantization.activations
        return options

    def refuse_quantizing_again(self, checkpoint: Checkpoint) -> None:
        if self.quantize and checkpoint.quantization and checkpoint.has_quantized_weights():
            raise ValueError(
                f"{checkpoint.name} is already quantized ({checkpoint.quantization.layout}); "
                "leave quantize out"
            )

    def dtype_for(self, stored: object) -> torch.dtype:
        """The model's dtype, given the one in its config."""
        return choose_dtype(self._dtype, self.device, stored)
