"""A checkpoint's tensors under a model's names, and a record of which were read."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints import layouts
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.index import Entry, Index
from moefuse.checkpoints.layouts import Shape, awq
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.tensor_slices import TensorSlice, read_slice
from moefuse.formats import Weight

Parts = Mapping[str, str]  # the name of each of a matrix's tensors, by what it is: "scales", ...

CPU = torch.device("cpu")
# A multimodal model keeps its language model under one of several prefixes.
_WRAPPER = re.compile(r"^((model\.)?language_model|thinker)\.(model\.)?")


class Store:
    def __init__(
        self, index: Index, quantization: Quantization | None, rename: Callable[[str], str]
    ) -> None:
        self._index, self.quantization = index, quantization
        self._stored_names: dict[str, str] = {}
        modules: dict[str, str] = {}  # renaming is slow, and a module has several tensors
        for stored in index:
            module, _, part = stored.rpartition(".")
            if self._is_quantized_part(module, part):  # renaming rules know only the float weight
                if module not in modules:
                    modules[module] = rename(unwrapped(f"{module}.weight")).removesuffix(".weight")
                name = f"{modules[module]}.{part}"
            else:
                name = rename(unwrapped(stored))
            if (other := self._stored_names.setdefault(name, stored)) != stored:
                raise CheckpointError(f"{other} and {stored} are two names for one weight")
        self.unread = set(self._stored_names)

    def _is_quantized_part(self, module: str, part: str) -> bool:
        if part == "scale":  # also the name of ordinary parameters
            weight = f"{module}.weight"
            return weight in self._index and self._index[weight].dtype not in layouts.FLOAT_TYPES
        return part in layouts.QUANTIZED_PARTS

    def __contains__(self, name: str) -> bool:
        return name in self._stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __getitem__(self, name: str) -> Entry:
        return self._index[self._stored_names[name]]

    def stored_name(self, name: str) -> str:
        return self._stored_names.get(name, name)

    def parts(self, module: str) -> Parts:
        return {part: name for part in layouts.ALL_PARTS if (name := f"{module}.{part}") in self}

    def read(self, names: Sequence[str], device: torch.device, run: slice | None = None) -> Tensor:
        self.unread.difference_update(names)
        return self._index.read([self._stored_names[name] for name in names], device, run)

    def read_slice(
        self, names: Sequence[str], device: torch.device, tensor_slice: TensorSlice
    ) -> Tensor:
        self.unread.difference_update(names)
        return read_slice(
            self._index, [self._stored_names[name] for name in names], device, tensor_slice
        )

    def pass_over(self, module: str, parts: Parts) -> None:
        """For a matrix that another rank reads."""
        used = self.layout(module, parts)[0].parts
        self.unread.difference_update(name for part, name in parts.items() if part in used)

    def as_stored(
        self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
    ) -> Tensor:
        if name not in self:
            raise CheckpointError(f"{name} is missing from the checkpoint")
        module, _, part = name.rpartition(".")
        with self.blame(module, {part: name}):
            return layouts.take({part: self.read([name], device)}, part, dtypes, shape)[0]

    def decode(
        self, module: str, parts: Parts, shape: Shape, fetch: Callable[[str], Tensor]
    ) -> Weight:
        """A stack of matrices stored as `module` is. `fetch` gives a part of each, stacked."""
        layout, _ = self.layout(module, parts)
        with self.blame(module, parts):
            return layout.read({part: fetch(part) for part in layout.parts if part in parts}, shape)

    def layout(self, module: str, parts: Parts) -> tuple[layouts.Layout, Quantization | None]:
        """How a matrix is stored, and what the config says of it."""
        types = {part: self[name].dtype for part, name in parts.items()}
        quantization = self.quantization and dataclasses.replace(self.quantization, module=module)
        with self.blame(module, parts):
            return layouts.choose(types, quantization), quantization

    def zeros_are_needless(self, matrices: Sequence[Parts]) -> bool:
        """AWQ has no symmetric form, so symmetric weights come with zero points of 8."""
        quantization = self.quantization
        if quantization is None or quantization.layout != "awq" or not quantization.symmetric:
            return False
        names = (parts["qzeros"] for parts in matrices if "qzeros" in parts)
        return all(awq.zeros_are_middle(self.read([name], CPU)) for name in names)

    @contextlib.contextmanager
    def blame(self, module: str, parts: Parts) -> Iterator[None]:
        """A reader knows its tensors only by what they are; the user knows their names on disk."""
        try:
            yield
        except layouts.BadTensor as error:
            part, _, problem = str(error).partition(" ")
            if part in parts:
                raise CheckpointError(f"{self.stored_name(parts[part])} {problem}") from None
            for other, name in parts.items():
                if (stored := self.stored_name(name)).endswith(other):
                    raise CheckpointError(f"{stored.removesuffix(other)}{error}") from None
            raise CheckpointError(f"{module}.{error}") from None


def unwrapped(name: str) -> str:
    inner = _WRAPPER.sub("", name)
    return inner if inner == name or inner.startswith("lm_head.") else f"model.{inner}"


def without_zeros(weight: Weight) -> Weight:
    if isinstance(weight, Tensor):
        return weight
    return formats.assemble(formats.format_of(weight), weight.codes, weight.scales, None)
