"""cuBLAS's matrix product, for wide layers."""

import ctypes

import numpy as np

from .device import Buffer, Device, Gemm

WORKSPACE_BYTES = 32 << 20  # given in advance, since cuBLAS must not allocate inside a graph
# From cublas_api.h and library_types.h. With these the matrices stay float32, and cuBLAS rounds the factors.
COMPUTE_TYPES = {"bfloat16": 75, "tf32": 77}  # CUBLAS_COMPUTE_32F_FAST_16BF and _TF32
CUDA_R_32F, GEMM_DEFAULT, ALLOC_FAILED = 0, -1, 3


class Cublas:
    def __init__(self, device: Device, stream: int) -> None:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        self._blas = blas = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle, self._workspace = ctypes.c_void_p(), Buffer(device, WORKSPACE_BYTES, np.uint8)
        _check(blas.cublasCreate_v2(ctypes.byref(self._handle)))
        _check(blas.cublasSetStream_v2(self._handle, ctypes.c_void_p(stream)))
        workspace = ctypes.c_void_p(self._workspace.address), ctypes.c_size_t(WORKSPACE_BYTES)
        _check(blas.cublasSetWorkspace_v2(self._handle, *workspace))

    def gemm(self, product: Gemm) -> None:
        dtype, precision, rows, columns, depth, left, right, result = product
        routine, number = (
            (self._blas.cublasDgemm_v2, ctypes.c_double)
            if dtype == np.float64
            else (self._blas.cublasGemmEx if precision else self._blas.cublasSgemm_v2, ctypes.c_float)
        )
        one, zero = ctypes.byref(number(1)), ctypes.byref(number(0))
        kind, method = ([CUDA_R_32F], [COMPUTE_TYPES[precision], GEMM_DEFAULT]) if precision else ([], [])
        # cuBLAS is column-major, so it sees every matrix transposed, and is asked for right.T @ left.T.
        b, a, c = ((ctypes.c_void_p(matrix.address), *kind, matrix.stride) for matrix in (right, left, result))
        shape = int(right.transposed), int(left.transposed), columns, rows, depth
        _check(routine(self._handle, *shape, one, *b, *a, zero, *c, *method))


def _check(status: int) -> None:
    if status:
        raise (MemoryError if status == ALLOC_FAILED else RuntimeError)(f"cuBLAS failed with status {status}")
