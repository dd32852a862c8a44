"""Makes a model's large modules from a checkpoint's weights, one at a time."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import formats, layers
from moefuse.checkpoints import CheckpointError, Weights
from moefuse.checkpoints.adapter import Update
from moefuse.checkpoints.experts import ExpertsShape
from moefuse.checkpoints.export.compressed_tensors import with_even_groups
from moefuse.checkpoints.shard_ranges import ROWS, ShardRange
from moefuse.formats import ActivationFormat, Scheme, Weight
from moefuse.hf import internals
from moefuse.layers.banks import Projections
from moefuse.layers.packing import expert_runs, quantize
from moefuse.loading.options import Options
from moefuse.loading.random_weights import RandomWeights
from moefuse.models.modules import HostEmbedding, LoraLinear, NarrowEmbedding
from moefuse.offload import OffloadedExperts
from moefuse.spec import Activation

Source = Weights | RandomWeights


class Builder:
    """Each method takes a name and the stock module of that name, on the meta device."""

    def __init__(
        self, weights: Source, options: Options, dtype: torch.dtype, updates: Mapping[str, Update]
    ) -> None:
        self._weights, self._options, self._dtype = weights, options, dtype
        self._device, self._updates = options.device, updates
        self.experts_device = self._device

    def experts(self, name: str, stock: Any, activation: Activation) -> nn.Module:
        return self._pack_experts(name, stock, activation, self._device, self._options.activations)

    def _pack_experts(
        self,
        name: str,
        stock: Any,
        activation: Activation,
        reader: torch.device,
        activations: ActivationFormat | None,
    ) -> layers.Experts:
        stored = self._weights.experts(name, shape := experts_shape(stock), reader)
        return layers.pack_experts(
            lambda run: self._prepare_experts(name, stored.read(run)),
            shape.count,
            self.experts_device,
            activation,
            stored.biases,
            activations,
            stored.kinds,
        )

    def linear(self, name: str, stock: Any) -> nn.Module:
        scheme = self._options.recipe.inner_scheme(name)
        return self._adapted(name, self._linear(name, stock, self._matrix(name, stock), scheme))

    def head(self, name: str, stock: Any, tied_table: Tensor | None) -> nn.Module:
        weight = self._matrix(name, stock) if tied_table is None else tied_table
        return self._linear(name, stock, weight, self._options.recipe.head)

    def embedding(self, name: str, stock: Any) -> nn.Embedding:
        table = self._weights.tensor(f"{name}.weight", stock.weight.shape, self._device)
        table = self._cast(table)
        if table.dtype != self._dtype:
            return NarrowEmbedding(table, stock.padding_idx, self._dtype)
        return nn.Embedding.from_pretrained(table, padding_idx=stock.padding_idx)

    def host_table(self, name: str, stock: nn.Embedding) -> nn.Module:
        stored = self._weights.table(name, (stock.num_embeddings, stock.embedding_dim))
        return HostEmbedding(stored.read(), stored.scale, self._dtype)

    def _matrix(self, name: str, stock: nn.Linear, shard_range: ShardRange | None = None) -> Weight:
        shape = stock.out_features, stock.in_features
        return self._weights.matrix(name, shape, self._device, shard_range)

    def _bias(self, name: str, stock: nn.Linear) -> Tensor | None:
        if stock.bias is None:
            return None
        return self._weights.tensor(f"{name}.bias", stock.bias.shape, self._device).to(self._dtype)

    def _linear(self, name: str, stock: Any, weight: Weight, scheme: Scheme | None) -> nn.Module:
        return self._pack(self._prepare(name, weight, scheme), self._bias(name, stock))

    def _adapted(
        self, name: str, linear: nn.Module, shard_range: ShardRange | None = None
    ) -> nn.Module:
        """With the adapter's update, or with the part of it that goes with a range."""
        if name not in self._updates:
            return linear
        down, up = self._updates[name]
        if shard_range is not None:
            axis, run = shard_range
            down, up = (down, up[run]) if axis == ROWS else (down[:, run], up)
        halves: Any = (self._pack(each.to(self._device, self._dtype), None) for each in (down, up))
        return LoraLinear(linear, *halves)

    def _pack(self, weight: Weight, bias: Tensor | None) -> nn.Module:
        # Floats are already as small as they get, and cuBLAS's job, but its sums vary by batch.
        may_stay_plain = self._device.type == "cuda" and not self._options.batch_invariant
        if not isinstance(weight, Tensor):
            return layers.pack_linear(weight, bias, self._device, self._options.activations)
        if may_stay_plain:
            return _plain_linear(weight, bias)
        return layers.pack_linear(weight, bias, self._device)

    def _prepare_experts(self, name: str, projections: Projections) -> Projections:
        (gate, *others), scheme = projections, self._options.recipe.feed_forward
        up, down = (self._prepare(name, weight, scheme) for weight in others)
        return None if gate is None else self._prepare(name, gate, scheme), up, down

    def _prepare(self, name: str, weight: Weight, scheme: Scheme | None) -> Weight:
        if not isinstance(weight, Tensor):
            return weight
        if scheme is None:
            return self._cast(weight)
        return quantize_named(name, weight, scheme)

    def _cast(self, weight: Tensor) -> Tensor:
        """Widening would double the memory and add nothing."""
        return weight if self._dtype == torch.float32 else weight.to(self._dtype)


