"""What a model and an ensemble both become outside Python."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._arguments import needing_extra, real_dtype
from ._files import storage
from ._network import Network

LOST_IN_FLOAT32 = 1e-4  # of a column's spread, above which the input is float64


class Exported:
    def _networks(self) -> Sequence[Network]:
        """Those whose mean it predicts. They have one architecture."""
        raise NotImplementedError

    def to_onnx(self, path: storage.PathLike, *, input_dtype: DTypeLike | None = None) -> None:
        """Writes `predict` as an ONNX graph from "X" to "Y". Needs the `onnx` extra.

        Unless `input_dtype` is given, "X" has the model's dtype; or float64, if float32 cannot hold a fitted column.
        """
        with needing_extra("onnx", "to_onnx"):
            from ._files.onnx import onnx_bytes

        networks = self._networks()
        dtype = _input_dtype(networks) if input_dtype is None else real_dtype("input_dtype", input_dtype)
        storage.replace_file(path, onnx_bytes(networks, dtype))

    def to_c(self, path: storage.PathLike, name: str = "model") -> None:
        """Writes one C99 file with `void name_predict(const T *x, T *y)`. T is the type of `to_onnx`'s input."""
        from ._files.c import c_source

        networks = self._networks()
        storage.replace_file(path, c_source(networks, name, _input_dtype(networks)).encode())

    def to_numba(self) -> Any:
        """A copy that `@njit` code can call on one row, as `predictor.predict(x, out)`."""
        from ._predictor import Predictor

        return Predictor([network.copy() for network in self._networks()])


@np.errstate(over="ignore")
def _input_dtype(networks: Sequence[Network]) -> np.dtype:
    """The networks' own, unless that would round away part of a column that a scaler magnifies."""
    for offset, factor in filter(None, (network.scaling("inputs") for network in networks)):
        loses = np.abs(offset) * factor * np.finfo(np.float32).epsneg > LOST_IN_FLOAT32
        if (loses | (np.abs(np.log10(factor)) > 30)).any():  # or it lies near the ends of float32's range
            return np.dtype(np.float64)
    return networks[0].architecture.dtype
