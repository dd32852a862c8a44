"""Our method for a dense layer or a head. vLLM decides how the ranks share it."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm import envs
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    QKVParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from moefuse import formats
from moefuse.checkpoints import CheckpointError, Weights
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.shard_ranges import COLUMNS, ROWS, ShardRange
from moefuse.formats import Weight
from moefuse.layers import Linear, pack_linear
from moefuse.layers.sharding import pack_columns
from moefuse.vllm_plugin import forward, probing
from moefuse.vllm_plugin.received import PARTS, GuardedSlot, Received, Slot, cast, known_as
from moefuse.vllm_plugin.support import unsupported

_ATTENTION_SECTIONS = {"q": 0, "k": 1, "v": 2}
# Every layout has one of these parts, with a row of the matrix at each place along this axis.
_ROW_AXES = {"weight": 0, "weight_packed": 0, "blocks": 0, "scales": 1}


@dataclass(frozen=True)
class _Section:
    """One of the matrices that vLLM fuses into a layer."""

    rows: int
    own: Sequence[slice]


class MoefuseLinearMethod(forward.LinearForward, LinearMethodBase):
    def __init__(
        self, modules: Sequence[str], quantization: Quantization | None, device: torch.device
    ) -> None:
        """`modules` are the checkpoint's names for the layer's sections."""
        self._modules, self._quantization, self._device = modules, quantization, device
        self._unquantized = UnquantizedLinearMethod()
        self._stored: dict[range, str] = {}  # each stored matrix, by the sections that it holds
        self._stored_rows = 0  # of the last one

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
            self._received.add_slot(part, functools.partial(self._load, part), GuardedSlot)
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
        if part in _ROW_AXES:
            self._stored_rows = tensor.shape[_ROW_AXES[part]] if tensor.ndim > 1 else 0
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
        replacement = getattr(layer.weight, "replacement", None)
        with self._received.reading() as weights:
            if replacement is not None:
                self._follow(replacement)
            weight = self._hold(layer, self._own_rows(weights))
        layer.weight = weight
        if not isinstance(weight, forward.NoWeight):
            self._hand_over(layer)

    def _follow(self, loader: Callable[..., Any]) -> None:
        """Mamba's, for one, gives each rank a share of some rows and a copy of others."""
        runs = None
        if len(self._sections) == 1 and self._has_all_columns:
            runs = probing.rows_taken(loader, (self._stored_rows, self._inputs), self._outputs)
        if runs is None:
            raise unsupported(f"the way in which this model loads {self._prefix}")
        self._sections = [_Section(self._stored_rows, runs)]

    def _hold(self, layer: Any, own: list[Weight]) -> nn.Parameter:
        if all(isinstance(each, Tensor) for each in own) and not isinstance(layer, ParallelLMHead):
            return self._as_floats(own)
        forward.hold_matrices(layer, [self._pack(each) for each in own], self._outputs)
        weight = forward.NoWeight(torch.empty(0, dtype=self._dtype, device=self._device), False)
        weight.module = self._prefix
        return weight

    def _as_floats(self, own: list[Weight]) -> nn.Parameter:
        values = (formats.dequantize(each)[:, self._columns].to(self._dtype) for each in own)
        return nn.Parameter(torch.cat(list(values)), requires_grad=False)

    def _hand_over(self, layer: Any) -> None:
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
                for run in (run for run in section.own if run.start < run.stop):
                    rows = ShardRange(ROWS, slice(start + run.start, start + run.stop))
                    own.append(weights.matrix(module, shape, self._device, rows))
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
        weight, activations = cast(weight, self._dtype), self._received.activations(self._device)
        packed: nn.Module
        if self._has_all_columns:
            packed = pack_linear(weight, None, self._device, activations)
        else:
            packed = pack_columns(weight, self._columns, None, self._device, activations)
        for linear in (each for each in packed.modules() if isinstance(each, Linear)):
            linear._set_batch_invariant(envs.VLLM_BATCH_INVARIANT)
        return packed


class DequantizingLinearMethod(MoefuseLinearMethod, UnquantizedLinearMethod):
    """For a layer whose `weight` vLLM reads, and which its class tells vLLM is unquantized."""

    supports_pre_processed_weights = False

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        super().create_weights(layer, *arguments, **options)
        shape = self._outputs, self._columns.stop - self._columns.start
        layer.weight.data = torch.empty(shape, dtype=self._dtype)  # vLLM looks before it loads

    def _hold(self, layer: Any, own: list[Weight]) -> nn.Parameter:
        return self._as_floats(own)

    def _hand_over(self, layer: Any) -> None:
        """vLLM's method may put the weight in a form that only its GEMM reads."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, layer.weight, bias)


def _sections(layer: Any, own_rows: list[int]) -> list[_Section]:
    if isinstance(layer, ParallelLMHead):
        shard = layer.shard_indices
        own = slice(shard.org_vocab_start_index, shard.org_vocab_end_index)
        return [_Section(layer.org_vocab_size, [own])]
    if sum(own_rows) == layer.output_size:
        return [_Section(rows, [slice(0, rows)]) for rows in own_rows]
    # With more ranks than key-value heads, several ranks hold the same head.
    copies = [1] * len(own_rows)
    if isinstance(layer, QKVParallelLinear):
        copies[1:3] = 2 * [layer.num_kv_head_replicas]
    return [
        _Section(rows * layer.tp_size // count, [_nth(layer.tp_rank // count, rows)])
        for rows, count in zip(own_rows, copies, strict=True)
    ]


def _nth(index: int, size: int) -> slice:
    return slice(index * size, (index + 1) * size)
