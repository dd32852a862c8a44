"""The products in any shape, format and type, against float64.

A result of one or two terms can cancel to nothing, so no relative error would hold for all shapes.
Each value is instead allowed what rounding could do to its own terms.
"""

import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from tests.support import strategies
from tests.support.cases import Layer, activate, random_weight
from tests.support.routes import draw_scores, expected_choices
from tests.support.strategies import floats, indices, kinds, seeds, sizes, strides

activation_dtypes = st.sampled_from([None, "float"])
token_counts = st.sampled_from([3, 1, 0, 2, 4, 5, 8, 9]) | sizes(140)
DEVIATIONS = 7  # a sum of roundings passes this once in 10^11 times


def variance(rows, weight, kind, activation_dtype):
    """Of each of `rows @ weight.T`: float32's rounding, and that of the rows to 255 even steps."""
    largest = weight.abs().max() + weight.shape[1] ** -0.5  # also before zero points are taken off
    result = (2e-7 * largest * rows.norm(dim=1, keepdim=True)).square().expand(-1, len(weight))
    if activation_dtype is None and kind.element in ("int4", "int8", "fp4"):
        steps = rows.abs().amax(1, keepdim=True) / kind.int8_rule[1]
        return result + (steps * weight.norm(dim=1)).square() / 12
    return result


def assert_within_rounding(actual, expected, variances, dtype):
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    limits = torch.finfo(dtype)
    allowed = DEVIATIONS * variances.sqrt() + limits.eps * (expected.abs() + limits.tiny)
    assert ((actual.double() - expected).abs() <= allowed).all()


class DrawnLayer(Layer):
    def __init__(self, draw):
        kind, gated = draw(kinds), draw(st.booleans())
        like = strategies.dense_kinds if "float" in kind.element else strategies.quantized_kinds
        up_kind, down_kind = (draw(like) if draw(st.integers(0, 3)) == 3 else None for _ in "ud")
        self.kinds = {"gate": kind, "up": up_kind or kind, "down": down_kind or kind}
        self.activation_dtype = draw(activation_dtypes)
        super().__init__(
            kind,
            (draw(st.integers(1, 6)), draw(sizes(300)), draw(sizes(200))),
            "cpu",
            gated=gated,
            biased=draw(st.booleans()),
            up_kind=up_kind,
            down_kind=down_kind,
            activation=draw(strategies.activations(gated)),
            activation_dtype=self.activation_dtype,
        )

    def check(self, y, x, weights, ids):
        """`ids` are positions in the layer."""
        variances = torch.zeros(x.shape, dtype=torch.float64)
        # Where gate and up run apart, bfloat16 input is also the type between the products.
        narrow = x.dtype == torch.bfloat16 and self.experts._packed()[0].up is not None
        self._rounding = 2**-8 / 3**0.5 if narrow else 3e-7
        for expert in range(self.count):
            shares = torch.where(ids == expert, weights.double().abs(), 0).sum(1, keepdim=True)
            variances += shares.square() * self._variance(expert, x.double())
        assert_within_rounding(y, self.expected(x, weights, ids), variances, x.dtype)

    def _project(self, name, expert, rows):
        weight = getattr(self, name)[expert]
        y = rows @ weight.T + (self.biases[f"{name}_bias"][expert] if self.biases else 0)
        spread = variance(rows, weight, self.kinds[name], self.activation_dtype)
        return y, spread + (self._rounding * y).square()

    def _variance(self, expert, x):
        names = ["up"] if self.gate is None else ["gate", "up"]
        inner = [self._project(name, expert, x) for name in names]

        def hidden(*signs):
            pairs = zip(inner, signs, strict=True)
            moved = [y + sign * DEVIATIONS * spread.sqrt() for (y, spread), sign in pairs]
            return activate(self.activation, *[*moved, None][:2])

        exact = hidden(*[0] * len(inner))
        corners = itertools.product((-1, 1), repeat=len(inner))
        reach = torch.stack([(hidden(*signs) - exact).abs() for signs in corners]).amax(0)
        approximation = 2e-7 * (1 + inner[-1][0].abs()) * (1 + inner[0][0].abs())  # of exp and erf
        deviations = reach / DEVIATIONS + approximation + self._rounding * exact.abs()
        carried = deviations.square() @ self.down[expert].square().T
        # Rows that lean to one sign, as a zero point makes them, all meet the sum of the input's
        # roundings. That part of their errors adds up, where the rest cancels.
        shared = 0
        for name, signs in zip(names, torch.eye(len(names)), strict=True):
            weight = getattr(self, name)[expert]
            lean = (weight.mean(1) / weight.square().mean(1).sqrt()).nan_to_num()
            shared = shared + lean * (hidden(*signs) - hidden(*-signs)) / (2 * DEVIATIONS)
        carried += (shared @ self.down[expert].T).square()
        return carried + self._project("down", expert, exact)[1]


