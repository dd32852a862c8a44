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
        /,
    ) -> None: ...
    def pack(
        self, values: Tensor, scales: Tensor | None, zeros: Tensor | None, data: Tensor
    ) -> None: ...
    def unpack(
        self, values: Tensor, scales: Tensor | None, zeros: Tensor | None, data: Tensor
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
        /,
    ) -> None: ...

class Activation:
    def __init__(self, kind: int, limit: float, alpha: float, /) -> None: ...

# Layout, data, bias, and whether activations become int8.
_Matrix = tuple[Layout, Tensor, Tensor | None, bool]

class Kernels:
    def route(
        self,
        logits: Tensor,
        experts: int,
        routing: Routing,
        bias: Tensor | None,
        weights: Tensor,
        ids: Tensor,
    ) -> None: ...
    def linear(self, x: Tensor, weight: _Matrix, out: Tensor, /) -> None: ...
    def experts(
        self,
        x: Tensor,
        gate_up: _Matrix,
        down: _Matrix,
        activation: Activation,
        expert_map: Tensor | None,
        weights: Tensor,
        ids: Tensor,
        out: Tensor,
    ) -> None: ...
    def moe(
        self,
        x: Tensor,
        gate_up: _Matrix,
        down: _Matrix,
        activation: Activation,
        expert_map: Tensor | None,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        out: Tensor,
    ) -> None: ...

def kernels_named(name: str, /) -> Kernels: ...
def fastest_kernels() -> str: ...
