"""The few lines of CUDA that specialize the templates in device/ for one kind of layer.

Sizes of matrices and batches are left to run time, so they never cause a compilation.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from moefuse.backends.gpu.hopper import arguments, plan
from moefuse.backends.gpu.layout import geometry
from moefuse.backends.interface import Layout
from moefuse.formats import FLOAT_ACTIVATIONS
from moefuse.spec import Activation, Routing, drops_groups

_TYPES = {
    None: "Absent",
    torch.bfloat16: "BFloat16",
    torch.float16: "Float16",
    torch.float32: "float",
    torch.float8_e4m3fn: "E4M3",
    torch.float8_e8m0fnu: "E8M0",
    torch.int32: "int",
    torch.int64: "int64",
}
# What the grouped GEMM keeps a slot's result in, for each type of token.
_SLOT_TYPES = {torch.bfloat16: "BFloat16", torch.float16: "StretchedFloat16"}
_QUANTIZED_TYPES = {"float": "Absent", "fp8": "Fp8", "int8": "Int8"}


@dataclass(frozen=True)
class Rule:
    """Routing from logits."""

    routing: Routing
    experts: int
    logit_type: torch.dtype
    biased: bool
    shared: int = 0  # experts that every token gets after those of its choice
    more_logits: int = 0  # the first of which is their gate's

    @property
    def top_k(self) -> int:
        return self.routing.top_k + self.shared


@dataclass(frozen=True)
class Given:
    """Routing that arrives as ids and weights."""

    top_k: int
    id_type: torch.dtype = torch.int32
    weight_type: torch.dtype = torch.float32


@dataclass(frozen=True)
class Gemm:
    """A matrix, and the types of the tokens and of its bias."""

    layout: Layout
    token_type: torch.dtype
    bias_type: torch.dtype | None

    @property
    def quantizes(self) -> bool:
        return self.layout.activations.is_quantized

    @property
    def shape(self) -> plan.Shape:
        return plan.Shape.of(self.layout, str(self.token_type).removeprefix("torch."))

    @property
    def has_small_batches(self) -> bool:
        """Few tokens never take optional 8 bits, but go to the GEMM that `with_floats` gives."""
        return not (self.layout.activations.optional or self.layout.batch_invariant)

    def with_floats(self) -> "Gemm":
        layout = replace(self.layout, activations=FLOAT_ACTIVATIONS, block_scales=False)
        return replace(self, layout=layout)


@dataclass(frozen=True)
class Layer:
    gate_up: Gemm
    down: Gemm
    activation: Activation
    choices: Rule | Given
    map_type: torch.dtype | None
    reordered: bool = False  # whether gate and up have column orders

    @property
    def top_k(self) -> int:
        return self.choices.top_k

    @property
    def shapes(self) -> tuple[plan.Shape, plan.Shape]:
        return self.gate_up.shape, plan.Shape.of(self.down.layout, "bfloat16")

    @property
    def given(self) -> Given:
        """The choices as they are once routing has run."""
        return self.choices if isinstance(self.choices, Given) else Given(self.top_k)

    def with_floats(self) -> "Layer":
        return replace(self, gate_up=self.gate_up.with_floats(), down=self.down.with_floats())


def _constants(name: str, **values: object) -> str:
    def literal(value: object) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        return f"float({value!r})" if isinstance(value, float) else str(value)

    lines = (f"static constexpr auto {key} = {literal(value)};" for key, value in values.items())
    return f"struct {name} {{ {' '.join(lines)} }};"


def _rule(rule: Rule) -> str:
    routing, grouped = rule.routing, drops_groups(rule.routing)
    constants = _constants(
        "RuleConstants",
        EXPERTS=rule.experts,
        TOP_K=routing.top_k,
        GROUPS=routing.groups if grouped else 1,
        TOP_GROUPS=routing.top_groups if grouped else 1,
        SOFTMAX=routing.scoring == "softmax",
        SUMS_TWO=routing.group_score == "top2_sum",
        RENORMALIZE=routing.renormalize,
        EPSILON=float(routing.epsilon),
        BIASED=rule.biased,
        SHARED=rule.shared,
        PITCH=rule.experts + rule.more_logits,
    )
    return (
        f"{constants} struct Rule : RuleConstants {{ using Logit = {_TYPES[rule.logit_type]}; }};"
    )


def _given(given: Given, map_type: torch.dtype | None) -> str:
    types = (_TYPES[each] for each in (given.id_type, given.weight_type, map_type))
    return f"Given<{given.top_k}, {', '.join(types)}>"


def _source(layer: Layer) -> str:
    if isinstance(layer.choices, Given):
        return f"using Source = {_given(layer.choices, layer.map_type)};"
    return f"{_rule(layer.choices)} using Source = Routed<Rule, {_TYPES[layer.map_type]}>;"


def _gemm(role: str, gemm: Gemm, activation: str = "Absent", output: str = "") -> str:
    layout, format = gemm.layout, gemm.layout.format
    stored = _TYPES[getattr(torch, format.scale_type or format.element)]
    element = "float16" if format.bits == 16 else format.element
    extras = f"{int(format.has_zeros)}, {int(format.has_global_scale)}"
    weights = f"Format<Element::{element}, {geometry(layout).groups}, {stored}, {extras}>"
    types = f"{output or _TYPES[gemm.token_type]}, {_TYPES[gemm.bias_type]}"
    options = f"{activation}, {layout.parts}, {int(layout.batch_invariant)}"
    scaling = plan.scaling_of(layout)
    quantized = f"{_QUANTIZED_TYPES[layout.activations.element]}, Scaling::{scaling}"
    return f"Gemm<Role::{role}, {weights}, {types}, {options}, {quantized}>"


def _gemms(layer: Layer, output: str = "") -> str:
    activation = _constants(
        "Activation",
        KIND=f"Kind::{layer.activation.kind}",
        GATED=layer.gate_up.layout.parts == 2,
        LIMITED=layer.activation.limit is not None,
        LIMIT=float(layer.activation.limit or 0),
        ALPHA=float(layer.activation.alpha),
    )
    return f"""{activation}
