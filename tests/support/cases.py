"""Random layers, and their answers in float64 by arithmetic that shares no code with moefuse."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

import moefuse

ON_GPU = torch.cuda.is_available()
# For tests that a machine without a GPU runs too, on its CPU or in Triton's interpreter.
gpu_if_any = pytest.mark.gpu if ON_GPU else pytest.mark.skipif(False, reason="")


@dataclass(frozen=True)
class Kind:
    """A weight format: a small element with its groups, or a float type alone."""

    element: str
    group_size: int | None = None
    zeros: bool = False
    scale_type: torch.dtype = torch.float16
    shuffled: bool = False  # act-order
    blocks: bool = False  # 128 rows share their scales

    @property
    def int8_rule(self):
        """For `rounded_to_int8`: how many activations share a scale, and the largest step."""
        return (64, 115) if self.element == "fp4" else (min(self.group_size or 64, 64), 120)

    def __str__(self):
        if "float" in self.element:
            return self.element
        scales = str(self.scale_type).removeprefix("torch.") + "-shuffled" * self.shuffled
        scales += "-blocks" * self.blocks
        return (
            f"{self.element}-{self.group_size or 'row'}-{'zeros' if self.zeros else 'sym'}-{scales}"
        )


INT4 = Kind("int4", 128, zeros=True, scale_type=torch.bfloat16)
INTEGER_KINDS = [
    INT4,
    Kind("int4", 128),
    Kind("int4", 64, zeros=True),
    Kind("int4", 32, zeros=True, scale_type=torch.float32),
    Kind("int4", 32, scale_type=torch.bfloat16),
    Kind("int4", 256, zeros=True),
    Kind("int4", None, zeros=True),
    Kind("int8", 128, scale_type=torch.bfloat16),
    Kind("int8", 32, zeros=True),
    Kind("int8", None, scale_type=torch.float32),
]
FP8 = Kind("fp8", 128, scale_type=torch.float32)
NVFP4 = Kind("fp4", 16, scale_type=torch.float8_e4m3fn)
MXFP4 = Kind("fp4", 32, scale_type=torch.uint8)
ACT_ORDER = Kind("int4", 64, zeros=True, shuffled=True)
SMALL_FLOAT_KINDS = [FP8, Kind("fp8", None, scale_type=torch.bfloat16), NVFP4, MXFP4]
INT8_ACTIVATION_KINDS = [*INTEGER_KINDS, NVFP4, MXFP4]
KINDS = [*INTEGER_KINDS, *SMALL_FLOAT_KINDS, ACT_ORDER, Kind("bfloat16"), Kind("float16")]


def small_float(codes, exponent_bits, mantissa_bits):
    """The values of sign, exponent and mantissa fields, as IEEE 754 reads them."""
    codes, steps, bias = codes.long(), 1 << mantissa_bits, (1 << exponent_bits - 1) - 1
    exponent, mantissa = codes // steps % (1 << exponent_bits), (codes % steps).double() / steps
    magnitude = (mantissa + (exponent > 0)) * (1 << exponent.clamp(min=1)) / (1 << bias)
    return magnitude * (1 - 2 * (codes >> exponent_bits + mantissa_bits))


def _random_small_floats(kind, shape, groups, group_of_column):
    def integers(low, high, shape):
        return torch.randint(low, high, shape, device=group_of_column.device, dtype=torch.uint8)

    size, options = shape[-1] ** -0.5, {"element": kind.element, "group_size": kind.group_size}
    if kind.element == "fp8":
        codes = integers(0, 127, shape) + 128 * integers(0, 2, shape)  # all but NaN
        scales = (integers(64, 192, groups) * size / 128 / 100).to(kind.scale_type)
        if kind.blocks:
            scales = scales[..., ::128, :].repeat_interleave(128, -2)[..., : shape[-2], :]
        weight = moefuse.QuantizedWeight(codes.view(torch.float8_e4m3fn), scales, **options)
        return weight, small_float(codes, 4, 3) * scales.double()[..., group_of_column]
    codes = integers(0, 16, shape)
    if kind.scale_type == torch.uint8:
        middle = 127 + round(math.log2(size / 3))
        scales = integers(middle - 3, middle + 2, groups)
        factors = 2.0 ** (scales.double() - 127)
    else:
        scales = integers(0, 127, groups)
        overall = (integers(64, 192, shape[:-2]) * size / 128 / 300).float()
        factors = small_float(scales, 4, 3) * overall.double()[..., None, None]
        scales, options = scales.view(kind.scale_type), options | {"global_scale": overall}
    values = small_float(codes, 2, 1) * factors[..., group_of_column]
    return moefuse.QuantizedWeight(codes, scales, **options), values


def random_weight(kind, shape, device, g_idx=None):
    """A weight for moefuse, and its exact values. A product with it keeps the input's size."""
    *leading, columns = shape
    if "float" in kind.element:
        weight = (torch.randn(shape, device=device) / columns**0.5).to(getattr(torch, kind.element))
        return weight, weight.double()
    levels = 16 if kind.element == "int4" else 256
    group_of_column = torch.arange(columns, device=device) // (kind.group_size or columns)
    groups = (*leading, math.ceil(columns / (kind.group_size or columns)))
    if kind.element.startswith("fp"):
        return _random_small_floats(kind, shape, groups, group_of_column)
    if kind.shuffled and g_idx is None:
        g_idx = group_of_column[torch.rand(*leading[:-1], columns, device=device).argsort()]
    if g_idx is not None:
        group_of_column = g_idx.reshape(*leading[:-1], 1, columns).long()
    codes = torch.randint(levels, shape, device=device, dtype=torch.uint8)
    zeros = torch.randint(levels, groups, device=device, dtype=torch.uint8) if kind.zeros else None
    signs = torch.randint(2, groups, device=device) * 2 - 1  # auto-round writes negative scales
    scales = signs * (torch.rand(groups, device=device) + 0.5) / (0.4 * levels * columns**0.5)
    scales = scales.to(kind.scale_type)
    index = group_of_column.expand(shape)
    centred = codes.double() - (zeros.double().gather(-1, index) if kind.zeros else levels / 2)
    weight = moefuse.QuantizedWeight(
        codes, scales, element=kind.element, group_size=kind.group_size, zeros=zeros, g_idx=g_idx
    )
    return weight, centred * scales.double().gather(-1, index)


