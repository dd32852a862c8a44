"""The compiled core, and moefuse's values in the form that it takes."""

import functools
import math

from torch import Tensor

from moefuse.backends.interface import Bank, Layout, Packed
from moefuse.dependencies import DependencyError
from moefuse.spec import ACTIVATIONS, GROUP_SCORES, SCORINGS, Activation, Routing

# After torch, so that the core finds torch's OpenMP library loaded and shares its threads.
try:
    import moefuse.backends.cpu._core as _core
except ImportError as error:
    raise DependencyError(
        f"moefuse's CPU kernels are not built for this Python ({error}); with a C++ compiler "
        "installed, run `pip install .` in moefuse's source folder"
    ) from error

# As csrc/types.h numbers them.
_ELEMENTS = ("int4", "int8", "float16", "bfloat16", "float32", "int6", "fp8", "fp4", "e8m0")
_SCALE_TYPES = {None: "float32", "float8_e4m3fn": "fp8", "float8_e8m0fnu": "e8m0"}


@functools.cache
def native_layout(layout: Layout) -> _core.Layout:
    format = layout.format
    return _core.Layout(
        _ELEMENTS.index(f"int{layout.stored_bits}" if layout.stored_bits else format.element),
        format.group_size or 0,
        _ELEMENTS.index(_SCALE_TYPES.get(format.scale_type, format.scale_type)),
        format.has_zeros,
        layout.parts,
        layout.rows,
        layout.columns,
        format.has_global_scale,
    )


@functools.lru_cache
def native_routing(routing: Routing) -> _core.Routing:
    return _core.Routing(
        routing.top_k,
        SCORINGS.index(routing.scoring),
        routing.renormalize,
        routing.groups,
        routing.top_groups or routing.groups,
        GROUP_SCORES.index(routing.group_score or "max"),
        routing.routed_scale,
        routing.epsilon,
    )


@functools.lru_cache
def native_activation(activation: Activation) -> _core.Activation:
    kind = ACTIVATIONS.index(activation.kind)
    return _core.Activation(kind, activation.limit or math.inf, activation.alpha)


def native_matrix(packed: Packed) -> "_core._Matrix":
    layout = native_layout(packed.layout)
    return layout, packed.data, packed.bias, packed.layout.activations.is_quantized, packed.order


def native_bank(bank: Bank, expert_map: Tensor | None) -> "_core._Bank":
    activation = native_activation(bank.activation)
    return native_matrix(bank.gate_up), native_matrix(bank.down), activation, expert_map
