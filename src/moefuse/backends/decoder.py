"""The weights of a `ModelSpec`. Products are given as the packed layers that compute them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

Product = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Sparse:
    router: Tensor  # [E, H]
    experts: Callable[[Tensor, Tensor], Tensor]  # from tokens and their router logits


@dataclass(frozen=True, eq=False)
class Dense:
    """A gated MLP that every token runs: a shared expert, or a layer without experts."""

    gate: Product
    up: Product
    down: Product
    output_gate: Tensor | None  # [1, H]: the result is scaled by the sigmoid of its product


@dataclass(frozen=True, eq=False)
class LayerWeights:
    attention_norm: Tensor
    projections: Sequence[Product]  # query, key, value, output
    qk_norm: tuple[Tensor, Tensor] | None
    feed_forward_norm: Tensor
    sparse: Sparse | None
    dense: Dense | None
    feed_forward: Callable[..., Tensor]  # the two together, and the ranks' sum if there is one


@dataclass(frozen=True, eq=False)
class Weights:
    embed: Product
    layers: Sequence[LayerWeights]
    frequencies: Tensor  # [head_dim / 2], in radians for each position
    rotary_scale: float
    final_norm: Tensor
    head: Product
