"""Launches device/decode_delta_net.cuh, which takes single tokens from the Triton kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from moefuse.backends.decoder import DeltaInputs, DeltaNetWeights
from moefuse.backends.gpu.hopper import driver, sources
from moefuse.backends.gpu.hopper.arguments import DELTA_NET
from moefuse.backends.gpu.hopper.launchers import address, head_tensors
from moefuse.backends.gpu.hopper.plan import Launch
from moefuse.spec import GatedDeltaNet

_THREADS = 512


def takes(kind: GatedDeltaNet) -> bool:
    """The state must fit the registers, in rows that are dealt evenly to threads."""
    return kind.key_dim <= 128 and kind.key_dim % 4 == 0 and kind.value_dim in (16, 32, 64, 128)


def source(kind: GatedDeltaNet, types: tuple[torch.dtype, ...]) -> str:
    """`types` are those of the tokens, the filters, the rates, the steps' bias and the gain."""
    sizes = {
        "KEY_HEADS": kind.key_heads,
        "HEADS": kind.value_heads,
        "GROUP": kind.group,
        "KEY_DIM": kind.key_dim,
        "VALUE_DIM": kind.value_dim,
        "TAPS": kind.taps,
        "STATE": kind.state // kind.value_heads,
        "EPSILON": kind.EPSILON,
    }
    return sources.decode_delta_net(sizes, types)


@functools.cache
def _kernel(kind: GatedDeltaNet, types: tuple[torch.dtype, ...], index: int) -> Any:
    return driver.device(index).load({"delta_net": source(kind, types)})["delta_net"]


def decode(
    kind: GatedDeltaNet,
    weights: DeltaNetWeights,
    inputs: DeltaInputs,
    places: tuple[Tensor, ...],
    out: Tensor,
) -> None:
    """For as many tokens as `out` has. `places` are the states, and the slots before and after."""
    rule: Any = weights.convolution, weights.log_rates, weights.step_bias, weights.norm.gain
    pointers = *map(address, places), *head_tensors(inputs), *map(address, (*rule, out))
    index, types = out.get_device(), tuple(each.dtype for each in (out, *rule))
    launch = Launch(len(out) * kind.value_heads, _THREADS)
    values = DELTA_NET.pack(*pointers, weights.norm.epsilon)
    driver.device(index).run((_kernel(kind, types, index), launch, values))
