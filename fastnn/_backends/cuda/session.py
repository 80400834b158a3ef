"""A dataset on the GPU, and the jobs that read it."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fastnn_kernels.cpu.schedule.instructions import rule_record
from fastnn_kernels.cuda import running
from fastnn_kernels.cuda.program import Purpose
from fastnn_kernels.cuda.records import DeviceJob
from fastnn_kernels.cuda.runtime import Buffer
from fastnn_kernels.cuda.tables import DeviceTable
from fastnn_kernels.formulas.hashing import shuffle_grid
from fastnn_kernels.graph.steps import Objective
from fastnn_kernels.graph.tensors import Tensor

from ..._data.device import DeviceFeatures
from ..protocol import Dataset, Plan, Scaling, delivered, shuffle_key

LOCK = threading.RLock()  # there is one stream, and a graph is recorded from all that enters it
NO_MOMENTS = SimpleNamespace(moments=np.empty(0, np.float32))


class Uploads:
    """What several sessions share. It lasts for one call of the user's, who may change the arrays after it."""

    def __init__(self, crowded: bool = False) -> None:
        self.crowded = crowded
        self._copies: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def get(self, array: Any, variant: Hashable, make: Callable[[], Any]) -> Any:
        if (copy := self._copies.get((id(array), variant))) is None:
            copy = self._copies[id(array), variant] = make()
            vars(copy).setdefault("originals", []).append(array)  # so that its id is not reused
        return copy

    def table(self, array: Any, dtype: np.dtype, scaling: Scaling | None) -> DeviceTable:
        raw = (
            array.table
            if isinstance(array, DeviceFeatures)
            else self.get(array, "raw", lambda: DeviceTable.uploaded(array))
        )
        variant = (dtype, scaling and b"".join(part.tobytes() for part in scaling))
        return self.get(array, variant, lambda: raw.converted(dtype, scaling))


CROWD_UPLOADS: ContextVar[Uploads | None] = ContextVar("uploads", default=None)


class Order(NamedTuple):
    """A job that is ready to run, and what to make of its outcome."""

    session: "Session"  # which owns the memory that the job points to
    workspace: running.DeviceWorkspace
    job: DeviceJob
    rates: np.ndarray | None
    answer: Callable[[running.Totals], Any]


def run_orders(orders: Sequence[Order], report: Callable[[float], None]) -> list[Any]:
    """Orders that `running.run` takes together."""
    dtype, jobs = orders[0].workspace.program.dtype, [order.job for order in orders]
    if schedules := [order.rates for order in orders if order.rates is not None]:
        with np.errstate(over="ignore"):  # and then the run diverges
            rates = Buffer.of(np.concatenate(schedules).astype(dtype))
        address = rates.address
        for index, order in enumerate(orders):
            if order.rates is not None:
                jobs[index], address = order.job._replace(rates=address), address + len(order.rates) * dtype.itemsize

    outcomes = running.run([(order.workspace, job) for order, job in zip(orders, jobs, strict=True)], report)
    return [order.answer(outcome) for order, outcome in zip(orders, outcomes, strict=True)]


