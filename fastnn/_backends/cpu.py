"""The compiled CPU engine behind the backend protocol."""

import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.cpu import epochs, program
from fastnn_kernels.cpu import threads as teams
from fastnn_kernels.cpu.job import UserArray
from fastnn_kernels.cpu.program import Program, Workspace
from fastnn_kernels.cpu.schedule import batching
from fastnn_kernels.cpu.schedule.instructions import rule_record
from fastnn_kernels.cpu.shuffle import LANES, permutation
from fastnn_kernels.cpu.tuning import HAS_BFLOAT16
from fastnn_kernels.formulas.hashing import shuffle_grid
from fastnn_kernels.graph.steps import Objective, Rule
from fastnn_kernels.graph.tensors import Tensor
from fastnn_kernels.memory import LINE_BYTES, address, structure

from .._architecture import Architecture
from .._ranks import Ranks
from . import loop, protocol
from .protocol import Dataset, Plan, Report, Run, require_host

SLICE_FLOPS = 5e7  # of inference: long enough to pay for a thread, short enough to balance
KEPT_PROGRAMS = 6  # of a network, with their workspaces


class Backend(protocol.Backend):
    """Keeps a network's workspaces from call to call."""

    def __init__(self, architecture: Architecture, parameters: np.ndarray, device: str) -> None:
        super().__init__(architecture, parameters, device)
        self._idle: dict[Program, list[Workspace]] = defaultdict(list)
        self.idle_slots: list[np.ndarray] = []

    @staticmethod
    def check_precision(precision: str) -> None:
        if precision != "bfloat16":
            protocol.Backend.check_precision(precision)
        if not HAS_BFLOAT16:
            raise ValueError('precision="bfloat16" needs AVX-512 BF16, which this processor lacks; use precision=None')

    def open(self, data: Dataset, beside: Any = None) -> "Session":
        return Session(self, data)

    def loop(self, ranks: Ranks) -> loop.Loop:
        if ranks.size == 1:
            return CompiledLoop(self)
        from .mpi import RankLoop  # which imports MPI

        return RankLoop(self, ranks)

    def predictor(self, scalings: Any) -> Any:
        from .online import RowPredictor

        return RowPredictor(self, scalings)

    def stepper(self, *arguments: Any) -> Any:
        from .online import Stepper

        return Stepper(self, *arguments)

    def apply(self, gradient: np.ndarray, rule: Rule, rates: np.ndarray, state: Any) -> None:
        workspace = self.borrow(program.for_application(self.architecture.training, bool(rule.clip_norm)))
        if start := workspace.program.scratch.given:
            workspace.scratch[start : start + gradient.size] = gradient
            job = workspace.job(1, 1, 1, 1, rates=address(rates), first_step=state.counters.steps)
            job.optimizer = _rule_record(rule, self.parameters, state)
            workspace.run_alone(job, 0, job.sweeps)
        self.give_back(workspace)

    def borrow(self, program: Program) -> Workspace:
        """A workspace that no other thread has, until it is given back."""
        return teams.take(self._idle.get(program, [])) or Workspace(program, self.parameters)

    def give_back(self, workspace: Workspace) -> None:
        if workspace.program not in self._idle and len(self._idle) >= KEPT_PROGRAMS:
            self._idle.clear()
        self._idle[workspace.program].append(workspace)

    @staticmethod
    def share_out(
        starts: Sequence[Callable[[], Run]],
        complete: Callable[[list[Run], int | None], None],
        threads: int | None,
        cancel: Callable[[], None],
    ) -> None:
        """One run to a core. An exception in any of them cancels them all."""
        threads = threads or teams.available_threads()
        pending, size = list(reversed(starts)), min(threads, len(starts))

        def member(_: int) -> None:
            while start := teams.take(pending):
                complete([start()], threads // size)

        def stop() -> None:
            pending.clear()
            cancel()

        teams.run_team(size, member, stop)


def _rule_record(rule: Rule, parameters: np.ndarray, state: Any) -> Any:
    to_moments = (address(state.buffer) + LINE_BYTES - address(parameters)) // parameters.itemsize
    return rule_record(rule, to_moments, parameters.size)


def state_record(parameters: np.ndarray, state: Any, slots: np.ndarray) -> epochs.State:
    sizes = parameters.nbytes, address(state.buffer), state.used.nbytes, LINE_BYTES, parameters.itemsize == 8
    return epochs.State(address(parameters), *sizes, address(slots), slots.strides[0])


class Session:
    """It builds every job on its rows."""

    _repeated: Any = (None,)

    def __init__(self, backend: Backend, data: Dataset) -> None:
        require_host(data)
        self.backend, self.data, self.rows, self.form = backend, data, data.rows, data.form
        self.architecture, self.entries = backend.architecture, data.entries()
        self._weights = None if data.weights is None else np.require(data.weights, self.architecture.dtype, ["C", "A"])
        self._fields: dict[str, Any] = {"row_weights": address(self._weights), "order": address(self.entries)}
        if self.form.sparse:
            self._fields["sparse"] = tuple(map(address, data.features[:3]))
        else:
            self._fields["features"] = UserArray.of(data.features, data.feature_scaling)
        if self.form.labels:
            self._fields["labels"] = address(data.targets)
        elif data.targets is not None:
            self._fields["targets"] = UserArray.of(data.targets, data.target_scaling)

    def job(self, workspace: Workspace, outputs: np.ndarray | None = None) -> Any:
        """On all the rows as one batch."""
        rows = self.data.rows
        job = workspace.job(rows, 1, rows, -(-rows // workspace.program.batching.chunk_rows), **self._fields)
        if outputs is not None:
            job.outputs = UserArray.of(outputs, self.data.target_scaling)
        return job

    def training_program(self, plan: Plan, batch_rows: int, exchanged: bool = False) -> Program:
        form = self.form._replace(bfloat16=bool(plan.precision), clips=bool(plan.rule.clip_norm))
        form = form._replace(bare_sgd=plan.rule == Rule("sgd")) if form.sparse else form
        return program.for_training(self.architecture.training, form, plan.objective, batch_rows, exchanged)

    def training_job(self, workspace: Workspace, plan: Plan, state: Any) -> Any:
        """For the plan's first epoch, with the rows in their own order."""
        job, counters = self.job(workspace), state.counters
        job.optimizer = _rule_record(plan.rule, self.backend.parameters, state)
        job.batches, job.batch_rows, job.chunks = plan.batches, plan.batch_rows, workspace.program.batching.chunks
        job.rates, job.rate_step = address(plan.rates), len(plan.rates) > 1
        job.first_step, job.noise_key = counters.steps, counters.noise_key
        return job

    def order(self, plan: Plan, state: Any) -> np.ndarray:
        """The entries of the plan's first epoch."""
        if plan.shuffle is False:
            return self.data.row_numbers if self.entries is None else self.entries
        drawn = plan.shuffle is True
        positions = permutation(self.data.rows, protocol.shuffle_key(state.counters)) if drawn else plan.shuffle[0]  # type: ignore[index]
        return positions if self.entries is None else self.entries[positions]

    def calibration_program(self) -> Program:
        graph = self.architecture.calibration
        assert graph is not None
        return program.for_calibration(graph, self.form, batching.for_measuring(graph, self.form, self.data.rows))

    def measuring_program(self, objective: Objective) -> Program:
        graph = self.architecture.inference
        cut = batching.for_measuring(graph, self.form, self.rows)
        return program.for_measuring(graph, self.form, objective, cut)

    def train(self, plan: Plan, state: Any, threads: int | None, report: Report) -> tuple[float, bool]:
        if plan is not self._repeated[0]:  # L-BFGS asks for one plan again and again
            workspace = self.backend.borrow(self.training_program(plan, plan.largest_batch(self.rows)))
            self._repeated = plan, workspace, self.training_job(workspace, plan, state)
        _, workspace, job = self._repeated
        job.first_step, order = state.counters.steps, None if plan.shuffle is False else self.order(plan, state)
        job.order = self._fields["order"] if order is None else address(order)
        return self._run(workspace, job, threads, order) / self.rows, self.backend.is_finite(state)

    def calibrate(self, threads: int | None) -> None:
        workspace = self.backend.borrow(self.calibration_program())
        self._run(workspace, self.job(workspace), threads, None)
        self.backend.give_back(workspace)

    def _run(self, workspace: Workspace, job: Any, threads: int | None, holding: object) -> float:
        ticks = range(job.batches * job.sweeps * job.chunks)
        return workspace.run_shared(job, ticks, lambda: threads or teams.available_threads(), holding=(self, holding))

    def infer(
        self, output: Tensor | None, objective: Objective | None, threads: int | None
    ) -> tuple[np.ndarray, float]:
        rows, scaling = self.data.rows, self.data.target_scaling
        outputs = np.empty((rows, output.width if output else 0), np.float64 if scaling else self.architecture.dtype)
        steps = program.for_inference(self.architecture.inference, self.form, output, objective)
        return outputs, self._run_apart(steps, outputs, threads) / rows

    def differentiate(self, threads: int | None) -> np.ndarray:
        outputs = np.zeros((self.rows, self.architecture.outputs, self.architecture.inputs), self.architecture.dtype)
        if steps := program.for_derivatives(self.architecture.inference, self.form):
            self._run_apart(steps, outputs.reshape(self.rows, -1), threads)
        return outputs

    def _run_apart(self, steps: Program, outputs: np.ndarray, threads: int | None) -> float:
        """Threads take slices of the rows, cut by size alone and summed in order, so the loss is the same on any."""
        rows = self.data.rows
        chunks, slice_chunks = -(-rows // steps.batching.chunk_rows), max(1, int(SLICE_FLOPS / steps.tick_flops))
        pending, losses = list(range(0, chunks, slice_chunks))[::-1], {}

        def work(member: int) -> None:
            workspace = self.backend.borrow(steps)
            job = self.job(workspace, outputs)
            while (start := teams.take(pending)) is not None:
                losses[start] = workspace.run_alone(job, start, min(chunks, start + slice_chunks))
            self.backend.give_back(workspace)

        if len(pending) == 1:
            work(0)
        else:
            teams.run_team(min(len(pending), threads or teams.available_threads()), work, pending.clear)
        return sum(losses[start] for start in sorted(losses))


class CompiledLoop(loop.Loop):
    """Whole epochs, with all that is decided between them, run in compiled code and without the GIL."""

    backend: Backend
    _prepared_for: Any = None
    _workspaces: Sequence[Workspace] = ()

    @classmethod
    def advance(cls, requests: Sequence[Any], threads: int | None) -> None:
        for each, plan, report in requests:
            each.run(plan, threads, report)

    def run(self, plan: Plan, threads: int | None, report: Report) -> None:
        if (shape := (*plan[1:5], plan.precision, plan.shuffle is False)) != self._prepared_for:
            self._prepare(plan)
            self._prepared_for = shape
        request, self.losses = self._request, np.empty((plan.epochs, 2))
        request.rates, request.losses, self._jobs[0].rate_step = (
            *map(address, (plan.rates, self.losses)),
            len(plan.rates) > 1,
        )
        request.shuffle_grid = shuffle_grid(self.rows) if plan.shuffle is True else (0, 0)
        request.positions = 0 if isinstance(plan.shuffle, bool) else address(plan.shuffle)
        work, training = functools.partial(self._work, plan), self._workspaces[0]
        training.program.pacer.run(
            work, range(plan.epochs * request.epoch_ticks), training.flags, lambda: threads or self._cores, report
        )

    def _work(self, holding: Plan, member: int, size: int, first: int, stop: int) -> bool:
        return epochs.advance(ctypes.addressof(self._request), teams.spare(), member, size, first, stop)

    @functools.cached_property
    def _cores(self) -> int:
        return teams.available_threads()

    def _prepare(self, plan: Plan) -> None:
        """Between the requests of a run, usually only the rates and the order change."""
        self._give_back()
        training, borrow = self.training, self.backend.borrow
        first = borrow(training.training_program(plan, plan.largest_batch(self.rows)))
        passes = {0: (first, training.training_job(first, plan, self.state))}
        if self.calibrates:
            passes[1] = (workspace := borrow(self.calibration.calibration_program())), self.calibration.job(workspace)
        if self.measuring:
            passes[2] = (
                (workspace := borrow(self.measuring.measuring_program(plan.objective))),
                self.measuring.job(workspace),
            )
        self._workspaces, self._jobs = zip(*passes.values(), strict=True)

        state = state_record(self.backend.parameters, self.state, self.slots)
        self._request = request = structure(epochs.Epochs)(state, ctypes.addressof(self.stopping))
        flags = address(first.flags)
        for index, (workspace, job) in passes.items():
            workspace.tallies.fill(0)
            job.flags, request.jobs[index] = flags, ctypes.addressof(job)
            request.ticks[index] = job.batches * job.sweeps * job.chunks
            request.costs[index] = max(1, round(workspace.program.tick_flops / first.program.tick_flops))
            request.epoch_ticks += request.ticks[index] * request.costs[index]
        if plan.shuffle is not False:
            self._order = np.empty(self.rows + LANES, np.int64)
            self._jobs[0].order, request.rows = address(self._order), address(training.entries)

    def new_slots(self, shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
        idle = teams.take(self.backend.idle_slots)
        return np.empty(shape, dtype) if idle is None else idle

    def _give_back(self) -> None:
        workspaces, self._workspaces = self._workspaces, ()
        for workspace in workspaces:
            self.backend.give_back(workspace)

    def close(self) -> None:
        self._give_back()
        if self.stopping.last_epoch == 1 and self._slots is not None:  # fresh pages would slow a stream of short runs
            self.backend.idle_slots.append(self._slots)
