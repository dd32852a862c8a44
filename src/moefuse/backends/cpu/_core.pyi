from torch import Tensor

is_threaded: bool

class Layout:
    groups: int
    expert_bytes: int
    def __init__(
        self,
        element: int,
        group_size: int,
        scale_type: int,
        has_zeros: bool,
        parts: int,
        rows: int,
        columns: int,
        has_global_scale: bool,
        /,
    ) -> None: ...
    def pack(
        self,
        values: Tensor,
        scales: Tensor | None,
        zeros: Tensor | None,
        global_scale: Tensor | None,
        data: Tensor,
    ) -> None: ...
    def unpack(
        self,
        values: Tensor,
        scales: Tensor | None,
        zeros: Tensor | None,
        global_scale: Tensor | None,
        data: Tensor,
    ) -> None: ...

class Routing:
    def __init__(
        self,
        top_k: int,
        scoring: int,
        renormalize: bool,
        groups: int,
        top_groups: int,
        group_score: int,
        routed_scale: float,
        epsilon: float,
        /,
    ) -> None: ...

class Activation:
    def __init__(self, kind: int, limit: float, alpha: float, /) -> None: ...

# Layout, data, bias, whether activations become int8, and the order of the columns.
_Matrix = tuple[Layout, Tensor, Tensor | None, bool, Tensor | None]

# Gate and up, down, their activation, and the expert map.
_Bank = tuple[_Matrix, _Matrix, Activation, Tensor | None]

class Kernels:
    def round(
        self,
        weights: Tensor,
        columns: int,
        group_size: int,
        bits: int,
        fractions: tuple[float, ...],
        emphasis: float,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
    ) -> None: ...
    def route(
        self,
        logits: Tensor,
        experts: int,
        routing: Routing,
        bias: Tensor | None,
        weights: Tensor,
        ids: Tensor,
    ) -> None: ...
    def sum_words(self, words: Tensor, /) -> int: ...
    def linear(self, x: Tensor, weight: _Matrix, out: Tensor, /) -> None: ...
    def products(self, x: Tensor, weight: _Matrix, ids: Tensor, out: Tensor, /) -> None: ...
    def experts(
        self, x: Tensor, bank: _Bank, weights: Tensor, ids: Tensor, out: Tensor, /
    ) -> None: ...
    def moe(
        self,
        x: Tensor,
        bank: _Bank,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        out: Tensor,
    ) -> None: ...

class Cache:
    def __init__(self, decoder: Decoder, layers: tuple[tuple[Tensor, ...], ...], /) -> None: ...

class Decoder:
    def __init__(
        self,
        kernels: Kernels,
        layers: tuple[tuple[object, ...], ...],
        final_norm: tuple[Tensor | None, float, float],
        head: _Matrix,
        embedding_scale: float,
        residual_scale: float,
        logit_divisor: float,
        logit_softcap: float,
        batch_invariant: bool,
        /,
    ) -> None: ...
    def step(
        self,
        cache: Cache,
        embeddings: Tensor,
        positions: Tensor,
        places: tuple[tuple[Tensor, Tensor, Tensor], ...],
        states: tuple[Tensor, ...],
        kept: Tensor,
        logits: Tensor,
        trace: tuple[Tensor, ...],
        /,
    ) -> None: ...

# Seconds to fetch an expert, and to compute one: at least, and for each token.
_Costs = tuple[float, float, float]

# Experts used, missed and fetched.
_Tally = tuple[int, int, int]

class SlotPool:
    def __init__(self, experts: list[int], slots: int, /) -> None: ...
    def plan(
        self,
        layer: int,
        uses: list[int],
        tokens: int,
        waves: tuple[int, int, bool],
        costs: _Costs,
        plan: Tensor,
        /,
    ) -> _Tally: ...

class Worker:
    def __init__(
        self,
        kernels: Kernels,
        threads: int,
        mailbox: tuple[Tensor, ...],
        pools: tuple[SlotPool, ...],
        layers: tuple[tuple[int, int, _Bank | None], ...],
        /,
    ) -> None: ...
    def set_costs(self, pool: int, costs: _Costs, /) -> None: ...
    def clear(self) -> None: ...
    def take_totals(self) -> tuple[_Tally, _Tally, float]: ...
    def failure(self) -> str: ...

def strides_of(layout: Layout, /) -> dict[str, int]: ...
def start_thread_pool() -> None: ...
def stop_thread_pool() -> None: ...
def kernels_named(name: str, /) -> Kernels: ...
def fastest_kernels() -> str: ...
def is_amx_withheld() -> bool: ...
def nibbles_along_rows(words: Tensor, height: int, width: int, codes: Tensor, /) -> None: ...
def nibbles_across_rows(words: Tensor, height: int, width: int, codes: Tensor, /) -> None: ...
def unfold_zeros(words: Tensor, group_size: int, codes: Tensor, zeros: Tensor, /) -> bool: ...
def take_columns(codes: Tensor, order: Tensor, columns: int, taken: Tensor, /) -> None: ...
