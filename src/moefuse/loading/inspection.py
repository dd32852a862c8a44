"""What loading a checkpoint would give, worked out from its config and its headers."""

import copy
import dataclasses
import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from moefuse import backends, progress
from moefuse.checkpoints import Checkpoint
from moefuse.checkpoints.dry_run import DryWeights
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.experts import ExpertsShape
from moefuse.checkpoints.export.compressed_tensors import even_group_size
from moefuse.checkpoints.headers import Headers, StoredMatrix
from moefuse.checkpoints.stated import StatedFormats
from moefuse.formats import Format, Scheme
from moefuse.hf import configs, internals
from moefuse.hf.cache_layout import foresee_layout
from moefuse.loading import placement
from moefuse.loading.builder import experts_shape
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline
from moefuse.loading.placement import Placement
from moefuse.runtime import memory, sizing

Record = dict[str, Any]

_TOP_K_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_LONGEST_CONTEXT = 1 << 30  # for a model that states none


@progress.stage("Inspecting")
def inspect_checkpoint(checkpoint: Checkpoint, options: Options) -> Record:
    """Plain values, fit for JSON."""
    with memory.limited(options.device, options.gpu_memory):
        return _inspect(checkpoint, options)


def _inspect(checkpoint: Checkpoint, options: Options) -> Record:
    quantization = checkpoint.quantization
    options.refuse_quantizing_again(checkpoint)
    outline = Outline(checkpoint)
    is_estimate = checkpoint.is_config_alone()
    survey = Survey(outline, options, checkpoint, from_config=is_estimate)
    configs.generation_config(checkpoint)
    survey.refuse_as_loading_would()
    dtype = options.dtype_for(outline.config.dtype)
    modules = [*survey.modules(), *survey.host_tables()]
    small_values = sum(tensor.numel() for tensor in outline.small_tensors().values())
    parameters = small_values + sum(module["parameters"] for module in modules)
    size = survey.small_bytes() + sum(module["bytes"] for module in modules)
    size += outline.adapter_values() * dtype.itemsize
    on_host = sum(each["bytes"] for each in survey.host_tables()) * (options.device.type != "cpu")
    free = memory.free_on(options.device)
    longest = configs.longest_context(checkpoint)

    def place(options: Options, subject: str) -> Placement | None:
        if (needs := placement.needs_to_offload(modules, size - on_host, outline, options)) is None:
            return None
        placed, obstacle = placement.find(needs, on_host, options)
        if placed is None:
            warnings.warn(f"the GPU has too little room for {subject}; {obstacle}", stacklevel=2)
        return placed

    placed, served = place(options, "the model"), place(options.serving(), "serving the model")
    return {
        "model": checkpoint.name,
        "config_alone": is_estimate,
        "adapter": checkpoint.adapter and checkpoint.adapter.name,
        "model_type": outline.config.model_type,
        "quantization": None if quantization is None else quantization.layout,
        "moe": _moe(outline),
        "device": str(options.device),
        "dtype": str(dtype).removeprefix("torch."),
        "backend": backends.select(options.device).description,
        "parameters": parameters,
        "active_parameters": _active_parameters(outline, parameters),
        "bytes": size,
        "free_bytes": free,
        "max_context": longest,
        "placement": None if placed is None else dataclasses.asdict(placed),
        "serving_placement": None if served is None else dataclasses.asdict(served),
        "cache": _cache(outline, options, longest, placed or free - size + on_host),
        "modules": modules,
    }


def _active_parameters(outline: Outline, total: int) -> int | None:
    """All but the experts that a token does not choose, and the tables in host memory."""
    routing = outline.blocks and outline.blocks.routing
    stated = (getattr(outline.config, key, None) for key in _TOP_K_KEYS)
    top_k = routing.top_k if routing else next(filter(None, stated), None)
    total -= sum(table.weight.numel() for table in outline.host_tables.values())
    for experts in filter(internals.is_experts, outline.large.values()):
        if not isinstance(top_k, int):
            return None
        count = internals.expert_sizes(experts)[0]
        total -= sum(each.numel() for each in experts.parameters()) * (count - top_k) // count
    return total


def _cache(
    outline: Outline, options: Options, longest: int | None, room: Placement | int
) -> Record | None:
    """`room` is what the weights leave, unless the experts stay in host memory."""
    try:
        layout = foresee_layout(outline.config, options.dtype_for(outline.config.dtype))
    except Exception as error:  # layers that nobody has read may do anything
        warnings.warn(f"the cache's size is not known: {one_line(error)}", stacklevel=2)
        return None
    sizes, wanted = layout.token_bytes, options.limits.max_model_len or longest or _LONGEST_CONTEXT
    if isinstance(room, Placement):
        context = sizing.streamed_context(layout, wanted, room.context)
    else:
        context = sizing.lone_context(layout, options.device, wanted, room)
    return {
        "token_bytes": sizes.get(None, 0),
        "windows": [{"tokens": each, "token_bytes": sizes[each]} for each in sizes if each],
        "state_bytes": layout.state_bytes or 0,
        "context": context,
    }


