"""A dataset on the GPU, and the jobs that read it."""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from fastnn_kernels.cuda import running
from fastnn_kernels.cuda.program import Purpose
from fastnn_kernels.cuda.records import Job
from fastnn_kernels.cuda.runtime import Buffer
from fastnn_kernels.cuda.tables import DeviceTable
from fastnn_kernels.formulas.hashing import shuffle_grid
from fastnn_kernels.plan.ops import optimizer_record
from fastnn_kernels.plan.stages import Objective

from ..._data.device import DeviceFeatures
from ..protocol import Dataset, Pass, Scaling, Trained, delivered

LOCK = threading.RLock()  # there is one stream, and a graph is recorded from all that enters it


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
    workspace: running.Workspace
    job: Job
    rates: np.ndarray | None
    begun: Callable[[], None]
    answer: Callable[[running.Outcome], Any]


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

    def begun() -> None:
        for order in orders:
            order.begun()

    outcomes = running.run([(order.workspace, job) for order, job in zip(orders, jobs, strict=True)], report, begun)
    return [order.answer(outcome) for order, outcome in zip(orders, outcomes, strict=True)]


class Session:
    def __init__(self, engine: Any, data: Dataset, beside: "Session | None") -> None:
        if data.form.sparse:
            raise ValueError('device="cuda" does not take sparse input; use device="cpu", or pass X.toarray()')
        if data.features.shape[0] >= 2**31:
            raise ValueError(f'device="cuda" takes at most 2**31 - 1 rows, not {data.features.shape[0]}')
        self._engine, self._rows, self._form = engine, data.rows, data.form
        self._target_scaling = data.target_scaling
        self._uploads: Uploads = beside._uploads if beside else CROWD_UPLOADS.get() or Uploads()
        uploads, dtype = self._uploads, engine.layout.dtype

        def vector(array: np.ndarray) -> Buffer:
            return uploads.get(array, "vector", lambda: Buffer.of(array))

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
                held["row_weights"] = vector(data.weights)
            if data.subset is not None:
                held["subset"] = Buffer.of(data.subset.astype(np.int32))
        self._held, self._addresses = held, {name: buffer.address for name, buffer in held.items()}

    def train(self, plan: Pass, threads: int | None, report: Callable[[float], None]) -> Trained:
        with LOCK:
            return run_orders([self.training_order(plan)], report)[0]

    def infer(self, depth: int | None, objective: Objective | None, threads: int | None) -> tuple[np.ndarray, float]:
        with LOCK:
            return run_orders([self.inference_order(depth, objective)], lambda fraction: None)[0]

    def differentiate(self, threads: int | None) -> np.ndarray:
        raise ValueError('input_gradient does not run on device="cuda"; use device="cpu"')

    def training_order(self, plan: Pass) -> Order:
        engine, rows, fields = self._engine, self._rows, dict[str, Any](self._addresses)
        purpose = Purpose(self._form, plan.objective, plan.largest_batch(rows))
        workspace = engine.workspace(purpose, len(plan.moments), self._uploads.crowded)
        engine.upload(plan.moments)
        if isinstance(plan.order, int):
            fields["shuffle"] = (plan.order, *shuffle_grid(rows))
        elif plan.order is not None:
            given = self._held.get("given") or self._held.setdefault("given", Buffer(rows, np.int32))
            given.write(plan.order.astype(np.int32))
            fields["subset"] = given.address
        job = Job(
            rows,
            plan.batches,
            plan.batch_rows,
            workspace.program.chunks,
            **workspace.fields,
            **fields,
            state=engine.state,
            saved=engine.saved,
            optimizer=optimizer_record(plan.rule, engine.places.size, engine.layout.size),
            rate_step=len(plan.rates) > 1,
            first_step=plan.first_step,
            noise_key=plan.noise_key,
        )
        return Order(
            self, workspace, job, plan.rates, engine.mark_saved, lambda done: Trained(done.loss / rows, done.finite)
        )

    def inference_order(self, depth: int | None, objective: Objective | None) -> Order:
        engine, rows = self._engine, self._rows
        workspace = engine.workspace(Purpose(self._form, objective, None, depth), 0, self._uploads.crowded)
        engine.upload(None)
        width, chunks = 0 if depth is None else engine.layout.width(depth), -(-rows // workspace.program.chunk_rows)
        outputs = Buffer(rows * width, engine.layout.dtype) if width else None
        job = Job(
            rows,
            1,
            rows,
            chunks,
            **workspace.fields,
            **self._addresses,
            state=engine.state,
            outputs=outputs.address if outputs else 0,
        )

        def answer(done: running.Outcome) -> tuple[np.ndarray, float]:
            table = outputs.read().reshape(rows, width) if outputs else np.empty((rows, 0))
            return delivered(table, done.loss / rows, self._target_scaling)

        return Order(self, workspace, job, None, lambda: None, answer)
