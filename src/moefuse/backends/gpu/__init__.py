"""The GPU backends. They share one weight layout."""

import torch

from moefuse.backends.interface import Backend
from moefuse.dependencies import require


def fastest(device: torch.device) -> str:
    if torch.version.hip:
        raise ValueError("moefuse's GPU kernels hold NVIDIA assembly; on AMD, use device='cpu'")
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0):
        raise ValueError(
            f"moefuse needs a GPU of compute capability 8.0 (Ampere) or later, but {device} has "
            f"{capability[0]}.{capability[1]}; use device='cpu'"
        )
    return "triton"


def create(name: str) -> Backend:
    require("triton")
    from moefuse.backends.gpu.triton.backend import TritonBackend

    return TritonBackend(name)