def _dry_run(outline: Outline, weights: DryWeights) -> None:
    """Asks for what the loader asks for, in the same order."""
    cpu, skeleton = torch.device("cpu"), outline.skeleton
    outline.read_small_tensors(weights)
    if outline.embedding in outline.large:
        rows, columns = skeleton.get_input_embeddings().weight.shape
        weights.matrix(outline.embedding_source(weights), (rows, columns), cpu)
    for name, stock in {outline.head: skeleton.get_output_embeddings(), **outline.inner}.items():
        if internals.is_experts(stock):
            stored = weights.experts(name, sizes := experts_shape(stock), cpu)
            for expert in range(sizes.count):
                stored.read(slice(expert, expert + 1))
            continue
        if name != outline.head or not outline.head_is_table(weights):
            weights.matrix(name, (stock.out_features, stock.in_features), cpu)
        if stock.bias is not None:
            weights.tensor(f"{name}.bias", stock.bias.shape, cpu)
    for name, table in outline.host_tables.items():
        weights.table(name, (table.num_embeddings, table.embedding_dim))
    weights.check_all_read(outline.unused_patterns())


def _moe(outline: Outline) -> Record | None:
    blocks = outline.blocks
    if blocks is None or not blocks.activations:
        return None
    name, activation = next(iter(blocks.activations.items()))
    shape = experts_shape(outline.large[name])
    routing = None  # the model's own router runs
    if blocks.routing is not None:
        routing = dataclasses.asdict(blocks.routing)
        routing["selection_bias"] = blocks.selection_bias is not None
    return {
        "layers": len(blocks.activations),
        "experts": shape.count,
        "hidden": shape.hidden,
        "width": shape.width,
        "gated": shape.gated,
        "biases": shape.has_bias,
        "activation": dataclasses.asdict(activation),
        "routing": routing,
    }


class _AssumedHeaders:
    """Stands in for headers that are not there. A weight is 16-bit unless a config has a say."""

    def __init__(self, outline: Outline, checkpoint: Checkpoint | None) -> None:
        self._absent, self._inner = outline.head if outline.tied else None, outline.inner
        self._floats, self._stated = Format("bfloat16"), None
        if checkpoint is not None:
            if outline.config.dtype in (torch.float16, torch.float32):
                self._floats = Format(str(outline.config.dtype).removeprefix("torch."))
            if checkpoint.quantization_fields and checkpoint.quantization:
                self._stated = StatedFormats(
                    checkpoint.quantization_fields, checkpoint.quantization
                )

    def has_matrix(self, module: str) -> bool:
        return module != self._absent

    def matrix(self, module: str, shape: tuple[int, int]) -> StoredMatrix:
        stated = self._stated and module in self._inner and self._stated.of(module, False)
        return StoredMatrix(stated or self._floats, shape)

    def table_type(self, module: str, shape: tuple[int, int]) -> torch.dtype:
        return torch.bfloat16

    def experts(self, prefix: str, shape: ExpertsShape) -> Iterator[tuple[str, int, StoredMatrix]]:
        inner = shape.width, shape.hidden
        sizes = ({"gate": inner} if shape.gated else {}) | {"up": inner, "down": inner[::-1]}
        for name, size in sizes.items():
            stated = self._stated and self._stated.of(f"{prefix}.0.{name}_proj", True)
            matrix = StoredMatrix(stated or self._floats, size)
            yield from ((f"{name}_proj", expert, matrix) for expert in range(shape.count))


