"""Each backend is right at the largest sizes that the docs state, and larger ones are refused."""

import pytest
import torch

import moefuse
from moefuse import Routing
from tests.faults.support import expected_top_k, large, random_call
from tests.support.cases import (
    ACT_ORDER,
    INT4,
    Layer,
    expected_route,
    random_weight,
    tolerance,
    worst_row_error,
)

LARGEST_SIDE = 1_048_576


def test_all_of_1024_experts_for_each_token(compiled_target):
    target = compiled_target
    size = 256 if target.device == "cuda" else 32
    layer = Layer(INT4, (1024, size, size), target.device, activation_dtype="float")
    x, logits = random_call(layer, 2, target.dtype)
    y = moefuse.FusedMoE(Routing(1024), layer.experts)(x, logits)
    assert worst_row_error(y, expected_top_k(layer, x, logits, 1024)) < tolerance(x.dtype)


def test_1024_groups(compiled_target):
    rule = {"groups": 1024, "top_groups": 9, "scoring": "softmax", "group_score": "max"}
    logits = torch.randn(3, 1024, device=compiled_target.device)
    _, ids = moefuse.grouped_topk(logits, 4, renormalize=True, **rule)
    assert ids.tolist() == expected_route(logits, Routing(4, **rule))[1].tolist()


def check_largest_matrices(target):
    """Sums of a million float32 terms get a tenth of a 16-bit type's allowance."""
    limit = max(tolerance(target.dtype), 1e-3)
    for kind, sizes in (ACT_ORDER, (2, 65_536, 256)), (INT4, (1, 128, LARGEST_SIDE)):
        layer = Layer(kind, sizes, target.device, activation_dtype="float")
        for tokens in 1, 20:
            call = layer.inputs(tokens, layer.count, target.dtype)
            y = moefuse.fused_experts(call[0], layer.experts, *call[1:])
            assert worst_row_error(y, layer.expected(*call)) < limit, (sizes, tokens)
        del layer
    for shape in (LARGEST_SIDE, 128), (64, LARGEST_SIDE):
        weight, values = random_weight(INT4, shape, target.device)
        linear = moefuse.Linear.from_quantized(weight, activation_dtype="float")
        for tokens in 1, 20:
            x = torch.randn(tokens, shape[1], device=target.device, dtype=target.dtype)
            assert worst_row_error(linear(x), x.double() @ values.T) < limit, (shape, tokens)


def test_the_largest_matrices_on_a_gpu(roomy_gpu):
    check_largest_matrices(roomy_gpu)


@large
def test_the_largest_matrices_on_a_cpu(cpu_target):
    check_largest_matrices(cpu_target)


def vast(*shape, dtype=torch.bfloat16):
    """It takes no memory, and a copy of it would take more than any machine has."""
    return torch.zeros((), dtype=dtype).expand(shape)


def pack_experts(count, hidden, width):
    up, down = vast(count, width, hidden), vast(count, hidden, width)
    return moefuse.Experts.from_dense(up, up, down, quantize="int4")


def run_experts(tokens, top_k):
    choices = vast(tokens, top_k), vast(tokens, top_k, dtype=torch.int32)
    return moefuse.fused_experts(vast(tokens, 1024), pack_experts(1, 1024, 32), *choices)


BEYOND = {
    "experts": (lambda: pack_experts(1025, 65_536, LARGEST_SIDE), "1 to 1024 experts"),
    "hidden": (lambda: pack_experts(1024, 65_537, LARGEST_SIDE), "65537 columns.* 65536"),
    "width": (lambda: pack_experts(1024, 65_536, LARGEST_SIDE + 1), "1048577 rows.* 1048576"),
    "linear-rows": (
        lambda: moefuse.Linear.from_dense(vast(LARGEST_SIDE + 1, LARGEST_SIDE), quantize="int4"),
        "1048577 rows.* 1048576",
    ),
    "linear-columns": (
        lambda: moefuse.Linear.from_dense(vast(LARGEST_SIDE, LARGEST_SIDE + 1)),
        "1048577 columns.* 1048576",
    ),
    "top-k": (lambda: run_experts(2**30, 1025), "1025 experts for each token.* 1024"),
    "tokens": (lambda: run_experts(2**30 + 1, 1024), "1073741825 tokens.* 1073741824"),
    "routed-tokens": (lambda: moefuse.fused_topk(vast(2**30 + 1, 1024), 2), "1073741825 tokens"),
}


@pytest.mark.parametrize(("call", "message"), BEYOND.values(), ids=BEYOND)
def test_a_larger_size_is_refused_before_anything_is_allocated(cpu_kernels, call, message):
    with pytest.raises(ValueError, match=message):
        call()
