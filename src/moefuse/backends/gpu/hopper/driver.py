"""Loading machine code and launching it on torch's current stream, through CUDA's driver."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from cuda.bindings import driver as cuda

from moefuse.backends.gpu.hopper import compiler
from moefuse.backends.gpu.hopper.plan import Card, Launch

_SUCCESS = cuda.CUresult.CUDA_SUCCESS


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != _SUCCESS:
        raise RuntimeError(f"CUDA's driver answered {result[0].name}")
    return result[-1]


@functools.lru_cache(maxsize=4096)
def _configuration(launch: Launch, stream: int) -> Any:
    pdl = cuda.CUlaunchAttribute()
    pdl.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    attributes = [pdl]
    if launch.cluster > 1:
        cluster = cuda.CUlaunchAttribute()
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        cluster.value.clusterDim.x = launch.cluster
        cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
        attributes.append(cluster)
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.blockDimX = launch.blocks, launch.threads
    configuration.gridDimY = configuration.gridDimZ = 1
    configuration.blockDimY = configuration.blockDimZ = 1
    configuration.sharedMemBytes = launch.shared_bytes
    configuration.hStream = cuda.CUstream(stream)
    configuration.attrs, configuration.numAttrs = attributes, len(attributes)
    return configuration


class Device:
    """One GPU, and the kernels loaded on it."""

    def __init__(self, index: int) -> None:
        properties: Any = torch.cuda.get_device_properties(index)
        if (properties.major, properties.minor) != (9, 0):
            raise ValueError(
                f"the hopper backend cannot run on {properties.name}; use MOEFUSE_BACKEND=triton"
            )
        self.index = index
        self.card = Card(properties.multi_processor_count, properties.shared_memory_per_block_optin)
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(index))))
        self._modules: dict[str, Any] = {}

    def load(self, sources: dict[str, str]) -> dict[str, Any]:
        """The kernel of each name from its source. New sources compile side by side."""
        new = list({source for source in sources.values() if source not in self._modules})
        with ThreadPoolExecutor() as pool:
            codes = list(pool.map(compiler.machine_code, new))
        with self._current():
            for source, code in zip(new, codes, strict=True):
                self._modules[source] = _checked(cuda.cuModuleLoadData(code))
            return {name: self._kernel(name, source) for name, source in sources.items()}

    def _kernel(self, name: str, source: str) -> Any:
        symbol = f"moefuse_{name}".encode()
        kernel = _checked(cuda.cuModuleGetFunction(self._modules[source], symbol))
        names = cuda.CUfunction_attribute
        fixed = _checked(cuda.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel))
        for attribute, value in (
            (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.card.shared_bytes - fixed),
            # Kernels overlap on a multiprocessor only if they divide its memory alike.
            (names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ):
            _checked(cuda.cuFuncSetAttribute(kernel, attribute, value))
        return kernel

    def run(self, *steps: tuple[Any, Launch, bytes]) -> None:
        """Launch each kernel with PDL: it may start early, and itself waits for the one before."""
        if int(cuda.cuCtxGetCurrent()[1]) != int(self._context):  # another device, or a new thread
            with self._current():
                return self.run(*steps)
        # The public spelling builds a Stream object, which takes as long as a launch.
        stream = torch._C._cuda_getCurrentRawStream(self.index)
        for kernel, launch, arguments in steps:
            pointer = ctypes.c_char_p(arguments)
            configuration = _configuration(launch, stream)
            result = cuda.cuLaunchKernelEx(configuration, kernel, ctypes.addressof(pointer), 0)
            if result[0] != _SUCCESS:
                _checked(result)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _checked(cuda.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()


@functools.cache
def device(index: int) -> Device:
    return Device(index)
