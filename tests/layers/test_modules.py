"""How the layers behave as torch modules, and what they refuse."""

import copy
import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import moefuse
from moefuse import QuantizedWeight, Routing
from tests.support.cases import INT4, Layer


@pytest.fixture
def moe(force_backend):
    force_backend("portable")
    experts = Layer(INT4, (4, 64, 32), "cpu", biased=True).experts
    return moefuse.FusedMoE(Routing(2, scoring="sigmoid"), experts, bias=7 + torch.rand(4) / 100)


def inputs(*leading):
    return torch.randn(*leading, 64), torch.randn(*leading, 4) / 100


def test_casts_and_copies_change_nothing(moe):
    given = inputs(20)
    expected = moe(*given)
    assert torch.equal(copy.deepcopy(moe).bfloat16().half()(*given), expected)


def test_saving_raises(moe):
    for save in moe.state_dict, lambda: pickle.dumps(moe):
        with pytest.raises(RuntimeError, match="cannot be saved"):
            save()


def test_leading_axes_must_agree(moe):
    x, logits = inputs(2, 3)
    expected = moe(x.flatten(0, 1), logits.flatten(0, 1)).view_as(x)
    assert torch.equal(moe(x, logits), expected)
    assert torch.equal(moe(x, logits.flatten(0, 1)), expected)
    assert torch.equal(moe(x[0, 0], logits[0, 0]), expected[0, 0])
    for wrong in logits.transpose(0, 1), logits[0, 0]:
        with pytest.raises(ValueError, match="a row for each token"):
            moe(x, wrong)


def test_other_experts_must_fit_the_bias(moe):
    moe.experts = Layer(INT4, (16, 64, 32), "cpu").experts
    with pytest.raises(ValueError, match="bias is for 4 experts"):
        moe(torch.randn(1, 64), torch.randn(1, 16))


def test_a_traced_graph_holds_the_operation(moe):
    traced, given = make_fx(lambda x, logits: moe(x, logits))(*inputs(3)), inputs(3)
    assert torch.equal(traced(*given), moe(*given))


def test_autograd_learns_that_out_was_overwritten(moe):
    x, logits = inputs(3)
    out, factor = torch.ones_like(x), torch.ones(1, requires_grad=True)
    total = (factor * out).sum()
    moefuse.fused_experts(x, moe.experts, *moefuse.fused_topk(logits, 2), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


CODES, SCALES = torch.zeros(2, 64, dtype=torch.uint8), torch.ones(2, 2)
EXPONENTS = torch.zeros(2, 2, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": CODES + 16}, r"codes must lie in 0\.\.15"),
        ({"codes": CODES.float()}, "codes must be uint8 or int8"),
        ({"scales": SCALES[:, :1]}, r"scales must be \[2, 2\]"),
        ({"scales": SCALES / 0}, "scales must be finite"),
        ({"group_size": 48}, "group_size must be 32, 64"),
        ({"g_idx": torch.arange(64)}, r"g_idx must lie in 0\.\.1"),
        ({"g_idx": torch.zeros(64, dtype=torch.int32)}, "32 inputs to each group"),
        ({"global_scale": torch.ones(1)}, "takes no global_scale"),
        ({"element": "fp8", "codes": CODES + 127}, "codes must be finite"),
        ({"element": "fp8", "zeros": EXPONENTS}, "has no zero points"),
        ({"element": "fp4"}, "fp4 takes float8_e4m3fn scales"),
        ({"element": "fp4", "scales": EXPONENTS + 255}, "scales must be finite"),
        ({"element": "fp4", "scales": EXPONENTS, "group_size": 16}, "need group_size=32"),
    ],
)
def test_a_malformed_weight_is_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        QuantizedWeight(**{"codes": CODES, "scales": SCALES, "group_size": 32} | changes)
