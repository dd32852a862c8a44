"""The real readers on made-up values, so that they refuse whatever the headers show to be wrong."""

import contextlib
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from moefuse.checkpoints.index import Index
from moefuse.checkpoints.layouts import FLOATS, BadTensor, Shape
from moefuse.checkpoints.layouts.awq import MIDDLE_ZEROS
from moefuse.checkpoints.layouts.parts import infer_group_size
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.store import Parts, Store
from moefuse.checkpoints.weights import Weights
from moefuse.formats import Weight


class DryWeights(Weights):
    """Reads no file. Ask it for one expert at a time."""

    def __init__(
        self, index: Index, quantization: Quantization | None, rename: Callable[[str], str]
    ) -> None:
        super().__init__(Index({}), quantization, rename)
        self._store = DryStore(index, quantization, rename)


class DryStore(Store):
    def __init__(
        self, index: Index, quantization: Quantization | None, rename: Callable[[str], str]
    ) -> None:
        super().__init__(index, quantization, rename)
        self._decoded: dict[Hashable, tuple[Weight, list[str]]] = {}
        rules = quantization.rules if quantization else ()
        self._rules_differ = len({(rule.symmetric, rule.shuffled) for rule in rules}) > 1

    def read(self, names: Sequence[str], device: torch.device, run: slice | None = None) -> Tensor:
        """Ones are valid as codes and scales, and middle zero points and no offset never amiss."""
        self.unread.difference_update(names)
        stored = self.stored_name(names[0])
        dtype, shape = self._index.form(stored, run)
        is_offset = stored.endswith(("bias", "zero_point"))
        number = MIDDLE_ZEROS if stored.endswith("qzeros") else int(not is_offset)
        value = torch.full((), number, device="cpu").to(dtype)
        values = value.expand(len(names), *shape)
        return values if dtype in FLOATS else values.contiguous()

    def decode(
        self, module: str, parts: Parts, shape: Shape, fetch: Callable[[str], Tensor]
    ) -> Weight:
        """Once for all the matrices that are stored alike."""
        headers = tuple((part, *self[name][:2]) for part, name in parts.items())
        key = shape, headers, self._rules_of(module)
        if key not in self._decoded:
            fetched = []

            def fetch_plausible(part: str) -> Tensor:
                fetched.append(part)
                return self._plausible(part, fetch, shape)

            self._decoded[key] = super().decode(module, parts, shape, fetch_plausible), fetched
        weight, fetched = self._decoded[key]
        self.unread.difference_update(parts[part] for part in fetched)
        return weight

    def _rules_of(self, module: str) -> Hashable:
        if self.quantization is None or not self._rules_differ:
            return None
        return tuple(rule.names(module) for rule in self.quantization.rules)

    def _plausible(self, part: str, fetch: Callable[[str], Tensor], shape: Shape) -> Tensor:
        tensor, columns = fetch(part), shape[1]
        if tensor.dtype not in (torch.int32, torch.int64):  # no other type will do for these four
            return tensor
        if part == "weight_shape" and tensor.shape[1:] == (2,):
            return tensor.new_tensor([shape])
        if part in ("weight_g_idx", "weight_packed"):  # groups in order; codes that are all alike
            return torch.full_like(tensor, -1)
        if part == "g_idx" and tensor.shape[1:] == (columns,):
            return self._in_order(fetch, columns).to(tensor.dtype)
        return tensor

    def _in_order(self, fetch: Callable[[str], Tensor], columns: int) -> Tensor:
        """Where the scales do not tell the groups, the reader refuses them before the order."""
        size = columns
        with contextlib.suppress(KeyError, IndexError, BadTensor):
            assert self.quantization is not None
            size = infer_group_size("scales", fetch("scales").shape[1], columns, self.quantization)
        return torch.arange(columns, device="cpu")[None] // size
