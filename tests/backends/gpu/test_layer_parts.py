"""The kernels around latent attention, and those of a dense MLP, against PyTorch in float64."""

import pytest
import torch
from torch.nn import functional

from moefuse.backends.decoder import Norm
from moefuse.spec import Activation
from tests.support.cases import ON_GPU, gpu_if_any, worst_row_error

attention = pytest.importorskip("moefuse.backends.gpu.attention", exc_type=ImportError)
mlp = pytest.importorskip("moefuse.backends.gpu.mlp", exc_type=ImportError)

pytestmark = gpu_if_any

TOLERANCE = 2e-3


def random(*shape):
    return torch.randn(shape, device="cuda" if ON_GPU else "cpu").half()


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_latents_are_normalized_and_rotated_in_place(is_interleaved):
    queries, latents, gain, angles = (
        random(3, 5, 40),
        random(3, 100)[:, :72],
        random(48),
        3 * random(3, 1, 12).double(),
    )
    given, plain = (
        torch.cat([queries[..., 16:], latents[:, None, 48:]], 1).double(),
        queries[..., :16].clone(),
    )
    expected_latent = functional.rms_norm(latents[:, :48].double(), [48], gain.double(), 0.1)
    table = torch.stack([angles.cos(), angles.sin()], -1).float()
    attention.prepare_latents(queries[..., 16:], latents, Norm(gain, 0.1), table, is_interleaved)
    axis = -1 if is_interleaved else -2
    pairs = given.unflatten(2, (-1, 2) if is_interleaved else (2, -1)).unbind(axis)
    turned = torch.complex(*pairs) * torch.exp(1j * angles)
    expected = torch.stack([turned.real, turned.imag], axis).flatten(2)
    assert (
        worst_row_error(torch.cat([queries[..., 16:], latents[:, None, 48:]], 1), expected)
        < TOLERANCE
    )
    assert worst_row_error(latents[:, :48], expected_latent) < TOLERANCE
    assert torch.equal(queries[..., :16], plain)


@pytest.mark.parametrize(("depth", "kept", "width"), [(24, 8, 80), (192, 0, 40)])
def test_a_product_for_each_head(depth, kept, width):
    x, matrices, out = (
        random(17, 2, depth + kept),
        random(2, width, depth).mT,
        random(17, 2, kept + width),
    )
    attention.by_head(x, matrices, out)
    expected = torch.einsum("thk,hkn->thn", x[..., :depth].double(), matrices.double())
    assert worst_row_error(out, torch.cat([x[..., depth:], expected], 2)) < TOLERANCE


def test_a_shared_expert_is_activated_gated_and_added():
    (gate, up), (routed, x), weight = (
        random(3, 2200).chunk(2, 1),
        random(2, 3, 1100),
        random(1, 1100) / 32,
    )
    shared = functional.silu(gate.double()) * up.double()
    expected = routed + shared * (x.double() @ weight.double().T).sigmoid()
    ours = mlp.add_shared(routed, mlp.activate(Activation(), gate, up), x, weight)
    assert worst_row_error(ours, expected) < TOLERANCE
