import pytest
import torch

import moefuse
from tests.support.cases import (
    INT4,
    INT8_ACTIVATION_KINDS,
    KINDS,
    random_weight,
    tolerance,
    worst_row_error,
)


def build(kind, shape, device, **options):
    weight, values = random_weight(kind, shape, device)
    dense = isinstance(weight, torch.Tensor)
    pack = moefuse.Linear.from_dense if dense else moefuse.Linear.from_quantized
    return pack(weight, **options), values


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_format(target, kind):
    bias = torch.randn(75).to(target.device, target.dtype)
    linear, values = build(kind, (75, 328), target.device, bias=bias, activation_dtype="float")
    x = torch.randn(2, 3, 328).to(target.device, target.dtype)
    y = linear(x)
    assert (y.shape, y.dtype) == ((2, 3, 75), x.dtype)
    assert worst_row_error(y, x.double() @ values.T + bias) < tolerance(x.dtype)


@pytest.mark.parametrize("shape", [(1, 1024), (40, 1024), (200, 1024), (1024,), (0, 1024)])
def test_token_counts(target, shape):
    linear, values = build(INT4, (192, 1024), target.device, activation_dtype="float")
    x = torch.randn(shape).to(target.device, target.dtype)
    y = linear(x)
    assert y.shape == (*shape[:-1], 192)
    assert not x.numel() or worst_row_error(y, x.double() @ values.T) < tolerance(x.dtype)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("kind", INT8_ACTIVATION_KINDS, ids=str)
def test_int8_activations(cpu_target, kind, tokens):
    linear, values = build(kind, (75, 328), "cpu", activation_dtype="int8")
    x = torch.randn(tokens, 328)
    error = worst_row_error(linear(x), x.double() @ values.T)
    assert tolerance(torch.float32) < error < tolerance(x.dtype, int8_activations=True)
