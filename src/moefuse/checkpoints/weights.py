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

    def tensor(self, name: str, shape: Sequence[int], run: slice | None = None) -> Tensor:
        """A float tensor that is stored as it is, or a run along its first axis."""
        if name not in self._stored_names:
            module = name.removesuffix(".weight")
            if self.has_matrix(module):
                raise CheckpointError(f"{module} is quantized, which is not supported for its kind")
            raise CheckpointError(f"{name} is missing from the checkpoint")
        module, _, part = self._stored_names[name].rpartition(".")
        with _blame(module):
            layouts.check_shape(part, self._index.shape(self._stored_names[name]), shape)
            return plain.checked(part, self._read(name, run))

    def matrix(self, module: str, shape: Shape, device: torch.device) -> Weight:
        """The weight [out, in] of a linear layer. Packed bytes go to `device` before unpacking."""
        return self._matrix(module, shape, device, self._zeros_are_needless([module]))

    def experts(
        self, prefix: str, count: int, up_shape: Shape, device: torch.device
    ) -> ExpertReader:
        """A function from a run of experts to their gate, up and down."""
        width, hidden = up_shape
        if f"{prefix}.gate_up_proj" in self._stored_names:

            def read_stacked(run: slice) -> tuple[Weight, Weight, Weight]:
                gate_up = self.tensor(f"{prefix}.gate_up_proj", (count, 2 * width, hidden), run)
                down = self.tensor(f"{prefix}.down_proj", (count, hidden, width), run)
                gate, up = gate_up.to(device).chunk(2, 1)
                return gate, up, down.to(device)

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
        return self.has_matrix(name.removesuffix(".bias")) and not self._read(name).float().any()

    def _read(self, name: str, run: slice | None = None) -> Tensor:
        self._unread.discard(name)
        return self._index.read(self._stored_names[name], run)

    def _stored_module(self, module: str) -> str:
        stored = (self._stored_names.get(f"{module}.{part}") for part in layouts.ALL_PARTS)
        return next((name.rpartition(".")[0] for name in stored if name), module)

    def _matrix(self, module: str, shape: Shape, device: torch.device, drop_zeros: bool) -> Weight:
        present = [part for part in layouts.ALL_PARTS if f"{module}.{part}" in self._stored_names]
        with _blame(self._stored_module(module)):
            layout = layouts.choose(present, self._quantization)
            parts = [part for part in layout.parts if part in present]
            tensors = {part: self._read(f"{module}.{part}").to(device) for part in parts}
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
        return all(name and awq.zeros_are_middle(self._index.read(name)) for name in names)

    def _alike(
        self, modules: list[str], shape: Shape, device: torch.device
    ) -> Callable[[list[str]], Weight]:
        """Reads and stacks some of `modules`, which one kernel launch will have to serve."""
        drop_zeros = self._zeros_are_needless(modules)
        first_with: dict[formats.Format, str] = {}

        def read(module: str) -> Weight:
            weight = self._matrix(module, shape, device, drop_zeros)
            first_with.setdefault(formats.format_of(weight), module)
            if len(first_with) > 1:
                mixed = (
                    f"{self._stored_module(m)} is {format}" for format, m in first_with.items()
                )
                raise CheckpointError(
                    f"{', but '.join(mixed)}; mixed formats among a layer's experts are not "
                    "supported yet"
                )
            return weight

        return lambda some: formats.stack([read(module) for module in some])


@contextlib.contextmanager
def _blame(module: str) -> Iterator[None]:
    """A reader knows its tensors only by their last names."""
    try:
        yield
    except layouts.BadTensor as error:
        raise CheckpointError(f"{module}.{error}") from None
