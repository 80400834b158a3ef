"""A real GPU: its memory, launches and graphs. Every call into the driver is here."""

import contextlib
import ctypes
import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver, nvjitlink

from ..memory import address as address_of
from .block import Kernel
from .compiler import compiled
from .cublas import Cublas
from .device import Device, Gemm, Launch
from .tuning import Limits, power_of_two

LEAST_CAPABILITY = 75
SIDE_STREAMS = 16
# Small buffers are kept for reuse, since a search needs thousands and freeing one waits for the whole GPU.
LARGEST_POOLED, POOL_BYTES = 1 << 20, 256 << 20
ARGUMENT_TYPES = (ctypes.c_int64, ctypes.c_int32)
NO_GPU = (
    'device="cuda" found no usable NVIDIA GPU and driver. Check that nvidia-smi runs, and that '
    'CUDA_VISIBLE_DEVICES hides none; or use device="cpu"'
)


class Gpu(Device):
    """It works in the GPU's primary context, as PyTorch, CuPy and JAX do, so that their addresses are good here."""

    def __init__(self, ordinal: int) -> None:
        handle = _checked(driver.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(driver.cuDeviceGetAttribute(code, handle))

        self.capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if self.capability < LEAST_CAPABILITY:
            raise RuntimeError(
                f'GPU {ordinal} has compute capability {self.capability / 10}, and device="cuda" needs 7.5 or more '
                '(a T4, a GeForce RTX 20 or later); use device="cpu"'
            )
        limits = Limits(attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        super().__init__(ordinal, limits)
        self._context, self._depth = _checked(driver.cuDevicePrimaryCtxRetain(handle)), 0
        self._pool, self._pooled_bytes = defaultdict[int, list[int]](list), 0
        self._garbage = deque[Callable[[], Any]]()
        with self:
            self._stream = _new_stream()

    @staticmethod
    @functools.cache
    def count() -> int:
        try:
            _checked(driver.cuInit(0))
        except (RuntimeError, OSError) as error:
            raise RuntimeError(NO_GPU) from error
        supported, installed = _checked(driver.cuDriverGetVersion()) // 1000, nvjitlink.version()[0]
        if supported < installed:
            swap = 'or in a new environment, run pip install ".[cuda12]"' if supported == 12 else 'or use device="cpu"'
            raise RuntimeError(
                f"the NVIDIA driver supports CUDA {supported}, but the installed compiler is for CUDA {installed}. "
                f"Update the driver; {swap}"
            )
        return _checked(driver.cuDeviceGetCount())

    @staticmethod
    def owner_of(address: int) -> int:
        status, ordinal = driver.cuPointerGetAttribute(
            driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
        )
        if status != driver.CUresult.CUDA_SUCCESS:
            raise ValueError(f"an array says that it is on a GPU, but none holds its address ({status.name})")
        return int(ordinal)

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._context))
        try:
            super().__enter__()
        except BaseException:
            driver.cuCtxPopCurrent()
            raise
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            if self._depth == 1:
                self._take_out_garbage()
        finally:
            self._depth -= 1
            super().__exit__()
            driver.cuCtxPopCurrent()

    def build(self, kernels: Sequence[Kernel]) -> list[Any]:
        functions, most_shared = [], driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel, cubin in zip(kernels, compiled(kernels, self.capability), strict=True):
            module = _checked(driver.cuModuleLoadData(cubin))
            self._when_gone(kernel, driver.cuModuleUnload, module)
            functions.append(_checked(driver.cuModuleGetFunction(module, kernel.name.encode())))
            _checked(driver.cuFuncSetAttribute(functions[-1], most_shared, kernel.shared_bytes))
        return functions

    def launch(self, launch: Launch, stream: Any = None) -> None:
        kernel, blocks, *arguments = launch
        sizes = blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes
        stream = self._stream if stream is None else stream
        _checked(driver.cuLaunchKernel(self.loaded[kernel], *sizes, stream, (tuple(arguments), ARGUMENT_TYPES), 0))

    def launch_together(self, launches: Sequence[Launch]) -> None:
        if len(launches) == 1:
            self.launch(launches[0])
            return
        streams = self._side_streams[: len(launches)]
        _checked(driver.cuStreamSynchronize(self._stream))
        try:
            for index, launch in enumerate(launches):
                self.launch(launch, streams[index % SIDE_STREAMS])
            for stream in streams:
                _checked(driver.cuStreamSynchronize(stream))
        except BaseException:  # such as Ctrl-C. What comes next must not overtake them
            self.synchronize()
            raise

    @functools.cached_property
    def _side_streams(self) -> list[Any]:
        return [_new_stream() for _ in range(SIDE_STREAMS)]

    @functools.cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self, int(self._stream))

    def gemm(self, product: Gemm) -> None:
        self._cublas.gemm(product)

    def recorded(self, launches: Callable[[], None]) -> Callable[[], None]:
        _checked(driver.cuStreamBeginCapture(self._stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            launches()
        finally:
            ended = driver.cuStreamEndCapture(self._stream)
        graph = _checked(ended)
        executable = _checked(driver.cuGraphInstantiate(graph, 0))
        _checked(driver.cuGraphDestroy(graph))

        def replay() -> None:
            _checked(driver.cuGraphLaunch(executable, self._stream))

        self._when_gone(replay, driver.cuGraphExecDestroy, executable)
        return replay

    def allocate(self, size: int, owner: object, *, exported: bool) -> int:
        self._take_out_garbage()
        is_pooled = size <= LARGEST_POOLED and not exported
        size = power_of_two(size) if is_pooled else size
        if is_pooled and self._pool[size]:
            address, self._pooled_bytes = self._pool[size].pop(), self._pooled_bytes - size
        else:
            returned = driver.cuMemAlloc(size)
            if returned[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise MemoryError(
                    f"the GPU has no room for another {size / 1e6:,.0f} MB; free some of its memory, "
                    'use fewer rows or a smaller batch, or use device="cpu"'
                )
            address = int(_checked(returned))
        self._when_gone(owner, self._release, address, size if is_pooled else None)
        return address

    def _release(self, address: int, pooled_size: int | None) -> None:
        if pooled_size and self._pooled_bytes < POOL_BYTES:  # its next user comes later in the same stream
            self._pool[pooled_size].append(address)
            self._pooled_bytes += pooled_size
        else:
            driver.cuCtxSynchronize()
            driver.cuMemFree(address)

    def _when_gone(self, owner: object, release: Callable[..., Any], *arguments: Any) -> None:
        weakref.finalize(owner, self._discard, functools.partial(release, *arguments))

    def _discard(self, release: Callable[[], Any]) -> None:
        """This runs in any thread and at any time. While the device is in use, even by this thread, it only queues."""
        self._garbage.append(release)
        if self.lock.acquire(False):
            try:
                if not self._depth:
                    with contextlib.suppress(RuntimeError), self:  # the driver may be gone, as it is after a fork
                        pass
            finally:
                self.lock.release()

    def _take_out_garbage(self) -> None:
        while self._garbage:
            self._garbage.popleft()()

    def write(self, address: int, data: np.ndarray) -> None:
        _checked(driver.cuMemcpyHtoDAsync(address, address_of(data), data.nbytes, self._stream))
        if data.base is not None:  # the driver takes its own copy at once, unless another library has pinned this
            _checked(driver.cuStreamSynchronize(self._stream))

    def read(self, address: int, data: np.ndarray) -> None:
        _checked(driver.cuMemcpyDtoHAsync(address_of(data), address, data.nbytes, self._stream))
        _checked(driver.cuStreamSynchronize(self._stream))

    def copy(self, target: int, source: int, size: int) -> None:
        _checked(driver.cuMemcpyDtoDAsync(target, source, size, self._stream))

    def clear(self, address: int, size: int) -> None:
        _checked(driver.cuMemsetD8Async(address, 0, size, self._stream))

    def synchronize(self) -> None:
        _checked(driver.cuCtxSynchronize())

    def free_share(self) -> float:
        _checked(returned := driver.cuMemGetInfo())
        return returned[1] / returned[2]


def _new_stream() -> Any:
    """Non-blocking, so that recording a graph does not break another thread's work on the default stream."""
    return _checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {returned[0].name}")
    return returned[-1]