def draw_expert_map(draw, layer):
    """The map or None, and the position of each routed expert."""
    if not draw(st.booleans()):
        return None, torch.arange(layer.count)
    positions = torch.randint(-2, layer.count + 2, (draw(st.integers(1, 12)),))
    return draw(strides)(positions.to(draw(indices))), positions


@given(st.data(), seeds, token_counts, st.integers(1, 9))
def test_fused_experts(cpu_target, data, seed, tokens, top_k):
    torch.manual_seed(seed)
    draw = data.draw
    layer = DrawnLayer(draw)
    expert_map, positions = draw_expert_map(draw, layer)
    x = draw(strides)(torch.randn(tokens, layer.hidden).to(draw(floats)))
    weights = draw(strides)(torch.randn(tokens, top_k).to(draw(floats)))
    id_type = draw(indices)
    strays = [-1, len(positions), torch.iinfo(id_type).min, torch.iinfo(id_type).max]
    offered = torch.tensor([*range(len(positions))] * 4 + strays, dtype=id_type)
    picks = torch.randint(len(offered), (tokens, top_k))
    local = torch.cat([positions.repeat(4), torch.full((len(strays),), -1)])[picks]
    out = draw(strides)(torch.full_like(x, torch.nan)) if draw(st.booleans()) else None
    ids = draw(strides)(offered[picks])
    y = moefuse.fused_experts(x, layer.experts, weights, ids, expert_map=expert_map, out=out)
    assert out is None or y is out
    layer.check(y, x, weights, local)


@given(st.data(), seeds, st.lists(st.integers(0, 7), max_size=2))
def test_fused_moe(cpu_target, data, seed, leading):
    torch.manual_seed(seed)
    draw, tokens = data.draw, torch.Size(leading).numel()
    layer = DrawnLayer(draw)
    expert_map, positions = draw_expert_map(draw, layer)
    routing = draw(strategies.routings(len(positions)))
    logits, bias = draw_scores(draw, tokens, len(positions))
    x = torch.randn(tokens, layer.hidden).to(draw(floats))
    moe = moefuse.FusedMoE(routing, layer.experts, bias=bias, expert_map=expert_map)
    y = moe(draw(strides)(x.view(*leading, layer.hidden)), logits.reshape(*leading, len(positions)))
    assert y.shape == (*leading, layer.hidden)
    weights, ids, clear = expected_choices(logits, routing, bias)
    layer.check(y.reshape(x.shape)[clear], x[clear], weights[clear], positions[ids[clear]])


@given(st.data(), seeds, kinds, st.tuples(sizes(200), sizes(600)), token_counts, activation_dtypes)
def test_linear(cpu_target, data, seed, kind, shape, tokens, activation_dtype):
    torch.manual_seed(seed)
    draw = data.draw
    weight, values = random_weight(kind, shape, "cpu")
    bias = draw(strides)(torch.randn(shape[0]).to(draw(floats))) if draw(st.booleans()) else None
    if isinstance(weight, torch.Tensor):
        build, weight = moefuse.Linear.from_dense, draw(strides)(weight)
    else:
        build = moefuse.Linear.from_quantized
    x = draw(strides)(torch.randn(tokens, shape[1]).to(draw(floats)))
    y = build(weight, bias, activation_dtype=activation_dtype)(x)
    offset = 0 if bias is None else bias.double()
    variances = variance(x.double(), values, kind, activation_dtype) + (2e-7 * offset) ** 2
    assert_within_rounding(y, x.double() @ values.T + offset, variances, x.dtype)
