"""The parts of a `ModelSpec`'s layer on a GPU, each as a few launches around its products."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from moefuse import layers
from moefuse.backends.attention import Heads, PagedLayer, Rotary, attend
from moefuse.backends.decoder import (
    DeltaInputs,
    DeltaNetWeights,
    Dense,
    GQAWeights,
    LayerWeights,
    MLAWeights,
    Norm,
    Product,
    Rotation,
    Sparse,
)
from moefuse.backends.gpu import attention, mlp
from moefuse.backends.gpu.delta_net import delta_net
from moefuse.backends.gpu.norm import add_and_normalize, normalize
from moefuse.backends.latent import Latent
from moefuse.runtime.graphs import side_by_side
from moefuse.runtime.runners.inputs import Inputs
from moefuse.spec import GQA, MLA, Activation, GatedDeltaNet, LayerSpec, ModelSpec

# The norm repeats itself for each router logit, so for more a product of their own is faster.
_MOST_FUSED_LOGITS = 1024
_MOST_OVERLAPPED_TOKENS = 8  # with more, the routed experts fill the GPU by themselves


class Projections:
    """Products of one input, of which those that are stored alike run as one."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._runs: list[tuple[Product, list[int]]] = []
        while parts:
            joins: Any = (
                (layers.join_linears(parts[:end]), end) for end in range(len(parts), 1, -1)
            )
            product, end = next((each for each in joins if each[0] is not None), (parts[0], 1))
            self._runs.append((product, [part.out_features for part in parts[:end]]))
            parts = parts[end:]

    def __call__(self, x: Tensor) -> list[Tensor]:
        return [part for product, widths in self._runs for part in product(x).split(widths, 1)]


class Step(NamedTuple):
    angles: Mapping[tuple[int, float], Tensor]  # as in `Rotary`, by `key_of` each rotation
    # Runs what depends on the sequences' lengths. It takes a function of `Inputs` and some tensors
    # with a row for each token, the width of its result, and those tensors.
    attend: Callable[..., Tensor]


def key_of(rotation: Rotation) -> tuple[int, float]:
    return id(rotation.frequencies), rotation.scale


class GroupedQuery:
    def __init__(self, kind: GQA, own: GQAWeights, like: Tensor) -> None:
        self._kind, self._own = kind, own
        self._project = Projections([each for each in (own.query, own.key, own.value) if each])
        norms = own.query_norm, own.key_norm, own.value_norm
        gains = [None if each is None else each.gain for each in norms]
        rules = {each[1:] for each in norms if each is not None}
        is_by_head = all(each is not None and len(each) == kind.head_dim for each in gains[:2])
        # The attention kernels take norms within a head, if those are alike.
        self._norms: Sequence[Norm | None] = norms
        self._fused: tuple[Any, ...] = ()
        if is_by_head and gains[2] is None and len(rules) == 1:
            self._norms = [None] * 3
            self._fused = tuple(gains[:2]), *rules.pop(), own.value_norm is not None

    def __call__(self, x: Tensor, cache: PagedLayer, step: Step) -> Tensor:
        own, width = self._own, self._kind.head_dim
        queries, keys, *values = self._project(x)
        heads = [each.unflatten(1, (-1, width)) for each in (queries, keys, *(values or [keys]))]
        if own.is_gated:
            heads[0], gates = heads[0][:, ::2], heads[0][:, 1::2]

        def core(inputs: Inputs, angles: Tensor, *new: Tensor) -> Tensor:
            cache.rotary, cache.sinks = Rotary(angles, *self._fused), own.sinks
            return attend(attention, cache, Heads(*new), inputs.batch).flatten(1)

        given = step.angles[key_of(own.rotation)], *map(normalize, heads, self._norms)
        mixed = step.attend(core, self._kind.heads * width, *given)
        return own.output(mixed.mul_(gates.sigmoid().flatten(1)) if own.is_gated else mixed)


class LatentAttention:
    def __init__(self, kind: MLA, own: MLAWeights, like: Tensor) -> None:
        self._kind, self._own = kind, own
        self._project = Projections([own.query_down or own.query, own.latent])
        self._latent = Latent(own.expansion, own.plain_dim, own.value_dim, like)

    def __call__(self, x: Tensor, cache: PagedLayer, step: Step) -> Tensor:
        kind, own = self._kind, self._own
        queries, latents = self._project(x)
        if own.query_down is not None:
            queries = own.query(normalize(queries, own.query_norm))
        queries = queries.unflatten(1, (kind.heads, -1))
        turning = step.angles[key_of(own.rotation)], own.rotation.is_interleaved
        attention.prepare_latents(queries[..., own.plain_dim :], latents, own.latent_norm, *turning)

        def core(inputs: Inputs, *new: Tensor) -> Tensor:
            return self._latent.attend(attention, cache, Heads(*new), inputs.batch).flatten(1)

        given = queries, latents[:, None, kind.rank :], latents[:, None, : kind.rank]
        return own.output(step.attend(core, kind.heads * own.value_dim, *given))


