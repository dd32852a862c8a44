import pytest
import torch
from filelock import FileLock


@pytest.fixture
def compiled_target(target):
    if target.name == "triton-interpreter":
        pytest.skip("too slow in the interpreter; these kernels run it on a GPU")
    return target


@pytest.fixture
def roomy_gpu(gpu_target, tmp_path_factory):
    """For a test of up to 10 GB. Test processes share the card, so each backend's take turns."""
    with FileLock(tmp_path_factory.getbasetemp().parent / f"{gpu_target.name}.lock"):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < 10e9:
            pytest.skip("needs 10 GB of free GPU memory")
        yield gpu_target
        torch.cuda.empty_cache()
