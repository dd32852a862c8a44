"""Download the pinned peers from PyPI and keep the few files that the comparison loads.

Nothing is installed, so vLLM's own dependencies are never needed, and the folder can be copied
to a machine without a network.
"""

import argparse
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatchcase
from pathlib import Path

DEFAULT_FOLDER = Path(__file__).resolve().parents[2] / ".peers" / "wheels"

_LAYERS = "vllm/model_executor/layers"
# For each package's folder: its pin, and the members to keep.
_PACKAGES = {
    # A driver for CUDA 13.0 rejects the PTX of newer vLLM releases.
    "vllm": (
        "vllm==0.33.0",
        (
            "vllm/_moe_C*.so",
            "vllm/third_party/deep_gemm/*",
            f"{_LAYERS}/fused_moe/configs/*device_name=NVIDIA_H200.json",
            f"{_LAYERS}/fused_moe/configs/*device_name=NVIDIA_H[12]00*,dtype=fp8_w8a8*.json",
            f"{_LAYERS}/fused_moe/utils.py",
            f"{_LAYERS}/fused_moe/deep_gemm_utils.py",
            f"{_LAYERS}/quantization/utils/fp8_utils.py",
            f"{_LAYERS}/fused_moe/fused_moe.py",
            f"{_LAYERS}/fused_moe/moe_align_block_size.py",
            f"{_LAYERS}/fused_moe/moe_fused_mul_sum.py",
            f"{_LAYERS}/quantization/utils/marlin_utils.py",
            f"{_LAYERS}/quantization/utils/marlin_utils_test.py",
        ),
    ),
    "humming": ("humming-kernels==0.1.20", ("humming/*", "humming_kernels-*.dist-info/*")),
}


def missing_packages(folder: Path) -> list[str]:
    return [package for package in _PACKAGES if not (folder / package).is_dir()]


def _fetch(package: str, folder: Path) -> None:
    pin, patterns = _PACKAGES[package]
    # Unpacked aside and then renamed, so that an interrupted fetch never looks complete.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", scratch]
        if subprocess.run([sys.executable, "-m", "pip", "download", *options, pin]).returncode:
            sys.exit(f"pip could not download {pin}; it needs Linux and a way to reach PyPI")
        (wheel,) = Path(scratch).glob("*.whl")
        unpacked = Path(scratch, "unpacked")
        with zipfile.ZipFile(wheel) as archive:
            for name in archive.namelist():
                if any(fnmatchcase(name, pattern) for pattern in patterns):
                    # zipfile drops permissions, and Humming runs a compiler from its own folder.
                    Path(archive.extract(name, unpacked)).chmod(0o755)
        for entry in sorted(unpacked.iterdir(), key=lambda entry: entry.name == package):
            if not (folder / entry.name).exists():
                entry.rename(folder / entry.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, default=DEFAULT_FOLDER, help="the folder to fill")
    folder = parser.parse_args().wheels
    folder.mkdir(parents=True, exist_ok=True)
    for package in missing_packages(folder):
        _fetch(package, folder)
    print(f"the peers are in {folder}")


if __name__ == "__main__":
    main()