def activate(activation, gate, up):
    limit = math.inf if activation.limit is None else activation.limit
    gate = gate.clamp(max=limit)
    cubic = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
    gate = {
        "silu": gate / (1 + torch.exp(-activation.alpha * gate)),
        "gpt_oss": gate / (1 + torch.exp(-activation.alpha * gate)),
        "gelu": gate * (1 + torch.erf(gate / math.sqrt(2))) / 2,
        "gelu_tanh": gate * (1 + torch.tanh(cubic)) / 2,
        "relu2": gate.clamp(min=0) ** 2,
    }[activation.kind]
    return gate if up is None else gate * (up.clamp(-limit, limit) + (activation.kind == "gpt_oss"))


def outliers_of(blocks, is_hidden):
    """Each block's largest value, for as long as few of the others come near it."""
    sizes, ratios = blocks.double().abs(), (10, 24, 80) if is_hidden else (10, 16, 32)
    for _ in range(blocks.shape[-1] // 2):
        (largest, place), present = sizes.max(-1, True), sizes.count_nonzero(-1)[..., None]
        tests = [
            (sizes * ratio > largest).sum(-1, True) * rarity <= present
            for ratio, rarity in zip(ratios, (8, 4, 2), strict=True)
        ]
        if not (taken := torch.stack(tests).any(0) & (largest > 0)).any():
            break
        sizes.scatter_(-1, place, largest.where(~taken, 0))
    return (sizes == 0) & (blocks != 0)


def rounded_to_int8(rows, rule, is_hidden=False):
    """Each run of values on even steps, out to the largest that is no outlier."""
    block, top = rule
    blocks = functional.pad(rows, (0, -rows.shape[1] % block)).unflatten(1, (-1, block)).float()
    outliers = outliers_of(blocks, is_hidden)
    largest = blocks.abs().where(~outliers, 0).amax(-1, keepdim=True)
    steps = (blocks * (torch.tensor(float(top)) / largest)).round()  # float32 decides the ties
    return (
        blocks.double()
        .where(outliers, steps.double() * largest / top)
        .flatten(1)[:, : rows.shape[1]]
    )


class Layer:
    """Packed experts beside their exact values. `sizes` is (experts, hidden, width)."""

    def __init__(
        self,
        kind,
        sizes,
        device,
        *,
        gated=True,
        biased=False,
        down_kind=None,
        up_kind=None,
        **options,
    ):
        self.count, self.hidden, width = sizes
        self.device = device
        self.activation = options.get("activation", moefuse.Activation())
        first, second = (self.count, width, self.hidden), (self.count, self.hidden, width)
        gate, self.gate = random_weight(kind, first, device) if gated else (None, None)
        # Gate and up share their column order, unless up has a kind of its own.
        g_idx = getattr(gate, "g_idx", None) if up_kind is None else None
        up, self.up = random_weight(up_kind or kind, first, device, g_idx)
        down, self.down = random_weight(down_kind or kind, second, device)
        shapes = {"gate_bias": first[:2], "up_bias": first[:2], "down_bias": second[:2]}
        self.biases = {
            name: torch.randn(shape, device=device)
            for name, shape in shapes.items()
            if biased and (gated or name != "gate_bias")
        }
        self.stored, dense = (gate, up, down), isinstance(up, torch.Tensor)
        build = moefuse.Experts.from_dense if dense else moefuse.Experts.from_quantized
        self.experts = build(gate, up, down, **self.biases, **options)

    def inputs(self, tokens, top_k, dtype):
        x = torch.randn(tokens, self.hidden, device=self.device).to(dtype)
        weights = torch.rand(tokens, top_k, device=self.device) + 0.1
        ids = torch.rand(tokens, self.count, device=self.device).argsort()[:, :top_k]
        return x, weights, ids.int()

    def expected(self, x, weights, ids, int8_rule=None):
        def project(name, expert, rows):
            if int8_rule is not None:  # blocks follow the groups, which act-order shuffles
                g_idx = self.stored[("gate", "up", "down").index(name)].g_idx
                order = (
                    slice(None) if g_idx is None else g_idx[expert].flatten().argsort(stable=True)
                )
                rows = rows.clone()
                rows[:, order] = rounded_to_int8(rows[:, order], int8_rule, name == "down")
            y = rows @ getattr(self, name)[expert].T
            return y + self.biases[f"{name}_bias"][expert] if self.biases else y

        x, total = x.double(), torch.zeros_like(x, dtype=torch.float64)
        for expert in range(self.count):
            share = torch.where(ids == expert, weights.double(), 0).sum(1)
            used = (ids == expert).any(1)
            up = project("up", expert, x[used])
            pair = (up, None) if self.gate is None else (project("gate", expert, x[used]), up)
            y = project("down", expert, activate(self.activation, *pair))
            total[used] += share[used, None] * y
        return total


def expected_route(logits, routing, bias=None):
    """Weights and ids, one token at a time in plain Python."""
    all_weights, all_ids = [], []
    for row in logits.double().cpu():
        scores = row.softmax(0) if routing.scoring == "softmax" else row.sigmoid()
        ranking = (scores if bias is None else scores + bias.double().cpu()).tolist()
        size = len(ranking) // routing.groups
        counted = 2 if routing.group_score == "top2_sum" else 1
        strengths = [
            sum(sorted(ranking[group * size : (group + 1) * size])[-counted:])
            for group in range(routing.groups)
        ]
        kept = sorted(range(routing.groups), key=lambda group: -strengths[group])
        kept = set(kept[: routing.top_groups])
        offered = [expert for expert in range(len(ranking)) if expert // size in kept]
        ids = sorted(offered, key=lambda expert: -ranking[expert])[: routing.top_k]
        weights = scores[ids] / (scores[ids].sum() + routing.epsilon if routing.renormalize else 1)
        all_weights.append(weights * routing.routed_scale)
        all_ids.append(ids)
    return torch.stack(all_weights).to(logits.device), torch.tensor(all_ids, device=logits.device)


def worst_row_error(actual, expected):
    """The largest relative error of any token, so that one bad row cannot hide in an average."""
    distance = (actual.double() - expected).norm(dim=-1)
    return (distance / expected.norm(dim=-1).clamp(min=1e-30)).nan_to_num(math.inf).max().item()


def tolerance(dtype, *, int8_activations=False):
    """Rounding to bfloat16 costs about 2e-3 and to int8 about 6e-3, a few times over in a layer."""
    if int8_activations:
        return 3e-2
    return 1e-5 if dtype == torch.float32 else 1e-2
