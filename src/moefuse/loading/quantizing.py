"""Writes a compressed-tensors checkpoint with the values that quantizing while loading gives."""

import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefuse import formats, progress
from moefuse.checkpoints import Checkpoint, Weights
from moefuse.checkpoints.export.compressed_tensors import Encoder
from moefuse.checkpoints.export.output_folder import OutputFolder, writing
from moefuse.formats import QuantizedWeight, Scheme, Weight
from moefuse.hf import internals
from moefuse.hf.respelling import MODEL_TYPES, respelled
from moefuse.loading.builder import experts_shape, quantize_named
from moefuse.loading.export_plan import ExportPlan
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline

_CPU = torch.device("cpu")
# Only transformers reads this key. It raises, and quotes the value, if that names no weights file.
_WEIGHTS_FILE = "transformers_weights"


class Written(NamedTuple):
    bytes: int  # of the weights
    obstacle: str | None  # why plain transformers refuses the result


@torch.no_grad()
@progress.stage("Writing the checkpoint")
def write_quantized(
    checkpoint: Checkpoint, folder: Path, options: Options, overwrite: bool
) -> Written:
    if checkpoint.quantization is not None and checkpoint.has_quantized_weights():
        raise ValueError(
            f"{checkpoint.name} is already quantized ({checkpoint.quantization.layout}); "
            "start from the unquantized model"
        )
    if checkpoint.adapter is not None:
        raise ValueError(
            f"{checkpoint.name} has a PEFT adapter, which the result would lack; move it to a "
            "folder of its own, and run the result with --adapter"
        )
    if folder.exists() and folder.samefile(checkpoint.folder):
        raise ValueError(f"{folder} is the model's own folder; name another")
    outline = Outline(checkpoint)
    skeleton = outline.skeleton
    weights = checkpoint.open_weights(internals.renamer(skeleton), skeleton.state_dict())
    plan = ExportPlan(checkpoint, outline, weights, options)
    with writing(folder, overwrite) as output:
        output.copy_companions(checkpoint)
        converter = _Converter(outline, weights, options, plan, output)
        converter.convert_all()
        output.finish(converter.config(checkpoint.config))
    return Written(output.bytes, plan.obstacle)


class _Converter:
    def __init__(
        self,
        outline: Outline,
        weights: Weights,
        options: Options,
        plan: ExportPlan,
        output: OutputFolder,
    ) -> None:
        self._outline, self._weights, self._output = outline, weights, output
        self._recipe, self._device = options.recipe, options.device
        self._plan, self._encoder = plan, Encoder(plan.folds_zeros)
        self._float_modules: set[str] = set()

    def convert_all(self) -> None:
        outline, weights = self._outline, self._weights
        for name, tensor in outline.read_small_tensors(weights).items():
            self._keep(weights.stored_name(name), tensor)
        self._embedding_and_head()
        for table in self._plan.tables:
            if self._plan.obstacle is None:
                self._output.add_joined(table)
            else:
                for stored, tensor in table.as_stored():
                    self._keep(stored, tensor)
        with progress.stage("Quantizing") as stage:
            for done, (name, stock) in enumerate(outline.inner.items()):
                stage.extent = f"{done / len(outline.inner):.0%}"
                if internals.is_experts(stock):
                    self._experts(name, stock)
                else:
                    self._linear(name, stock, self._recipe.inner_scheme(name))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "only the language model")  # here the rest is kept
            weights.check_all_read(outline.unused_patterns())
        for stored, tensor in weights.read_rest():  # a vision tower, or prediction layers
            self._keep(stored, tensor)

    def config(self, original: dict[str, Any]) -> dict[str, Any]:
        config, plan = copy.deepcopy(original), self._plan
        config.pop("auto_map", None)  # the code that it names is not copied
        config["model_type"] = MODEL_TYPES.get(config["model_type"], config["model_type"])
        for holder in _language_configs(config):
            # Settings that some releases of transformers read under only one of their names.
            holder |= {key: each for key, each in respelled(holder).items() if key not in holder}
            if self._recipe.head is not None:
                holder["tie_word_embeddings"] = False
            for key in (_WEIGHTS_FILE, "quantization_config", "compression_config"):
                holder.pop(key, None)  # about the source's files
            if plan.obstacle is not None:
                holder[_WEIGHTS_FILE] = f"none for transformers: {plan.obstacle}. Use moefuse."
        floats = self._float_modules | plan.stock_float_linears()
        return config | {"quantization_config": self._encoder.config(floats, plan.stock_names())}

    def _embedding_and_head(self) -> None:
        outline, weights, scheme = self._outline, self._weights, self._recipe.head
        shape = outline.skeleton.get_input_embeddings().weight.shape
        table = weights.tensor(f"{outline.embedding_source(weights)}.weight", shape, _CPU)
        if outline.embedding in outline.large:
            self._keep(weights.stored_name(f"{outline.embedding}.weight"), table)
        stock = outline.skeleton.get_output_embeddings()
        if not outline.head_is_table(weights):
            self._linear(outline.head, stock, scheme)
        elif scheme is not None:
            self._linear(outline.head, stock, scheme, table.to(self._device))
        else:
            self._float_modules.add(outline.head)
            self._bias(outline.head, stock)

    def _linear(
        self, name: str, stock: Any, scheme: Scheme | None, weight: Weight | None = None
    ) -> None:
        if weight is None:
            weight = self._weights.matrix(name, tuple(stock.weight.shape), self._device)
        if scheme is None:
            self._keep(self._weights.stored_name(f"{name}.weight"), formats.values_of(weight).cpu())
        else:
            self._quantize(self._plan.linear(name), formats.values_of(weight), scheme)
        self._bias(name, stock)

    def _bias(self, name: str, stock: nn.Linear) -> None:
        if stock.bias is not None:
            bias = self._weights.tensor(f"{name}.bias", stock.bias.shape, _CPU)
            self._keep(self._weights.stored_name(f"{name}.bias"), bias)

    def _experts(self, name: str, stock: Any) -> None:
        """Each becomes linear layers of its own, as the format has no stacks."""
        weights, shape = self._weights, experts_shape(stock)
        stored, scheme = weights.experts(name, shape, self._device), self._recipe.feed_forward
        assert scheme is not None
        for expert in range(shape.count):
            modules, matrices = (
                self._plan.expert(name, expert),
                stored.read(slice(expert, expert + 1)),
            )
            for module, matrix, bias in zip(modules, matrices, stored.biases, strict=True):
                if matrix is not None:
                    self._quantize(module, formats.values_of(matrix)[0], scheme)
                if bias is not None:
                    self._keep(f"{module}.bias", bias[expert].clone())

    def _quantize(self, module: str, values: Tensor, scheme: Scheme) -> None:
        quantized = formats.to_device(quantize_named(f"{module}.weight", values, scheme), _CPU)
        assert isinstance(quantized, QuantizedWeight)
        self._output.add(self._encoder.encode(module, quantized, scheme))

    def _keep(self, stored: str, tensor: Tensor) -> None:
        if tensor.ndim == 2 and stored.endswith(".weight"):
            self._float_modules.add(stored.removesuffix(".weight"))
        self._output.add({stored: tensor})


def _language_configs(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A config, and those nested in it down to the language model's, which may be loaded alone."""
    yield config
    for key in ("thinker_config", "text_config"):
        if isinstance(inner := config.get(key), dict):
            yield from _language_configs(inner)
