"""No operation has a derivative. Whoever asks for one gets an error, never zeros or nothing."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("moefuse", "FRAGMENT")


def _refuse() -> NoReturn:
    raise RuntimeError(
        "moefuse is for inference only and has no gradients; detach its inputs, or run it under "
        "torch.inference_mode()"
    )


def is_transformed() -> bool:
    """Whether forward-mode AD or torch.func is at work. Neither shows in `requires_grad`."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def refuse_gradients(tensor: Tensor) -> None:
    """For a step that autograd cannot see."""
    if (tensor.requires_grad and torch.is_grad_enabled()) or _has_tangent(tensor):
        _refuse()


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Callable[[], Any], *tracked: Tensor) -> Any:
        return run()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        _refuse()


def _tensors(arguments: Iterable[Any]) -> list[Tensor]:
    lists = (each if isinstance(each, list) else [each] for each in arguments)
    return [each for items in lists for each in items if isinstance(each, Tensor)]


def guard(name: str) -> None:
    """Replaces what `custom_op` gives an operation for autograd.

    That drops tangents silently, and overlooks the tensors in a list that also holds None.
    """
    operation = getattr(torch.ops.moefuse, name).default

    @torch._disable_dynamo  # unlike the public spelling, it does not import the compiler at once
    def kernel(*arguments: Any) -> Any:
        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operation(*arguments)

        tensors = _tensors(arguments)
        tracked = [each for each in tensors if each.requires_grad and torch.is_grad_enabled()]
        if any(map(_has_tangent, tensors)) or (tracked and is_transformed()):
            _refuse()
        return _WithoutBackward.apply(run, *tracked) if tracked else run()

    for key in "AutogradCPU", "AutogradCUDA":
        _LIBRARY.impl(name, kernel, key)
