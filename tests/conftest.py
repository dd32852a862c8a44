"""Fixtures that run a test once on each backend that this machine has."""

import os
import platform
from dataclasses import dataclass

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported

from moefuse import backends
from moefuse.cli.outcome import run_command
from moefuse.dependencies import DependencyError
from tests.support.interpreter import mend_interpreter

mend_interpreter()

_IS_ARM = platform.machine() in ("aarch64", "arm64")
_X86_BACKENDS = ["avx2", "avx512-vnni", "amx"]
CPU_BACKENDS = ["portable", *(["neon-dot"] if _IS_ARM else _X86_BACKENDS)]
GPU_BACKENDS = ["hopper", "triton"]


@dataclass(frozen=True)
class Target:
    """The backend under test, its device, and the widest activations that it takes."""

    name: str
    device: str
    dtype: torch.dtype


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    backends.select.cache_clear()
    yield
    backends.select.cache_clear()  # a module's fixtures come before the next test's first clearing


@pytest.fixture
def force_backend(monkeypatch):
    def force(name):
        try:
            backends.named(name)
        except (ValueError, DependencyError) as reason:
            pytest.skip(str(reason))
        monkeypatch.setenv("MOEFUSE_BACKEND", name)
        backends.select.cache_clear()
        if name in GPU_BACKENDS:
            return Target(name, "cuda", torch.bfloat16)
        return Target(name, "cpu", torch.float16 if name == "triton-interpreter" else torch.float32)

    return force


@pytest.fixture
def cpu_kernels():
    """For tests of the default CPU backend, which a GPU machine may not have built."""
    try:
        backends.select(torch.device("cpu"))
    except DependencyError as reason:
        if not torch.cuda.is_available():
            raise
        pytest.skip(str(reason))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status or message, stdout and stderr."""
    monkeypatch.setattr("warnings.formatwarning", None)  # restores what the command replaces

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit:
            run_command(list(map(str, arguments)))
        return exit.value.code, *capsys.readouterr()

    return run


_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS]


@pytest.fixture(params=["reference", *CPU_BACKENDS, "triton-interpreter", *_ON_GPU])
def target(request, force_backend):
    return force_backend(request.param)


@pytest.fixture(params=CPU_BACKENDS)
def cpu_target(request, force_backend):
    return force_backend(request.param)


@pytest.fixture(params=_ON_GPU)
def gpu_target(request, force_backend):
    return force_backend(request.param)
