"""The modules at which the ranks' parts of a model meet."""

from collections.abc import Sequence

from torch import Tensor, nn

from moefuse.distributed import group


class Summed(nn.Module):
    """A layer of which each rank takes some inputs."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part

    def forward(self, x: Tensor) -> Tensor:
        return group.add_up(self.part(x))


class Joined(nn.Module):
    """A layer of which each rank gives some outputs, `widths` of them."""

    def __init__(self, part: nn.Module, in_features: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.part, self._widths = part, tuple(widths)
        self.in_features, self.out_features = in_features, sum(widths)

    def forward(self, x: Tensor) -> Tensor:
        return group.side_by_side(self.part(x), self._widths)


class Narrowed(nn.Module):
    """A module that every rank runs whole, to keep some of its outputs."""

    def __init__(self, whole: nn.Module, outputs: slice) -> None:
        super().__init__()
        self.whole, self._outputs = whole, outputs

    def forward(self, x: Tensor) -> Tensor:
        return self.whole(x)[..., self._outputs].contiguous()
