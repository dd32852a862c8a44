"""`Experts` whose one copy lies in host memory, in the layout of the CPU's kernels."""

import dataclasses
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from moefuse import backends, ops
from moefuse.backends import Backend, Bank, Packed
from moefuse.backends.gpu.base import GpuBackend
from moefuse.backends.reference import look_up
from moefuse.formats import ActivationFormat
from moefuse.layers import Experts, banks, packing
from moefuse.ops.checks import FLOATS, check_tensor
from moefuse.spec import Routing

if TYPE_CHECKING:
    from moefuse.offload.cache import ExpertCache


def host_backend() -> Backend:
    """The core's kernels, even where another backend was forced for CPU tensors."""
    from moefuse.backends import cpu

    host = torch.device("cpu")
    chosen = backends.select(host)
    return chosen if isinstance(chosen, cpu.Native) else backends.named(cpu.fastest(host))


def check_backends(device: torch.device) -> None:
    """Before any weight is read."""
    host_backend()
    if not isinstance(backend := backends.select(device), GpuBackend):
        raise ValueError(
            f"the {backend.name} backend cannot run experts that stay in host memory; "
            "unset MOEFUSE_BACKEND"
        )


class OffloadedExperts(Experts):
    """They take tensors on `device`, once `attach_cache` has given them their slots."""

    _cache: "ExpertCache | None"
    _layers: range  # what the cache calls each bank

    def __init__(
        self, experts: Experts, device: torch.device, activations: ActivationFormat | None
    ) -> None:
        """Takes over the memory of `experts`, which are on the CPU."""
        packing.PackedModule.__init__(self)
        self._count, self._hidden_orders = experts._count, experts._hidden_orders
        # 8 bits that are only allowed would cost accuracy, and gain nothing behind the bus.
        self._activations = None if activations and activations.optional else activations
        self._on, self._cache = device, None
        self._hold(tuple(banks.map_matrices(bank, self._for_core) for bank in experts._packed()))
        self._members = [
            None if bank.members is None else bank.members.to(device) for bank in self._banks
        ]

    def _for_core(self, matrix: Packed) -> Packed:
        """With codes at their full width, which a slot needs."""
        backend, given = host_backend(), matrix.layout
        # The GPU may refuse them, and should not wait with that until every layer is read.
        backends.select(self._on).choose_activations(given.format, self._activations)
        activations = backend.choose_activations(given.format, self._activations)
        layout = dataclasses.replace(
            given,
            backend=backend.name,
            stored_bits=None,
            activations=activations,
            block_scales=False,  # a pool's experts need not all have them
        )
        is_ready = (given.backend, given.stored_bits) == (backend.name, None)
        data = matrix.data if is_ready else backend.pack(packing.unpack(matrix), layout)
        return dataclasses.replace(matrix, layout=layout, data=data)

    def cloned(self) -> "OffloadedExperts":
        """In memory of its own, and without a cache."""

        def clone(matrix: Packed) -> Packed:
            data = host_backend().empty_stack(len(matrix.data), matrix.data).copy_(matrix.data)
            return dataclasses.replace(matrix, data=data)

        twin = OffloadedExperts(self, self._on, self._activations)
        twin._hold(tuple(banks.map_matrices(bank, clone) for bank in self._banks))
        return twin

    def _hold(self, held: tuple[Bank, ...]) -> None:
        self._banks = held  # no buffers, which would be taken for the GPU's

    def _device(self) -> torch.device:
        return self._on

    def _move(self, device: torch.device) -> NoReturn:
        raise RuntimeError(
            f"with experts in host memory, a model cannot leave {self._on}; load it on {device}"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise RuntimeError("a model with experts in host memory cannot be copied; load it again")

    @torch.compiler.disable
    def _route_and_run(
        self,
        x: Tensor,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        expert_map: Tensor | None,
    ) -> Tensor:
        routed = self._count if expert_map is None else len(expert_map)
        check_tensor("router_logits", logits, (len(x), routed), FLOATS, self._on)
        return self._run(x, *ops.route(logits, routing, bias), expert_map, None)

    @torch.compiler.disable
    def _run(
        self, x: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None, out: Tensor | None
    ) -> Tensor:
        assert self._cache is not None
        check_tensor("x", x, ("T", self._banks[0].down.layout.rows), FLOATS[1:], self._on)
        ops.check_choices(x, weights, ids, expert_map, out)
        if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
            raise RuntimeError("experts in host memory have no derivative; use torch.no_grad()")
        # Narrowing an id must not turn it into another expert's.
        ids = look_up(ids, expert_map)
        ids = ids if ids.dtype == torch.int32 else ids.clamp(-1, self._count).int()
        calls = zip(self._layers, (look_up(ids, each) for each in self._members), strict=True)
        y = self._cache.run(x.contiguous(), weights.contiguous(), dict(calls))
        return y if out is None else out.copy_(y)


def attach_cache(model: nn.Module, room: int) -> "ExpertCache":
    """One for all of the model's offloaded experts, in about so many bytes of the GPU's memory."""
    from moefuse.offload.cache import ExpertCache  # an install for a CPU has no Triton

    modules = [each for each in model.modules() if isinstance(each, OffloadedExperts)]
    held = [bank for module in modules for bank in module._banks]
    cache, first = ExpertCache(held, modules[0]._on, modules[0]._activations, room), 0
    for module in modules:
        module._cache, module._layers = cache, range(first, first + len(module._banks))
        # Small tensors have moved, to be pinned.
        module._hold(tuple(cache.layers[index].on_host for index in module._layers))
        first = module._layers.stop
    return cache


def cache_of(model: nn.Module) -> "ExpertCache | None":
    modules = (each for each in model.modules() if isinstance(each, OffloadedExperts))
    return next((each._cache for each in modules), None)
