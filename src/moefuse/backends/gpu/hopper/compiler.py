"""From CUDA source to sm_90a machine code, through NVRTC and a cache on disk. Needs no GPU."""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from moefuse.backends.gpu.hopper import wgmma

_OPTIONS = [b"--gpu-architecture=sm_90a", b"--std=c++20", b"--device-as-default-execution-space"]
_DIGEST_BYTES = hashlib.sha256().digest_size


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values[0] if len(values) == 1 else tuple(values)


def version() -> tuple[int, int]:
    return _checked(nvrtc.nvrtcVersion())


@functools.cache
def _headers() -> dict[bytes, bytes]:
    files = sorted(Path(__file__).with_name("device").glob("*.cuh"))
    headers = {file.name.encode(): file.read_bytes() for file in files}
    return headers | {b"wgmma.cuh": wgmma.header().encode()}


def compile_source(source: str, *extra_options: str) -> tuple[bytes, str]:
    """The machine code, and the compiler's remarks."""
    names, texts = list(_headers()), list(_headers().values())
    program = _checked(
        nvrtc.nvrtcCreateProgram(source.encode(), b"moefuse.cu", len(names), texts, names)
    )
    try:
        options = _OPTIONS + [option.encode() for option in extra_options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        remarks = log.decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(
                f"NVRTC could not compile a kernel; MOEFUSE_BACKEND=triton avoids it:\n{remarks}"
            )
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), remarks
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cache_folder() -> Path:
    if chosen := os.environ.get("MOEFUSE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moefuse"


def machine_code(source: str) -> bytes:
    """A cache that is damaged or cannot be written only costs the time to compile."""
    key = hashlib.sha256(repr((source, _headers(), _OPTIONS, version())).encode()).hexdigest()
    with contextlib.suppress(OSError, RuntimeError):  # the latter: no home folder
        stored = (_cache_folder() / key).read_bytes()
        digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            return code
    code, _ = compile_source(source)
    with contextlib.suppress(OSError, RuntimeError):
        folder = _cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
            partial.write(hashlib.sha256(code).digest() + code)
        Path(partial.name).replace(folder / key)
    return code
