"""What the backends that work in the host's own arrays have in common."""

import numpy as np

from fastnn_kernels.plan.layout import Layout

from .._data.device import DeviceFeatures
from .._data.tables import all_finite
from .protocol import Dataset, Pass, Trained


class HostEngine:
    def __init__(self, layout: Layout, parameters: np.ndarray) -> None:
        self.layout, self.parameters = layout, parameters
        self._saved = np.empty((0, layout.size), layout.dtype)

    def save(self, moments: np.ndarray) -> None:
        if len(self._saved) != 1 + len(moments):
            self._saved = np.empty((1 + len(moments), self.layout.size), self.layout.dtype)
        self._moments, self._saved[0], self._saved[1:] = moments, self.parameters, moments

    def undo(self) -> None:
        self.parameters[...], self._moments[...] = self._saved[0], self._saved[1:]

    def current(self) -> np.ndarray:
        return self.parameters

    def release(self) -> None:
        pass

    def outcome(self, loss: float, plan: Pass) -> Trained:
        return Trained(loss, all_finite(self.parameters) and all_finite(plan.moments))


def require_host(data: Dataset) -> None:
    if isinstance(data.features, DeviceFeatures):
        raise ValueError('X is on the GPU: use device="cuda", or copy it to the host')