class Survey:
    """A record for each large module, as loading would leave it. No checkpoint: random weights.

    With `at_least`, bytes assume every saving that only the values could rule out. With
    `from_config`, no weights file is looked at.
    """

    def __init__(
        self,
        outline: Outline,
        options: Options,
        checkpoint: Checkpoint | None,
        *,
        at_least: bool = False,
        from_config: bool = False,
    ) -> None:
        self._at_least = at_least
        self._outline, self._dtype = outline, options.dtype_for(outline.config.dtype)
        self._recipe, self._on_gpu = options.recipe, options.device.type == "cuda"
        self._files = None
        if checkpoint is not None and not from_config:
            rename = functools.cache(internals.renamer(outline.skeleton))
            index = checkpoint.index(rename, outline.skeleton.state_dict())
            self._files = index, checkpoint.quantization, rename
        self._headers: Any = (
            _AssumedHeaders(outline, checkpoint) if self._files is None else Headers(*self._files)
        )
        self._alike: dict[str, dict[tuple[str, StoredMatrix], list[int]]] = {}

    def at_most(self, options: Options) -> "Survey":
        """Of the same files under other options, with no saving assumed."""
        other = copy.copy(self)
        other._at_least, other._dtype = False, options.dtype_for(self._outline.config.dtype)
        other._recipe, other._on_gpu = options.recipe, options.device.type == "cuda"
        return other

    def refuse_as_loading_would(self) -> None:
        if self._files is not None:
            _dry_run(self._outline, DryWeights(*self._files))

    def small_bytes(self) -> int:
        """Of all that `modules` and `host_tables` leave out."""
        tensors = self._outline.small_tensors().values()
        return sum(tensor.numel() for tensor in tensors) * self._dtype.itemsize

    def modules(self) -> Iterator[Record]:
        outline, headers, recipe = self._outline, self._headers, self._recipe
        shape = tuple(outline.skeleton.get_input_embeddings().weight.shape)
        table = headers.matrix(outline.embedding_source(headers), shape)
        if outline.embedding in outline.large:
            yield self._record(outline.embedding, table, None)
        for name, stock in outline.inner.items():
            if internals.is_experts(stock):
                yield from self._experts(name, stock)
            else:
                yield self._record(name, self._stored(name, stock), recipe.inner_scheme(name))
        if not outline.head_is_table(headers):
            stock = outline.skeleton.get_output_embeddings()
            yield self._record(outline.head, self._stored(outline.head, stock), recipe.head)
        elif self._on_gpu and recipe.head is None:
            yield self._record(outline.head, table, None) | {"parameters": 0, "bytes": 0}
        else:  # packing makes a copy of the table
            yield self._record(outline.head, table, recipe.head) | {"parameters": 0}

    def host_tables(self) -> Iterator[Record]:
        for name, stock in self._outline.host_tables.items():
            shape = stock.num_embeddings, stock.embedding_dim
            dtype = self._headers.table_type(name, shape)
            element = "fp8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch.")
            yield {
                "name": name,
                "shape": list(shape),
                "format": f"{element}, in host memory",
                "element": element,
                "group_size": None,
                "parameters": math.prod(shape),
                "bytes": math.prod(shape) * dtype.itemsize,
            }

    def _stored(self, name: str, stock: Any) -> StoredMatrix:
        return self._headers.matrix(name, (stock.out_features, stock.in_features))

    def _experts(self, name: str, stock: Any) -> Iterator[Record]:
        """A record for each projection, or several where the experts' formats differ."""
        if name not in self._alike:
            alike = defaultdict(list)
            for projection, expert, matrix in self._headers.experts(name, experts_shape(stock)):
                alike[projection, matrix].append(expert)
            self._alike[name] = alike
        for (projection, matrix), experts in self._alike[name].items():
            record = self._record(f"{name}.{projection}", matrix, self._recipe.feed_forward)
            totals = {key: record[key] * len(experts) for key in ("parameters", "bytes")}
            yield record | totals | {"experts": experts}

    def _record(self, name: str, matrix: StoredMatrix, scheme: Scheme | None) -> Record:
        if matrix.format.scale_type is None:
            matrix = StoredMatrix(self._loaded_format(matrix, scheme), matrix.shape)
        return {
            "name": name,
            "shape": list(matrix.shape),
            "format": str(matrix),
            "element": matrix.format.element,
            "group_size": matrix.format.group_size,
            "parameters": math.prod(matrix.shape),
            "bytes": self._least_bytes(name, matrix) if self._at_least else matrix.bytes,
        }

    def _least_bytes(self, name: str, matrix: StoredMatrix) -> int:
        """Column orders may be folded away, and a CPU may keep dense codes in six bits."""
        is_dense = name in self._outline.large
        narrows = is_dense and matrix.format.element == "int8" and not self._on_gpu
        saved = math.prod(matrix.shape) // 4 if narrows else 0
        return dataclasses.replace(matrix, act_order=False).bytes - saved

    def _loaded_format(self, floats: StoredMatrix, scheme: Scheme | None) -> Format:
        if scheme is None:
            keeps_type = self._dtype == torch.float32
            return floats.format if keeps_type else Format(str(self._dtype).removeprefix("torch."))
        return Format(
            scheme.element,
            even_group_size(scheme.group_size, floats.shape[1]),
            "float16" if floats.format.element == "float16" else "bfloat16",
            has_zeros=not scheme.symmetric,
        )
