"""The weights of a `ModelSpec`. Products are given as the packed layers that compute them.

A part that is None is left out. `backends.reference.decoder` says exactly what each one does.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moefuse.spec import GatedDeltaNet

Product = Callable[[Tensor], Tensor]


class Norm(NamedTuple):
    """An RMS norm, times `gain + offset`. A gain that spans heads normalizes them as one."""

    gain: Tensor | None
    epsilon: float
    offset: float = 0.0


class Rotation(NamedTuple):
    """A rotary embedding of 2n columns. It pairs i with i + n or, interleaved, 2i with 2i + 1."""

    frequencies: Tensor  # [n], in radians for each position
    scale: float
    is_interleaved: bool = False


@dataclass(frozen=True, eq=False)
class GQAWeights:
    query: Product
    key: Product
    value: Product | None  # or else the keys' product serves for both
    output: Product
    rotation: Rotation  # of each head's first columns
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # [heads]
    is_gated: bool = False  # each head's query is followed by the logits of its output's gate


@dataclass(frozen=True, eq=False)
class MLAWeights:
    query_down: Product | None  # with its norm, before `query`
    query_norm: Norm | None
    query: Product  # for each head, `plain_dim` columns and then the rotary ones
    latent: Product  # the latent, and then the rotary key
    latent_norm: Norm
    expansion: Product  # from the latent to each head's plain key and then its value
    output: Product
    rotation: Rotation
    plain_dim: int
    value_dim: int


class DeltaInputs(NamedTuple):
    """Each is [T, key_heads, n], with the columns of all the value heads of that key head."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    gates: Tensor
    strengths: Tensor  # the logits of beta
    steps: Tensor  # of time, before their bias and the softplus


@dataclass(frozen=True, eq=False)
class DeltaNetWeights:
    # Four: queries with keys and values, gates, strengths, and steps. Or two, in which each key
    # head has a run of columns: the first four of `DeltaInputs`, and the last two.
    inputs: Sequence[Product]
    convolution: Tensor  # [channels, 1, taps], over all queries, then all keys, then all values
    log_rates: Tensor  # [value_heads], of decay
    step_bias: Tensor
    norm: Norm
    output: Product

    @staticmethod
    def split(kind: GatedDeltaNet, products: Sequence[Tensor]) -> DeltaInputs:
        """Views of what `inputs` give."""
        widths = [kind.key_dim] * 2 + [kind.group * kind.value_dim] * 2
        if len(products) == 2:
            wide, narrow = (each.unflatten(1, (kind.key_heads, -1)) for each in products)
            return DeltaInputs(*wide.split(widths, 2), *narrow.chunk(2, 2))
        parts = *products[0].split([kind.key_heads * each for each in widths[:3]], 1), *products[1:]
        return DeltaInputs(*(each.unflatten(1, (kind.key_heads, -1)) for each in parts))


class Branch(NamedTuple):
    """What routed experts have of their own where they run beside a dense MLP, as in Gemma 4."""

    router_norm: Norm  # of the residual stream
    logit_scale: float
    expert_scales: Tensor  # [E], on the routing weights
    input_norm: Norm  # of the residual stream
    output_norm: Norm


@dataclass(frozen=True, eq=False)
class Sparse:
    router: Tensor  # [E, H]
    router_bias: Tensor | None
    experts: Callable[[Tensor, Tensor], Tensor]  # from tokens and their router logits
    branch: Branch | None = None
    # On several ranks: the experts and the dense MLP together, with the ranks' one sum.
    whole: Callable[[Tensor, Tensor | None], Tensor] | None = None


@dataclass(frozen=True, eq=False)
class Dense:
    """A gated MLP that every token runs: a shared expert, or a layer without experts."""

    gate: Product
    up: Product
    down: Product
    output_gate: Tensor | None = None  # [1, H]: the result is scaled by the sigmoid of its product
    output_norm: Norm | None = None


@dataclass(frozen=True, eq=False)
class LayerWeights:
    attention_norm: Norm
    attention: GQAWeights | MLAWeights | DeltaNetWeights
    feed_forward_norm: Norm
    sparse: Sparse | None
    dense: Dense | None
    attention_output_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    output_scale: Tensor | None = None  # [1], on the whole residual stream


@dataclass(frozen=True, eq=False)
class Weights:
    embed: Product
    layers: Sequence[LayerWeights]
    final_norm: Norm
    head: Product
