"""Why device="cuda" cannot be used, if it cannot."""

import importlib.util


def require_gpu() -> None:
    if not importlib.util.find_spec("numba_cuda"):
        raise ImportError('device="cuda" needs the cuda extra: in a clone of fastnn, run pip install ".[cuda]"')
    from numba import cuda

    if not cuda.is_available():
        raise RuntimeError(
            'device="cuda" found no usable NVIDIA GPU and driver. Check that nvidia-smi runs and reports CUDA 13 '
            'or later, and that CUDA_VISIBLE_DEVICES hides none; or use device="cpu"'
        )
