"""A dataset on the GPU, and the work that reads it."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any

import numpy as np

from fastnn_kernels.cuda import fitting
from fastnn_kernels.cuda.device import Buffer, Device
from fastnn_kernels.cuda.lowering import KEPT_GRAPHS, RuleShape
from fastnn_kernels.cuda.state import StateLayout
from fastnn_kernels.cuda.tables import DeviceTable
from fastnn_kernels.cuda.traversal import DeviceRows, Traverser, traverse_once
from fastnn_kernels.formulas.stopping import Stopping
from fastnn_kernels.graph import steps
from fastnn_kernels.graph.steps import Objective
from fastnn_kernels.graph.tensors import Graph, Tensor
from fastnn_kernels.memory import structure

from ..._data.device import DeviceFeatures
from ..protocol import Dataset, Plan, Report, Scaling, delivered, shuffle_key

MOST_FOLLOWING_WORK = 1 << 32  # rows × parameters that one block measures after an epoch, which Ctrl-C waits for

_kept = functools.lru_cache(KEPT_GRAPHS)
_training_step, _measurement, _inference = _kept(steps.training_step), _kept(steps.measurement), _kept(steps.inference)
_derivatives, _pruned = _kept(steps.derivatives), _kept(Graph.pruned)


class Uploads:
    """What several sessions share. It lasts for one call of the user's, who may change the arrays after it."""

    def __init__(self, is_search: bool = False) -> None:
        self.is_search = is_search
        self._copies: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._kept = weakref.WeakKeyDictionary[Any, list[Any]]()  # what must last as long as each copy
        self._devices: set[Device] = set()

    def get(self, device: Device, array: Any, variant: Hashable, make: Callable[[], Any]) -> Any:
        if (copy := self._copies.get(key := (device, id(array), variant))) is None:
            copy = self._copies[key] = make()
            self._kept.setdefault(copy, []).append(array)  # so that its id is not reused
            self._devices.add(device)
        return copy

    def vector(self, device: Device, array: np.ndarray, dtype: Any) -> Buffer:
        return self.get(device, array, dtype, lambda: Buffer.of(device, array.astype(dtype)))

    def table(self, device: Device, array: Any, dtype: np.dtype, scaling: Scaling | None) -> DeviceTable:
        if isinstance(array, DeviceFeatures):
            if array.table.device is not device:
                theirs, ours = (f"cuda:{each.ordinal}" for each in (array.table.device, device))
                raise ValueError(f'X is on {theirs}, but the work is on {ours}: use device="{theirs}", or move X')
            if scaling is None and array.table.is_readable_as(dtype):
                return array.table

        def converted() -> DeviceTable:
            is_there = isinstance(array, DeviceFeatures)
            raw = (
                array.table if is_there else self.get(device, array, "raw", lambda: DeviceTable.uploaded(device, array))
            )
            table = raw.converted(dtype, scaling)
            if self.is_search and table is not raw:
                self._kept[table] = [raw]  # which other folds will scale in their own way
            return table

        return self.get(device, array, (dtype, scaling and b"".join(part.tobytes() for part in scaling)), converted)

    def free_share(self) -> float:
        """Of the fullest device that it has used."""
        shares = []
        for device in self._devices:
            with device:
                shares.append(device.free_share())
        return min(shares, default=1.0)


SEARCH_UPLOADS: ContextVar[Uploads | None] = ContextVar("uploads", default=None)


