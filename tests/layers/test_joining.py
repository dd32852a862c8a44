"""Linear layers that run as one product."""

import pytest
import torch

import moefuse
from moefuse.layers import join_linears, join_with_gaps
from tests.support.cases import INT4, ON_GPU, Kind, gpu_if_any, random_weight, worst_row_error

pytestmark = gpu_if_any

DEVICE = "cuda" if ON_GPU else "cpu"


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


@pytest.fixture
def gpu_layout(force_backend):
    return force_backend("triton" if DEVICE == "cuda" else "triton-interpreter")


def packed_linears(kinds_and_rows):
    made = [random_weight(kind, (rows, 256), DEVICE) for kind, rows in kinds_and_rows]
    biases = [random(len(values), dtype=torch.float16) for _, values in made]
    parts = list(map(moefuse.Linear.from_quantized, (weight for weight, _ in made), biases))
    return parts, torch.cat([values for _, values in made]), torch.cat(biases)


def test_joined_linears_share_one_copy_of_their_weights(gpu_layout):
    parts, values, bias = packed_linears([(INT4, 256), (INT4, 128), (INT4, 128)])
    joined = join_linears(parts)
    x = random(1, 256, dtype=torch.float16)
    expected = x.double() @ values.T + bias
    assert worst_row_error(joined(x), expected) < 1e-2
    assert worst_row_error(torch.cat([part(x) for part in parts], 1), expected) < 1e-2
    buffers = [
        buffer for layer in (joined, join_linears(parts), *parts) for buffer in layer.buffers()
    ]
    assert len({buffer.untyped_storage().data_ptr() for buffer in buffers}) == 1


@pytest.mark.parametrize("second", [(Kind("int4", 64), 128), (INT4, 72)], ids=["format", "padding"])
def test_unlike_linears_are_not_joined(gpu_layout, second):
    assert join_linears(packed_linears([(INT4, 128), second, (INT4, 128)])[0]) is None


def test_padding_may_lie_between_the_parts(gpu_layout):
    parts, values, bias = packed_linears([(INT4, 128), (INT4, 24), (INT4, 24)])
    joined, spans = join_with_gaps(parts)
    x = random(2, 256, dtype=torch.float16)
    ours = torch.cat([joined(x)[:, span] for span in spans], 1)
    assert worst_row_error(ours, x.double() @ values.T + bias) < 1e-2


@torch.no_grad()
def test_plain_linears_are_joined():
    parts, x = [torch.nn.Linear(16, rows) for rows in (8, 3)], torch.randn(2, 16)
    expected = torch.cat([part(x) for part in parts], 1)
    joined = join_linears(parts)
    torch.testing.assert_close(joined(x), expected)
    assert parts[1].weight.data_ptr() == joined.weight[8].data_ptr()
