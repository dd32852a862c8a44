"""Turns a missing or outdated package into a message that says what to install."""

import functools
import importlib.metadata
import importlib.util
import re

OLDEST_VERSIONS = {
    "torch": "2.11",
    "triton": "3.6",
    "transformers": "5.17",
    "safetensors": "0.8",
    "huggingface_hub": "1.5",
    "typer": "0.19",
    "rich": "13",
    "matplotlib": "3.8",
    "fastapi": "0.115",
    "uvicorn": "0.30",
    "llguidance": "1.7",
    "prometheus_client": "0.20",
}


class DependencyError(ImportError):
    """A package that this job needs is missing or too old."""


@functools.cache
def require(*packages: str) -> None:
    for package in packages:
        oldest = OLDEST_VERSIONS[package]
        problem = _problem(package, oldest)
        if problem:
            raise DependencyError(
                f"moefuse needs {package} {oldest} or later, but {problem}. "
                f"Run: pip install --upgrade '{package}>={oldest}'",
                name=package,
            )


def _problem(package: str, oldest: str) -> str | None:
    if importlib.util.find_spec(package) is None:
        return "it is not installed"
    try:
        installed = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None  # shipped under another name, as torch's nightly builds ship Triton
    return f"{installed} is installed" if _release(installed) < _release(oldest) else None


def _release(version: str) -> list[int]:
    """Major and minor, read by hand: this module has to work when nothing else is installed."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
