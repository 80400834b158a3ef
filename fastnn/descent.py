"""A network under training: its optimizer's state, and passes that either finish or leave no trace."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnn_kernels.formulas.hashing import GOLDEN
from fastnn_kernels.formulas.updates import RULES, moment_count
from fastnn_kernels.plan.layout import aligned_zeros
from fastnn_kernels.plan.stages import Objective, Rule

from . import schedules, state
from ._arguments import choice, count
from ._backends.group import ALONE, Group
from ._backends.protocol import Dataset, Pass, Session
from ._backends.work import Inference, Training, Work
from ._data.blocks import BlockOrder
from ._memory import require_memory
from .network import Network, Stream, generator
from .schedules import Rate

# A loss that has grown this many times over is lost, though float64 may take hundreds of epochs to overflow.
HOPELESS_GROWTH = 1e30
ADVICE = "Lower the learning rate, or scale the data with Standardize() and TargetScale()."
# The keys come from the seed, but by NumPy's generator, which a later NumPy may change.
_COUNTERS = {"steps": 2**62, "epochs": 2**62, "noise_key": 2**32, "shuffle_key": 2**32}


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""

    @property
    def finding(self) -> str:
        """The message's first sentence, without the advice."""
        return str(self).partition(". ")[0]


class Settings(NamedTuple):
    objective: Objective
    rule: Rule
    rate: Rate
    batch_size: int | None
    shuffle: bool | str | np.ndarray  # or "blocks"; or this pass's row numbers, in order
    bfloat16: bool = False
    average_every: int | None = None


class Descent:
    """What an optimizer remembers."""

    def __init__(self, network: Network, seed: int) -> None:
        self.network = network
        self.steps = self.epochs = 0
        self.noise_key, self.shuffle_key = map(int, generator(seed, Stream.TRAINING).integers(2**32, size=2))
        self._reset("sgd")

    def export(self) -> dict[str, Any]:
        counters = {name: getattr(self, name) for name in _COUNTERS}
        return {"rule": self.formula, **counters, "moments": [self.network.export(moment) for moment in self.moments]}

    def restore(self, exported: dict[str, Any]) -> None:
        self._reset(choice("rule", exported["rule"], RULES))
        for name, limit in _COUNTERS.items():
            if count(name, exported[name], 0) >= limit:
                raise ValueError(f"{name} is {exported[name]}, which no training reaches")
            setattr(self, name, exported[name])
        if len(exported["moments"]) != len(self.moments):
            raise ValueError(f"{self.formula} has {len(self.moments)} moment(s), not {len(exported['moments'])}")
        for moment, arrays in zip(self.moments, exported["moments"], strict=True):
            state.check_arrays(arrays, {name: (x.shape, x.dtype) for name, x in self.network.named(moment).items()})
            self.network.restore(moment, arrays)

    def use(self, formula: str) -> None:
        """Another rule's moments and count of steps mean nothing to this one."""
        if formula != self.formula:
            self._reset(formula)

    def _reset(self, formula: str) -> None:
        layout, moments = self.network.layout, moment_count(RULES[formula])
        copies = 2 * moments + 2  # with a gradient, and the copies that undo an epoch
        require_memory(copies * layout.size * layout.dtype.itemsize, "training")
        self.formula, self.steps, self.moments = formula, 0, aligned_zeros((moments, layout.size), layout.dtype)


class Course:
    """A descent over one dataset, on one device."""

    def __init__(
        self, descent: Descent, device: str, data: Dataset, held_out: Dataset | None = None, group: Group = ALONE
    ) -> None:
        self.descent, self.validates, self.group = descent, held_out is not None, group
        self.backend, self._data = descent.network.backend(device), data
        self.training: Session
        self._validation: Session | None
        if group.size > 1:
            from ._backends import ranks  # which imports MPI

            self.training = session = ranks.Session(self.backend, data, group)
            self._rows = session.all_rows
            self._validation = held_out and ranks.Session(self.backend, held_out, group)
        else:
            self.training, self._rows = self.backend.open(data), data.rows
            self._validation = held_out and self.backend.open(held_out, self.training)
        self._first_loss = math.inf

    def advance(
        self, settings: Settings, epoch: int | None, report: Callable[[float], None] = lambda fraction: None
    ) -> Work[tuple[float, float | None]]:
        """One pass over the data, as this call's `epoch` or as a step: its loss, and that of the held-out rows."""
        descent, earlier, saved, val_loss = self.descent, dict(vars(self.descent)), False, None
        try:
            plan = self.plan(settings)
            if isinstance(settings.shuffle, str) and isinstance(plan.order, int):
                blocks = BlockOrder(self._data.features, self._data.subset, plan.order)
                plan, report = plan._replace(order=blocks.order), functools.partial(_read_and_report, blocks, report)
                blocks.read_ahead(0)
            self.backend.save(plan.moments)
            saved = True
            loss, finite = yield Training(self.training, plan, report)
            if not abs(loss) < HOPELESS_GROWTH * self._first_loss:
                raise _diverged(epoch, f"the loss reached {loss:.3g}")
            if not finite:
                raise _diverged(epoch, "an update overflowed")
            if self._validation:
                val_loss = yield from self.loss(self._validation, settings)
                if not math.isfinite(val_loss):
                    raise _diverged(epoch, f"the validation loss reached {val_loss}, unless a validation row is huge")
            descent.steps, descent.epochs = descent.steps + plan.batches, descent.epochs + (epoch is not None)
        except BaseException:
            if saved:
                self.backend.undo()
            vars(descent).update(earlier)  # a change of rule is undone too
            raise
        if self._first_loss == math.inf:
            self._first_loss = max(1, abs(loss))
        return loss, val_loss

    def loss(self, session: Session, settings: Settings) -> Work[float]:
        _, loss = yield Inference(session, None, settings.objective)
        return loss + self.descent.network.penalty(self.backend)

    def plan(self, settings: Settings) -> Pass:
        descent, rows, rule = self.descent, self._rows, settings.rule
        batch_rows = min(rows, settings.batch_size or rows)
        batches = -(-rows // batch_rows)
        if descent.network.normalizes_batches and rows % batch_rows == 1:
            batches -= 1  # one row has no variance, so it joins the batch before it
        rates = schedules.rates(settings.rate, descent.steps if rule.formula == descent.formula else 0, batches)
        descent.use(rule.formula)
        order: int | np.ndarray | None = None
        if batches > 1 and isinstance(settings.shuffle, np.ndarray):
            order = settings.shuffle
        elif batches > 1 and settings.shuffle:
            order = (descent.shuffle_key + descent.epochs * GOLDEN) % 2**32
        return Pass(
            settings.objective,
            rule,
            descent.moments,
            batches,
            batch_rows,
            rates,
            descent.steps,
            descent.noise_key,
            order,
            settings.bfloat16,
            settings.average_every,
        )


def _read_and_report(blocks: BlockOrder, report: Callable[[float], None], fraction: float) -> None:
    blocks.read_ahead(fraction)
    report(fraction)


def _diverged(epoch: int | None, symptom: str) -> DivergenceError:
    moment = "this step" if epoch is None else f"epoch {epoch}"
    undone = "That was undone, in the weights and in the optimizer"
    return DivergenceError(f"training diverged in {moment}: {symptom}. {undone}. {ADVICE}")
