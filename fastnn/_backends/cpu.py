"""The compiled CPU engine behind the backend protocol."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from fastnn_kernels.cpu import routines
from fastnn_kernels.cpu import threads as teams
from fastnn_kernels.cpu.job import SparseRows, Table
from fastnn_kernels.cpu.routines import Routine, address
from fastnn_kernels.cpu.shuffle import Shuffler
from fastnn_kernels.cpu.workspace import Workspace, table
from fastnn_kernels.plan.layout import Layout
from fastnn_kernels.plan.stages import Objective

from .._data.sparse import SparseTable
from .host import HostEngine, require_host
from .protocol import Dataset, Pass, Trained
from .work import serve_on_cores

TASK_FLOPS = 5e7  # a task of inference: long enough to pay for a thread, short enough to balance
KEPT_TRAINING_WORKSPACES = 4


class Engine(HostEngine):
    """Keeps a network's workspaces from call to call."""

    serve_together = staticmethod(serve_on_cores)

    def __init__(self, layout: Layout, parameters: np.ndarray) -> None:
        super().__init__(layout, parameters)
        self.training_workspace = functools.lru_cache(KEPT_TRAINING_WORKSPACES)(
            functools.partial(Workspace, parameters=parameters)
        )
        self._idle: dict[Hashable, list[Workspace]] = defaultdict(list)

    def open(self, data: Dataset, beside: Any = None) -> "Session":
        require_host(data)
        return Session(self, data)

    def borrow(self, make_routine: Callable[..., Routine], *purpose: Any) -> Workspace:
        """A workspace for inference that no other thread has, until it is given back."""
        idle = teams.take(self._idle[make_routine, *purpose])
        return idle or Workspace(make_routine(self.layout, *purpose), self.parameters)

    def give_back(self, workspace: Workspace, *key: Hashable) -> None:
        self._idle[key].append(workspace)


class Session:
    def __init__(self, engine: Engine, data: Dataset) -> None:
        self._engine, self._data, self._form = engine, data, data.form
        self._tables: dict[str, Any] = {"row_weights": address(data.weights), "order": address(data.subset)}
        if isinstance(data.features, SparseTable):
            self._tables["sparse"] = SparseRows(*map(address, data.features[:3]))
        elif isinstance(data.features, np.ndarray):
            self._tables["features"] = table(data.features, *data.feature_scaling or ())
        if self._form.labels:
            self._tables["labels"] = address(data.targets)
        elif data.targets is not None:
            self._tables["targets"] = table(data.targets, *data.target_scaling or ())
        self._prepared_for: Hashable = None

    def train(self, plan: Pass, threads: int | None, report: Callable[[float], None]) -> Trained:
        self._load(plan, plan.largest_batch(self._data.rows))
        routine = self._workspace.routine
        ticks = range(plan.batches * routine.sweeps * routine.batching.chunks)
        total = self._workspace.run_shared(self._job, ticks, lambda: threads or self._cores, report, holding=self)
        return self._engine.outcome(total / self._data.rows, plan)

    def infer(self, depth: int | None, objective: Objective | None, threads: int | None) -> tuple[np.ndarray, float]:
        layout, rows, scaling = self._engine.layout, self._data.rows, self._data.target_scaling
        outputs = np.empty((rows, 0 if depth is None else layout.width(depth)), np.float64 if scaling else layout.dtype)
        key = (routines.for_inference, self._form, depth, objective)
        return outputs, self._run_tasks(key, table(outputs, *scaling or ()), outputs, threads) / rows

    def differentiate(self, threads: int | None) -> np.ndarray:
        layout, rows = self._engine.layout, self._data.rows
        outputs = np.empty((rows, layout.width(len(layout.stages)), layout.inputs), layout.dtype)
        self._run_tasks((routines.for_derivatives, self._form), table(outputs.reshape(rows, -1)), outputs, threads)
        return outputs

    def _run_tasks(self, key: tuple[Any, ...], outputs: Table, holding: object, threads: int | None) -> float:
        """Tasks are cut by size alone and summed in order, so the loss is the same on any number of threads."""
        engine, rows = self._engine, self._data.rows
        first = engine.borrow(*key)
        chunks = -(-rows // first.routine.batching.chunk_rows)
        task_chunks = max(1, int(TASK_FLOPS / first.routine.tick_flops))
        pending, losses = list(range(0, chunks, task_chunks))[::-1], {}

        def work(member: int, holding: object = holding) -> None:
            workspace = engine.borrow(*key) if member else first
            job = workspace.job(rows, 1, rows, chunks, **self._tables, outputs=outputs)
            while (start := teams.take(pending)) is not None:
                losses[start] = workspace.run_alone(job, start, min(chunks, start + task_chunks))
            engine.give_back(workspace, *key)

        teams.run_team(min(len(pending), threads or self._cores) if len(pending) > 1 else 1, work, pending.clear)
        return sum(losses[start] for start in sorted(losses))

    @functools.cached_property
    def _cores(self) -> int:
        return teams.available_threads()

    @functools.cached_property
    def _shuffler(self) -> Shuffler:
        return Shuffler(self._data.rows, self._data.subset)

    def _load(self, plan: Pass, batch_rows: int, *, exchanged: bool = False) -> None:
        """Makes `_job` this pass. An exchanged one is run a batch at a time, each a run of `_shuffler.order`."""
        # Between the epochs of a fit, usually only the step, the rates and the order change.
        ordered = exchanged or plan.order is not None
        shape = (plan.objective, plan.rule, plan.bfloat16, id(plan.moments), plan.batch_rows, len(plan.rates), ordered)
        if shape != self._prepared_for:
            self._prepare(plan, batch_rows, ordered, exchanged)
            self._prepared_for = shape
        if isinstance(plan.order, int):
            self._shuffler.shuffle(plan.order)
        elif ordered:
            rows = self._data.subset if plan.order is None else plan.order
            self._shuffler.order[:] = np.arange(self._data.rows) if rows is None else rows
        self._rates[:], self._job["first_step"] = plan.rates, plan.first_step

    def _prepare(self, plan: Pass, batch_rows: int, ordered: bool, exchanged: bool) -> None:
        form = self._form._replace(bfloat16=plan.bfloat16)
        routine = routines.for_training(self._engine.layout, form, plan.objective, batch_rows, exchanged)
        self._workspace = workspace = self._engine.training_workspace(routine)
        self._rates, self._moments = np.empty(len(plan.rates)), plan.moments
        tables = self._tables | {"order": address(self._shuffler.order)} if ordered else self._tables
        self._job = workspace.job(
            self._data.rows,
            1 if exchanged else plan.batches,
            plan.batch_rows,
            routine.batching.chunks,
            **tables,
            optimizer=workspace.optimizer(plan.rule, plan.moments),
            rates=address(self._rates),
            rate_step=len(plan.rates) > 1,
            noise_key=plan.noise_key,
        )
