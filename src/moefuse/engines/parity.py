"""Compares a family's row with the installed transformers, whose rules are code and can change."""

import copy

import torch
from torch import Tensor, nn

from moefuse import backends
from moefuse.backends.reference import activate
from moefuse.checkpoints import CheckpointError
from moefuse.engines import internals
from moefuse.engines.families import Family
from moefuse.spec import Activation, Routing

_TOKENS = 16


def check_routing(stock: nn.Module, family: Family, routing: Routing) -> None:
    """`stock` is a router on the meta device; a copy of it gets random weights."""
    generator = torch.Generator().manual_seed(0)
    router = copy.deepcopy(stock).to_empty(device="cpu").float().requires_grad_(False)
    weight = router.get_parameter("weight")
    count, hidden = weight.shape
    weight.normal_(std=hidden**-0.5, generator=generator)
    bias = None
    if family.selection_bias:
        # Positive, because some releases mask dropped groups with 0 and not with -inf.
        bias = getattr(router, family.selection_bias).uniform_(0, 0.5, generator=generator)
    x = torch.randn(_TOKENS, hidden, generator=generator, dtype=torch.float32)

    def by_expert(weights: Tensor, ids: Tensor) -> Tensor:
        return weights.new_zeros(_TOKENS, count).scatter_(1, ids.long(), weights)

    ours = backends.named("reference").route(x @ weight.T, routing, bias)
    theirs = internals.stock_choices(router, x)
    if not torch.allclose(by_expert(*ours), by_expert(*theirs), rtol=1e-3, atol=1e-6):
        raise _mismatch(type(stock).__name__, routing)


def check_activation(stock_experts: nn.Module, activation: Activation) -> None:
    # Wide enough to reach any clamp.
    gate, up = torch.cartesian_prod(*[torch.linspace(-30, 30, 61, dtype=torch.float32)] * 2).T
    theirs = internals.stock_activation(stock_experts, torch.cat([gate, up])[None])[0]
    if not torch.allclose(activate(activation, gate, up), theirs, rtol=1e-4, atol=1e-4):
        raise _mismatch(type(stock_experts).__name__, activation)


def _mismatch(stock: str, ours: object) -> CheckpointError:
    return CheckpointError(
        f"{stock} in this release of transformers does not compute {ours}, so moefuse would give "
        "other answers than it does; try another release, and please report this"
    )
