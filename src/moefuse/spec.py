"""What a layer or a model computes, as plain values."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

# The same on every backend, so that a layer can always move. The GPU kernels set them all.
MAX_EXPERTS = 1024  # a block has a thread for each
MAX_HIDDEN = 1 << 16  # act-order keeps a token in shared memory
MAX_SIDE = 1 << 20  # of any matrix: the most that one token's slots can address in 32 bits
MAX_TOKENS = 1 << 30
RENDEZVOUS = "_MOEFUSE_RENDEZVOUS"  # names the folder where the command line's own ranks meet
# The native kernels number these choices by their positions.
SCORINGS = ("softmax", "sigmoid")
GROUP_SCORES = ("max", "top2_sum")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2", "gpt_oss")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be a bool, not {type(value).__name__}")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_size(name: str, size: int, limit: int, things: str, way_out: str) -> None:
    if size > limit:
        raise ValueError(f"{name} has {size} {things}, but the limit is {limit}; {way_out}")


def check_count(name: str, value: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")


def _check_finite(name: str, value: float) -> None:
    if not isinstance(value, (int, float)) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, not {value}")
    if isinstance(value, int) and abs(value) >= 1 << 63:  # PyTorch takes no such scalar
        raise ValueError(f"{name} must fit in 64 bits, not be {value}")


@dataclass(frozen=True)
class Routing:
    """How a token's router logits become its experts and their weights.

    Score the logits; add the selection bias; keep the `top_groups` best of `groups` equal runs of
    experts; take the `top_k` best; gather their unbiased scores; renormalize, which
    divides by their sum plus `epsilon`; scale.
    """

    top_k: int
    _: KW_ONLY
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int | None = None
    group_score: str | None = None
    routed_scale: float = 1.0
    epsilon: float = 1e-20

    def __post_init__(self) -> None:
        check_count("top_k", self.top_k)
        check_count("groups", self.groups)
        _check_finite("routed_scale", self.routed_scale)
        _check_finite("epsilon", self.epsilon)
        if not 0 <= self.epsilon <= 1:
            raise ValueError(f"epsilon must be from 0 to 1, not {self.epsilon}")
        check_choice("scoring", self.scoring, SCORINGS)
        check_flag("renormalize", self.renormalize)
        if self.groups > 1 and (self.top_groups is None or self.group_score is None):
            raise ValueError(
                f"groups={self.groups} needs top_groups and group_score ('max' or 'top2_sum') too"
            )
        if self.group_score is not None:
            check_choice("group_score", self.group_score, GROUP_SCORES)
        if self.top_groups is not None:
            check_count("top_groups", self.top_groups)
            if self.top_groups > self.groups:
                raise ValueError(f"top_groups={self.top_groups} is more than groups={self.groups}")


def drops_groups(routing: Routing) -> bool:
    """Whether the groups matter at all: keeping every one is the same as having none."""
    return routing.top_groups is not None and routing.top_groups < routing.groups


@dataclass(frozen=True)
class Activation:
    """What joins an expert's two products: `kind(gate) * up`, or `kind(up)` without a gate.

    `limit` first clamps gate from above and up from both sides. "silu" is
    `gate * sigmoid(alpha * gate)`; "gpt_oss" is the same, times `up + 1` in place of `up`.
    """

    kind: str = "silu"
    limit: float | None = None
    alpha: float = 1.0

    def __post_init__(self) -> None:
        check_choice("activation", self.kind, ACTIVATIONS)
        _check_finite("alpha", self.alpha)
        if self.alpha != 1 and self.kind not in ("silu", "gpt_oss"):
            raise ValueError(f"alpha applies to 'silu' and 'gpt_oss', not to {self.kind!r}")
        if self.limit is not None:
            _check_finite("limit", self.limit)
            if self.limit <= 0:
                raise ValueError(f"limit must be positive or None, not {self.limit}")


@dataclass(frozen=True)
class LayerShape:
    """An MoE layer without its weights."""

    experts: int
    hidden: int
    width: int
    routing: Routing
    activation: Activation = Activation()
    has_selection_bias: bool = False


@dataclass(frozen=True)
class Shard:
    """One of `ranks` parts of a model: a slice of each expert or, `by_expert`, some whole ones."""

    rank: int = 0
    ranks: int = 1
    by_expert: bool = False

    def __post_init__(self) -> None:
        check_count("ranks", self.ranks)
        if self.rank not in range(self.ranks):
            raise ValueError(f"rank must lie in 0..{self.ranks - 1}, not {self.rank!r}")

    def cut(self, size: int, unit: int = 1) -> slice:
        """This rank's run of `size` things, in whole units. The last unit may be short.

        The first ranks take what does not divide, so the first is never empty and the last may be.
        """
        each, extra = divmod(-(-size // unit), self.ranks)
        start, stop = (rank * each + min(rank, extra) for rank in (self.rank, self.rank + 1))
        return slice(min(start * unit, size), min(stop * unit, size))


@dataclass(frozen=True)
class GQA:
    """Causal grouped-query attention. A token sees the last `window` tokens, itself among them."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    _: KW_ONLY
    scale: float
    window: int | None = None
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)

    @property
    def cache(self) -> tuple[int, int, int]:
        """What it keeps of a token: so many heads, with keys and values so wide."""
        return self.kv_heads, self.head_dim, self.value_dim


@dataclass(frozen=True)
class MLA:
    """Latent attention, absorbed: all heads share a rotary key, and a latent as key and value.

    A query is its rotary part, and then its other part projected onto the latent.
    """

    heads: int
    rope_dim: int
    rank: int
    _: KW_ONLY
    scale: float
    window: int | None = None
    softcap: float | None = None

    @property
    def cache(self) -> tuple[int, int, int]:
        return 1, self.rope_dim, self.rank

    def expanded(self, plain_dim: int, value_dim: int) -> GQA:
        """The same attention once each head has its own keys and values."""
        sizes = self.heads, self.heads, plain_dim + self.rope_dim, value_dim
        return GQA(*sizes, scale=self.scale, window=self.window, softcap=self.softcap)


@dataclass(frozen=True)
class GatedDeltaNet:
    """Linear attention by the gated delta rule, after a causal convolution over `taps` tokens.

    Each value head keeps a matrix [key_dim, value_dim], and a run of them shares a key head.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    _: KW_ONLY
    taps: int
    EPSILON: ClassVar[float] = 1e-6  # under the root that gives queries and keys a length of one

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def state(self) -> int:
        """The float32 values that it keeps of a sequence: each head's matrix and last inputs."""
        history = (self.taps - 1) * (2 * self.key_dim + self.value_dim)
        return self.value_heads * (self.key_dim * self.value_dim + history)


@dataclass(frozen=True)
class LayerSpec:
    """Attention and then a feed-forward, each after an RMS norm and added to the residual stream.

    The feed-forward is the sum of routed experts and a dense gated MLP, either of which may be
    absent. Further norms, gates and biases apply where `backends.decoder` holds their weights.
    """

    attention: GQA | MLA | GatedDeltaNet
    _: KW_ONLY
    routing: Routing | None
    dense: Activation | None


@dataclass(frozen=True)
class ModelSpec:
    """All that a decoder computes between its embedding table and its logits, but for weights."""

    vocabulary: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    _: KW_ONLY
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float | None = None
    batch_invariant: bool = False  # one kind of attention for prompts and for single tokens

    def capped(self, logits: Any) -> Any:
        """In place."""
        cap = self.logit_softcap
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


class Unsupported(Exception):
    """A faster way cannot run this model or call. The message completes "because ..."."""
