"""Answers in float64 for 8-bit activations in groups of 128. No code is shared with moefuse."""

import torch
from torch.nn import functional

from tests.support.cases import FP8, INT4, MXFP4, Kind, activate, worst_row_error

FP8_BLOCKS = Kind("fp8", 128, scale_type=torch.float32, blocks=True)
FP8_ROWS = Kind("fp8", None, scale_type=torch.bfloat16)
INT8_ROWS = Kind("int8", None, scale_type=torch.float32)
# Kinds of weights, with the activations' element: one for each way to multiply, and then the rest.
MAIN_PAIRS = [
    (FP8_BLOCKS, "fp8"),
    (INT8_ROWS, "int8"),
    (INT4, "fp8"),
    (INT4, "int8"),
    (MXFP4, "fp8"),
]
PAIRS = [
    *MAIN_PAIRS,
    (FP8_ROWS, "fp8"),
    (FP8, "fp8"),
    (Kind("int8", 256, zeros=True), "int8"),
    (Kind("int4", None), "int8"),
    (Kind("int4", 32, scale_type=torch.float32), "fp8"),
    (Kind("int4", 64, zeros=True), "int8"),
]
TOLERANCE = 1e-2
# FP8 tensor cores keep about 14 bits of a sum, so a hidden value this near a tie may go either way.
_NEAR_A_TIE = 2e-3
_ROUNDS = 4


def rounded(rows, element, nudge=0.0):
    """Each run of 128 values on the element's steps, with the largest of them on the last."""
    runs = functional.pad(rows, (0, -rows.shape[1] % 128)).unflatten(1, (-1, 128)).float()
    largest = runs.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    last = torch.full_like(largest, 448 if element == "fp8" else 127)
    scaled = (runs * (last / largest)).double() * (1 + nudge)  # float32 decides the ties
    step = torch.ones_like(scaled)
    if element == "fp8":  # 8 steps in each octave, from 2^-6 up
        step = torch.exp2((scaled.frexp().exponent.clamp(min=-5) - 4).double())
    return ((scaled / step).round() * step * largest / last).flatten(1)[:, : rows.shape[1]]


def _in_groups(rows, weight, expert, element, nudge=0.0):
    """The runs follow the weight's groups, which act-order shuffles."""
    if weight.g_idx is None:
        return rounded(rows, element, nudge)
    order = weight.g_idx[expert].flatten().argsort(stable=True)
    return rounded(rows[:, order], element, nudge)[:, order.argsort()]


def _project(layer, name, expert, rows, element):
    weight = layer.stored[("gate", "up", "down").index(name)]
    y = _in_groups(rows, weight, expert, element) @ getattr(layer, name)[expert].T
    return y + layer.biases[f"{name}_bias"][expert] if layer.biases else y


def rounding_error(layer, y, x, weights, ids, element):
    """The worst token's distance from the answer. Near ties go the way that `y` took them: one
    step of a large hidden value is several percent of a narrow expert's result."""
    x, expected, visits = x.double(), torch.zeros_like(x, dtype=torch.float64), []
    for expert in range(layer.count):
        used = (ids == expert).any(1)
        share = torch.where(ids == expert, weights.double(), 0).sum(1, keepdim=True)[used]
        up = _project(layer, "up", expert, x[used], element)
        gate = None if layer.gate is None else _project(layer, "gate", expert, x[used], element)
        hidden = activate(layer.activation, *((up, None) if gate is None else (gate, up)))
        expected[used] += share * _project(layer, "down", expert, hidden, element)
        below, at, above = (
            _in_groups(hidden, layer.stored[2], expert, element, nudge)
            for nudge in (-_NEAR_A_TIE, 0, _NEAR_A_TIE)
        )
        visits.append((used, layer.down[expert], share * (below + above - 2 * at)))
    # One value at a time, and free to go back. Zero points make down's columns much alike, so
    # distances are measured where its columns are about orthogonal.
    spread = sum(down @ down.T for _, down, _ in visits)
    metric = (spread + spread.diagonal().mean() * torch.eye(len(spread)).to(x) / 4).inverse()
    for used, down, other_way in visits * _ROUNDS:
        dual = metric @ down
        for _ in range(_ROUNDS):
            gain = 2 * other_way * ((y[used] - expected[used]) @ dual)
            best, place = (gain - other_way**2 * (down * dual).sum(0)).max(1, keepdim=True)
            step = torch.zeros_like(gain).scatter(1, place, other_way.gather(1, place) * (best > 0))
            expected[used] += step @ down.T
            other_way -= 2 * step
    return worst_row_error(y, expected)
