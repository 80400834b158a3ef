"""What `to_numba` gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn_kernels.cpu.predictor import NumbaValue

from ._architecture import architecture_of
from ._files.saved import Saved
from ._network import Network


class Predictor(NumbaValue, Saved):
    """A copy of a network that `@njit` code can call, as an argument or as a global."""

    def __init__(self, network: Network) -> None:
        super().__init__(network.architecture.inference, network.parameters, *network.scalings())
        self._network = network

    def _describe(self) -> dict[str, Any]:
        architecture = self._network.architecture
        sizes = {"layers": architecture.layers, "inputs": architecture.inputs, "dtype": architecture.dtype.name}
        return sizes | self._network.describe()

    def _restore(self, kept: Mapping[str, Any]) -> None:
        architecture = architecture_of(kept["layers"], kept["inputs"], np.dtype(kept["dtype"]))
        Predictor.__init__(self, Network.described(architecture, kept))
