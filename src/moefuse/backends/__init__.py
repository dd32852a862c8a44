"""The backends, and the choice among them."""

import functools
import importlib
import os
from types import ModuleType

import torch

from moefuse.backends.interface import Backend, Bank, Layout, Packed
from moefuse.backends.threads import respect_cpu_quota
from moefuse.dependencies import DependencyError
from moefuse.spec import check_choice

__all__ = ["Backend", "Bank", "Layout", "Packed", "named", "select", "unpacker"]

# Each name's module, which is imported on first use, and the devices that it serves.
_BACKENDS = {
    "reference": ("reference", ("cpu", "cuda")),
    "portable": ("cpu", ("cpu",)),
    "avx2": ("cpu", ("cpu",)),
    "avx512-vnni": ("cpu", ("cpu",)),
    "amx": ("cpu", ("cpu",)),
    "neon-dot": ("cpu", ("cpu",)),
    "hopper": ("gpu", ("cuda",)),
    "triton": ("gpu", ("cuda",)),
    "triton-interpreter": ("gpu", ("cpu",)),
}
_DEFAULT_MODULES = {"cpu": "cpu", "cuda": "gpu"}


@functools.cache
def named(name: str) -> Backend:
    """Raises ValueError if this machine cannot run that backend."""
    return importlib.import_module(f"{__name__}.{_BACKENDS[name][0]}").create(name)


@functools.cache
def select(device: torch.device) -> Backend:
    """The backend that MOEFUSE_BACKEND names, if it serves this device; otherwise the fastest."""
    if device.type not in _DEFAULT_MODULES:
        raise ValueError(f"moefuse runs on 'cpu' and 'cuda' devices, not on '{device}'")
    respect_cpu_quota()
    if forced := os.environ.get("MOEFUSE_BACKEND"):
        check_choice("MOEFUSE_BACKEND", forced, tuple(_BACKENDS))
        if device.type in _BACKENDS[forced][1]:
            return named(forced)
    module = importlib.import_module(f"{__name__}.{_DEFAULT_MODULES[device.type]}")
    return named(module.fastest(device))


@functools.cache
def unpacker(device: torch.device) -> ModuleType | None:
    """`cpu.unpacking` where it can run. PyTorch takes two to three times as long."""
    if device.type != "cpu":
        return None
    try:
        return importlib.import_module(f"{__name__}.cpu.unpacking")
    except DependencyError:  # reported when a CPU backend is asked for
        return None
