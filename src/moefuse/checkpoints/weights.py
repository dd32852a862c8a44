"""A checkpoint's tensors under a model's names: whole matrices, runs of experts, and leftovers."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints import layouts
from moefuse.checkpoints.config import Quantization
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.index import Index
from moefuse.checkpoints.layouts import Shape, awq, plain
from moefuse.formats import Weight

ExpertReader = Callable[[slice], tuple[Weight, Weight, Weight]]

_CPU = torch.device("cpu")
_PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_ACTIVATION_SCALES = r"\.((in|out)put_(scale|zero_point)|[kv]_(scale|zero_point))$"


class Weights:
    """Remembers what was read, so that a tensor nobody asked for does not pass unnoticed."""

    def __init__(
        self, index: Index, quantization: Quantization | None, rename: Callable[[str], str]
    ) -> None:
        self._index, self._quantization = index, quantization
        self._stored_names: dict[str, str] = {}
        for stored in index:
            module, _, part = stored.rpartition(".")
            if part in layouts.QUANTIZED_PARTS:  # renaming rules know only the float weight
                name = f"{rename(f'{module}.weight').removesuffix('.weight')}.{part}"
            else:
                name = rename(stored)
            if (other := self._stored_names.setdefault(name, stored)) != stored:
                raise CheckpointError(f"{other} and {stored} are two names for one weight")
        self._unread = set(self._stored_names)

    def has_matrix(self, module: str) -> bool:
        return any(f"{module}.{part}" in self._stored_names for part in layouts.CODE_PARTS)

    def tensor(
        self, name: str, shape: Sequence[int], device: torch.device, run: slice | None = None
    ) -> Tensor:
        """A float tensor that is stored as it is, or a run along its first axis."""
        if name not in self._stored_names:
            module = name.removesuffix(".weight")
            if self.has_matrix(module):
                raise CheckpointError(f"{module} is quantized, which is not supported for its kind")
            raise CheckpointError(f"{name} is missing from the checkpoint")
        module, _, part = self._stored_names[name].rpartition(".")
        with _blame(module):
            layouts.check_shape(part, self._index[self._stored_names[name]].shape, shape)
            return plain.checked(part, self._read([name], device, run)[0])

    def matrix(self, module: str, shape: Shape, device: torch.device) -> Weight:
        """The weight [out, in] of a linear layer. Packed bytes go to `device` before unpacking."""
        stack = self._matrices([module], shape, device, self._zeros_are_needless([module]))
        return formats.map_tensors(stack, lambda tensor: tensor[0])

    def experts(
        self, prefix: str, count: int, up_shape: Shape, device: torch.device
    ) -> ExpertReader:
        """A function from a run of experts to their gate, up and down."""
        width, hidden = up_shape
        if f"{prefix}.gate_up_proj" in self._stored_names:

            def read_stacked(run: slice) -> tuple[Weight, Weight, Weight]:
                sizes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
                gate_up, down = (
                    self.tensor(f"{prefix}.{name}", (count, *shape), device, run)
                    for name, shape in sizes.items()
                )
                return gate_up[:, :width], gate_up[:, width:], down

            return read_stacked

        names = max(
            _PROJECTION_NAMES,
            key=lambda names: sum(self.has_matrix(f"{prefix}.0.{name}") for name in names),
        )
        gates, ups, downs = ([f"{prefix}.{e}.{name}" for e in range(count)] for name in names)
        read_first = self._alike(gates + ups, up_shape, device)
        read_down = self._alike(downs, (hidden, width), device)
        return lambda run: (read_first(gates[run]), read_first(ups[run]), read_down(downs[run]))

    def check_all_read(self, ignored_patterns: Iterable[str]) -> None:
        patterns = list(ignored_patterns)
        if self._quantization is not None and self._quantization.quantizes_activations:
            patterns.append(_ACTIVATION_SCALES)
        unused = [
            self._stored_names[name]
            for name in sorted(self._unread)
            if not any(re.search(pattern, name) for pattern in patterns)
            # auto-gptq gives every linear layer a bias, whether the model has one or not.
            and not (name.endswith(".bias") and self._is_idle_bias(name))
        ]
        if unused:
            others = f" (nor for {len(unused) - 1} more)" if len(unused) > 1 else ""
            raise CheckpointError(
                f"the model has no use for {unused[0]}{others}; "
                "config.json and the weights do not belong together"
            )

    def _is_idle_bias(self, name: str) -> bool:
        is_linear = self.has_matrix(name.removesuffix(".bias"))
        return is_linear and not self._read([name], _CPU).float().any()

    def _read(self, names: list[str], device: torch.device, run: slice | None = None) -> Tensor:
        self._unread.difference_update(names)
        return self._index.read([self._stored_names[name] for name in names], device, run)

    def _parts(self, module: str) -> dict[str, object]:
        """The type and shape of each tensor that a linear layer has."""
        stored = {part: self._stored_names.get(f"{module}.{part}") for part in layouts.ALL_PARTS}
        return {part: self._index[name][:2] for part, name in stored.items() if name}

    def _stored_module(self, module: str) -> str:
        stored = (self._stored_names.get(f"{module}.{part}") for part in layouts.ALL_PARTS)
        return next((name.rpartition(".")[0] for name in stored if name), module)

    def _matrices(
        self, modules: list[str], shape: Shape, device: torch.device, drop_zeros: bool
    ) -> Weight:
        """The stack of modules that are stored alike. An error blames the first."""
        present = self._parts(modules[0])
        with _blame(self._stored_module(modules[0])):
            layout = layouts.choose(present, self._quantization)
            tensors = {
                part: self._read([f"{module}.{part}" for module in modules], device)
                for part in layout.parts
                if part in present
            }
            weight = layout.read(tensors, shape)
        if drop_zeros and not isinstance(weight, Tensor):
            return formats.assemble(formats.format_of(weight), weight.codes, weight.scales, None)
        return weight

    def _zeros_are_needless(self, modules: list[str]) -> bool:
        """AWQ has no symmetric form, so symmetric weights come with zero points of 8."""
        quantization = self._quantization
        if quantization is None or quantization.layout != "awq" or not quantization.symmetric:
            return False
        names = (self._stored_names.get(f"{module}.qzeros") for module in modules)
        return all(name and awq.zeros_are_middle(self._index.read([name], _CPU)) for name in names)

    def _alike(
        self, modules: list[str], shape: Shape, device: torch.device
    ) -> Callable[[list[str]], Weight]:
        """Reads and stacks some of `modules`, which one kernel launch will have to serve."""
        drop_zeros = self._zeros_are_needless(modules)
        first_with: dict[formats.Format, str] = {}

        def read_together(some: list[str]) -> Weight:
            weight = self._matrices(some, shape, device, drop_zeros)
            first_with.setdefault(formats.format_of(weight), some[0])
            if len(first_with) > 1:
                mixed = (
                    f"{self._stored_module(m)} is {format}" for format, m in first_with.items()
                )
                raise CheckpointError(
                    f"{', but '.join(mixed)}; mixed formats among a layer's experts are not "
                    "supported yet"
                )
            return weight

        def read(some: list[str]) -> Weight:
            first = self._parts(some[0])
            if all(self._parts(module) == first for module in some[1:]):
                with contextlib.suppress(CheckpointError):  # one by one, it will name the right one
                    return read_together(some)
            singles = [read_together([module]) for module in some]
            return formats.stack(
                [formats.map_tensors(one, lambda each: each[0]) for one in singles]
            )

        return read


@contextlib.contextmanager
def _blame(module: str) -> Iterator[None]:
    """A reader knows its tensors only by their last names."""
    try:
        yield
    except layouts.BadTensor as error:
        raise CheckpointError(f"{module}.{error}") from None
