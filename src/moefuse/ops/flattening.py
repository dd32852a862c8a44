"""Packed weights as a registered operation takes them: a list of tensors and one string."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.backends import Bank, Layout, Packed
from moefuse.formats import ActivationFormat, Format
from moefuse.spec import Activation

Flattened = tuple[list[Tensor | None], str]


def _described(matrix: Packed) -> dict[str, Any]:
    return dataclasses.asdict(matrix.layout)


def flatten_matrix(matrix: Packed) -> Flattened:
    return [matrix.data, matrix.bias, matrix.order], json.dumps(_described(matrix))


def flatten_banks(banks: Sequence[Bank]) -> Flattened:
    """Every tensor has an integer type, so that a module can keep them where casts do not reach."""
    tensors: list[Tensor | None] = []
    for bank in banks:
        for matrix in bank.matrices:
            bias = None if matrix.bias is None else matrix.bias.view(torch.int32)
            tensors += [matrix.data, bias, matrix.order]
        tensors.append(bank.members)
    described = [[_described(matrix) for matrix in bank.matrices] for bank in banks]
    return tensors, json.dumps([described, dataclasses.asdict(banks[0].activation)])


def _parsed(layout: dict[str, Any]) -> Layout:
    format, activations = Format(**layout["format"]), ActivationFormat(**layout["activations"])
    fields: dict[str, Any] = layout | {"format": format, "activations": activations}
    return Layout(**fields)


@functools.cache
def parse_matrix(description: str) -> Layout:
    return _parsed(json.loads(description))


@functools.cache
def _parse_banks(description: str) -> tuple[list[list[Layout]], Activation]:
    described, activation = json.loads(description)
    return [[_parsed(each) for each in bank] for bank in described], Activation(**activation)


def matrix_from(tensors: list[Any], description: str) -> Packed:
    return Packed(parse_matrix(description), *tensors)


def banks_from(tensors: list[Any], description: str) -> tuple[Bank, ...]:
    remaining: Iterator[Any] = iter(tensors)

    def matrix(layout: Layout) -> Packed:
        data, bits, order = next(remaining), next(remaining), next(remaining)
        bias = None if bits is None else bits.view(torch.float32)
        return Packed(layout, data, bias, order)

    described, activation = _parse_banks(description)
    banks = []
    for bank in described:
        gate_up, down, *up = [matrix(each) for each in bank]
        banks.append(Bank(gate_up, down, activation, up[0] if up else None, next(remaining)))
    return tuple(banks)
