"""Where packed weights lie in memory."""

import copy
import re
from pathlib import Path

import pytest
import torch

import moefuse

pytestmark = pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)


def advised_ranges():
    found = re.findall(
        r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text()
    )
    return [range(int(a, 16), int(b, 16)) for a, b, flags in found if "hg" in flags.split()]


@pytest.mark.parametrize("inference", [False, True])
def test_large_weights_ask_for_whole_huge_pages_and_give_them_back(cpu_kernels, inference):
    weight = torch.randn(1280, 1024)  # 5 MiB
    with torch.inference_mode(inference):
        linear = moefuse.Linear.from_dense(weight)
    start = linear._data.data_ptr()
    pages = range(start, start + (4 << 20))
    assert start % (2 << 20) == 0 and pages in advised_ranges()
    assert linear._data.untyped_storage().nbytes() == weight.nbytes
    assert not linear._data.is_inference()
    twin = copy.deepcopy(linear)
    del linear
    assert pages not in advised_ranges()
    assert torch.equal(twin(torch.eye(1024)[:3]), weight.T[:3])
