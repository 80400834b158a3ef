"""Many fits on one copy of the data, handed to the backends together."""

import functools
import math
import threading
import zlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .. import preparation
from .._arguments import count, flag, number, optional_count
from .._backends import backend_class
from .._backends.group import ALONE, Group
from .._backends.protocol import Dataset
from .._backends.work import Inference, Work
from .._data.columns import ColumnSummary, summarize
from .._data.device import DeviceFeatures
from .._data.sparse import is_sparse
from .._data.tables import all_finite, column_names, feature_table, for_many_passes
from ..descent import Course, DivergenceError
from ..fitting import run_epochs
from ..history import History
from ..model import Sequential
from ..progress import Progress
from ..trainer import Trainer
from .folds import Fold, make_folds
from .scoring import Scorer

KEPT_SUMMARIES = 256


class Options(NamedTuple):
    """What every fit of a study shares. All but the last two are `Trainer.fit`'s."""

    epochs: int
    validation: float | None
    patience: int | None
    sample_weight: Any
    class_weight: Any
    threads: int | None
    progress: bool | None

    def checked(self) -> "Options":
        if not (self.validation is None or isinstance(self.validation, Real)):
            raise TypeError("validation must be a fraction here, which each fit takes from its own training rows")
        return self._replace(
            epochs=count("epochs", self.epochs),
            validation=None if self.validation is None else number("validation", self.validation, 0, 1, "()"),
            patience=optional_count("patience", self.patience, 0),
            threads=optional_count("threads", self.threads),
            progress=None if self.progress is None else flag("progress", self.progress),
        )


class Job(NamedTuple):
    template: Trainer
    fold: Fold
    keep_history: bool = False
    keep_trainer: bool = False


class Outcome(NamedTuple):
    score: float = math.nan
    epochs: int = 0
    divergence: str | None = None
    trainer: Trainer | None = None
    history: History = History()


def restarted(trainer: Trainer, seed: int | None = None) -> Trainer:
    """An untrained trainer of the same description. It holds no weights until it is used."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a fastnn.Trainer, not {type(trainer).__name__}")
    model, names = trainer.model, ("batch_size", "shuffle", "device", "threads", "precision")
    fresh = Sequential(model.layers, inputs=model.inputs, seed=model.seed if seed is None else seed, dtype=model.dtype)
    return Trainer(fresh, trainer.loss, trainer.optimizer, **{name: getattr(trainer, name) for name in names})


def restarted_alike(trainers: Iterable[Trainer], group: Group) -> list[Trainer]:
    """With rank 0's seeds."""
    templates = []
    for trainer in trainers:
        templates.append(restarted(trainer))
        if trainer.comm is not None and group.comm is None:
            raise ValueError("a candidate has a comm: give it to the search instead, with all the rows on every rank")
    if group.size == 1:
        return templates
    group.agree("candidates", [template.model.layers for template in templates])
    return list(map(restarted, templates, group.first("the seeds", [template.model.seed for template in templates])))


