import pytest

_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "triton")]


@pytest.fixture(params=["triton-interpreter", *_ON_GPU])
def card(request, cpu_kernels, force_backend):
    """What stands for the GPU: one, or Triton's interpreter beside the real worker thread."""
    return force_backend(request.param)
