"""What `to_numba` gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn_kernels.cpu.predictor import NumbaValue

from ._files.saved import Saved
from ._network import Network


class Predictor(NumbaValue, Saved):
    """Copies of networks, whose mean `@njit` code can call, as an argument or as a global."""

    def __init__(self, networks: list[Network]) -> None:
        super().__init__(networks[0].architecture.inference, [(each.parameters, *each.scalings()) for each in networks])
        self._networks = networks

    def _describe(self) -> dict[str, Any]:
        architecture = self._networks[0].architecture
        sizes = {"layers": architecture.layers, "inputs": self.inputs, "dtype": architecture.dtype.name}
        return sizes | {"members": [network.describe() for network in self._networks]}

    def _restore(self, kept: Mapping[str, Any]) -> None:
        sizes = kept["layers"], kept["inputs"], np.dtype(kept["dtype"])
        Predictor.__init__(self, [Network.described(*sizes, member) for member in kept["members"]])
