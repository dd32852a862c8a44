"""The GPU backends. They share one weight layout."""

import warnings

import torch

from moefuse import backends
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
    if capability != (9, 0):
        return "triton"
    if problem := _nvrtc_problem():
        warnings.warn(f"{problem}. Using the slower Triton backend", stacklevel=2)
        return "triton"
    return "hopper"


def is_on_hopper(tensor: torch.Tensor) -> bool:
    """Whether that backend serves its device, and so the kernels of `hopper` may run."""
    return tensor.is_cuda and backends.select(tensor.device).name == "hopper"


def _nvrtc_problem() -> str | None:
    try:
        from moefuse.backends.gpu.hopper import compiler

        compiler.version()
    except (ImportError, RuntimeError) as error:
        major = (torch.version.cuda or "13").split(".")[0]
        return (
            f"the hopper backend cannot load NVRTC ({error}). "
            f"Run: pip install 'cuda-bindings[all]=={major}.*'"
        )
    return None


def create(name: str) -> Backend:
    if name == "hopper":
        if problem := _nvrtc_problem():
            raise ValueError(problem)
        from moefuse.backends.gpu.hopper.backend import HopperBackend

        return HopperBackend()
    require("triton")
    from moefuse.backends.gpu.triton.backend import TritonBackend

    return TritonBackend(name)