class OffloadingBuilder(Builder):
    """Leaves the routed experts in host memory."""

    def __init__(
        self, weights: Source, options: Options, dtype: torch.dtype, updates: Mapping[str, Update]
    ) -> None:
        super().__init__(weights, options, dtype, updates)
        self.experts_device = torch.device("cpu")
        self._drawn: dict[tuple[ExpertsShape, Activation], OffloadedExperts] = {}
        self._drawing = threading.Lock()

    def experts(self, name: str, stock: Any, activation: Activation) -> nn.Module:
        if not isinstance(self._weights, RandomWeights):
            quantizes = self._options.recipe.feed_forward is not None  # which a GPU does sooner
            return self._offloaded(
                name, stock, activation, self._device if quantizes else self.experts_device
            )
        # Like layers get copies of one, since packing each would take a minute.
        with self._drawing:
            if (kind := (experts_shape(stock), activation)) not in self._drawn:
                self._drawn[kind] = self._offloaded(name, stock, activation, self._device)
                return self._drawn[kind]
        return self._drawn[kind].cloned()

    def _offloaded(
        self, name: str, stock: Any, activation: Activation, reader: torch.device
    ) -> OffloadedExperts:
        experts = self._pack_experts(name, stock, activation, reader, None)
        return OffloadedExperts(experts, self._device, self._options.activations)


def experts_shape(stock: Any) -> ExpertsShape:
    return ExpertsShape(
        *internals.expert_sizes(stock),
        gated=stock.has_gate,
        has_bias=stock.has_bias,
        interleaved=not stock.is_concatenated,
        transposed=stock.is_transposed,
    )


def _plain_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    # A tied table stays the very same parameter, so that moving the model does not part them.
    linear.weight = (
        weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.contiguous())
    )
    if bias is not None:
        linear.bias = nn.Parameter(bias)
    return linear


def quantize_named(name: str, weight: Tensor, scheme: Scheme) -> Weight:
    """In groups that a checkpoint can hold, so that one written from it gives the same logits."""
    try:
        return with_even_groups(_quantize_in_runs(weight, scheme))
    except ValueError as error:
        raise CheckpointError(f"{name}: {error}") from None


def _quantize_in_runs(weight: Tensor, scheme: Scheme) -> Weight:
    """Quantizing works on a float32 copy, which for a whole head would be the peak of the load."""
    runs = expert_runs(len(weight), weight[0].numel(), weight.device)
    pieces = [quantize(weight[run], scheme) for run in runs]
    if len(pieces) == 1:
        return pieces[0]
    zeros = [piece.zeros for piece in pieces if piece.zeros is not None]
    return formats.assemble(
        formats.format_of(pieces[0]),
        torch.cat([piece.codes for piece in pieces]),
        torch.cat([piece.scales for piece in pieces]),
        torch.cat(zeros) if zeros else None,
    )
