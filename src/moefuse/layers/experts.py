"""A layer's experts, packed, and the function that runs them on routing chosen elsewhere."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse import formats, ops
from moefuse.backends import Bank
from moefuse.formats import ActivationFormat, QuantizedWeight, Weight
from moefuse.layers import banks, packing
from moefuse.layers.banks import Biases, Projections
from moefuse.spec import MAX_EXPERTS, Activation, Routing, check_flag


class Experts(packing.PackedModule):
    """E experts, each `down(activation(gate(x), up(x)))`, packed for the device they are on."""

    _count: int
    _hidden_orders: tuple[Tensor | None, ...]  # one for each bank
    _activations: ActivationFormat | None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        raise TypeError("build Experts with Experts.from_dense or Experts.from_quantized")

    @classmethod
    def from_dense(
        cls,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        quantize: str | None = None,
        activation: str | Activation = "silu",
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation_dtype: str | None = None,
        batch_invariant: bool = False,
    ) -> "Experts":
        """Pack float weights [E, I, H], [E, I, H] and [E, H, I], quantizing them if asked."""
        _check_given((gate, up, down), Tensor)
        scheme = None if quantize is None else formats.parse_scheme(quantize)

        def prepare(weight: Tensor, run: slice) -> Weight:
            return weight[run] if scheme is None else packing.quantize(weight[run], scheme)

        def read(run: slice) -> Projections:
            return (
                None if gate is None else prepare(gate, run),
                prepare(up, run),
                prepare(down, run),
            )

        biases = gate_bias, up_bias, down_bias
        activations = formats.parse_activations(activation_dtype)
        experts = pack_experts(read, len(up), up.device, activation, biases, activations)
        return experts._set_batch_invariant(batch_invariant)

    @classmethod
    def from_quantized(
        cls,
        gate: QuantizedWeight | None,
        up: QuantizedWeight,
        down: QuantizedWeight,
        *,
        activation: str | Activation = "silu",
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation_dtype: str | None = None,
        batch_invariant: bool = False,
    ) -> "Experts":
        """Pack quantized weights, shaped as for `from_dense`, without changing a value."""
        _check_given((gate, up, down), QuantizedWeight)

        def take(weight: Weight, run: slice) -> Weight:
            return formats.map_tensors(weight, lambda tensor: tensor[run])

        def read(run: slice) -> Projections:
            return None if gate is None else take(gate, run), take(up, run), take(down, run)

        biases, codes = (gate_bias, up_bias, down_bias), up.codes
        activations = formats.parse_activations(activation_dtype)
        experts = pack_experts(read, len(codes), codes.device, activation, biases, activations)
        return experts._set_batch_invariant(batch_invariant)

    def dequantize(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """The values in use for gate (None without one), up and down, in float32."""
        each_bank = list(map(banks.values, self._banks, self._hidden_orders))
        *gate, up, down = each_bank[0] if len(each_bank) == 1 else self._interleave(each_bank)
        return gate[0] if gate else None, up, down

    def _interleave(self, each_bank: list[list[Tensor]]) -> list[Tensor]:
        wholes = [part.new_empty((self._count, *part.shape[1:])) for part in each_bank[0]]
        for bank, parts in zip(self._banks, each_bank, strict=True):
            assert bank.members is not None
            for whole, part in zip(wholes, parts, strict=True):
                whole[bank.members >= 0] = part
        return wholes

    def extra_repr(self) -> str:
        matrices = [matrix for bank in self._banks for matrix in bank.matrices]
        shown = ", ".join(dict.fromkeys(str(matrix.layout.format) for matrix in matrices))
        first = matrices[0].layout
        sizes = f"{self._count} experts, hidden {first.columns}, width {first.rows}"
        return f"{sizes}, {shown}, backend={first.backend}"

    def _hold(self, held: tuple[Bank, ...]) -> None:
        self._banks = held
        tensors, self._description = ops.flatten_banks(held)
        self._names = tuple(f"_packed_{index}" for index in range(len(tensors)))
        for name, tensor in zip(self._names, tensors, strict=True):
            self.register_buffer(name, tensor, persistent=False)

    def _set_batch_invariant(self, wanted: bool) -> "Experts":
        check_flag("batch_invariant", wanted)
        if wanted:
            held = (banks.map_matrices(bank, packing.batch_invariant) for bank in self._banks)
            self._hold(tuple(held))
        return self

    def _packed(self) -> tuple[Bank, ...]:
        return self._banks

    def _flattened(self) -> tuple[list[Tensor | None], str]:
        return [getattr(self, name) for name in self._names], self._description

    def _run(
        self, x: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None, out: Tensor | None
    ) -> Tensor:
        return ops.run_experts(x, self, weights, ids, expert_map, out)

    def _route_and_run(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        expert_map: Tensor | None,
    ) -> Tensor:
        return ops.run_moe(x, self, logits, routing, bias, expert_map)

    def _device(self) -> torch.device:
        return self._banks[0].down.data.device

    def _move(self, device: torch.device) -> None:
        self._hold(tuple(banks.move(bank, device, self._activations) for bank in self._banks))


def fused_experts(
    x: Tensor,
    experts: Experts,
    weights: Tensor,
    ids: Tensor,
    *,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each token of x [T, H], the sum of its experts `ids` [T, K] times `weights` [T, K].

    `expert_map` turns ids into positions in `experts`. An id adds nothing if it lies outside the
    map or, after the map, outside `experts`.
    """
    if not isinstance(experts, Experts):
        raise TypeError(f"experts must be moefuse.Experts, not {type(experts).__name__}")
    return experts._run(x, weights, ids, expert_map, out)


def pack_experts(
    read: Callable[[slice], Projections],
    count: int,
    device: torch.device,
    activation: str | Activation = "silu",
    biases: Biases = (None, None, None),
    activations: ActivationFormat | None = None,
    kinds: Sequence[Hashable] | None = None,
) -> Experts:
    """Pack `count` experts, asking `read` for a few at a time: no whole layer is unpacked.

    Where experts differ in format, `kinds` labels each, and `read` is asked for one kind at a time.
    """
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"a layer holds 1 to {MAX_EXPERTS} experts, not {count}")
    if not isinstance(activation, Activation):
        activation = Activation(activation)
    source = banks.Source(read, device, activation, biases, activations)
    held, hidden_orders = zip(*banks.pack_banks(source, kinds or [None] * count), strict=True)

    experts = Experts.__new__(Experts)
    packing.PackedModule.__init__(experts)
    experts._count, experts._hidden_orders = count, hidden_orders
    experts._activations = activations
    experts._hold(held)
    return experts


def _check_given(projections: Projections, kind: type) -> None:
    for name, weight in zip(("gate", "up", "down"), projections, strict=True):
        if weight is None and name == "gate":
            continue
        if weight is None or not isinstance(weight, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {type(weight).__name__}")
        formats.format_of(weight)
    devices = {str(formats.values_of(each).device) for each in projections if each is not None}
    if len(devices) > 1:
        raise ValueError(f"gate, up and down must be on one device, not on {sorted(devices)}")
    banks.check_shapes(projections)
