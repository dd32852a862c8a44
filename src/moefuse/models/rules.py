"""Compares moefuse's rules with the installed transformers, whose rules are code and can change."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import backends
from moefuse.backends.reference import activate
from moefuse.checkpoints import CheckpointError
from moefuse.hf import internals
from moefuse.spec import ACTIVATIONS, Activation, Routing

_TOKENS = 16
_LIMIT_NAMES = ("limit", "swiglu_limit")
_ALPHA_NAMES = ("alpha", "swiglu_alpha")


def check_routing(stock: nn.Module, routing: Routing, bias_path: str | None) -> None:
    """`stock` is a router on the meta device; a copy of it gets random weights.

    `bias_path` leads from the block to the selection bias. A block that holds it passes it in.
    """
    generator = torch.Generator().manual_seed(0)
    router: Any = copy.deepcopy(stock).to_empty(device="cpu").float().requires_grad_(False)
    count, hidden = router.weight.shape
    for parameter in router.parameters():
        parameter.normal_(std=parameter.shape[-1] ** -0.5, generator=generator)
    x = torch.randn(_TOKENS, hidden, generator=generator, dtype=torch.float32)
    bias, arguments = None, [x]
    if bias_path is not None:
        # Positive, because some releases mask dropped groups with 0 and not with -inf.
        bias = torch.rand(count, generator=generator, dtype=torch.float32) / 2
        if on_router := bias_path.partition(".")[2]:
            getattr(router, on_router).copy_(bias)
        else:
            arguments.append(bias)

    def by_expert(weights: Tensor, ids: Tensor) -> Tensor:
        return weights.new_zeros(_TOKENS, count).scatter_(1, ids.long(), weights)

    logits = nn.functional.linear(x, router.weight, getattr(router, "bias", None))
    ours = backends.named("reference").route(logits, routing, bias)
    theirs = internals.stock_choices(router, *arguments)
    if not torch.allclose(by_expert(*ours), by_expert(*theirs), rtol=1e-3, atol=1e-6):
        raise CheckpointError(
            f"{type(stock).__name__} in this release of transformers does not compute {routing}, "
            "so moefuse would give other answers than it does; try another release, and please "
            "report this"
        )


def match_activation(stock_experts: Any) -> Activation | None:
    """The activation that gives what the stock experts' code gives, if the kernels have one."""
    # Fine enough to tell the two GELUs apart, and wide enough to reach any clamp.
    magnitudes = torch.tensor([0.3, 1, 2, 3, 6, 12, 50, 1e4], dtype=torch.float32, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([-magnitudes, magnitudes])] * 2).T
    theirs = internals.stock_activation(stock_experts, gate, up)
    for activation in _candidates(stock_experts):
        ours = activate(activation, gate, up if stock_experts.has_gate else None)
        if ((ours - theirs).abs() <= 1e-5 * (theirs.abs() + up.abs())).all():
            return activation
    return None


def _candidates(stock_experts: Any) -> Iterator[Activation]:
    def constants(names: tuple[str, ...]) -> list[float]:
        found = (getattr(stock_experts, name, None) for name in names)
        return [float(each) for each in found if isinstance(each, (int, float)) and 0 < each < 1e4]

    limits, alphas = [None, *constants(_LIMIT_NAMES)], [1.0, *constants(_ALPHA_NAMES)]
    for kind, limit, alpha in itertools.product(ACTIVATIONS, limits, alphas):
        if alpha == 1 or kind in ("silu", "gpt_oss"):
            yield Activation(kind, limit, alpha)