using GateUp = {_gemm("gate_up", layer.gate_up, "Activation")};
using Down = {_gemm("down", layer.down, output=output)};"""


def _kernel(name: str, function: str, structure: arguments.Record, bounds: str) -> str:
    return f"""{structure.assertions()}
extern "C" __global__ void __launch_bounds__({bounds})
moefuse_{name}(const __grid_constant__ {structure.name} arguments) {{ {function}(arguments); }}
"""


def _unit(headers: str, *parts: str) -> str:
    return "\n".join([*(f'#include "{name}.cuh"' for name in headers.split()), *parts])


def _small_batch_kernel(name: str, gemm: str, source: str, follows: bool) -> str:
    function = f"small_batch_gemm<{gemm}, {source}, {int(follows)}>"
    # Two CTAs fit a multiprocessor, so a kernel loads while the one before it still runs.
    return _kernel(name, function, arguments.SMALL_BATCH, f"{32 * plan.SMALL_BATCH_WARPS}, 2")


def _grouped_kernel(name: str, gemms: str, consumers: int) -> str:
    bounds = f"{plan.grouped_threads(consumers)}, 1"
    kernel = _kernel(name, f"grouped_gemm<{gemms}, {consumers}>", arguments.GROUPED, bounds)
    return f"static_assert(sizeof(Pipeline) == {plan.PIPELINE_BYTES});\n{kernel}"


def _quantize(gemm: Gemm) -> str:
    types = f"{_TYPES[gemm.token_type]}, {_QUANTIZED_TYPES[gemm.layout.activations.element]}"
    kernel = _kernel("quantize", f"quantize_rows<{types}>", arguments.QUANTIZE, "256, 8")
    return _unit("quantize", kernel)


def attention_kernels(
    constants: dict[str, dict[str, object]], types: tuple[torch.dtype | None, ...]
) -> dict[str, str]:
    """`types` are those of the cache, of the three gains, and of the sinks."""
    cache, query_gain, key_gain, value_gain, sink = (_TYPES[each] for each in types)
    unit = _unit(
        "join_splits",
        *(_constants(name, **values) for name, values in constants.items()),
        f"""struct Attention : Sizes {{
  using Type = {cache};
  using Sink = {sink};
  using QueryTransform = HeadTransform<Type, {query_gain}, KeyRule>;
  using KeyTransform = HeadTransform<Type, {key_gain}, KeyRule>;
  using ValueTransform = HeadTransform<Type, {value_gain}, ValueRule>;
}};
static_assert(sizeof(AttentionStorage<Attention>) == Sizes::SHARED_BYTES);""",
        _kernel(
            "attention", "decode_attention<Attention>", arguments.ATTENTION, "256, Sizes::RESIDENT"
        ),
        _kernel("join", "join_splits<Attention>", arguments.ATTENTION, "256, 2"),
    )
    return dict.fromkeys(("attention", "join"), unit)


def decode_delta_net(sizes: Mapping[str, object], types: tuple[torch.dtype, ...]) -> str:
    names = zip(("Type", "Filter", "Rate", "Bias", "Gain"), types, strict=True)
    aliases = " ".join(f"using {name} = {_TYPES[each]};" for name, each in names)
    kernel = _kernel("delta_net", "decode_delta_net<Net>", arguments.DELTA_NET, "DELTA_THREADS, 2")
    net = f"{_constants('Sizes', **sizes)} struct Net : Sizes {{ {aliases} }};"
    return _unit("decode_delta_net", net, kernel)


def route(rule: Rule) -> str:
    kernel = _kernel("route", "route_tokens<Rule>", arguments.ROUTE, "256")
    return _unit("routing", _rule(rule), kernel)


def _slot_kernels(prefix: str, source: str, layer: Layer) -> dict[str, str]:
    """Those before the grouped GEMM. `source` defines Source."""
    overlaps = layer.reordered or layer.gate_up.quantizes
    function = f"dispatch<Source, {int(layer.reordered)}, {int(overlaps)}>"
    texts = {"dispatch": _kernel(f"{prefix}dispatch", function, arguments.DISPATCH, "1024")}
    if layer.reordered:
        function = "reorder_slots<Source>"
        texts["reorder"] = _kernel(f"{prefix}reorder", function, arguments.REORDER, "1024")
    unit = _unit("dispatch reorder", source, *texts.values())
    return {prefix + name: unit for name in texts}


def _small_batch_kernels(layer: Layer) -> dict[str, str]:
    texts = {
        "gate_up": _small_batch_kernel("gate_up", "GateUp", "Source", layer.reordered),
        "down": _small_batch_kernel("down", "Down", "Source", True),
    }
    if layer.reordered:
        function = "reorder_active<Source>"
        texts["reorder_active"] = _kernel("reorder_active", function, arguments.REORDER, "1024")
    unit = _unit("small_batch_gemm reorder", _source(layer), _gemms(layer), *texts.values())
    return dict.fromkeys(texts, unit)


def layer_kernels(layer: Layer) -> dict[str, str]:
    """Each kernel's source. Those that depend on different things stay apart, to be shared."""
    given, token_type = layer.given, layer.down.token_type
    slot = _SLOT_TYPES[token_type]
    combine = f"combine<{given.top_k}, {_TYPES[given.weight_type]}, {slot}, {_TYPES[token_type]}>"
    quantizes = layer.gate_up.quantizes

    def grouped(name: str, consumers: int) -> str:
        kernel = _grouped_kernel(name, "GateUp, Down", consumers)
        return _unit("grouped_gemm", _gemms(layer, slot), kernel)

    kernels = {
        "grouped": grouped("grouped", plan.consumers_of(quantizes)),
        "combine": _unit("combine", _kernel("combine", combine, arguments.COMBINE, "256")),
        **_slot_kernels("", f"using Source = {_given(given, layer.map_type)};", layer),
    }
    if plan.may_pair(layer.shapes):
        kernels["paired"] = grouped("paired", 2)
    if isinstance(layer.choices, Rule):
        kernels["route"] = route(layer.choices)
    if quantizes:
        kernels["quantize"] = _quantize(layer.gate_up)
    if layer.top_k <= plan.MAX_FUSED_TOP_K:
        if layer.down.has_small_batches:
            kernels |= _small_batch_kernels(layer)
        if isinstance(layer.choices, Rule):
            kernels |= _slot_kernels("route_", _source(layer), layer)
    return kernels


def dense_kernels(gemm: Gemm) -> dict[str, str]:
    dense = f"using Dense = {_gemm('dense', gemm)};"
    grouped = _grouped_kernel("grouped", "Dense, Dense", plan.consumers_of(gemm.quantizes))
    kernels = {"grouped": _unit("grouped_gemm", dense, grouped)}
    if gemm.quantizes:
        kernels["quantize"] = _quantize(gemm)
    if gemm.has_small_batches:
        small_batch = _small_batch_kernel("dense", "Dense", "Absent", False)
        kernels["dense"] = _unit("small_batch_gemm", dense, small_batch)
    return kernels
