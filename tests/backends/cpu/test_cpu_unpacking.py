"""The core's passes over codes against plain indexing, at sizes around its blocks."""

import itertools

import pytest
import torch

from tests.support import stored_formats

SIZES = list(itertools.product((1, 3, 16, 21, 70), (1, 5, 16, 33, 130)))


@pytest.fixture
def unpacking(cpu_kernels):
    from moefuse.backends.cpu import unpacking

    return unpacking


def words_and_nibbles(height, width):
    words = torch.randint(-(1 << 31), 1 << 31, (2, height, width), dtype=torch.int32)
    return words, (words[..., None] >> torch.arange(0, 32, 4) & 15).to(torch.uint8)


def test_nibbles_along_rows(unpacking):
    for size in SIZES:
        words, nibbles = words_and_nibbles(*size)
        assert torch.equal(unpacking.nibbles_along_rows(words), nibbles.transpose(1, 2).flatten(2))


def test_nibbles_across_rows(unpacking):
    for size in SIZES:
        words, nibbles = words_and_nibbles(*size)
        expected = nibbles[..., [0, 4, 1, 5, 2, 6, 3, 7]].flatten(2).mT
        assert torch.equal(unpacking.nibbles_across_rows(words), expected)


@pytest.mark.parametrize("size", [32, 64, 96])
def test_unfold_zeros(unpacking, size):
    signed = torch.randint(16, (16, 3, size)) - torch.randint(16, (16, 3, 1))
    signed[0, 0], signed[1, 1], signed[2, 2] = 15, -15, 0
    codes, zeros = unpacking.unfold_zeros(stored_formats.words(signed.flatten(1) + 16, 5), size)
    assert max(codes.max(), zeros.max()) == 15
    assert torch.equal(codes.view_as(signed).long() - zeros[..., None], signed)
    for column in range(size):
        wide = torch.full((1, size), 8).index_fill(1, torch.tensor(column), 24)
        for each in wide, 32 - wide:
            assert unpacking.unfold_zeros(stored_formats.words(each, 5), size) is None


def test_take_columns(unpacking):
    for size in SIZES:
        codes = torch.randint(256, (2, *size), dtype=torch.uint8)
        order = torch.rand(2, 1, size[1]).argsort()
        assert torch.equal(unpacking.take_columns(codes, order), codes.take_along_dim(order, 2))


@pytest.mark.parametrize("column", [-1, 4])
def test_a_column_outside_the_row_is_refused(unpacking, column):
    with pytest.raises(ValueError, match="order must hold columns"):
        unpacking.take_columns(torch.zeros(2, 4).byte(), torch.tensor([[0, 1, 2, column]]))
