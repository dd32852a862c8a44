"""One projection of all a layer's experts, stored expert by expert or as one stack."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints import layouts
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.layouts import FLOATS, BadTensor, Shape
from moefuse.checkpoints.shard_ranges import Matrices, ShardRange
from moefuse.checkpoints.store import CPU, Parts, Store
from moefuse.checkpoints.tensor_slices import TensorSlice
from moefuse.formats import Weight

# Whether these are stored changes nothing about the format in memory.
_INCIDENTAL_PARTS = ("g_idx", "weight_g_idx", "weight_shape", "qzeros")
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale", "scale")


class Projection(Protocol):
    matrices: Sequence[Parts]

    def kind(self, expert: int) -> Hashable:
        """Equal for experts that have one format."""

    def alike(self, run: slice, device: torch.device) -> list[Matrices]:
        """A run of experts, in pieces that are each stored alike."""

    def read(
        self, run: slice, device: torch.device, shard_range: ShardRange | None = None
    ) -> Weight: ...

    def pass_over(self) -> None:
        """Other ranks read the experts that this one does not."""

    def bias(self) -> Tensor: ...


class Separate:
    """Each expert is a linear layer of its own."""

    def __init__(self, store: Store, modules: list[str], shape: Shape) -> None:
        self._store, self._modules, self._shape = store, modules, shape
        self.matrices: Sequence[Parts] = [store.parts(module) for module in modules]
        self._headers = [
            {part: store[name][:2] for part, name in parts.items()} for parts in self.matrices
        ]

    def kind(self, expert: int) -> Hashable:
        header = self._headers[expert]
        return tuple(item for item in header.items() if item[0] not in _INCIDENTAL_PARTS)

    def alike(self, run: slice, device: torch.device) -> list[Matrices]:
        first, *others = self._headers[run]
        if all(header == first for header in others):
            return [self._stack(run, device)]
        return self._singles(run, device)

    def read(
        self, run: slice, device: torch.device, shard_range: ShardRange | None = None
    ) -> Weight:
        if len(pieces := self.alike(run, device)) == 1:
            with contextlib.suppress(CheckpointError):  # one by one, it will name the right one
                return pieces[0].read(shard_range)
        singles = (one.read(shard_range) for one in self._singles(run, device))
        return formats.stack([formats.map_tensors(one, lambda each: each[0]) for one in singles])

    def _singles(self, run: slice, device: torch.device) -> list[Matrices]:
        return [self._stack(slice(e, e + 1), device) for e in range(run.start, run.stop)]

    def _stack(self, run: slice, device: torch.device) -> Matrices:
        store, first = self._store, run.start

        def fetch(part: str, tensor_slice: TensorSlice | None) -> Tensor:
            names = [parts[part] for parts in self.matrices[run]]
            if tensor_slice is None:
                return store.read(names, device)
            return store.read_slice(names, device, tensor_slice)

        shapes = {part: shape for part, (_, shape) in self._headers[first].items()}
        module, parts = self._modules[first], self.matrices[first]
        return Matrices(store, module, parts, self._shape, shapes, fetch)

    def pass_over(self) -> None:
        for module, parts in zip(self._modules, self.matrices, strict=True):
            self._store.pass_over(module, parts)

    def bias(self) -> Tensor:
        names = (f"{module}.bias" for module in self._modules)
        biases = (self._store.as_stored(name, self._shape[:1], FLOATS, CPU) for name in names)
        return torch.stack([bias.float() for bias in biases])


def stacked_parts(store: Store, name: str) -> Parts:
    """A stack is a parameter and not a module, so writers join its parts' names on in many ways."""
    parts = {"weight": name} if name in store else {}
    for part in (*layouts.ALL_PARTS, "bias"):
        short = part.removeprefix("weight_") if part != "weight_scale" else part
        spellings = f"{name}.{part}", f"{name}_{part}", f"{name}_{short}"
        if found := next((each for each in spellings if each in store), None):
            parts.setdefault(part, found)
    return parts


