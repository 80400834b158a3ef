"""Arrays that are already on a GPU, such as CuPy's and PyTorch's. Nothing of CUDA is imported until one is seen."""

from typing import Any

import numpy as np


def is_on_device(values: Any) -> bool:
    return hasattr(values, "__cuda_array_interface__")


def to_host(values: Any) -> np.ndarray:
    """By PyTorch's method, Numba's or CuPy's. JAX has none, and converts by itself."""
    copy = next((getattr(values, name) for name in ("cpu", "copy_to_host", "get") if hasattr(values, name)), None)
    return np.asarray(copy() if copy else values)


class DeviceFeatures:
    """A table of features that is checked where it lies."""

    def __init__(self, values: Any, name: str, dtype: np.dtype | None) -> None:
        from fastnn_kernels.cuda.tables import DeviceTable

        interface = values.__cuda_array_interface__
        self.shape, kind = tuple(interface["shape"]), np.dtype(interface["typestr"])
        if len(self.shape) != 2 or 0 in self.shape:
            raise ValueError(f"{name} must have rows and columns, but has shape {self.shape}")
        if kind.kind not in "biuf" or kind == np.float16:
            raise ValueError(f"{name} is on the GPU with dtype {kind}; convert it to float32")
        self.original, self.table = values, DeviceTable.borrowed(values)
        *_, lows, highs = self.table.surveyed()
        sizes = np.maximum(-lows, highs)
        if sizes.max() > np.finfo(np.float64 if dtype is None else dtype).max:
            cause = "NaN or infinity" if np.isinf(sizes.max()) else f"a value too large for {dtype}"
            raise ValueError(f"{name} has {cause} in column {sizes.argmax()}")
