"""Where a network's numbers lie on the device: its parameters, their transposes, and then the optimizer's moments."""

import functools
from collections.abc import Iterable

import numpy as np

from ..formulas.updates import RULES, moment_count
from ..graph.layout import Segment
from ..graph.operations import Linear
from ..graph.tensors import Graph, Parameter
from .block import QUAD, padded
from .lowering import KEPT_GRAPHS
from .tuning import GpuTuning

MOST_MOMENTS = max(map(moment_count, RULES.values()))
UPDATE_ROWS = 16  # that an update costs as much as


def is_wide(parameter: Parameter, tuning: GpuTuning) -> bool:
    return len(parameter.shape) == 2 and parameter.shape[0] * parameter.shape[1] >= tuning.wide_weights


class StateLayout:
    """Matrices are padded with zeros to whole quads, both ways.

    Weights that are gone back through also have a `transposed` copy, so that one product serves both ways.
    """

    def __init__(self, graph: Graph, transposed: Iterable[Parameter], tuning: GpuTuning) -> None:
        self.host, self.dtype, self.size = graph.layout, graph.dtype, 0
        self.segments = {parameter.name: self._placed(parameter.shape) for parameter in graph.parameters}
        self.parameter_size = self.size
        self.transposes = {
            # A spare quad in each row spreads the update's stores over the banks of shared memory.
            parameter.name: self._placed(parameter.shape[::-1], spare=QUAD)
            for parameter in transposed
            if len(parameter.shape) == 2 and not is_wide(parameter, tuning)
        }
        self.capacity = self.size_with(MOST_MOMENTS)
        if self.capacity >= 2**31:
            raise ValueError(f'device="cuda" holds fewer than 2**31 numbers of state, not {self.capacity:,}')
        self.signature = repr((self.segments, self.transposes))

    @staticmethod
    @functools.lru_cache(KEPT_GRAPHS)
    def for_training(forward: Graph, tuning: GpuTuning) -> "StateLayout":
        """That goes back through all the weights but those that read the features."""
        products = (op for op in forward.operations.values() if isinstance(op, Linear) and op.x != forward.features)
        return StateLayout(forward, [op.weights for op in products], tuning)

    def _placed(self, shape: tuple[int, ...], spare: int = 0) -> Segment:
        rows, columns = (1, *shape)[-2:]
        segment = Segment(self.size, rows, columns, padded(columns) + spare)
        self.size += segment.stride * (padded(rows) if len(shape) == 2 else 1)
        return segment

    def size_with(self, moments: int) -> int:
        """Which is also where the next moment starts."""
        return self.size + moments * self.parameter_size

    def step_work(self, rows: float) -> float:
        """In rows × parameters."""
        return (rows + UPDATE_ROWS) * self.parameter_size

    def packed(self, parameters: np.ndarray, moments: Iterable[np.ndarray] = ()) -> np.ndarray:
        """From buffers in the host's layout."""
        buffers = [parameters, *moments]
        state = np.zeros(self.size_with(len(buffers) - 1), self.dtype)
        for ours, theirs in self._pairs(state, buffers):
            ours[...] = theirs
        for name, segment in self.transposes.items():
            segment.view(state)[...] = self.segments[name].view(state).T
        return state

    def unpack(self, state: np.ndarray, parameters: np.ndarray, moments: Iterable[np.ndarray] = ()) -> None:
        for ours, theirs in self._pairs(state, [parameters, *moments]):
            theirs[...] = ours

    def _pairs(self, state: np.ndarray, buffers: list[np.ndarray]) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        for index, buffer in enumerate(buffers):
            part = state[self.size_with(index - 1) :] if index else state
            for name, segment in self.segments.items():
                yield segment.view(part), self.host.segments[name].view(buffer)
