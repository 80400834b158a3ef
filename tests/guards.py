"""Memory beside pages that may not be touched, so that a stray access crashes."""

import ctypes
import mmap
import sys
from types import SimpleNamespace

import numpy as np

from fastnn_kernels.cpu import threads

ALLOCATING = [
    "fastnn._network",
    "fastnn._training.optimizer_state",
    "fastnn._backends.online",
    "fastnn_kernels.cpu.program",
    "fastnn_kernels.cpu.threads",
]


def guarded(shape, dtype=np.float64, *, at_end=False):
    """Zeros between two such pages, and flush against one of them. Windows gets no guards."""
    size, page = int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, (size // page + 3) * page), np.uint8)
    for guard in (pages[:page], pages[-page:]) if sys.platform != "win32" else ():
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
    start = page if size % 3 == 0 and not at_end else len(pages) - page - size
    return pages[start : start + size].view(dtype).reshape(shape)


def guarded_copy(array):
    (copy := guarded(array.shape, array.dtype, at_end=True))[...] = array
    return copy


def guard_the_engine(monkeypatch):
    for module in ALLOCATING:
        monkeypatch.setattr(f"{module}.aligned_zeros", guarded)
    for module in ("cpu", "online", "loop"):
        monkeypatch.setattr(f"fastnn._backends.{module}.np", SimpleNamespace(**vars(np) | {"empty": guarded}))
    monkeypatch.setattr(threads, "_SPARE", threads._Spare())