class Session:
    def __init__(self, backend: Any, data: Dataset, beside: "Session | None") -> None:
        if data.form.sparse:
            raise ValueError('device="cuda" does not take sparse input; use device="cpu", or pass X.toarray()')
        if data.features.shape[0] >= 2**31:
            raise ValueError(f'device="cuda" takes at most 2**31 - 1 rows, not {data.features.shape[0]}')
        self._backend, self._architecture, self._device = backend, backend.architecture, backend.device
        self.rows, self.has_labels, self._target_scaling = data.rows, data.form.labels, data.target_scaling
        self.uploads: Uploads = beside.uploads if beside else SEARCH_UPLOADS.get() or Uploads()
        self._fit: tuple[Any, Any] = None, None

        uploads, device, dtype = self.uploads, self._device, backend.layout.dtype
        with device:
            held: dict[str, Any] = {"features": uploads.table(device, data.features, dtype, data.feature_scaling)}
            if self.has_labels:
                held["targets"] = uploads.vector(device, data.targets, np.int32)
            elif data.targets is not None:
                held["targets"] = uploads.table(device, data.targets, dtype, data.target_scaling)
            if data.weights is not None:
                held["weights"] = uploads.vector(device, data.weights, dtype)
            if (entries := data.entries()) is not None:
                held["entries"] = uploads.vector(device, entries, np.int32)
        self._held, self.addresses = held, DeviceRows(self.rows, **{name: x.address for name, x in held.items()})

    def train(self, plan: Plan, state: Any, threads: int | None, report: Report) -> tuple[float, bool]:
        outcome = [math.nan, False]

        def receive(job: Any, losses: np.ndarray) -> None:
            outcome[:] = float(losses[0, 0]), bool(job.finite)

        fitting.advance([self.request(plan, state, structure(Stopping)(last_epoch=1), receive, report)])
        return outcome[0], bool(outcome[1])

    def request(
        self,
        plan: Plan,
        state: Any,
        stopping: Any,
        receive: Callable[[Any, np.ndarray], None],
        report: Report,
        calibration: "Session | None" = None,
        measuring: "Session | None" = None,
        slots: int = 0,
    ) -> fitting.EpochRequest:
        """After each epoch the device takes batch norm's statistics from one session, and the loss of another."""
        key = plan.objective, RuleShape.of(plan.rule), plan.batches, plan.batch_rows, plan.precision, slots
        with self._device:
            if key != self._fit[0]:
                traversers = self._traversers(plan, calibration, measuring)
                self._fit = key, fitting.DeviceFit(traversers, self._backend.memory.address, slots, plan.precision)
            self._backend.take_over(state)
        counters = state.counters.steps, state.counters.noise_key, shuffle_key(state.counters)
        epochs = plan.epochs, plan.rule, plan.rates, plan.shuffle
        return fitting.EpochRequest(self._fit[1], *epochs, *counters, stopping, receive, report)

    def _traversers(self, plan: Plan, calibration: "Session | None", measuring: "Session | None") -> list[Traverser]:
        architecture, method, following = self._architecture, self._backend.method, {}
        if calibration:
            following["calibration"] = _pruned(architecture.calibration), calibration
        if measuring:
            following["measuring"] = (
                _measurement(architecture.inference, plan.objective, measuring.has_labels),
                measuring,
            )
        graph, rule = _training_step(architecture.training, plan.objective, self.has_labels), RuleShape.of(plan.rule)
        rows, size = plan.largest_batch(self.rows), method.layout.parameter_size
        suits_a_block = (
            method.layout.step_work(rows)
            <= (method.tuning.search_work if self.uploads.is_search else method.tuning.lone_work)
            and size * sum(session.rows for _, session in following.values()) <= MOST_FOLLOWING_WORK
        )
        alone = method.in_one_block(graph, rule, rows) if suits_a_block else None
        shape, cut = alone or method.in_stages(graph, rule, rows), (plan.batches, plan.batch_rows)
        traversers = [Traverser(self._device, "training", shape, self.addresses, cut)]
        for name, (graph, session) in following.items():
            shape = method.beside(alone, graph) if alone else method.in_stages(graph)
            traversers.append(Traverser(self._device, name, shape, session.addresses))
        return traversers

    def calibrate(self, threads: int | None) -> None:
        backend = self._backend
        with self._device:
            backend.take_over()
            shape = backend.method.in_stages(_pruned(self._architecture.calibration))
            traverse_once(self._device, "calibration", shape, self.addresses, backend.memory.address)

    def infer(
        self, output: Tensor | None, objective: Objective | None, threads: int | None
    ) -> tuple[np.ndarray, float]:
        table, loss = self.infer_on_device(output, objective)
        return delivered(table.copy_to_host() if output else np.empty((self.rows, 0)), loss, self._target_scaling)

    def infer_on_device(
        self, output: Tensor | None, objective: Objective | None, *, exported: bool = False
    ) -> tuple[DeviceTable, float]:
        """The network's own outputs, and the mean loss."""
        backend, width = self._backend, output.width if output else 0
        shape = backend.method.in_stages(_inference(self._architecture.inference, output, objective, self.has_labels))
        with self._device:
            backend.upload()
            outputs = Buffer(self._device, self.rows * width, backend.layout.dtype, exported=exported)
            loss = traverse_once(
                self._device, "measuring", shape, self.addresses, backend.memory.address, outputs.address
            )
        return DeviceTable.over(outputs, self.rows, width), loss / self.rows

    def differentiate(self, threads: int | None) -> np.ndarray:
        architecture, backend = self._architecture, self._backend
        sizes = self.rows, architecture.outputs, architecture.inputs
        if (graph := _derivatives(architecture.inference)) is None:
            return np.zeros(sizes, architecture.dtype)
        # It goes back through the first layer too, so it has a state of its own, with one more transpose.
        layout = StateLayout(graph, graph.parameters, backend.method.tuning)
        shape = backend.method._replace(layout=layout).in_stages(graph)
        with self._device:
            state = Buffer.of(self._device, layout.packed(backend.current()))
            outputs = Buffer(self._device, math.prod(sizes), architecture.dtype)
            traverse_once(self._device, "measuring", shape, self.addresses, state.address, outputs.address)
            return outputs.read().reshape(sizes)
