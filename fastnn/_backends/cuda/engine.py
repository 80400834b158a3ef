"""A network's state on the GPU. While it trains, that is the truth, and the host's arrays wait for `release`."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.cuda import launches
from fastnn_kernels.cuda.program import Purpose, program_for
from fastnn_kernels.cuda.running import Workspace
from fastnn_kernels.cuda.runtime import Buffer, limits
from fastnn_kernels.cuda.state import StateLayout, is_wide
from fastnn_kernels.plan.layout import Layout

from ..protocol import Dataset
from ..work import Work
from . import crowd
from .session import LOCK, Session

KEPT_WORKSPACES = 6
# Rows × parameters of a step, up to which one block is fastest: for a lone fit, and for one of many.
LONE_BLOCK_WORK = 1 << 17
CROWD_BLOCK_WORK = 1 << 24


class Engine:
    def __init__(self, layout: Layout, parameters: np.ndarray) -> None:
        self.layout, self._parameters, self.places = layout, parameters, StateLayout(layout)
        self._capacity = self.places.size + 2 * layout.size
        self._state = Buffer(2 * self._capacity, layout.dtype)  # and after it, the copy to go back to
        self.state, self.saved = self._state.address, self._state.address + self._capacity * layout.dtype.itemsize
        self._moments: np.ndarray | None = None  # the host's, while the device holds the truth
        self._can_undo = False
        self._workspaces: dict[Hashable, Workspace] = {}

    @staticmethod
    def serve_together(works: Sequence[Work[None]], threads: int | None) -> None:
        crowd.serve(works)

    def open(self, data: Dataset, beside: Any = None) -> Session:
        return Session(self, data, beside)

    def save(self, moments: np.ndarray) -> None:
        self._can_undo = False  # until the pass has begun, which saves on the device

    def undo(self) -> None:
        if self._can_undo and self._moments is not None:
            size, zero = self.places.size + self._moments.size, self.layout.dtype.type(0)
            with LOCK:
                launches.restore(limits().processors, limits().block_threads, self.state, self.saved, size, zero)

    def current(self) -> np.ndarray:
        with LOCK:
            return self._parameters if self._moments is None else self._state.read(self.layout.size)

    def release(self) -> None:
        with LOCK:
            if self._moments is not None:
                state = self._state.read(self.places.size + self._moments.size)
                self._parameters[...] = state[: self.layout.size]
                self._moments[...] = state[self.places.size :].reshape(self._moments.shape)
                self._moments = None

    # What follows is for sessions.

    def mark_saved(self) -> None:
        self._can_undo = True

    def upload(self, moments: np.ndarray | None) -> None:
        """Makes the device's state current: for training if there are `moments`, and otherwise for inference."""
        if self._moments is not None and (moments is None or moments is self._moments):
            return
        self.release()
        self._state.write(self.places.packed(self._parameters, self._parameters[:0] if moments is None else moments))
        self._moments = moments

    def workspace(self, purpose: Purpose, moments: int, crowded: bool) -> Workspace:
        layout = self.layout
        work = layout.size * (purpose.batch_rows or 1)
        limit = CROWD_BLOCK_WORK if crowded else LONE_BLOCK_WORK if purpose.batch_rows else 0
        wide = any(is_wide(segment.rows, segment.columns) for segments in layout.segments for segment in segments)
        key = (purpose, work <= limit and not wide, moments)
        if key not in self._workspaces:
            if len(self._workspaces) == KEPT_WORKSPACES:
                del self._workspaces[next(iter(self._workspaces))]
            program = program_for(layout, *key[:2], limits())
            self._workspaces[key] = Workspace(program, self.places.size + moments * layout.size)
        return self._workspaces[key]