class DeltaNet:
    def __init__(self, kind: GatedDeltaNet, own: DeltaNetWeights, like: Tensor) -> None:
        self._kind, self._own, self._project = kind, own, Projections(own.inputs)

    def __call__(self, x: Tensor, states: Tensor, step: Step) -> Tensor:
        kind, own = self._kind, self._own

        def core(inputs: Inputs, *given: Tensor) -> Tensor:
            return delta_net(kind, own, DeltaInputs(*given), states, inputs.states, inputs.batch)

        width = kind.value_heads * kind.value_dim
        return own.output(step.attend(core, width, *own.split(kind, self._project(x))))


_ATTENTION: dict[type, Any] = {GQA: GroupedQuery, MLA: LatentAttention, GatedDeltaNet: DeltaNet}


class Mlp:
    def __init__(self, activation: Activation, own: Dense) -> None:
        self._activation, self._own = activation, own
        self._project = Projections([own.gate, own.up])

    def __call__(self, x: Tensor) -> Tensor:
        hidden = mlp.activate(self._activation, *self._project(x))
        return normalize(self._own.down(hidden), self._own.output_norm)


class Layer:
    def __init__(self, spec: ModelSpec, layer: LayerSpec, own: LayerWeights, like: Tensor) -> None:
        self._own, self._multiplier = own, spec.residual_scale
        self.attend = _ATTENTION[type(layer.attention)](layer.attention, own.attention, like)
        self._mlp = (
            None if own.dense is None or layer.dense is None else Mlp(layer.dense, own.dense)
        )
        self._packed_router = None  # since cuBLAS's sums vary with the batch
        if spec.batch_invariant and own.sparse is not None:
            router = own.sparse.router.detach(), own.sparse.router_bias
            self._packed_router = layers.Linear.from_dense(*router, batch_invariant=True)

    def feed_forward(self, residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """Adds attention's `update`. Gives the residual stream, and its next update."""
        own, sparse = self._own, self._own.sparse
        fuses_router = (
            sparse is not None
            and sparse.branch is None
            and self._packed_router is None
            and len(update) * len(sparse.router) <= _MOST_FUSED_LOGITS
        )
        residual, x, logits = add_and_normalize(
            *(residual, normalize(update, own.attention_output_norm), own.feed_forward_norm),
            multiplier=self._multiplier,
            router=(sparse.router, sparse.router_bias) if sparse and fuses_router else None,
        )
        if sparse is not None and sparse.whole is not None:
            return residual, sparse.whole(x, logits)
        y = self._sum(residual, x, logits)
        return residual, normalize(y, own.feed_forward_output_norm)

    def _sum(self, residual: Tensor, x: Tensor, logits: Tensor | None) -> Tensor:
        sparse, dense = self._own.sparse, self._own.dense
        if dense is None or self._mlp is None:
            assert sparse is not None
            return self._routed(sparse, residual, x, logits)
        if sparse is None:
            return self._mlp(x)
        parts = partial(self._routed, sparse, residual, x, logits), partial(self._mlp, x)
        is_few = x.is_cuda and len(x) <= _MOST_OVERLAPPED_TOKENS
        routed, shared = side_by_side(*parts) if is_few else (part() for part in parts)
        return mlp.add_shared(routed, shared, x, dense.output_gate)

    def _routed(self, sparse: Sparse, residual: Tensor, x: Tensor, logits: Tensor | None) -> Tensor:
        if (branch := sparse.branch) is None:
            return sparse.experts(x, self._logits(sparse, x) if logits is None else logits)
        logits = self._logits(sparse, normalize(residual, branch.router_norm)) * branch.logit_scale
        y = sparse.experts(normalize(residual, branch.input_norm), logits)
        return normalize(y, branch.output_norm)

    def _logits(self, sparse: Sparse, x: Tensor) -> Tensor:
        if self._packed_router is not None:
            return self._packed_router(x)
        return functional.linear(x.to(sparse.router.dtype), sparse.router, sparse.router_bias)
