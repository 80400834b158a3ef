"""What runs kernels: a GPU, or its twin on the CPU."""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from .block import Kernel
from .tuning import Limits


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    address: int
    number: int = 0


class BlasMatrix(NamedTuple):
    """A row-major matrix, or its transpose."""

    address: int
    stride: int
    transposed: bool = False


class Gemm(NamedTuple):
    """result = left @ right."""

    dtype: np.dtype
    precision: str | None  # to which the factors may be rounded
    rows: int
    columns: int
    depth: int
    left: BlasMatrix
    right: BlasMatrix
    result: BlasMatrix


class Device:
    """Work runs in the order in which it is given. All of it is given inside `with device`, one thread at a time."""

    def __init__(self, ordinal: int, limits: Limits) -> None:
        self.ordinal, self.limits, self.lock = ordinal, limits, threading.RLock()
        self.loaded = weakref.WeakKeyDictionary[Kernel, Any]()

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Before their first launch, and so never while a graph is being recorded."""
        if missing := [kernel for kernel in dict.fromkeys(kernels) if kernel not in self.loaded]:
            self.loaded.update(zip(missing, self.build(missing), strict=True))

    def build(self, kernels: Sequence[Kernel]) -> list[Any]:
        raise NotImplementedError

    def launch(self, launch: Launch) -> None:
        raise NotImplementedError

    def launch_together(self, launches: Sequence[Launch]) -> None:
        """They need nothing from each other, so they may overlap."""
        for launch in launches:
            self.launch(launch)

    def gemm(self, product: Gemm) -> None:
        raise NotImplementedError

    def recorded(self, launches: Callable[[], None]) -> Callable[[], None]:
        """`launches` as a graph, which replays for a fraction of the cost of making them."""
        raise NotImplementedError

    def allocate(self, size: int, owner: object, *, exported: bool) -> int:
        """The address of `size` bytes, which last as long as `owner`. Other libraries may read `exported` ones."""
        raise NotImplementedError

    def write(self, address: int, data: np.ndarray) -> None:
        """From contiguous `data`, which may change as soon as this returns."""
        raise NotImplementedError

    def read(self, address: int, data: np.ndarray) -> None:
        """Waits for all the work so far."""
        raise NotImplementedError

    def copy(self, target: int, source: int, size: int) -> None:
        raise NotImplementedError

    def clear(self, address: int, size: int) -> None:
        raise NotImplementedError

    def synchronize(self) -> None:
        """Waits for all work on the device, other libraries' too."""
        raise NotImplementedError

    def free_share(self) -> float:
        """Of its memory."""
        raise NotImplementedError


class Buffer:
    """An array in a device's memory. An empty one has the address 0."""

    def __init__(self, device: Device, size: int, dtype: DTypeLike, *, exported: bool = False) -> None:
        self.device, self.size, self.dtype = device, size, np.dtype(dtype)
        self.address = device.allocate(size * self.dtype.itemsize, self, exported=exported) if size else 0

    @staticmethod
    def of(device: Device, array: np.ndarray) -> "Buffer":
        buffer = Buffer(device, array.size, array.dtype)
        buffer.write(array)
        return buffer

    def at(self, index: int) -> int:
        return self.address + index * self.dtype.itemsize

    def cleared(self) -> "Buffer":
        if self.size:
            self.device.clear(self.address, self.size * self.dtype.itemsize)
        return self

    def write(self, array: np.ndarray) -> None:
        """To the start of the buffer."""
        assert array.dtype == self.dtype
        assert array.size <= self.size
        if array.size:
            self.device.write(self.address, np.ascontiguousarray(array))

    def read(self, count: int | None = None, start: int = 0) -> np.ndarray:
        array = np.empty(self.size if count is None else count, self.dtype)
        if array.size:
            self.device.read(self.at(start), array)
        return array
