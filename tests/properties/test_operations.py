"""`torch.library.opcheck` on each registered operation, with the arguments that it really gets."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moefuse
from tests.support.cases import ACT_ORDER, INT4, Layer, random_weight

OPERATIONS = ["route", "experts", "moe", "linear"]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls[function] = args, kwargs or {}
        return function(*args, **(kwargs or {}))


def check(name, target, kind, tokens):
    layer = Layer(kind, (8, 384, 320), target.device)
    linear = moefuse.Linear.from_quantized(random_weight(kind, (64, 384), target.device)[0])
    moe = moefuse.FusedMoE(moefuse.Routing(2), layer.experts)
    x, weights, ids = layer.inputs(tokens, 2, target.dtype)
    x = x.T.contiguous().T  # the result's strides must not follow the input's unannounced
    logits = torch.randn(tokens, 8, device=target.device)
    calls = {
        "route": lambda: moefuse.fused_topk(logits, 2),
        "experts": lambda: moefuse.fused_experts(x, layer.experts, weights, ids),
        "moe": lambda: moe(x, logits),
        "linear": lambda: linear(x),
    }
    with Recorder() as recorder:
        calls[name]()
    operation = getattr(torch.ops.moefuse, name).default
    assert set(torch.library.opcheck(operation, *recorder.calls[operation]).values()) == {"SUCCESS"}


def test_no_operation_is_left_out():
    moefuse.FusedMoE  # noqa: B018  (importing it registers them)
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    assert {name for space, _, name in names if space == "moefuse"} == set(OPERATIONS)


@pytest.mark.parametrize(("kind", "tokens"), [(INT4, 0), (ACT_ORDER, 3)], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_opcheck(force_backend, name, kind, tokens):
    check(name, force_backend("portable"), kind, tokens)


@pytest.mark.parametrize("name", OPERATIONS)
def test_opcheck_on_a_gpu(gpu_target, name):
    check(name, gpu_target, INT4, 3)
