"""Predicting and learning a few plain rows on the CPU, with a microsecond of Python.

Both answer None to whatever they are not sure of. The caller then takes the long way, which checks
everything and names the cause, so no rule or message is repeated here.
"""

import ctypes
import functools
from typing import Any

import numpy as np

from fastnn_kernels.cpu import online, program
from fastnn_kernels.cpu.epochs import State
from fastnn_kernels.cpu.program import Workspace
from fastnn_kernels.cpu.tuning import SPARE_BYTES
from fastnn_kernels.memory import address, aligned_zeros, structure

from .. import schedules
from .._architecture import Architecture
from .._data.tables import PLAIN_DTYPES, PLAIN_TYPES, from_list
from .cpu import Backend, state_record
from .protocol import Dataset, Plan, Scaling

# Larger calls take the long way, which copies nothing, may use several threads and can be interrupted.
MOST_ELEMENTS = 1 << 15
MOST_WORK = 1 << 23  # rows × parameters
KEPT_BATCH_SIZES = 4

Scalings = tuple[Scaling | None, Scaling | None]


def _most_rows(architecture: Architecture) -> int:
    widest = max(architecture.inputs, architecture.outputs)
    return min(MOST_ELEMENTS // widest, MOST_WORK // max(1, architecture.layout.size))


def _largest(architecture: Architecture, scaling: Scaling | None) -> float:
    return float(np.finfo(np.float64 if scaling else architecture.dtype).max)


class _Prediction:
    """The buffers of one prediction at a time."""

    def __init__(self, backend: Backend, scalings: Scalings) -> None:
        architecture, graph, rows = (
            backend.architecture,
            backend.architecture.inference,
            _most_rows(backend.architecture),
        )
        self._features = np.empty((rows, architecture.inputs))
        self._outputs = np.empty((rows, architecture.outputs), np.float64 if scalings[1] else architecture.dtype)
        self._session = session = backend.open(Dataset(self._features, None, None, None, *scalings))
        self._workspace = Workspace(program.for_inference(graph, session.form, graph.output, None), backend.parameters)
        self._job, self._spare = session.job(self._workspace, self._outputs), aligned_zeros(SPARE_BYTES, np.uint8)
        arguments = ctypes.addressof(self._job), address(self._spare), _largest(architecture, scalings[0])
        self.call = functools.partial(online.predict, *arguments)
        self.shape: tuple[int, ...] | None = None

    def resize(self, shape: tuple[int, ...]) -> bool:
        if shape[1:] != self._features.shape[1:] or not 0 < (rows := shape[0]) <= len(self._features):
            return False
        self.shape, self.features, self.outputs = shape, self._features[:rows], self._outputs[:rows]
        self._job.rows, self._job.chunks = rows, -(-rows // self._workspace.program.batching.chunk_rows)
        return True


class RowPredictor:
    """Any number of threads may call it at once."""

    def __init__(self, backend: Backend, scalings: Scalings) -> None:
        self._new, self._idle = functools.partial(_Prediction, backend, scalings), list[_Prediction]()

    def predict(self, X: Any) -> np.ndarray | None:
        X = from_list(X) if type(X) is list else X
        if type(X) not in PLAIN_TYPES or X.dtype not in PLAIN_DTYPES:
            return None
        try:
            prediction = self._idle.pop()
        except IndexError:
            prediction = self._new()
        outputs = None
        if X.shape == prediction.shape or prediction.resize(X.shape):
            prediction.features[...] = X
            if prediction.call():
                outputs = prediction.outputs.copy()
        self._idle.append(prediction)
        return outputs


class _Step:
    """The buffers of updates on batches of one size."""

    def __init__(
        self, backend: Backend, state: Any, settings: Any, scalings: Scalings, labels: bool, limits: Any, rows: int
    ) -> None:
        architecture, parameters = backend.architecture, backend.parameters
        self.features, self.weights, self.weighted = (
            np.empty((rows, architecture.inputs)),
            np.ones(rows, parameters.dtype),
            False,
        )
        targets = np.empty((rows, 1 if labels else settings.objective.target_width(architecture.outputs)))
        self.targets = {view.shape: view for view in (targets, *targets.T[: targets.shape[1] == 1])}
        data = Dataset(self.features, np.empty(rows, np.int32) if labels else targets, self.weights, None, *scalings)
        plan = Plan(1, settings.objective, settings.rule, 1, rows, np.empty(1), False, settings.precision)
        session = backend.open(data)
        workspace = Workspace(session.training_program(plan, rows), parameters)
        job, spare = session.training_job(workspace, plan, state), aligned_zeros(SPARE_BYTES, np.uint8)
        job.targets.address, job.targets.row_bytes = address(targets), targets.strides[0]  # labels are read from here
        slots = np.empty((1, parameters.size + state.used.size), parameters.dtype)
        record, largest = structure(State)(*state_record(parameters, state, slots)), _largest(architecture, scalings[1])
        bounds = _largest(architecture, scalings[0]), float(max(-largest, limits[0])), float(min(largest, limits[1]))
        self.call = functools.partial(online.step, *map(ctypes.addressof, (job, record)), address(spare), *bounds)
        self._held = session, workspace, plan, job, spare, slots, record


class Stepper:
    """Updates under one objective and rule, on targets that must lie within `limits`."""

    def __init__(
        self, backend: Backend, state: Any, settings: Any, scalings: Scalings, labels: bool, limits: tuple[float, float]
    ) -> None:
        self.state, self.rate, self.labels, self._rule = state, settings.rate, labels, state.counters.rule
        self._sizes = range(1 + backend.architecture.training.spans_batch, 1 + _most_rows(backend.architecture))
        step = functools.partial(_Step, backend, state, settings, scalings, labels, limits)
        self._step = functools.lru_cache(KEPT_BATCH_SIZES)(step)

    def step(self, X: Any, y: Any, weights: np.ndarray | None = None) -> float | None:
        """The rows' loss before their update; or None, with nothing changed."""
        X, y = from_list(X) if type(X) is list else X, from_list(y) if type(y) is list else y
        if not (type(X) in PLAIN_TYPES and type(y) in PLAIN_TYPES and X.ndim == 2 and len(X) in self._sizes):
            return None
        if self.state.counters.rule != self._rule or not (weights is None or weights.all()):
            return None
        step = self._step(len(X))
        targets, plain = step.targets.get(y.shape), X.dtype in PLAIN_DTYPES and y.dtype in PLAIN_DTYPES
        if targets is None or X.shape != step.features.shape or not plain:
            return None
        step.features[...], targets[...] = X, y
        if weights is not None or step.weighted:
            step.weights[...], step.weighted = 1 if weights is None else weights, weights is not None
        rate = schedules.rates(self.rate, self.state.schedule_step, 1).item() if callable(self.rate) else self.rate
        loss = step.call(rate)
        return loss if loss == loss else None