class Session:
    def __init__(self, engine: Any, data: Dataset, beside: "Session | None") -> None:
        if data.form.sparse:
            raise ValueError('device="cuda" does not take sparse input; use device="cpu", or pass X.toarray()')
        if data.features.shape[0] >= 2**31:
            raise ValueError(f'device="cuda" takes at most 2**31 - 1 rows, not {data.features.shape[0]}')
        self._engine, self._form, self._entries = engine, data.form, data.entries()
        self.rows = self._rows = data.rows
        self._target_scaling = data.target_scaling
        self.uploads: Uploads = beside.uploads if beside else CROWD_UPLOADS.get() or Uploads()
        uploads, dtype = self.uploads, engine.layout.dtype

        def vector(array: np.ndarray, kind: Any = np.int32) -> Buffer:
            return uploads.get(array, kind, lambda: Buffer.of(array.astype(kind)))

        with LOCK:
            held: dict[str, Any] = {"features": uploads.table(data.features, dtype, data.feature_scaling)}
            held["order"] = Buffer(data.rows, np.int32)
            if data.targets is not None:
                held |= (
                    {"labels": vector(data.targets)}
                    if self._form.labels
                    else {"targets": uploads.table(data.targets, dtype, data.target_scaling)}
                )
            if data.weights is not None:
                held["row_weights"] = vector(data.weights, dtype)
            if self._entries is not None:
                held["subset"] = Buffer.of(self._entries.astype(np.int32))
        self._held, self._addresses = held, {name: buffer.address for name, buffer in held.items()}

    def train(self, plan: Plan, state: Any, threads: int | None, report: Callable[[float], None]) -> tuple[float, bool]:
        with LOCK:
            return run_orders([self.training_order(plan, state)], report)[0]

    def calibrate(self, threads: int | None) -> None:
        with LOCK:
            run_orders([self.calibration_order()], lambda fraction: None)

    def infer(
        self, output: Tensor | None, objective: Objective | None, threads: int | None
    ) -> tuple[np.ndarray, float]:
        with LOCK:
            return run_orders([self.inference_order(output, objective)], lambda fraction: None)[0]

    def differentiate(self, threads: int | None) -> np.ndarray:
        raise ValueError('input_gradient does not run on device="cuda"; use device="cpu"')

    def training_order(self, plan: Plan, state: Any) -> Order:
        engine, rows, fields = self._engine, self._rows, dict[str, Any](self._addresses)
        purpose = Purpose(engine.architecture.training, self._form, plan.objective, plan.largest_batch(rows))
        workspace = engine.workspace(purpose, len(state.moments), self.uploads.crowded)
        engine.upload(state)
        if plan.shuffle is True:
            fields["shuffle"] = (shuffle_key(state.counters), *shuffle_grid(rows))
        elif plan.shuffle is not False:
            given = self._held.get("given") or self._held.setdefault("given", Buffer(rows, np.int32))
            given.write((plan.shuffle[0] if self._entries is None else self._entries[plan.shuffle[0]]).astype(np.int32))
            fields["subset"] = given.address
        job = DeviceJob(
            rows,
            plan.batches,
            plan.batch_rows,
            workspace.program.chunks,
            **workspace.fields,
            **fields,
            state=engine.state,
            saved=engine.saved,
            optimizer=rule_record(plan.rule, engine.places.size, engine.layout.size),
            rate_step=len(plan.rates) > 1,
            first_step=state.counters.steps,
            noise_key=state.counters.noise_key,
        )
        return Order(self, workspace, job, plan.rates, lambda done: (done.loss / rows, done.finite))

    def calibration_order(self) -> Order:
        engine, rows = self._engine, self._rows
        purpose = Purpose(engine.architecture.calibration, self._form, None, rows)
        workspace = engine.workspace(purpose, 0, self.uploads.crowded)
        engine.upload(engine.trained or NO_MOMENTS)
        fields = workspace.fields | self._addresses | {"state": engine.state, "saved": engine.saved}
        return Order(
            self, workspace, DeviceJob(rows, 1, rows, workspace.program.chunks, **fields), None, lambda done: None
        )

    def inference_order(self, output: Tensor | None, objective: Objective | None) -> Order:
        engine, rows = self._engine, self._rows
        purpose = Purpose(engine.architecture.inference, self._form, objective, None, output)
        workspace = engine.workspace(purpose, 0, self.uploads.crowded)
        engine.upload(None)
        width, chunks = output.width if output else 0, -(-rows // workspace.program.chunk_rows)
        outputs = Buffer(rows * width, engine.layout.dtype) if width else None
        job = DeviceJob(
            rows,
            1,
            rows,
            chunks,
            **workspace.fields,
            **self._addresses,
            state=engine.state,
            outputs=outputs.address if outputs else 0,
        )

        def answer(done: running.Totals) -> tuple[np.ndarray, float]:
            table = outputs.read().reshape(rows, width) if outputs else np.empty((rows, 0))
            return delivered(table, done.loss / rows, self._target_scaling)

        return Order(self, workspace, job, None, answer)
