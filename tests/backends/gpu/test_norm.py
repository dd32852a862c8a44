"""The GPU's RMS norm against plain PyTorch in float64."""

import pytest
import torch

from moefuse.backends.decoder import Norm
from tests.support.cases import ON_GPU, gpu_if_any, worst_row_error

norm = pytest.importorskip("moefuse.backends.gpu.norm", exc_type=ImportError)

pytestmark = gpu_if_any

DEVICE = "cuda" if ON_GPU else "cpu"
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=["float16", "bfloat16"])


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def normalize(x, gain, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * gain.double()


@each_dtype
@pytest.mark.parametrize(("hidden", "experts"), [(4096, 8), (200, 3), (7168, None)])
def test_norm_adds_normalizes_and_routes(dtype, hidden, experts):
    (residual, update), gain = random(2, 3, hidden, dtype=dtype), random(1, hidden, dtype=dtype)
    router = experts and norm.Router(*(random(experts, *n, dtype=dtype) for n in ([hidden], [])))
    scale = random(1, dtype=dtype)
    given = norm.Update(norm.Term(update), multiplier=0.3, scale=scale)
    total, (normal,), logits = norm.add_and_normalize(
        residual, given, [Norm(gain[0], 0.5, 1)], router
    )
    expected_total = (residual.double() + 0.3 * update.double()) * scale
    expected = normalize(expected_total, gain.double() + 1, 0.5)
    assert worst_row_error(total, expected_total) < TOLERANCES[dtype]
    assert worst_row_error(normal, expected) < TOLERANCES[dtype]
    if experts:
        assert worst_row_error(logits, expected @ router[0].double().T + router[1]) < 1e-5


def test_two_terms_are_normalized_gated_and_summed():
    (stream, routed, shared, x), gains = (
        random(4, 3, 1100, dtype=torch.half),
        random(5, 1100, dtype=torch.half),
    )
    gate, weight = random(1, 1100, dtype=torch.half) / 32, random(3, 1100, dtype=torch.half)
    norms = [Norm(gain, 0.1 * (1 + index)) for index, gain in enumerate(gains)]
    update = norm.Update(
        norm.Term(routed, norms[0]), norm.Term(shared, norms[1], (x, gate)), norms[2]
    )
    total, normals, logits = norm.add_and_normalize(
        stream, update, norms[3:], norm.Router(weight, scale=3)
    )

    def normal(index, values):
        return normalize(values.double(), *norms[index][:2])

    gated = normal(1, shared) * (x.double() @ gate.double().T).sigmoid()
    expected = stream + normal(2, normal(0, routed) + gated)
    for ours, right in zip(
        [total, *normals], [expected, normal(3, expected), normal(4, expected)], strict=True
    ):
        assert worst_row_error(ours, right) < TOLERANCES[torch.half]
    assert worst_row_error(logits, 3 * normal(4, expected) @ weight.double().T) < 1e-5


def test_norm_squares_large_float16_values_without_overflow():
    update, gain = 5000 * random(1, 256, dtype=torch.float16), random(256, dtype=torch.float16)
    normal = norm.normalize(update, Norm(gain, 1e-6))
    assert worst_row_error(normal, normalize(update.double(), gain, 1e-6)) < 2e-3


@pytest.mark.parametrize("has_gain", [False, True])
def test_norm_alone_takes_any_strides(has_gain):
    x = random(2, 5, 3, 96, dtype=torch.float16).transpose(1, 2)[..., :48]
    gain = random(48, dtype=torch.float32) if has_gain else None
    expected = normalize(x.double(), gain if has_gain else torch.ones(()), 0.1)
    assert worst_row_error(norm.normalize(x, Norm(gain, 0.1)), expected) < 2e-3
