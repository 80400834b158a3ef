"""What `to_numba` gives."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn_kernels.cpu.predictor import Member, NumbaValue

from ._files.saved import Saved
from ._network import Network


class Predictor(NumbaValue, Saved):
    """Copies of networks, whose mean `@njit` code can call, as an argument or as a global."""

    def __init__(self, networks: list[Network]) -> None:
        super().__init__(networks[0].inputs, list(map(_member, networks)))
        self._networks = networks

    def _describe(self) -> dict[str, Any]:
        members = [network.describe() | {"layers": network.architecture.layers} for network in self._networks]
        return {"inputs": self.inputs, "dtype": self._networks[0].architecture.dtype.name, "members": members}

    def _restore(self, kept: Mapping[str, Any]) -> None:
        sizes = kept["inputs"], np.dtype(kept["dtype"])
        Predictor.__init__(self, [Network.described(each["layers"], *sizes, each) for each in kept["members"]])


def _member(network: Network) -> Member:
    bins = (network.encoder.by_column(), network.encoder.knots) if network.encoder else ()
    return Member(network.architecture.inference, network.parameters, *network.scalings(), *bins)
