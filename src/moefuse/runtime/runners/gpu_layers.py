"""The parts of a `ModelSpec`'s layer on a GPU, each as a few launches around its products."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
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
from moefuse.backends.gpu.norm import Router, Term, Update, add_and_normalize, normalize
from moefuse.backends.latent import Latent
from moefuse.runtime.graphs import side_by_side
from moefuse.runtime.runners.inputs import Inputs
from moefuse.spec import GQA, MLA, Activation, GatedDeltaNet, LayerSpec, ModelSpec

# The norm repeats itself for each router logit, so for more a product of their own is faster.
_MOST_FUSED_LOGITS = 1024
_LOGITS_ALIGNMENT = 8  # rows of a router, so that logits are written and read as vectors
_MOST_OVERLAPPED_TOKENS = 8  # with more, the routed experts fill the GPU by themselves


class Projections:
    """Products of one input, of which those that are stored alike run as one."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._runs: list[tuple[Product, Sequence[slice]]] = []
        while parts:
            joins = (layers.join_with_gaps(parts[:end]) for end in range(len(parts), 1, -1))
            self._runs.append(next(filter(None, joins), (parts[0], [slice(None)])))
            parts = parts[len(self._runs[-1][1]) :]

    def __call__(self, x: Tensor) -> list[Tensor]:
        products = ((product(x), spans) for product, spans in self._runs)
        return [y[:, span] for y, spans in products for span in spans]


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
            self._fused = tuple(gains), *rules.pop(), own.value_norm is not None

    def __call__(self, x: Tensor, cache: PagedLayer, step: Step) -> Tensor:
        own, width = self._own, self._kind.head_dim
        queries, keys, *values = self._project(x)
        heads = [each.unflatten(1, (-1, width)) for each in (queries, keys, *(values or [keys]))]

        gates = []
        if own.is_gated:
            heads[0], gates = heads[0][:, ::2], [heads[0][:, 1::2]]

        def core(inputs: Inputs, angles: Tensor, *new: Tensor) -> Tensor:
            rotary = Rotary(angles, own.rotation.is_interleaved, *self._fused)
            layer = PagedLayer(self._kind, cache.keys, cache.values, own.sinks, rotary, *new[3:])
            return attend(attention, layer, Heads(*new[:3]), inputs.batch).flatten(1)

        given = step.angles[key_of(own.rotation)], *map(normalize, heads, self._norms)
        return own.output(step.attend(core, self._kind.heads * width, *given, *gates))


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

        def core(inputs: Inputs, angles: Tensor, *new: Tensor) -> Tensor:
            gains, rule = (None, None, own.latent_norm.gain), own.latent_norm[1:]
            rotary = Rotary(angles, own.rotation.is_interleaved, gains, *rule, True)
            layer = PagedLayer(kind, cache.keys, cache.values, rotary=rotary)
            return self._latent.attend(attention, layer, Heads(*new), inputs.batch).flatten(1)

        given = queries, latents[:, None, kind.rank :], latents[:, None, : kind.rank]
        angles = step.angles[key_of(own.rotation)]
        return own.output(step.attend(core, kind.heads * own.value_dim, angles, *given))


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

    def __call__(self, x: Tensor) -> Term:
        own, hidden = self._own, mlp.activate(self._activation, *self._project(x))
        gate = None if own.output_gate is None else (x, own.output_gate)
        return Term(own.down(hidden), own.output_norm, gate)


def _with_shared(sparse: Sparse, dense: Dense, activation: Activation) -> Sparse | None:
    """Experts among which the shared one runs. Its gate becomes a row of the router."""
    gate, router = dense.output_gate, sparse.router
    if sparse.branch or sparse.whole:
        return None
    if gate is not None and (gate.dtype != router.dtype or sparse.router_bias is not None):
        return None
    experts = layers.join_shared(sparse.experts, (dense.gate, dense.up, dense.down), activation)
    if experts is None:
        return None
    if gate is not None:
        router = layers.join_rows([router, gate], _LOGITS_ALIGNMENT)
    return replace(sparse, router=router, experts=experts)


class Layer:
    """Its halves take and give the residual stream, with an update that is still to be added."""

    def __init__(
        self, spec: ModelSpec, layer: LayerSpec, own: LayerWeights, like: Tensor, may_copy: bool
    ) -> None:
        self._attend = _ATTENTION[type(layer.attention)](layer.attention, own.attention, like)
        self._mlp = None
        self._experts = 0 if own.sparse is None else len(own.sparse.router)  # the routed ones
        if (dense := own.dense) is not None and layer.dense is not None:
            if may_copy and own.sparse and (joined := _with_shared(own.sparse, dense, layer.dense)):
                own = replace(own, sparse=joined, dense=None)
            else:
                self._mlp = Mlp(layer.dense, dense)
        self._own, self._multiplier = own, spec.residual_scale
        self._norms, self._router, self._packed_router = [own.feed_forward_norm], None, None
        if (sparse := own.sparse) is None:
            return
        self._router = Router(sparse.router, sparse.router_bias)
        if (branch := sparse.branch) is not None:
            self._norms += branch.input_norm, branch.router_norm
            self._router = self._router._replace(scale=branch.logit_scale)
        if spec.batch_invariant:  # since cuBLAS's sums vary with the batch
            router = sparse.router.detach(), sparse.router_bias
            self._packed_router = layers.Linear.from_dense(*router, batch_invariant=True)

    def attend(
        self, stream: Tensor | None, update: Update, cache: Any, step: Step
    ) -> tuple[Tensor, Tensor]:
        stream, (x,), _ = add_and_normalize(stream, update, [self._own.attention_norm])
        return stream, self._attend(x, cache, step)

    def feed_forward(self, stream: Tensor, attended: Tensor) -> tuple[Tensor, Update]:
        own, router = self._own, self._router
        if self._packed_router or len(stream) * self._experts > _MOST_FUSED_LOGITS:
            router = None
        update = Update(Term(attended, own.attention_output_norm), multiplier=self._multiplier)
        stream, normals, logits = add_and_normalize(stream, update, self._norms, router)
        rule = own.feed_forward_output_norm, self._multiplier, own.output_scale
        first, second = self._terms(normals, logits)
        return stream, Update(first, second, *rule)

    def _terms(self, normals: list[Tensor], logits: Tensor | None) -> tuple[Term, Term | None]:
        x, sparse = normals[0], self._own.sparse
        if sparse is None:
            assert self._mlp is not None
            return self._mlp(x), None
        if sparse.whole is not None:
            return Term(sparse.whole(x, logits)), None
        routed = partial(self._routed, sparse, normals, logits)
        if self._mlp is None:
            return routed(), None
        if x.is_cuda and len(x) <= _MOST_OVERLAPPED_TOKENS:
            return side_by_side(routed, partial(self._mlp, x))
        return routed(), self._mlp(x)

    def _routed(self, sparse: Sparse, normals: list[Tensor], logits: Tensor | None) -> Term:
        if logits is None:
            logits = self._logits(normals[-1])
        if sparse.branch is None:
            return Term(sparse.experts(normals[0], logits))
        return Term(sparse.experts(normals[1], logits), sparse.branch.output_norm)

    def _logits(self, x: Tensor) -> Tensor:
        assert self._router is not None
        weight, bias, scale = self._router
        if self._packed_router is not None:
            logits = self._packed_router(x)
        else:
            logits = functional.linear(x.to(weight.dtype), weight, bias)
        return logits if scale == 1 else logits * scale
