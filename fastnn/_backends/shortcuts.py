"""Predicting and learning a few plain rows on the CPU, with a microsecond of Python.

A shortcut answers None to whatever it is not sure of. The caller then takes the long way, which
checks everything and names the cause, so no rule or message is repeated here.
"""

import functools
from typing import Any

import numpy as np

from fastnn_kernels.cpu import direct, routines
from fastnn_kernels.cpu.job import ELEMENTS
from fastnn_kernels.cpu.routines import address
from fastnn_kernels.cpu.tuning import SPARE_BYTES
from fastnn_kernels.cpu.workspace import Workspace, table
from fastnn_kernels.plan.layout import Layout, aligned_zeros
from fastnn_kernels.plan.stages import Form, Objective, Rule

from .protocol import Scaling

# Larger calls take the long way, which copies nothing, may use several threads and can be interrupted.
MOST_ELEMENTS = 1 << 15
MOST_WORK = 1 << 23  # rows × parameters
PLAIN_TYPES = frozenset([np.ndarray, np.memmap])
MOST_LISTED = 256
PLAIN_ITEMS = frozenset([list, tuple, np.ndarray, int, float, bool, str, np.str_, *(dtype.type for dtype in ELEMENTS)])
PLAIN_DTYPES = frozenset([*ELEMENTS, np.dtype(bool)])


def most_rows(layout: Layout) -> int:
    widest = max(layout.inputs, layout.width(len(layout.stages)))
    return min(MOST_ELEMENTS // widest, MOST_WORK // max(1, layout.size))


def from_list(values: list[Any]) -> Any:
    """A short list as an array; or the list itself, if it is ragged or NumPy might drop a mask."""
    if len(values) <= MOST_LISTED and PLAIN_ITEMS.issuperset(map(type, values)):
        try:
            return np.array(values)
        except ValueError:
            pass
    return values


def _largest(layout: Layout, scaling: Scaling | None = None) -> float:
    return float(np.finfo(np.float64 if scaling else layout.dtype).max)


class _Seat:
    """The buffers of one prediction at a time."""

    def __init__(self, layout: Layout, parameters: np.ndarray, scalings: tuple[Scaling | None, Scaling | None]) -> None:
        rows, depth, (features, targets) = most_rows(layout), len(layout.stages), scalings
        self._features = np.empty((rows, layout.inputs))
        self._outputs = np.empty((rows, layout.width(depth)), np.float64 if targets else layout.dtype)
        self._workspace = Workspace(routines.for_inference(layout, Form(), depth), parameters)
        self._spare = aligned_zeros(SPARE_BYTES, np.uint8)
        self._job = self._workspace.job(
            0, 1, 0, 0, features=table(self._features, *features or ()), outputs=table(self._outputs, *targets or ())
        )
        self.call = functools.partial(direct.predict, self._job, address(self._spare), _largest(layout, features))
        self.shape: tuple[int, ...] | None = None

    def resize(self, shape: tuple[int, ...]) -> bool:
        if shape[1:] != self._features.shape[1:] or not 0 < (rows := shape[0]) <= len(self._features):
            return False
        self.shape, self.features, self.outputs = shape, self._features[:rows], self._outputs[:rows]
        self._job["rows"], self._job["chunks"] = rows, -(-rows // self._workspace.routine.batching.chunk_rows)
        return True


class PredictionShortcut:
    """Any number of threads may call it at once."""

    def __init__(self, layout: Layout, parameters: np.ndarray, scalings: tuple[Scaling | None, Scaling | None]) -> None:
        self._new_seat = functools.partial(_Seat, layout, parameters, scalings)
        self._idle: list[_Seat] = []

    def predict(self, X: Any) -> np.ndarray | None:
        X = from_list(X) if type(X) is list else X
        if type(X) not in PLAIN_TYPES or X.dtype not in PLAIN_DTYPES:
            return None
        try:
            seat = self._idle.pop()
        except IndexError:
            seat = self._new_seat()
        outputs = None
        if X.shape == seat.shape or seat.resize(X.shape):
            seat.features[...] = X
            if seat.call():
                outputs = seat.outputs.copy()
        self._idle.append(seat)
        return outputs


class StepShortcut:
    """Updates on batches of one shape, whose targets must lie within `limits`."""

    def __init__(
        self,
        layout: Layout,
        parameters: np.ndarray,
        scalings: tuple[Scaling | None, Scaling | None],
        rows: int,
        form: Form,
        limits: tuple[float, float],
        objective: Objective,
        rule: Rule,
        moments: np.ndarray,
        noise_key: int,
    ) -> None:
        routine, (features, targets) = routines.for_training(layout, form, objective, rows), scalings
        self._features = np.empty((rows, layout.inputs))
        self._targets = np.empty((rows, 1 if form.labels else layout.width(len(layout.stages))))
        self._targets_by_shape = {
            view.shape: view for view in (self._targets, *self._targets.T[: self._targets.shape[1] == 1])
        }
        self._weights, self._weighted = np.ones(rows, layout.dtype), False
        labels, rate = np.empty(rows, np.int32), np.empty(1)
        workspace, spare = Workspace(routine, parameters), aligned_zeros(SPARE_BYTES, np.uint8)
        job = workspace.job(
            *(rows, 1, rows, routine.batching.chunks),
            features=table(self._features, *features or ()),
            targets=table(self._targets, *targets or ()),
            labels=address(labels) * form.labels,
            row_weights=address(self._weights),
            optimizer=workspace.optimizer(rule, moments),
            rates=address(rate),
            noise_key=noise_key,
        )
        largest, saved = _largest(layout, targets), aligned_zeros((1 + len(moments), layout.size), layout.dtype)
        bounds = (
            _largest(layout, features),
            float(max(-largest, limits[0])),
            float(min(largest, limits[1])),
            _largest(layout),
        )
        # Takes the step's number and rate. Gives the loss, or NaN if nothing was done.
        self.run = functools.partial(direct.step, job, address(spare), bounds, saved, routine.tallies)
        self._shape, self._held = self._features.shape, (workspace, spare, labels, rate, moments, scalings)

    def load(self, X: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> bool:
        targets = self._targets_by_shape.get(y.shape)
        if targets is None or X.shape != self._shape or X.dtype not in PLAIN_DTYPES or y.dtype not in PLAIN_DTYPES:
            return False
        self._features[...], targets[...] = X, y
        if weights is not None or self._weighted:
            self._weights[...], self._weighted = 1 if weights is None else weights, weights is not None
        return True
