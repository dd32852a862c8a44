"""What a model asks of a checkpoint: tensors, matrices, experts, and a check for leftovers."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints import layouts, skipped
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.experts import ExpertsShape, StoredExperts
from moefuse.checkpoints.index import Index
from moefuse.checkpoints.layouts import FLOATS, Shape
from moefuse.checkpoints.projections import Separate
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.shard_ranges import Matrices, ShardRange
from moefuse.checkpoints.store import CPU, Store, without_zeros
from moefuse.checkpoints.tables import StoredTable
from moefuse.formats import Weight
from moefuse.terminal import printable


class Weights:
    """Remembers what was read, so that a tensor nobody asked for does not pass unnoticed."""

    def __init__(
        self, index: Index, quantization: Quantization | None, rename: Callable[[str], str]
    ) -> None:
        self._store = Store(index, quantization, rename)

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{part}" in self._store for part in layouts.CODE_PARTS)

    def tensor(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        """A tensor that the model needs as floats."""
        module = name.removesuffix(".weight")
        is_float = name in self._store and self._store[name].dtype in layouts.FLOAT_TYPES
        if is_float or len(shape) != 2 or not self.has_matrix(module):
            return self._store.as_stored(name, shape, FLOATS, device)
        values = formats.dequantize(self.matrix(module, (shape[0], shape[1]), device))
        kind = re.sub(r"\.\d+\.", ".*.", module)  # so that it is said once, not for each layer
        warnings.warn(
            f"{kind} is quantized but has no packed form; it runs as floats", stacklevel=2
        )
        return values

    def integers(self, name: str, shape: Sequence[int]) -> Tensor:
        """A table of integers that is stored as it is."""
        return self._store.as_stored(name, shape, (torch.int64, torch.int32), CPU)

    def matrix(
        self, module: str, shape: Shape, device: torch.device, shard_range: ShardRange | None = None
    ) -> Weight:
        """The weight [out, in] of a linear layer. Packed bytes go to `device` before unpacking."""
        stored = self._stored(module, shape, device)
        stack = stored.read(shard_range)
        if self._store.zeros_are_needless([stored.parts]):
            stack = without_zeros(stack)
        return formats.map_tensors(stack, lambda tensor: tensor[0])

    def group_size(self, module: str, shape: Shape) -> int | None:
        """None for floats."""
        return self._stored(module, shape, CPU).group_size()

    def is_shuffled(self, module: str, shape: Shape) -> bool:
        return self._stored(module, shape, CPU).is_shuffled()

    def pass_over(self, module: str) -> None:
        """For a matrix that other ranks read."""
        self._store.pass_over(module, self._store.parts(module))

    def _stored(self, module: str, shape: Shape, device: torch.device) -> Matrices:
        return Separate(self._store, [module], shape).alike(slice(0, 1), device)[0]

    def experts(self, prefix: str, shape: ExpertsShape, device: torch.device) -> StoredExperts:
        return StoredExperts(self._store, prefix, shape, device)

    def table(self, module: str, shape: Shape) -> StoredTable:
        return StoredTable(self._store, module, shape)

    def stored_name(self, name: str) -> str:
        return self._store.stored_name(name)

    def unread_names(self) -> list[str]:
        """As they are on disk."""
        return [self.stored_name(name) for name in sorted(self._store.unread)]

    def read_rest(self) -> Iterator[tuple[str, Tensor]]:
        """The tensors that nobody asked for, under their names on disk."""
        for name in sorted(self._store.unread):
            yield self.stored_name(name), self._store.read([name], CPU)[0]

    def check_all_read(self, ignored_patterns: Iterable[str]) -> None:
        patterns = list(ignored_patterns)
        left = [
            self._store.stored_name(name)
            for name in sorted(skipped.without_idle(self._store.unread))
            if not any(re.search(pattern, name) for pattern in patterns)
            and not self._is_zero_offset(name)
        ]
        unused = [name for name in left if not skipped.is_other_modality(name)]
        if left and not unused:
            example = printable(left[0])
            warnings.warn(
                f"only the language model is loaded; {example} and its like are left out",
                stacklevel=2,
            )
        if unused:
            others = f" (nor for {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"the model has no use for {unused[0]}{others}; "
                "config.json and the weights do not belong together"
            )

    def _is_zero_offset(self, name: str) -> bool:
        """auto-gptq gives every layer a bias, and early compressed-tensors FP8 a zero point."""
        module, _, part = name.rpartition(".")
        if part not in ("bias", "weight_zero_point") or not self.has_matrix(module):
            return False
        offset = self._store.read([name], CPU)
        self._store.unread.add(name)  # a look is no use: `read_rest` must still give it
        return not offset.float().any()