def _checksum(data: Dataset) -> int:
    """Of the targets and a sample of the rows: enough to tell shards from copies."""
    sample = data.features[:: 1 + data.rows // 64] if isinstance(data.features, np.ndarray) else ()
    return zlib.crc32(np.asarray(sample, float).tobytes(), zlib.crc32(np.asarray(data.targets, float).tobytes()))


class Study:
    def __init__(self, X: Any, y: Any, options: Options, scoring: Any = None, group: Group = ALONE) -> None:
        self._group = group
        self.options, self.scorer = options.checked(), Scorer(scoring, X)
        self._names, self._y = column_names(X), y
        self._X = X if is_sparse(X) else for_many_passes(feature_table(X, "X", None))
        self._datasets: dict[tuple[Any, ...], Dataset] = {}
        self._summaries: dict[Hashable, ColumnSummary] = {}

    def folds(self, folds: Any, groups: Any, template: Trainer) -> list[Fold]:
        data = self._data(template)
        assert data.targets is not None
        labels = preparation.labels_of(data, template.model, template.loss)
        y = data.targets if labels is None else labels
        made = make_folds(
            folds,
            np.empty((len(y), 0)) if isinstance(self._X, DeviceFeatures) else self._X,
            y,
            labels is not None,
            groups,
            template.model.seed,
        )
        if self._group.size > 1:
            self._group.agree("X and y", f"shape {self._X.shape} and checksum {_checksum(data):08x}")
        return self._group.first("the folds", made)  # a splitter without a seed differs by rank

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Each job, longest first, goes to the rank that has least to do."""
        for template, (scored, _), *_ in jobs:
            if scored is not None and len(scored) == 1 and self.scorer.name(template.model, template.loss) == "r2":
                raise ValueError('R² means nothing on a fold of one row; give scoring="neg_mean_squared_error"')
        group, cost = self._group, functools.cache(self._cost)
        loads, mine = [0.0] * group.size, []
        for index in sorted(range(len(jobs)), key=lambda index: -cost(jobs[index].template)):
            rank = loads.index(min(loads))
            loads[rank] += cost(jobs[index].template)
            mine += [index] * (rank == group.rank)
        own = self.run_here([jobs[index] for index in mine], group.rank == 0 and self.options.progress) if mine else []
        outcomes = ChainMap(*group.gather("the outcomes", dict(zip(mine, own, strict=True))))
        return [outcomes[index] for index in range(len(jobs))]

    def run_here(self, jobs: Sequence[Job], progress: bool | None) -> list[Outcome]:
        """In order, so that with the longest first no core is left with a long one at the end."""
        outcomes, bar = [Outcome()] * len(jobs), Progress(len(jobs), "fits", progress)
        shares, lock = np.zeros(len(jobs)), threading.Lock()

        def show(index: int, epochs_done: float, **_: float | None) -> None:
            shares[index] = epochs_done / self.options.epochs
            if bar.is_due():
                with lock:
                    bar.show(float(shares.sum()))

        def work(index: int) -> Work[None]:
            outcomes[index] = yield from self._fit(jobs[index], functools.partial(show, index))
            show(index, self.options.epochs)

        threads = self.options.threads or jobs[0].template.threads
        try:
            for device in dict.fromkeys(job.template.device for job in jobs):
                works = [work(index) for index, job in enumerate(jobs) if job.template.device == device]
                backend_class(device).serve_together(works, threads)
        finally:
            bar.close()
        return outcomes

    def _cost(self, template: Trainer) -> float:
        """In passes over a parameter for each row. An update is worth about ten rows."""
        data = self._data(template)  # which checks it before anything trains
        return template.model._built(self._X.shape[1]).layout.size * (1 + 10 / (template.batch_size or data.rows))

    def _data(self, template: Trainer) -> Dataset:
        """Checked once for each way of reading it, however many candidates there are."""
        model = template.model
        network = model._built(self._X.shape[1])
        ends = type(model.layers[0]), network.target_scaler is None, model._last_activation()
        key = (template.loss, model.dtype, network.layout.inputs, network.outputs, *ends)
        preparation.check_trainable(network, self._X.shape[0])
        if key not in self._datasets:
            data, _ = preparation.examples(
                model, template.loss, self._X, self._y, self.options.sample_weight, network=network
            )
            self._datasets[key] = data._replace(targets=for_many_passes(data.targets))
        return self._datasets[key]

    def _fit(self, job: Job, show: Callable[..., None]) -> Work[Outcome]:
        trainer, options = restarted(job.template), self.options
        model = trainer.model
        network = model._built(self._X.shape[1])
        model._adopt(network)
        network.feature_names = self._names
        whole = self._data(trainer)

        data, held_out = whole._replace(subset=job.fold.training_rows(whole.rows)), None
        if options.validation is not None:
            data, held_out = preparation.split(data, model, trainer.loss, options.validation)
        if options.class_weight is not None:
            labels = preparation.labels_of(data, model, trainer.loss)
            data = preparation.weigh_classes(data, network, labels, options.class_weight)
        preparation.check_trainable(network, data.rows)
        rows_key = (id(whole), id(job.fold), held_out and model.seed)
        network.set_statistics(
            preparation.missing_statistics(network, data, functools.partial(self._summary, rows_key))
        )

        settings = trainer._settings(network.outputs)
        course = Course(
            trainer._begin(network), trainer.device, network.scaled(data), held_out and network.scaled(held_out)
        )
        try:
            history = yield from run_epochs(
                course, lambda: settings, epochs=options.epochs, patience=options.patience, show=show
            )
        except DivergenceError as error:
            return Outcome(divergence=error.finding)
        outcome = Outcome(
            math.nan,
            len(history["loss"]),
            None,
            trainer if job.keep_trainer else None,
            history if job.keep_history else History(),
        )
        if job.fold.scored is None:
            return outcome

        scored = network.scaled(whole._replace(subset=job.fold.scored))
        outputs, _ = yield Inference(course.backend.open(scored, course.training), len(network.layout.stages), None)
        if not all_finite(outputs):
            return Outcome(divergence="the predictions for the scored rows overflow")
        targets, _ = scored.chosen_targets_and_weights()
        return outcome._replace(score=self.scorer(model, trainer.loss, job.fold.scored, outputs, targets))

    def _summary(self, rows_key: Hashable, table: np.ndarray, subset: np.ndarray | None) -> ColumnSummary:
        """Candidates that train on the same rows share their columns' statistics."""
        key = (rows_key, id(table))
        if (summary := self._summaries.get(key)) is None:
            if len(self._summaries) >= KEPT_SUMMARIES:
                self._summaries.clear()
            summary = self._summaries[key] = summarize(table, subset)
        return summary
