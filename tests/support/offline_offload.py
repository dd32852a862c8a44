"""Compiles the kernels of offloading for a GPU that need not exist, as `offline_triton` does."""

import json
import sys

import torch
import triton

from moefuse.backends import Layout, Packed
from moefuse.formats import Format
from moefuse.offload import fetch, mailbox
from moefuse.offload.plan import Waves
from tests.support.offline_triton import SHARED_BYTES, AbsentDriver

FORMATS = [
    Format("int4", 128, "bfloat16", has_zeros=True),
    Format("int8", None, "float32"),
    Format("fp4", 16, "float8_e4m3fn", has_global_scale=True),
    Format("bfloat16"),
]


def main(architecture):
    fits = {}

    def compile_only(kernel, grid, device, *arguments, **options):
        binary = kernel.warmup(
            *arguments, architecture, grid=grid, enable_fp_fusion=True, **options
        )
        fits.setdefault(binary.name, []).append(
            binary.metadata.shared <= SHARED_BYTES[architecture]
        )

    triton.runtime.driver.set_active(AbsentDriver(architecture))
    fetch.launch = mailbox.launch = compile_only
    x, ids = torch.zeros(1, 2880, dtype=torch.bfloat16), torch.zeros(1, 4, dtype=torch.int32)
    for number, format in enumerate(FORMATS):
        layout = Layout("portable", format, 1 + number % 2, 1024, 2880)
        matrix = Packed(layout, x.view(torch.uint8), x.float(), x.int())
        fetch.fetch(ids, matrix, matrix)
    box = mailbox.Mailbox(2880, torch.device("cpu"))
    box.collect(box.post(0, 8, Waves(1, 4, False), x, ids.float(), ids), x, x)
    print(json.dumps({name: all(each) for name, each in fits.items()}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
