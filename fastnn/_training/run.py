"""A training run: it asks a backend for as many epochs as need no Python, and deals with what does."""

import math
import sys
import threading
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.formulas.stopping import LIVE, START, Stopping, Verdict, Watch, free_slot, observe
from fastnn_kernels.memory import structure

from .. import schedules
from .._backends.protocol import Dataset, Plan, shuffle_key
from .._data.blocks import BlockOrder
from .._network import fill, plain
from .._ranks import ALONE, Ranks
from ..history import Epoch, History
from .lbfgs import LineSearchLoop
from .monitor import Monitor
from .optimizer_state import OptimizerState
from .options import Options, Settings

# Of one request, which bounds the memory for its losses, its rates and its orders of rows.
MOST_EPOCHS, MOST_NUMBERS = 4096, 1 << 17
ADVICE = "Lower the learning rate, or scale the data with Standardize() and TargetScale()."
SYMPTOMS = {
    Verdict.LOSS_DIVERGED: "the loss reached {0:.3g}",
    Verdict.UPDATE_OVERFLOWED: "an update overflowed",
    Verdict.MEASURED_LOSS_DIVERGED: "the loss measured after it reached {1}, unless a validation row is huge",
}


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""

    __module__ = "fastnn"


class TrainingRun:
    """`settings` is asked before each request, so that a callback can change them.

    An `incremental` run is one of a stream of short ones: it counts no epoch, and keeps moving averages.
    With `each_epoch`, as with callbacks or ranks, a request is for one epoch.
    """

    def __init__(
        self,
        state: OptimizerState,
        data: Dataset,
        held_out: Dataset | None,
        settings: Callable[[], Settings],
        options: Options,
        device: str,
        *,
        ranks: Ranks = ALONE,
        show: Callable[..., None] | None = None,
        trainer: Any = None,
        incremental: bool = False,
        each_epoch: bool = False,
        monitor: Monitor | None = None,
    ) -> None:
        self.state, self.data, self.options, self.ranks, self.trainer = state, data, options, ranks, trainer
        self.history = History(loss=[], val_loss=[]) if held_out else History(loss=[])
        self._losses, self._monitor = dict(self.history), monitor
        self.history.update((name, []) for name in (monitor.names if monitor else ()))
        self._watched = monitor and monitor.watched
        self._threads: int | None = None
        self.divergence: str | None = None
        self.paused: dict[str, Any] | None = None  # what a run that was cut short leaves for one to go on from
        self._settings, self._show, self._incremental = settings, show, incremental
        first, self._first_epochs = settings(), state.counters.epochs
        self._objective, self._lbfgs_history = first.objective, first.history
        self._blocks: BlockOrder | None = None
        self._begun = self._midway = self._changed = self._stopped = False

        # Without validation, an epoch's own loss would not do: it was taken before the updates that made its weights.
        measured = held_out or (None if options.patience is None or self._watched else data)
        self.stopping = structure(Stopping)(
            Watch.SCORE if self._watched else Watch.MEASURED_LOSS if measured else Watch.EPOCH_LOSS,
            0 if options.patience is None else min(max(1, options.patience), sys.maxsize),
            sys.float_info.min,
            0 if options.callbacks else min(options.epochs, sys.maxsize),
            best=math.inf,
        )
        self._needs_host = each_epoch or bool(options.callbacks) or ranks.size > 1 or bool(monitor)
        self._calibrates = state.network.architecture.calibration is not None and not incremental
        self._calibrates_late = self._calibrates and not (measured or self._needs_host)
        self.loop = state.network.backend(device).loop(ranks)
        if first.history:
            if state.network.architecture.is_noisy:
                raise ValueError("LBFGS needs a loss without noise, so neither Dropout nor RandomizedReLU")
            self.loop = LineSearchLoop(self.loop, first.history)
        self.loop.open(state, self.stopping, data, measured, self._calibrates and not self._calibrates_late)

    @property
    def goes_on(self) -> bool:
        return not (self.stopping.verdict or self._stopped) and self.stopping.epochs < self.options.epochs

    @property
    def keeps_best(self) -> bool:
        return bool(self.stopping.patience) and self.stopping.watch != Watch.EPOCH_LOSS

    def request(self, threads: int | None) -> Plan:
        settings, state, stopping, rows = self._settings(), self.state, self.stopping, self.loop.rows
        if settings.history != self._lbfgs_history:
            raise ValueError("the optimizer cannot change to or from LBFGS during a fit; call fit again with it")
        self._threads, batch_rows = threads, min(rows, settings.batch_size or rows)
        batches = -(-rows // batch_rows)
        if state.network.architecture.training.spans_batch and rows % batch_rows == 1:
            batches -= 1  # one row has no variance, so it joins the batch before it

        if self._changed or not self._begun:
            self._save()
        self._midway = True
        if settings.rule.formula != state.rule:
            self.loop.release()
        state.use(settings.rule.formula)
        epochs = 1 if self._needs_host else min(MOST_EPOCHS, self.options.epochs - stopping.epochs)
        if callable(settings.rate):
            epochs = min(epochs, max(1, MOST_NUMBERS // batches), self.certain_epochs)
        shuffle, epochs = self.orders(settings.shuffle if batches > 1 else False, epochs)
        rates = schedules.rates(settings.rate, state.schedule_step, epochs * batches)
        if callable(settings.rate) and not (stopping.epochs or self._incremental) and state.schedule_step:
            _warn_if_spent(settings.rate, rates[:batches], state.schedule_step)
        self._plan = Plan(
            epochs,
            self._objective,
            settings.rule,
            batches,
            batch_rows,
            rates,
            shuffle,
            settings.precision,
            settings.average_every,
        )
        return self._plan

    @property
    def certain_epochs(self) -> int:
        """How many more will be run before the patience can end, so that nothing is drawn for them in vain."""
        return max(1, self.stopping.patience - self.stopping.stale) if self.stopping.patience else MOST_EPOCHS

    def orders(self, shuffle: bool | str, epochs: int) -> tuple[bool | np.ndarray, int]:
        """A plan's `shuffle`, and for how many of these epochs it serves."""
        if not isinstance(shuffle, str):
            self._blocks = None
            return shuffle, epochs
        self._blocks = BlockOrder(self.data.features, self.data.subset, shuffle_key(self.state.counters))
        self._blocks.read_ahead(0)
        return self._blocks.positions[None], 1

    def report(self, fraction: float) -> None:
        """Of the request under way."""
        if self._blocks:
            self._blocks.read_ahead(fraction)
        if self._show:
            earlier = len(self.history["loss"])
            latest = self.loop.losses[: self.stopping.epochs - earlier][-1:].ravel().tolist()
            self._show(earlier + fraction * self._plan.epochs, **dict(zip(self._losses, latest, strict=False)))

    def review(self) -> None:
        """Takes in the epochs of a request."""
        stopping, history = self.stopping, self.history
        if stopping.verdict in SYMPTOMS:
            moment = "this step" if self._incremental else f"epoch {stopping.epochs + 1}"
            symptom = SYMPTOMS[stopping.verdict].format(*self.loop.losses[stopping.epochs - len(history["loss"])])
            self.divergence = f"training diverged in {moment}: {symptom}"
        self._midway = self.divergence is not None
        if not self.record() or self.divergence:
            return
        if self._monitor:
            for name, score in self._monitor.scores(self.loop, self._threads).items():
                history[name].append(score)
            if self._watched:
                observe(stopping, -history[self._watched][-1])
        if self._show:
            self._show(stopping.epochs, **{name: losses[-1] for name, losses in history.items()})
        if self._needs_host:
            self._call_back()

    def record(self) -> int:
        """Adds the epochs that the history lacks. Returns how many."""
        if count := self.stopping.epochs - len(self.history["loss"]):
            for curve, losses in zip(self._losses.values(), self.loop.losses[:count].T.tolist(), strict=False):
                curve += losses
        return count

    def _call_back(self) -> None:
        history, self._changed = self.history, bool(self.options.callbacks)
        epoch = Epoch(self.stopping.epochs, history["loss"][-1], history.get("val_loss", [None])[-1], self.trainer)
        epoch.metrics = {name: scores[-1] for name, scores in history.items() if name not in self._losses}
        for callback in self.options.callbacks:
            self.loop.release()
            callback(epoch)
        self.ranks.agree_on_array("weights after their callbacks", self.state.network.parameters)
        self._stopped = any(self.ranks.gather("the end of an epoch", epoch.stopped))

    def _save(self) -> None:
        slot = free_slot(self.stopping) if self._begun else START
        self.loop.save(slot)
        self.stopping.latest_slot, self._begun, self._changed = slot, True, False

    def close(self, threads: int | None, *, cut_short: bool) -> None:
        """However the run ends, the network and its optimizer are left in a state that a whole epoch gave."""
        stopping, loop = self.stopping, self.loop
        try:
            if self.divergence:
                self._go_back(threads)
            elif self._begun:
                if self._midway and stopping.latest_slot != LIVE:
                    loop.restore(stopping.latest_slot)
                self.record()
                if self._calibrates_late and stopping.epochs:
                    loop.calibrate(threads)
                if self.keeps_best:
                    loop.release()
                    self.paused = self.describe() if cut_short else None
                    self.state.network.parameters[...] = loop.parameters_in(stopping.best_slot)
                    self.history.best_epoch = stopping.best_epoch
        finally:
            self._begun = False
            loop.close()
            if self._incremental:
                self.state.counters.epochs = self._first_epochs

    def _go_back(self, threads: int | None) -> None:
        """To the best state of this run. An epoch's own loss does not say which end of it was better, so measure."""
        stopping, loop = self.stopping, self.loop

        def enter(slot: int) -> None:
            loop.restore(slot)
            if self._calibrates_late and slot != START:
                loop.calibrate(threads)

        def loss_in(slot: int) -> float:
            enter(slot)
            loss = loop.measure(self._objective, threads)
            return loss if math.isfinite(loss) else math.inf

        slots = dict.fromkeys([START, stopping.before_best_slot, stopping.best_slot, stopping.latest_slot])
        enter(stopping.best_slot if stopping.watch == Watch.SCORE or len(slots) == 1 else min(slots, key=loss_in))

    def error(self) -> DivergenceError:
        undone = "That was undone" if self._incremental else "The model went back to the best state of this call"
        return DivergenceError(f"{self.divergence}. {undone}, in the weights and in the optimizer. {ADVICE}")

    # A checkpoint of a run that keeps its best weights has those as its model, and the rest in this description.

    def best_arrays(self) -> dict[str, np.ndarray] | None:
        if not (self._begun and self.keeps_best):
            return None
        return plain(self.state.network.architecture.layout.views(self.loop.parameters_in(self.stopping.best_slot)))

    def describe(self) -> dict[str, Any] | None:
        if not (self._begun and self.keeps_best and math.isfinite(self.stopping.best)):
            return None
        figures = {"best": self.stopping.best, "stale": self.stopping.stale}
        return {"fit": self._signature(), **figures, "arrays": plain(self.state.network.arrays)}

    def resume(self, paused: Mapping[str, Any], threads: int | None) -> None:
        """Goes on from where `describe` was, if this is the same fit: then the weights still give their best loss."""
        if not (self.goes_on and list(paused["fit"]) == self._signature()):
            return
        if self._monitor and self._watched:
            now = -self._monitor.scores(self.loop, threads)[self._watched]
        else:
            now = self.loop.measure(self._objective, threads)
        if math.isclose(now, paused["best"], rel_tol=1e-5):
            self._save()
            self.loop.release()
            self.stopping.best, self.stopping.stale, self._changed = paused["best"], paused["stale"], True
            self.stopping.verdict = Verdict.STOPPED if paused["stale"] >= self.stopping.patience else Verdict.RUNNING
            fill(self.state.network.arrays, paused["arrays"])

    def _signature(self) -> list[int]:
        """Ranks may share out the same rows in another way, so only their number counts there."""
        rows = self.data.checksum() if self.ranks.size == 1 else 0
        return [self.stopping.patience, self.loop.rows, zlib.crc32((self._watched or "").encode(), rows)]


def train(runs: Sequence[TrainingRun], threads: int | None) -> None:
    """Takes runs on one device to their ends, side by side."""
    cut_short = True
    try:
        while active := [run for run in runs if run.goes_on]:
            for kind in dict.fromkeys(type(run.loop) for run in active):
                alike = (run for run in active if type(run.loop) is kind)
                kind.advance([(run.loop, run.request(threads), run.report) for run in alike], threads)
            for run in active:
                run.review()
        cut_short = False
    finally:
        for run in runs:
            run.close(threads, cut_short=cut_short)


def _warn_if_spent(schedule: Any, rates: np.ndarray, step: int) -> None:
    if not rates.any():
        advice = "Give the trainer a new optimizer, whose schedule then starts from its beginning"
        warnings.warn(f"the schedule {schedule!r} is at 0 by step {step}, so no weight moves. {advice}", stacklevel=5)


class _Claim:
    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        if not self._lock.acquire(False):
            raise RuntimeError("another thread is training this model; wait for it, or train a copy.deepcopy of it")

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def exclusive(owner: object) -> _Claim:
    """A context in which no other thread trains `owner`. A callback may, since it runs in the same thread."""
    return vars(owner).get("_claim") or vars(owner).setdefault("_claim", _Claim())
