"""Zero points and global scales with known answers, from a file all the way through a kernel."""

import pytest
import torch

import moefuse
from moefuse.checkpoints.experts import ExpertsShape
from tests.support import stored_formats as stored
from tests.support.cases import tolerance
from tests.support.layout_cases import FLOAT4, V2, constant

SYMMETRIC = stored.GPTQ | {"sym": True}
# What is stored, its config, and the weight that it means in each of four groups.
ZERO_POINTS = {
    "awq-zero-of-0": (constant(3, [0] * 4, [0.5] * 4, stored.awq_words), stored.AWQ, [1.5] * 4),
    "symmetric-with-7s": (constant(11, [7] * 4, [1.0] * 4), SYMMETRIC, [3] * 4),
    "symmetric-with-8s": (constant(11, [8] * 4, [1.0] * 4), SYMMETRIC, [3] * 4),
    "one-for-each-group": (
        constant(7, [0, 5, 10, 15], [1.0] * 4),
        stored.GPTQ | V2,
        [7, 2, -3, -8],
    ),
}


@pytest.mark.parametrize(("parts", "scheme", "meant"), ZERO_POINTS.values(), ids=ZERO_POINTS)
def test_zero_points_survive_packing(target, tmp_path, parts, scheme, meant):
    weights = stored.open_weights(tmp_path, stored.named("m", parts), scheme)
    x = torch.eye(128, dtype=target.dtype, device=target.device)[::32]
    y = moefuse.Linear.from_quantized(weights.matrix("m", (8, 128), x.device))(x)
    assert y.T.tolist() == [pytest.approx(meant, rel=1e-6)] * 8


@pytest.mark.parametrize("divides", [False, True], ids=["modelopt", "compressed-tensors"])
def test_each_projection_has_its_own_global_scale(target, tmp_path, divides):
    tensors = {}
    for name, factor in {"gate": 0.001, "up": 0.01, "down": 1 / 448}.items():
        ones = torch.full((64, 32), 0x22, dtype=torch.uint8)
        parts = {"weight": ones, "weight_scale_2": torch.tensor(factor)}
        if divides:
            parts = {"weight_packed": ones, "weight_global_scale": torch.tensor([1 / factor])}
        parts["weight_scale"] = torch.ones(64, 4).to(torch.float8_e4m3fn)
        tensors |= stored.named(f"experts.0.{name}_proj", parts)
    scheme = stored.compressed(FLOAT4) if divides else stored.MODELOPT
    x = torch.full((1, 64), 16, dtype=target.dtype, device=target.device)
    weights = stored.open_weights(tmp_path, tensors, scheme)
    projections = weights.experts("experts", ExpertsShape(1, 64, 64), x.device).read(slice(0, 1))
    choice = torch.ones(1, 1, device=x.device), torch.zeros(1, 1, dtype=torch.int32).to(x.device)
    y = moefuse.fused_experts(x, moefuse.Experts.from_quantized(*projections), *choice)
    # silu(1.024) * 10.24 * 64 / 448. With the gate's scale for up, it would be a tenth of that.
    assert (y.double() / 1.102131 - 1).abs().max() < tolerance(x.dtype)
