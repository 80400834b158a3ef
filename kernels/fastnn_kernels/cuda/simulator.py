"""The primitives under NUMBA_ENABLE_CUDASIM, where a pointer is a NumPy view, and so is checked."""

import bisect
import threading
import weakref
from typing import Any

import numpy as np
from numba.cuda.simulator.kernel import _get_kernel_context

_ALLOCATIONS: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()


def register(memory: np.ndarray) -> int:
    _ALLOCATIONS[memory.ctypes.data] = memory
    return memory.ctypes.data


def view(address: int, dtype: np.dtype) -> np.ndarray:
    """From `address` to the end of the allocation that holds it."""
    if not address:
        return np.empty(0, dtype)
    starts = sorted(_ALLOCATIONS)
    start = starts[bisect.bisect(starts, address) - 1]
    memory = _ALLOCATIONS[start][address - start :]
    return memory[: len(memory) // dtype.itemsize * dtype.itemsize].view(dtype)


def vector(data: np.ndarray, position: int, length: int) -> np.ndarray:
    """What one 16-byte instruction reaches. A GPU faults if it is not aligned."""
    elements = data[position : position + length].reshape(length)
    assert elements.ctypes.data % 16 == 0
    return elements


class Record:
    """Fields as attributes. Integers are Python's, since compiled code widens them too."""

    def __init__(self, record: Any) -> None:
        vars(self)["_record"] = record

    def __getattr__(self, name: str) -> Any:
        field = self._record[name]
        value = Record(field) if field.dtype.names else field.tolist() if field.dtype.kind == "i" else field
        return vars(self).setdefault(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        self._record[name] = vars(self)[name] = value


def barrier() -> None:
    threading.current_thread().syncthreads()  # type: ignore[attr-defined]


def shared_memory(like: Any) -> np.ndarray:
    return _get_kernel_context().shared.array(0, like.dtype)
