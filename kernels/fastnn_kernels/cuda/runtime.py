"""The device, its memory, launches and graphs. All calls into the driver are here, beside the simulator's."""

import contextlib
import functools
import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import cuda

from ..digest import compiler_settings, source_digest
from .primitives import SIMULATED

if SIMULATED:
    from . import simulator
else:
    from cuda.bindings import driver

MAX_THREADS = 512


def most_threads(kernel: str, dtype: np.dtype) -> int:
    """Half as many threads get twice the registers, which these cases need so as not to spill."""
    return MAX_THREADS // 2 if dtype == np.float64 or kernel == "blocks_off_chip" else MAX_THREADS


class Limits(NamedTuple):
    processors: int
    shared_bytes: int  # the most that a block can have
    phase_threads: int  # in a block of a phase
    block_threads: int  # in a block that has a job to itself


SIMULATED_LIMITS = Limits(processors=3, shared_bytes=48 << 10, phase_threads=4, block_threads=4)


@functools.cache
def limits() -> Limits:
    if SIMULATED:
        return SIMULATED_LIMITS
    gpu = cuda.get_current_device()
    return Limits(gpu.MULTIPROCESSOR_COUNT, gpu.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, MAX_THREADS, 256)


@functools.cache
def stream() -> Any:
    """Everything runs in order on this one, because the default stream cannot be captured in a graph."""
    return cuda.stream()


def free_share() -> float:
    free, total = (1, 1) if SIMULATED else cuda.current_context().get_memory_info()
    return free / total


class Buffer:
    def __init__(self, size: int, dtype: Any) -> None:
        self.size, self.dtype = size, np.dtype(dtype)
        try:
            self._bytes = cuda.device_array(max(1, size * self.dtype.itemsize), np.uint8)
        except Exception as error:
            if "OUT_OF_MEMORY" not in str(error):
                raise
            raise MemoryError(
                f"the GPU has no room for another {size * self.dtype.itemsize / 1e6:,.0f} MB; free some of its memory, "
                'use fewer rows or a smaller batch, or use device="cpu"'
            ) from error
        self.address: int = (
            simulator.register(self._bytes._ary) if SIMULATED else self._bytes.__cuda_array_interface__["data"][0]
        )

    @staticmethod
    def of(array: np.ndarray) -> "Buffer":
        buffer = Buffer(array.size, array.dtype)
        buffer.write(array)
        return buffer

    def write(self, array: np.ndarray) -> None:
        """To the start of the buffer. The driver has taken its own copy by the time this returns."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if data.size:
            self._start(data.size).copy_to_device(data, stream=stream())

    def read(self, count: int | None = None) -> np.ndarray:
        array = np.empty(self.size if count is None else count, self.dtype)
        if array.size:
            self._start(array.nbytes).copy_to_host(array.view(np.uint8), stream=stream())
        stream().synchronize()
        return array

    def _start(self, size: int) -> Any:
        return self._bytes if size == self._bytes.size else self._bytes[:size]


class Kernel:
    """A decorator. Call the result as kernel(grid, threads, *arguments, shared_bytes=...)."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function, self._compiled = function, dict[tuple[Any, ...], Any]()

    def __call__(self, grid: Any, threads: int, *arguments: Any, shared_bytes: int = 0) -> None:
        self.prepared(*arguments)(grid, threads, shared_bytes)(*arguments)

    def prepared(self, *arguments: Any) -> Callable[[Any, int, int], Any]:
        """Compiles and loads it, which cannot be done while a graph is being captured."""
        kinds = tuple(map(type, arguments))
        if kinds not in self._compiled:
            self._compiled[kinds] = functools.lru_cache(256)(functools.partial(_configured, self._compile(arguments)))
        return self._compiled[kinds]

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        if SIMULATED:
            return cuda.jit(self.function)
        signature = tuple(map(numba.typeof, arguments))
        # The cache's files are named after the function, so this keys them on every source.
        self.function.__qualname__ = (
            f"{self.function.__name__}_{source_digest()[:16]}_{zlib.crc32(compiler_settings().encode())}"
        )
        threads = most_threads(self.function.__name__, np.asarray(arguments[-1]).dtype)
        dispatcher = cuda.jit(launch_bounds=threads)(self.function)
        with contextlib.suppress(RuntimeError):  # nowhere is writable, so each process compiles
            dispatcher.enable_caching()
        loaded = dispatcher.compile(signature).library.get_cufunc()
        most_shared = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(
            driver.cuKernelSetAttribute(most_shared, limits().shared_bytes, loaded.handle, cuda.get_current_device().id)
        )
        return dispatcher


def _configured(dispatcher: Any, grid: Any, threads: int, shared_bytes: int) -> Any:
    if SIMULATED:
        return lambda *arguments: dispatcher[grid, threads, stream(), shared_bytes](*arguments)
    with warnings.catch_warnings(action="ignore"):  # that few blocks cannot fill the GPU
        return dispatcher[grid, threads, stream(), shared_bytes]


def recorded(launches: Callable[[], None]) -> Callable[[], None]:
    """`launches` as a graph, which replays for a fraction of the cost of launching them."""
    if SIMULATED:
        return launches
    handle = driver.CUstream(int(stream()))
    _checked(driver.cuStreamBeginCapture(handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        launches()
    finally:
        ended = driver.cuStreamEndCapture(handle)
    graph = _checked(ended)
    executable = _checked(driver.cuGraphInstantiate(graph, 0))
    _checked(driver.cuGraphDestroy(graph))

    def replay() -> None:
        _checked(driver.cuGraphLaunch(executable, handle))

    weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
    return replay


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {returned[0].name}")
    return returned[-1]
