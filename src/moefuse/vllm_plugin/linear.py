"""Our method for a dense layer or a head. vLLM decides how the ranks share it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    QKVParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from moefuse.checkpoints import CheckpointError, Weights
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.shard_ranges import COLUMNS, ROWS, ShardRange
from moefuse.formats import FLOAT_ACTIVATIONS, Weight
from moefuse.layers import pack_linear
from moefuse.layers.sharding import pack_columns
from moefuse.vllm_plugin import forward
from moefuse.vllm_plugin.received import PARTS, Received, Slot, cast, known_as
from moefuse.vllm_plugin.support import unsupported

_ATTENTION_SECTIONS = {"q": 0, "k": 1, "v": 2}


@dataclass(frozen=True)
class _Section:
    """One of the matrices that vLLM fuses into a layer."""

    rows: int
    own: slice


class MoefuseLinearMethod(forward.LinearForward, LinearMethodBase):
    def __init__(
        self, modules: Sequence[str], quantization: Quantization | None, device: torch.device
    ) -> None:
        """`modules` are the checkpoint's names for the layer's sections."""
        self._modules, self._quantization, self._device = modules, quantization, device
        self._unquantized = UnquantizedLinearMethod()
        self._stored: dict[range, str] = {}  # each stored matrix, by the sections that it holds

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        start = 0 if input_size_per_partition == input_size else layer.tp_rank
        self._columns = _nth(start, input_size_per_partition)
        self._has_all_columns = input_size_per_partition == input_size
        self._inputs, self._outputs = input_size, sum(output_partition_sizes)
        self._sections = _sections(layer, output_partition_sizes)
        self._prefix, self._dtype = layer.prefix, params_dtype
        self._received = Received(layer, self._quantization)
        for part in PARTS:
            self._received.add_slot(part, functools.partial(self._load, part))
        if not hasattr(layer, "load_weights"):
            layer.load_weights = functools.partial(self._load_each, layer)

    def _load_each(self, layer: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
        """vLLM's general loader would warn of every tensor whose type is not that of its slot."""
        for name, tensor in tensors:
            if (parameter := getattr(layer, name, None)) is not None:
                getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor)
                yield name
            else:  # judged with the other leftovers
                self._received.keep(self._prefix, name, tensor)

    def _load(self, part: str, slot: Slot, tensor: Tensor, shard_id: Any = None) -> None:
        held = range(len(self._sections))
        if shard_id is not None:
            ids = shard_id if isinstance(shard_id, tuple) else (shard_id,)
            places: list[Any] = [_ATTENTION_SECTIONS.get(each, each) for each in ids]
            if not all(place in held for place in places):
                raise unsupported(f"the section {shard_id!r} of {self._prefix}")
            held = range(places[0], places[-1] + 1)
        self._received.keep(self._stored.setdefault(held, self._name(held)), part, tensor)

    def _name(self, held: range) -> str:
        if len(held) == len(self._sections):
            return self._prefix
        if len(held) == 1 and len(self._modules) == len(self._sections):
            return self._modules[held.start]
        return f"{self._prefix}[{held.start}:{held.stop}]"

    def process_weights_after_loading(self, layer: Any) -> None:
        with self._received.reading() as weights:
            own = self._own_rows(weights)
            floats = [each for each in own if isinstance(each, Tensor)]
            is_float = len(floats) == len(own) and not isinstance(layer, ParallelLMHead)
            if is_float:
                weight = torch.cat([each[:, self._columns].to(self._dtype) for each in floats])
            else:
                forward.hold_matrices(layer, [self._pack(each) for each in own], self._outputs)
                # Latent attention and LoRA look at it for the layer's device and type.
                weight = torch.empty(0, dtype=self._dtype, device=self._device)
        layer.weight = nn.Parameter(weight, requires_grad=False)
        if is_float:
            layer.quant_method = self._unquantized
            self._unquantized.process_weights_after_loading(layer)

    def _own_rows(self, weights: Weights) -> list[Weight]:
        stored = sorted(self._stored, key=lambda held: held.start)
        covered = [place for held in stored for place in held]
        for place in range(len(self._sections)):
            if covered.count(place) != 1:
                problem = "in the checkpoint twice" if place in covered else "missing"
                raise CheckpointError(f"{self._name(range(place, place + 1))} is {problem}")
        own = []
        for held in stored:
            sections, start = self._sections[held.start : held.stop], 0
            shape = sum(section.rows for section in sections), self._inputs
            module = known_as(self._stored[held])
            weights.pass_over(module)  # a rank may have none of its rows
            if not self._has_all_columns:
                own.append(self._read_columns(weights, module, shape))
                continue
            for section in sections:
                rows = slice(start + section.own.start, start + section.own.stop)
                if rows.start < rows.stop:
                    own.append(weights.matrix(module, shape, self._device, ShardRange(ROWS, rows)))
                start += section.rows
        return own

    def _read_columns(self, weights: Weights, module: str, shape: tuple[int, int]) -> Weight:
        """The groups that this rank's columns fall in. `_columns` then counts from their start."""
        if weights.is_shuffled(module, shape):
            return weights.matrix(module, shape, self._device)
        wanted = ShardRange(COLUMNS, self._columns)
        shard_range = wanted.widened(weights.group_size(module, shape) or 1, self._inputs)
        self._columns = wanted.within(shard_range)
        return weights.matrix(module, shape, self._device, shard_range)

    def _pack(self, weight: Weight) -> nn.Module:
        weight = cast(weight, self._dtype)
        if self._has_all_columns:
            return pack_linear(weight, None, self._device, FLOAT_ACTIVATIONS)
        return pack_columns(weight, self._columns, None, self._device, FLOAT_ACTIVATIONS)


def _sections(layer: Any, own_rows: list[int]) -> list[_Section]:
    if isinstance(layer, ParallelLMHead):
        shard = layer.shard_indices
        own = slice(shard.org_vocab_start_index, shard.org_vocab_end_index)
        return [_Section(layer.org_vocab_size, own)]
    if sum(own_rows) == layer.output_size:
        return [_Section(rows, slice(0, rows)) for rows in own_rows]
    # With more ranks than key-value heads, several ranks hold the same head.
    copies = [1] * len(own_rows)
    if isinstance(layer, QKVParallelLinear):
        copies[1:3] = 2 * [layer.num_kv_head_replicas]
    return [
        _Section(rows * layer.tp_size // count, _nth(layer.tp_rank // count, rows))
        for rows, count in zip(own_rows, copies, strict=True)
    ]


def _nth(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)
