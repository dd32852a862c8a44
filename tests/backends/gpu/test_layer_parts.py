"""The kernels around latent attention, and those of a dense MLP, against PyTorch in float64."""

import pytest
import torch
from torch.nn import functional

from moefuse.backends.attention import PAGE, PagedLayer
from moefuse.spec import MLA, Activation
from tests.support.cases import ON_GPU, gpu_if_any, worst_row_error

attention = pytest.importorskip("moefuse.backends.gpu.attention", exc_type=ImportError)
mlp = pytest.importorskip("moefuse.backends.gpu.mlp", exc_type=ImportError)

pytestmark = gpu_if_any

TOLERANCE = 2e-3


def random(*shape):
    return torch.randn(shape, device="cuda" if ON_GPU else "cpu").half()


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


@pytest.mark.parametrize(("rank", "plain", "width"), [(80, 24, 120), (128, 192, 32)])
def test_a_context_is_expanded_into_heads(rank, plain, width):
    kind, matrices = MLA(2, 24, rank, scale=1), random(2, plain + width, rank)
    cache = PagedLayer(kind, random(1, 7 * PAGE, 24), random(1, 7 * PAGE, rank))
    pages = torch.tensor([0, 6, 1, 4, 2, 5], dtype=torch.int32, device=matrices.device)[1:]
    out = PagedLayer.allocate(kind.expanded(plain, width), len(pages), matrices)
    attention.expand(cache, pages, matrices, out)
    slots = [page * PAGE + at for page in pages.tolist() for at in range(PAGE)]
    heads = torch.einsum("tr,hcr->htc", cache.values[0, slots].double(), matrices.double())
    assert worst_row_error(torch.cat([out.keys[..., :plain], out.values], 2), heads) < TOLERANCE
    assert torch.equal(out.keys[..., plain:], cache.keys[:, slots].expand(2, -1, -1))


def test_the_activation():
    gate, up = random(3, 2200).chunk(2, 1)
    expected = functional.silu(gate.double()) * up.double()
    assert worst_row_error(mlp.activate(Activation(), gate, up), expected) < TOLERANCE
