"""A layer's experts, packed, and the function that runs them on routing chosen elsewhere."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moefuse import formats, ops
from moefuse.backends import Bank
from moefuse.formats import QuantizedWeight, Weight
from moefuse.layers import packing
from moefuse.ops.checks import FLOATS, check_tensor
from moefuse.spec import MAX_EXPERTS, Activation

Projections = tuple[Weight | None, Weight, Weight]  # gate, up, down
Biases = tuple[Tensor | None, Tensor | None, Tensor | None]


class Experts(packing.PackedModule):
    """E experts, each `down(activation(gate(x), up(x)))`, packed for the device they are on."""

    _gate_up: Tensor
    _down: Tensor
    _gate_up_bias: Tensor | None
    _down_bias: Tensor | None
    _activation_dtype: str | None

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
        return pack_experts(read, len(up), up.device, activation, biases, activation_dtype)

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
    ) -> "Experts":
        """Pack quantized weights, shaped as for `from_dense`, without changing a value."""
        _check_given((gate, up, down), QuantizedWeight)

        def take(weight: Weight, run: slice) -> Weight:
            return formats.map_tensors(weight, lambda tensor: tensor[run])

        def read(run: slice) -> Projections:
            return None if gate is None else take(gate, run), take(up, run), take(down, run)

        biases, codes = (gate_bias, up_bias, down_bias), up.codes
        return pack_experts(read, len(codes), codes.device, activation, biases, activation_dtype)

    def dequantize(self) -> tuple[Tensor | None, Tensor, Tensor]:
        """The values in use for gate (None without one), up and down, in float32."""
        *gate, up = formats.dequantize(packing.unpack(self._bank.gate_up)).unbind(1)
        down = formats.dequantize(packing.unpack(self._bank.down))[:, 0]
        return gate[0] if gate else None, up, down

    def extra_repr(self) -> str:
        first, down = self._bank.gate_up.layout, self._bank.down.layout
        shown = first.format if first.format == down.format else f"{first.format}, {down.format}"
        sizes = f"{len(self._down)} experts, hidden {first.columns}, width {first.rows}"
        return f"{sizes}, {shown}, backend={first.backend}"

    def _hold(self, bank: Bank) -> None:
        self._bank = bank
        self._description = ops.describe(bank.gate_up, bank.down, activation=bank.activation)
        for name, matrix in ("_gate_up", bank.gate_up), ("_down", bank.down):
            self.register_buffer(name, matrix.data, persistent=False)
            self.register_buffer(f"{name}_bias", packing.as_bits(matrix.bias), persistent=False)

    def _packed(self) -> Bank:
        return self._bank

    def _flattened(self) -> tuple[list[Tensor | None], str]:
        first_bias, down_bias = map(packing.from_bits, (self._gate_up_bias, self._down_bias))
        return [self._gate_up, first_bias, self._down, down_bias], self._description

    def _device(self) -> torch.device:
        return self._down.device

    def _move(self, device: torch.device) -> None:
        gate_up = packing.move(self._bank.gate_up, device, self._activation_dtype)
        down = packing.move(self._bank.down, device, self._activation_dtype)
        self._hold(Bank(gate_up, down, self._bank.activation))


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
    return ops.run_experts(x, experts, weights, ids, expert_map, out)


def pack_experts(
    read: Callable[[slice], Projections],
    count: int,
    device: torch.device,
    activation: str | Activation = "silu",
    biases: Biases = (None, None, None),
    activation_dtype: str | None = None,
) -> Experts:
    """Pack `count` experts, asking `read` for a few at a time: no whole layer is unpacked."""
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"a layer holds 1 to {MAX_EXPERTS} experts, not {count}")
    if not isinstance(activation, Activation):
        activation = Activation(activation)
    first, second = (packing.Packer(count, device, activation_dtype) for _ in range(2))

    def add(run: slice) -> tuple[bool, tuple[int, ...]]:
        gate, up, down = read(run)
        _check_shapes((gate, up, down))
        first.add(run, formats.stack([up] if gate is None else [gate, up], 1))
        second.add(run, formats.map_tensors(down, lambda tensor: tensor[:, None]))
        return gate is not None, formats.shape_of(up)[1:]

    gated, sizes = add(slice(0, 1))
    if not gated and (activation.kind == "gpt_oss" or biases[0] is not None):
        raise ValueError("an expert without a gate takes neither gate_bias nor 'gpt_oss'")
    for run in packing.expert_runs(count, math.prod(sizes), device, start=1):
        add(run)
    named = {"gate_bias": biases[0], "up_bias": biases[1]} if gated else {"up_bias": biases[1]}
    gate_up = first.finish(_stack_biases(named, (count, sizes[0]), device))
    down = second.finish(_stack_biases({"down_bias": biases[2]}, (count, sizes[1]), device))

    experts = Experts.__new__(Experts)
    packing.PackedModule.__init__(experts)
    experts._activation_dtype = activation_dtype
    experts._hold(Bank(gate_up, down, activation))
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
    _check_shapes(projections)


def _check_shapes(projections: Projections) -> None:
    gate, up, down = (
        None if each is None else list(formats.shape_of(each)) for each in projections
    )
    if up is None or len(up) != 3 or 0 in up:
        raise ValueError(f"up must have the shape [E, I, H], not {up}")
    if gate not in (None, up):
        raise ValueError(f"gate must have the shape of up, {up}, not {gate}")
    if down != (expected := [up[0], up[2], up[1]]):
        raise ValueError(f"down must have the shape [E, H, I] = {expected}, not {down}")


def _stack_biases(
    biases: dict[str, Tensor | None], shape: tuple[int, int], device: torch.device
) -> Tensor | None:
    if all(bias is None for bias in biases.values()):
        return None
    stacked = torch.zeros(shape[0], len(biases), shape[1], dtype=torch.float32, device=device)
    for part, (name, bias) in enumerate(biases.items()):
        if bias is not None:
            check_tensor(name, bias, shape, FLOATS)
            stacked[:, part] = bias.detach()
    return stacked
