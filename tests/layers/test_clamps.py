"""Clamps and activations in every format, at values that small random inputs never reach."""

import math

import pytest
import torch

import moefuse
from moefuse import Activation
from tests.support.cases import FP8, INT4, KINDS, MXFP4, tolerance

SIZE = 256
# The activation, the gate's value, the sign of up against it, and the answer worked out by hand.
RULES = [
    (Activation("silu", limit=10), 20, -1, -99.99546),  # 10 * sigmoid(10) * -10; unclamped, -400
    (Activation("gpt_oss", limit=7, alpha=1.702), 20, -1, -41.99972),  # 7 * sigmoid(11.9) * -6
    (Activation("silu", limit=3), -4, -1, -0.215835),  # the gate has no lower clamp
    (Activation("gelu_tanh"), 1, 1, 0.841192),  # SiLU would give 0.7311
]


def identity(kind, sign, device):
    """One expert's matrix with `sign` on its diagonal, which every format holds exactly."""
    values = sign * torch.eye(SIZE, device=device)[None]
    if "float" in kind.element:
        return values.to(getattr(torch, kind.element))
    ones = torch.ones(1, SIZE, math.ceil(SIZE / (kind.group_size or SIZE)), device=device)
    scales = (ones * 127 if kind.scale_type == torch.uint8 else ones).to(kind.scale_type)
    options = {"element": kind.element, "group_size": kind.group_size}
    if kind.element == "fp8":
        codes = values.to(torch.float8_e4m3fn)
    elif kind.element == "fp4":
        codes = (2 * values.abs() + 8 * (values < 0)).to(torch.uint8)
        if kind.scale_type == torch.float8_e4m3fn:
            options["global_scale"] = torch.ones(1, device=device)
    else:
        zero = 5 if kind.zeros else {"int4": 8, "int8": 128}[kind.element]
        codes = (values + zero).to(torch.uint8)
        options["zeros"] = (ones * zero).to(torch.uint8) if kind.zeros else None
    if kind.shuffled:
        options["g_idx"] = torch.arange(SIZE, device=device) % ones.shape[-1]
    return moefuse.QuantizedWeight(codes, scales, **options)


def check_rules(target, kind, up_kind):
    device = target.device
    build = (
        moefuse.Experts.from_dense if "float" in kind.element else moefuse.Experts.from_quantized
    )
    gate = down = identity(kind, 1, device)
    rules, token_counts = RULES, [1, 200]  # few and many tokens take different kernels
    if target.name == "triton-interpreter":
        if kind not in (INT4, MXFP4):
            pytest.skip("the interpreter is slow, and these kernels run every format on a GPU")
        rules, token_counts = RULES[1:2], [1]
    for activation, value, sign, answer in rules:
        up = identity(up_kind, sign, device)
        experts = build(gate, up, down, activation=activation)
        for tokens in token_counts:
            x = torch.full((tokens, SIZE), value, dtype=target.dtype, device=device)
            weights = torch.ones(tokens, 1, device=device)
            y = moefuse.fused_experts(x, experts, weights, torch.zeros_like(weights).int())
            # Equal values round to int8 without loss, so those activations need no allowance.
            assert (y.double() / answer - 1).abs().max() < tolerance(target.dtype), activation


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_clamps_and_activations_hold_in_every_format(target, kind):
    check_rules(target, kind, kind)


@pytest.mark.parametrize(("kind", "up_kind"), [(INT4, FP8), (MXFP4, INT4)], ids=str)
def test_clamps_hold_where_gate_and_up_run_apart(target, kind, up_kind):
    check_rules(target, kind, up_kind)


def test_an_unknown_activation_raises():
    with pytest.raises(ValueError, match="'mish'"):
        moefuse.Experts.from_dense(*[torch.zeros(1, 8, 8)] * 3, activation="mish")
