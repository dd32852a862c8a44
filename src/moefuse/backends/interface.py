"""What every backend takes and gives. Arguments reach a backend validated and contiguous."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse.formats import (
    FLOAT_ACTIVATIONS,
    ActivationFormat,
    Format,
    QuantizedWeight,
    Scheme,
    Weight,
    quantize,
)
from moefuse.spec import Activation, Routing


@dataclass(frozen=True)
class Layout:
    """Everything but the bytes of one expert's packed weight. Sizes leave out any padding."""

    backend: str
    format: Format
    parts: int  # 2 where gate and up are packed together, else 1
    rows: int  # of each part
    columns: int
    stored_bits: int | None = None  # of a code, where `Backend.narrowest` found fewer to be enough
    batch_invariant: bool = False  # asks for the same arithmetic in every batch; changes no byte
    activations: ActivationFormat = FLOAT_ACTIVATIONS  # nor does this
    block_scales: bool = False  # `formats.has_block_scales`; looked for only with 8-bit activations


@dataclass(frozen=True, eq=False)
class Packed:
    """A stack of matrices as its backend laid them out. A dense Linear is a stack of one."""

    layout: Layout
    data: Tensor  # uint8 [E, bytes]: an expert's codes, scales and zeros are one row
    bias: Tensor | None = None  # [E, parts, rows], float32 for experts; [rows] for a Linear
    order: Tensor | None = None  # int32 [E, columns]: stored column j meets input order[j]
    # uint8 [S, bytes]: shared experts, numbered from E on. Only `Backend.moe` is given any.
    shared: Tensor | None = None

    @property
    def count(self) -> int:
        return len(self.data) + (0 if self.shared is None else len(self.shared))


@dataclass(frozen=True, eq=False)
class Bank:
    """Experts of one shape, whose matrices share a format for each projection."""

    gate_up: Packed
    down: Packed  # never has an order: that is folded into the rows of gate and up
    activation: Activation
    # A backend's own operations never see the next two; `ops.mixtures` deals with them.
    up: Packed | None = None  # where it is unlike the gate, which then has `gate_up` to itself
    members: Tensor | None = None  # int32: the place here of each of the layer's experts, or -1

    @property
    def matrices(self) -> tuple[Packed, ...]:
        return (self.gate_up, self.down) if self.up is None else (self.gate_up, self.down, self.up)


class Backend(ABC):
    """One way to run the operations. Shapes use T tokens, H hidden, E experts, K chosen."""

    name: str  # its spelling in MOEFUSE_BACKEND
    description: str  # for people
    widest_activations = torch.float32  # in range
    has_decoder = False  # whether `backends.cpu.decoder` can run its weights
    most_slots_with_shared = 0  # a token's routed and shared experts, if `moe` takes the latter

    def activation_elements(self, device: torch.device) -> tuple[str, ...]:
        """The values of `activation_dtype` that it offers."""
        return ("float",)

    def choose_activations(
        self, format: Format, wanted: ActivationFormat | None
    ) -> ActivationFormat:
        """What it will multiply such weights by. `wanted` is optional, offered, or None."""
        if wanted is None or wanted.optional or not wanted.is_quantized:
            return FLOAT_ACTIVATIONS
        if not wanted.suits(format):
            narrow = "int4, MXFP4" if wanted.element == "fp8" else "int4"
            raise ValueError(
                f"activation_dtype={wanted.element!r} needs {narrow} or {wanted.element} weights, "
                f"the last with scales that span 128 columns or more, but these are {format}; "
                "use 'float' or leave it out"
            )
        return wanted

    def quantize(self, weight: Tensor, scheme: Scheme) -> QuantizedWeight:
        """`formats.quantize`, which a backend overrides to be faster."""
        return quantize(weight, scheme)

    def narrowest(self, weight: Weight, layout: Layout) -> Layout:
        """`layout`, or a smaller one that loses nothing of this particular weight."""
        return layout

    @abstractmethod
    def pack(self, weight: Weight, layout: Layout) -> Tensor:
        """Lay a [E, parts, rows, columns] weight out as uint8 [E, bytes], losing nothing."""

    def empty_stack(self, experts: int, first: Tensor) -> Tensor:
        """Room for that many matrices like those that `pack` has put in `first`."""
        return first.new_empty(experts, first.shape[1])

    def pack_into(self, weight: Weight, layout: Layout, data: Tensor) -> None:
        """`pack`, which a backend overrides to save the copy."""
        data.copy_(self.pack(weight, layout))

    @abstractmethod
    def unpack(self, data: Tensor, layout: Layout) -> Weight:
        """Undo `pack`."""

    def joined_rows(self, layout: Layout) -> int | None:
        """These bytes and then another matrix's are one matrix, whose other rows begin here."""
        return None

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Weights (float32) and ids (int32), each [T, K], best first. `bias` is float32 [E]."""

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        bank: Bank,
        weights: Tensor,
        ids: Tensor,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        """Write each token's weighted sum of its experts to `out`, which is shaped like `x`.

        `out` has the type of `x`, or float32.
        `weights` has any float type; `ids` and `expert_map` are int32 or int64 and hold any value.
        """

    def moe(
        self,
        x: Tensor,
        bank: Bank,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        """`route`, then `experts`. A backend overrides this where joining them saves time.

        Every token also runs the bank's shared experts. If `logits` has over E columns, the next
        is that of their gate, whose sigmoid weighs them.
        """
        self.experts(x, bank, *self.route(logits, routing, bias), expert_map, out)

    @abstractmethod
    def products(self, x: Tensor, weight: Packed, ids: Tensor, out: Tensor) -> None:
        """Write each row of `x` times the one-part matrix that `ids` [T] names, plus its bias.

        Rows with no valid id get zeros. `out` has the type of `x`, or float32.
        """

    @abstractmethod
    def linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        """Write `x @ weight.T + bias` to `out`, [T, rows] in the type of `x`."""
