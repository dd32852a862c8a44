"""Hypothesis draws the shapes, formats and rules, and a seed from which torch draws the values."""

import torch
from hypothesis import strategies as st

from moefuse import Activation, Routing
from tests.support.cases import MXFP4, NVFP4, Kind

seeds = st.integers(0, 2**32)
floats = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
indices = st.sampled_from([torch.int32, torch.int64])


def sizes(largest):
    """Any size, and often one at the edge of a vector, a group or a tile."""
    edges = [edge + step for edge in (16, 32, 48, 64, 128, 256) for step in (-1, 0, 1)]
    near = [size for size in (1, *edges) if size <= largest]
    # Hypothesis leans towards the start of a range, and one group or tile would show little.
    falling = st.integers(0, largest - 1).map(lambda less: largest - less)
    return falling | st.sampled_from(near) | st.integers(1, largest)


_groups = st.sampled_from([32, 64, 128, 256, None])
_integers = st.builds(
    Kind, st.sampled_from(["int4", "int8"]), _groups, st.booleans(), floats, st.booleans()
)
_small_floats = st.sampled_from([NVFP4, MXFP4]) | st.builds(
    Kind, st.just("fp8"), _groups, scale_type=floats
)
quantized_kinds = st.booleans().flatmap(lambda small: _small_floats if small else _integers)
dense_kinds = st.sampled_from([Kind("float32"), Kind("bfloat16"), Kind("float16")])
kinds = st.one_of(_integers, quantized_kinds, dense_kinds)


@st.composite
def activations(draw, gated):
    kind = draw(st.sampled_from(["silu", "gelu", "gelu_tanh", "relu2", *["gpt_oss"] * gated]))
    alpha = draw(st.sampled_from([1.0, 1.702])) if kind in ("silu", "gpt_oss") else 1.0
    return Activation(kind, draw(st.sampled_from([None, 0.5, 7.0])), alpha)


@st.composite
def routings(draw, experts):
    divisors = [n for n in range(2, experts) if experts % n == 0]
    groups = draw(st.sampled_from([*divisors, 1, experts]))  # the first are drawn most
    top_groups, size = draw(st.integers(1, groups)), experts // groups
    return Routing(
        draw(st.integers(1, min(size * top_groups, 24))),
        scoring=draw(st.sampled_from(["softmax", "sigmoid"])),
        renormalize=draw(st.booleans()),
        groups=groups,
        top_groups=top_groups,
        group_score=draw(st.sampled_from(["top2_sum", "max"][size == 1 :])),
        routed_scale=draw(st.sampled_from([1.0, 2.5])),
    )


def _dense(tensor):
    return tensor


def _column_major(tensor):
    backwards = list(range(tensor.ndim))[::-1]
    return tensor.permute(backwards).contiguous().permute(backwards)


def _every_other(tensor):
    return torch.stack([tensor, torch.ones_like(tensor)], -1)[..., 0]


def _off_by_one(tensor):
    return torch.cat([tensor.new_ones(1), tensor.flatten()])[1:].view(tensor.shape)


# Each gives the same values in another place in memory.
strides = st.sampled_from([_dense, _column_major, _every_other, _off_by_one])
