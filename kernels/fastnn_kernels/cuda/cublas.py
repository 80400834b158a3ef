"""cuBLAS's matrix product, for wide layers. It computes in the network's dtype, without TF32."""

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np

from .primitives import SIMULATED
from .runtime import Buffer, stream

WORKSPACE_BYTES = 32 << 20  # given in advance, since cuBLAS must not allocate inside a graph


class Rows(NamedTuple):
    """A row-major matrix, or its transpose."""

    address: int
    stride: int
    transposed: bool = False


@functools.cache
def library() -> tuple[Any, ctypes.c_void_p, Buffer]:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    blas, handle = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path), ctypes.c_void_p()
    workspace = Buffer(WORKSPACE_BYTES, np.uint8)
    _check(blas.cublasCreate_v2(ctypes.byref(handle)))
    _check(blas.cublasSetStream_v2(handle, ctypes.c_void_p(int(stream()))))
    _check(blas.cublasSetWorkspace_v2(handle, ctypes.c_void_p(workspace.address), ctypes.c_size_t(WORKSPACE_BYTES)))
    return blas, handle, workspace


def gemm(
    dtype: np.dtype, rows: int, columns: int, depth: int, left: Rows, right: Rows, result: Rows, adds: bool
) -> None:
    """result = left @ right, or += if it `adds`."""
    if SIMULATED:
        target = _simulated(result, rows, columns, dtype)
        target[...] = _simulated(left, rows, depth, dtype) @ _simulated(right, depth, columns, dtype) + (
            target if adds else 0
        )
        return
    blas, handle, _ = library()
    routine, number = (
        (blas.cublasSgemm_v2, ctypes.c_float) if dtype == np.float32 else (blas.cublasDgemm_v2, ctypes.c_double)
    )
    one, kept = ctypes.byref(number(1)), ctypes.byref(number(adds))
    # cuBLAS is column-major, so it sees every matrix transposed, and is asked for right.T @ left.T.
    b, a, c = ((ctypes.c_void_p(matrix.address), matrix.stride) for matrix in (right, left, result))
    _check(routine(handle, int(right.transposed), int(left.transposed), columns, rows, depth, one, *b, *a, kept, *c))


def _simulated(matrix: Rows, rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    from .simulator import view

    steps = (1, matrix.stride) if matrix.transposed else (matrix.stride, 1)
    return np.ndarray((rows, columns), dtype, view(matrix.address, dtype), 0, [step * dtype.itemsize for step in steps])


def _check(status: int) -> None:
    if status:
        raise (MemoryError if status == 3 else RuntimeError)(f"cuBLAS failed with status {status}")
