"""Layers whose answers can be worked out by hand, and other things that these tests share."""

import contextlib
import ctypes
import os

import pytest
import torch

import moefuse

SIZE = 128
large = pytest.mark.skipif(
    not os.environ.get("MOEFUSE_TEST_LARGE"), reason="takes 10 GB; set MOEFUSE_TEST_LARGE=1"
)


def token_counts(target):
    """On a GPU, one for each way through the kernels."""
    if target.name == "triton-interpreter":
        return [3]
    return [3, 40, 700] if target.device == "cuda" else [3, 150]


def one_in_each_row(values):
    """Exactly these values as int4, given that bfloat16 holds them and no row has two."""
    scales = values.sum(-1, keepdim=True).bfloat16()
    zeros = torch.full_like(scales, 5, dtype=torch.uint8)
    return moefuse.QuantizedWeight(zeros + (values != 0), scales, zeros=zeros)


def constant_projections(outputs, device):
    """Gate, up and down of experts that answer `unit_input` with the rows of `outputs`."""
    gate, up, down = torch.zeros(3, len(outputs), SIZE, SIZE, device=device)
    gate[:, 0, 0], up[:, 0, 0] = 32, 1 / 32  # SiLU leaves 32 as it is
    down[:, : outputs.shape[1], 0] = outputs
    return gate, up, down


def constant_experts(outputs, device):
    projections = map(one_in_each_row, constant_projections(outputs, device))
    return moefuse.Experts.from_quantized(*projections)


def unit_input(tokens, target):
    return torch.eye(1, SIZE, dtype=target.dtype, device=target.device).repeat(tokens, 1)


def random_call(layer, tokens, dtype):
    """x and the router's logits."""
    x = torch.randn(tokens, layer.hidden, device=layer.device, dtype=dtype)
    return x, torch.randn(tokens, layer.count, device=layer.device)


def expected_top_k(layer, x, logits, top_k):
    best = logits.double().topk(top_k)
    return layer.expected(x, best.values.softmax(-1), best.indices)


@contextlib.contextmanager
def poisoned_memory():
    """New tensors hold NaN or the largest integer. With glibc, so does the C++ core's scratch."""
    tune_malloc = getattr(ctypes.CDLL(None), "mallopt", lambda option, value: None)
    perturb = -6  # M_PERTURB: new bytes are the complement of the value's lowest
    tune_malloc(perturb, 0x100)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        tune_malloc(perturb, 0)
