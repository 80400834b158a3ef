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
        """Those whose mean it predicts. They have the same inputs and outputs."""
        raise NotImplementedError

    def _export_metadata(self) -> dict[str, Any]:
        return {}

    def to_onnx(self, path: storage.PathLike, *, input_dtype: DTypeLike | None = None) -> None:
        """Writes the networks as an ONNX graph from "X" to "Y". Needs the `onnx` extra.

        Unless `input_dtype` is given, "X" has the model's dtype; or float64, if float32 cannot hold a fitted column.
        A model of a raw table has an input for each column that it uses, by that column's name.
        """
        with needing_extra("onnx", "to_onnx"):
            from ._files.onnx import onnx_bytes

        networks = self._networks()
        dtype = _input_dtype(networks) if input_dtype is None else real_dtype("input_dtype", input_dtype)
        if networks[0].fitted_encoder() and dtype != np.float64:
            raise ValueError("a model of a raw table takes its numbers as float64; leave input_dtype out")
        storage.replace_file(path, onnx_bytes(networks, dtype, self._export_metadata()))

    def to_c(self, path: storage.PathLike, name: str = "model") -> None:
        """Writes one C99 file with `void name_predict(const T *x, T *y)`. T is the type of `to_onnx`'s input."""
        from ._files.c import c_source

        networks = _of_numbers(self._networks(), "to_c")
        storage.replace_file(path, c_source(networks, name, _input_dtype(networks)).encode())

    def to_numba(self) -> Any:
        """A copy that `@njit` code can call on one row, as `predictor.predict(x, out)`."""
        from ._predictor import Predictor

        return Predictor([network.copy() for network in _of_numbers(self._networks(), "to_numba")])


def _of_numbers(networks: Sequence[Network], export: str) -> Sequence[Network]:
    for encoder in filter(None, (network.fitted_encoder() for network in networks)):
        encoder.require_numbers(export)
    return networks


@np.errstate(over="ignore")
def _input_dtype(networks: Sequence[Network]) -> np.dtype:
    """The networks' own, unless that would round away part of a column that a scaler magnifies."""
    for offset, factor in filter(None, (network.scaling("inputs") for network in networks)):
        loses = np.abs(offset) * factor * np.finfo(np.float32).epsneg > LOST_IN_FLOAT32
        if (loses | (np.abs(np.log10(factor)) > 30)).any():  # or it lies near the ends of float32's range
            return np.dtype(np.float64)
    return np.dtype(np.float64) if networks[0].encoder else networks[0].architecture.dtype