class Stacked:
    """Each tensor has the experts along its first axis."""

    def __init__(self, store: Store, name: str, count: int, shape: Shape, *, halves: bool) -> None:
        """With `halves`, the rows are those of a gate and then those of an up."""
        self._store, self._name, self._count, self._shape = store, name, count, shape
        self._halves = halves
        self._parts = dict(stacked_parts(store, name))
        self._bias = self._parts.pop("bias", f"{name}_bias")
        self.matrices: Sequence[Parts] = [self._parts]
        self.transposed = False  # stored [E, in, out]

    def looks_transposed(self) -> bool | None:
        """None if the shape does not tell."""
        if not self._holds_values():
            return None
        stored = self._store[self._parts["weight"]].shape[1:]
        as_given, turned = stored == self._shape, stored[::-1] == self._shape
        return None if as_given == turned else turned

    def _holds_values(self) -> bool:
        """Whether there is one element for each value. Packed codes are never transposed."""
        weight = self._parts.get("weight")
        return weight is not None and self._store[weight].dtype in (*layouts.FLOAT_TYPES, "F8_E4M3")

    def kind(self, expert: int) -> Hashable:
        return None

    def alike(self, run: slice, device: torch.device) -> list[Matrices]:
        def fetch(part: str, tensor_slice: TensorSlice | None) -> Tensor:
            return self._fetch(part, run, device, tensor_slice)

        shapes = {part: self._shape_of_one(part) for part in self._parts}
        return [Matrices(self._store, self._name, self._parts, self._shape, shapes, fetch)]

    def read(
        self, run: slice, device: torch.device, shard_range: ShardRange | None = None
    ) -> Weight:
        return self.alike(run, device)[0].read(shard_range)

    def pass_over(self) -> None:
        self._store.pass_over(self._name, self._parts)

    def _is_turned(self, part: str) -> bool:
        is_matrix = len(self._store[self._parts[part]].shape) == 3
        return self.transposed and self._holds_values() and is_matrix

    def _is_pair(self, part: str) -> bool:
        """One scale for the gate and one for the up."""
        return self._halves and part in _SCALES and self._store[self._parts[part]].shape[1:] == (2,)

    def _shape_of_one(self, part: str) -> tuple[int, ...]:
        """As `_fetch` gives it."""
        stored = self._store[self._parts[part]].shape[1:]
        if self._is_pair(part):
            return self._shape[0], 1
        return stored[::-1] if self._is_turned(part) else stored

    def _fetch(
        self, part: str, run: slice, device: torch.device, tensor_slice: TensorSlice | None
    ) -> Tensor:
        store, name = self._store, self._parts[part]
        stored = store[name].shape
        if part in _SCALES and stored in ((), (1,)):  # one for all the experts
            return store.read([name], device).flatten().expand(run.stop - run.start)
        if stored[:1] != (self._count,):
            raise BadTensor(part, f"must hold {self._count} experts, but is {list(stored)}")
        if self._is_pair(part):
            scales = store.read([name], device, run)[0].repeat_interleave(self._shape[0] // 2, 1)
            return scales[..., None][(slice(None), *(tensor_slice or ()))]
        if self._halves and part in _SCALES:
            self._check_blocks(part)
        is_turned = self._is_turned(part)
        if tensor_slice is None:
            tensor = store.read([name], device, run)[0]
        else:
            as_stored = tensor_slice[::-1] if is_turned else tensor_slice
            tensor = store.read_slice([name], device, (run, *as_stored))[0]
        return _transpose(tensor) if is_turned else tensor

    def _check_blocks(self, part: str) -> None:
        rows, quantization = self._shape[0], self._store.quantization
        for height, _ in quantization.blocks if quantization else ():
            apart, together = 2 * -(-rows // (2 * height)), -(-rows // height)
            if rows // 2 % height and self._shape_of_one(part)[:1] == (apart,) == (together,):
                raise BadTensor(
                    part,
                    f"does not show whether a block of {height} rows spans gate and up; "
                    "use a checkpoint that stores its experts one by one",
                )

    def bias(self) -> Tensor:
        return self._store.as_stored(self._bias, (self._count, self._shape[0]), FLOATS, CPU)


def _transpose(stack: Tensor) -> Tensor:
    """Matrix by matrix and as integers, which is when PyTorch copies in tiles."""
    raw = stack.view({1: torch.uint8, 2: torch.int16}.get(stack.element_size(), stack.dtype))
    turned = raw.new_empty(raw.mT.shape)
    for target, source in zip(turned, raw, strict=True):
        target.copy_(source.T)
    return turned.view(stack.dtype)
