"""A checkpoint's model without its weights: its parts, and what each asks of the files."""

from typing import Any

import torch
from torch import Tensor, nn

from moefuse import formats
from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.checkpoints.adapter import Update
from moefuse.checkpoints.headers import Headers
from moefuse.hf import configs, internals
from moefuse.loading.blocks import Blocks
from moefuse.loading.builder import Source
from moefuse.models.families import find_family


class Outline:
    """Made from the config alone, so that a model is refused before its weights are fetched."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config = configs.model_config(checkpoint)
        skeleton = self.skeleton = configs.skeleton(self.config)
        self.family = find_family(skeleton)
        self.blocks = None if self.family is None else Blocks(skeleton, self.family)
        names = {module: name for name, module in skeleton.named_modules()}
        self.embedding = names[skeleton.get_input_embeddings()]
        self.head = names[skeleton.get_output_embeddings()]
        self.tied = bool(getattr(skeleton.config, "tie_word_embeddings", False))
        self.large = internals.large_modules(skeleton)
        self.host_tables = internals.host_tables(skeleton)
        outer = self.embedding, self.head
        self.inner = {name: stock for name, stock in self.large.items() if name not in outer}
        self._adapter, self.adapted = checkpoint.adapter, {}
        if self._adapter is not None:
            self.adapted = self._adapter.targets(internals.renamer(skeleton), self._linear_shapes())

    def _linear_shapes(self) -> dict[str, Any]:
        """Within the decoder layers, routers included."""
        shapes = {
            name: tuple(module.weight.shape)
            for name, module in self.skeleton.named_modules()
            if type(module) is nn.Linear or internals.is_router(name, module)
        }
        return {name: shape for name, shape in shapes.items() if name != self.head}

    def adapter_values(self) -> int:
        return 0 if self._adapter is None else self._adapter.values(self.adapted)

    def read_updates(self) -> dict[str, Update]:
        return {} if self._adapter is None else self._adapter.read(self.adapted)

    def small_tensors(self) -> dict[str, Tensor]:
        """All but the large modules' and host tables' tensors, on the meta device."""
        tensors, apart = self.skeleton.state_dict().items(), self.large | self.host_tables
        return {name: each for name, each in tensors if name.rpartition(".")[0] not in apart}

    def read_small_tensors(self, weights: Source) -> dict[str, Tensor]:
        """A router may be stored quantized, and is decoded."""
        tensors, cpu = {}, torch.device("cpu")
        for name, stock in self.small_tensors().items():
            if not stock.is_floating_point():
                tensors[name] = weights.integers(name, stock.shape)
            elif name.endswith(".weight") and stock.ndim == 2:
                rows, columns = stock.shape
                matrix = weights.matrix(name.removesuffix(".weight"), (rows, columns), cpu)
                tensors[name] = matrix if isinstance(matrix, Tensor) else formats.dequantize(matrix)
            else:
                tensors[name] = weights.tensor(name, stock.shape, cpu)
        return tensors

    def embedding_source(self, weights: Source | Headers) -> str:
        """A tied table may have been saved under the head's name."""
        as_head = self.tied and weights.has_matrix(self.head)
        return self.head if as_head and not weights.has_matrix(self.embedding) else self.embedding

    def head_is_table(self, weights: Source | Headers) -> bool:
        return self.tied and not weights.has_matrix(self.head)

    def unused_patterns(self) -> list[str]:
        """The tensors that a checkpoint may hold without the model reading them."""
        return [*internals.ignored_patterns(self.skeleton), *_prediction_layers(self.config)]


def _prediction_layers(config: Any) -> list[str]:
    """DeepSeek-V3 numbers its layers for speculative decoding after the real ones."""
    keys = "num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules"
    counts = {key: getattr(config, key, None) or 0 for key in keys}
    for key, count in counts.items():
        if not isinstance(count, int):
            raise CheckpointError(f"{key} must be a whole number, not {count!r}")
    extra = max(counts.values())
    return [rf"^model\.layers\.{config.num_hidden_layers + layer}\." for layer in range(extra)]
