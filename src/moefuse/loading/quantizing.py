"""Writes a compressed-tensors checkpoint with the values that quantizing while loading gives."""

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import formats
from moefuse.checkpoints import Checkpoint, Weights
from moefuse.checkpoints.export.compressed_tensors import Encoder
from moefuse.checkpoints.export.output_folder import OutputFolder, writing
from moefuse.checkpoints.spellings import MIXTRAL, USUAL
from moefuse.formats import QuantizedWeight, Scheme, Weight
from moefuse.hf import internals
from moefuse.loading import loader
from moefuse.loading.builder import experts_shape, quantize_named
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline

_CPU = torch.device("cpu")


@torch.no_grad()
def write_quantized(checkpoint: Checkpoint, folder: Path, options: Options, overwrite: bool) -> int:
    """Returns the bytes of the weights that it wrote."""
    if checkpoint.quantization is not None:
        raise ValueError(
            f"{checkpoint.name} is already quantized ({checkpoint.quantization.layout}); "
            "start from the unquantized model"
        )
    if folder.exists() and folder.samefile(checkpoint.folder):
        raise ValueError(f"{folder} is the model's own folder; name another")
    outline = Outline(checkpoint)
    skeleton = outline.skeleton
    weights = checkpoint.open_weights(internals.renamer(skeleton), skeleton.state_dict())
    with writing(folder, overwrite) as output:
        output.copy_companions(checkpoint)
        converter = _Converter(outline, weights, options, output)
        converter.convert_all()
        output.finish(converter.config(checkpoint.config))
    return output.bytes


class _Converter:
    """Tensors keep their names on disk, which are the ones that other engines look for."""

    def __init__(
        self, outline: Outline, weights: Weights, options: Options, output: OutputFolder
    ) -> None:
        self._outline, self._weights, self._output = outline, weights, output
        self._recipe, self._device = options.recipe, options.device
        self._encoder = Encoder()
        self._float_modules: set[str] = set()

    def convert_all(self) -> None:
        outline, weights = self._outline, self._weights
        for name, tensor in outline.read_small_tensors(weights).items():
            self._keep(weights.stored_name(name), tensor)
        self._embedding_and_head()
        for name, table in outline.host_tables.items():
            shape = table.num_embeddings, table.embedding_dim
            for stored, tensor in weights.table(name, shape).as_stored():
                self._keep(stored, tensor)
        with loader.progress_bar() as progress:
            for name, stock in progress.track(outline.inner.items(), description="Quantizing"):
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
        config = copy.deepcopy(original)
        config.pop("auto_map", None)  # the code that it names is not copied
        for holder in (config, config.get("text_config")):
            if self._recipe.head is not None and isinstance(holder, dict):
                holder["tie_word_embeddings"] = False
        return config | {"quantization_config": self._encoder.config(self._float_modules)}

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
        self._matrix(name, weight, scheme)
        self._bias(name, stock)

    def _bias(self, name: str, stock: nn.Linear) -> None:
        if stock.bias is not None:
            bias = self._weights.tensor(f"{name}.bias", stock.bias.shape, _CPU)
            self._keep(self._weights.stored_name(f"{name}.bias"), bias)

    def _experts(self, name: str, stock: Any) -> None:
        """Each becomes linear layers of its own, as the format has no stacks."""
        weights, shape = self._weights, experts_shape(stock)
        stored = weights.experts(name, shape, self._device)
        as_mixtral = shape.gated and weights.has_matrix(f"{name}.0.{MIXTRAL[1]}")
        projections = MIXTRAL if as_mixtral else USUAL
        if (stack := weights.stored_name(f"{name}.down_proj")).endswith(".down_proj"):
            name = stack.removesuffix(".down_proj")
        for expert in range(shape.count):
            matrices = stored.read(slice(expert, expert + 1))
            for projection, matrix, bias in zip(projections, matrices, stored.biases, strict=True):
                module = f"{name}.{expert}.{projection}"
                if matrix is not None:
                    self._matrix(module, formats.values_of(matrix)[0], self._recipe.feed_forward)
                if bias is not None:
                    self._keep(weights.stored_name(f"{module}.bias"), bias[expert].clone())

    def _matrix(self, name: str, weight: Weight, scheme: Scheme | None) -> None:
        stored, values = self._weights.stored_name(f"{name}.weight"), formats.values_of(weight)
        if scheme is None:
            self._keep(stored, values.cpu())
            return
        quantized = formats.to_device(quantize_named(stored, values, scheme), _CPU)
        assert isinstance(quantized, QuantizedWeight)
        self._output.add(self._encoder.encode(stored.removesuffix(".weight"), quantized, scheme))

    def _keep(self, stored: str, tensor: Tensor) -> None:
        if tensor.ndim == 2 and stored.endswith(".weight"):
            self._float_modules.add(stored.removesuffix(".weight"))
        self._output.add({stored: tensor})
