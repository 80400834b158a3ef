"""Many fits on one copy of the data, handed to the backends together."""

import dataclasses
import functools
import math
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._arguments import count, optional_count
from .._backends.protocol import Dataset
from .._data.device import DeviceFeatures
from .._data.raw import RawTable, raw_table
from .._data.sparse import is_sparse
from .._data.splits import group_codes
from .._data.tables import all_finite, check_names, column_names, feature_table, for_many_passes
from .._files.saved import restore
from .._network import Network, fill
from .._ranks import ALONE, Ranks
from .._scoring import Scorer, named
from .._training import preparation
from .._training.monitor import monitor_for
from .._training.optimizer_state import OptimizerState
from .._training.options import Options, Settings
from .._training.run import TrainingRun
from .._training.together import train_together
from ..history import History
from ..losses import Loss
from ..metrics import default_name
from ..model import Sequential, built
from ..trainer import Trainer, loss_of, settings_of
from .folds import Fold, make_folds

KEPT_STARTS, KEPT_SPLIT_ROWS = 4, 1 << 24
NEG_LOSS = "neg_loss"


class Fit(NamedTuple):
    template: Trainer
    fold: Fold
    keep_history: bool = False
    keep_trainer: bool = False
    epochs: int | None = None  # in place of the study's


class Outcome(NamedTuple):
    scores: tuple[float, ...]  # one for each of the study's metrics
    epochs: int = 0
    divergence: str | None = None
    trainer: Trainer | None = None
    history: History = History()


def restarted(trainer: Trainer, seed: int | None = None) -> Trainer:
    """An untrained trainer of the same description. It holds weights only if some are pretrained and frozen."""
    if not isinstance(trainer, Trainer):
        raise TypeError(f"expected a fastnn.Trainer, not {type(trainer).__name__}")
    model, names = trainer.model, ("batch_size", "shuffle", "device", "threads", "precision")
    fresh = Sequential(model.layers, inputs=model.inputs, seed=model.seed if seed is None else seed, dtype=model.dtype)
    if model.network and (frozen := _pretrained(model.network, model.seed)):
        first = next(scope for scope in model.network.architecture.scopes if scope.declared)
        keeps_inputs = any(name.startswith(f"{first.name}.") for name in frozen)  # they must stay what they were
        encoder = model.network.encoder if keeps_inputs else None
        fresh.network = network = Network.of(model.layers, model.network.inputs, model.dtype, encoder).initialize(
            fresh.seed
        )
        fill(network.arrays, frozen)
        if keeps_inputs:
            network.columns = model.network.columns
            network.set_statistics({side: x for side, x in model.network.statistics.items() if side == "inputs"})
    return Trainer(fresh, trainer.loss, trainer.optimizer, **{name: getattr(trainer, name) for name in names})


def _pretrained(network: Network, seed: int) -> dict[str, np.ndarray]:
    """The frozen parameters that are not as the seed draws them."""
    frozen = [parameter.name for parameter in network.architecture.inference.parameters if not parameter.rate]
    drawn = Network(network.architecture).initialize(seed).arrays if frozen else {}
    return {name: network.arrays[name] for name in frozen if not np.array_equal(network.arrays[name], drawn[name])}


def restarted_alike(trainers: Iterable[Trainer], ranks: Ranks) -> list[Trainer]:
    """With rank 0's seeds."""
    templates = []
    for trainer in trainers:
        templates.append(restarted(trainer))
        if trainer.comm is not None and ranks.comm is None:
            raise ValueError("a candidate has a comm: give it to the search instead, with all the rows on every rank")
    if ranks.size == 1:
        return templates
    ranks.agree("candidates", [template.model.layers for template in templates])
    return list(map(restarted, templates, ranks.first("the seeds", [template.model.seed for template in templates])))


class _Recipe(NamedTuple):
    """What all the fits of one template share."""

    loss: Loss
    settings: Settings
    reading: tuple[Any, ...]  # how it reads the data
    cost: float  # in passes over a parameter for each row. An update is worth about ten rows


class Study:
    def __init__(
        self,
        templates: Sequence[Trainer],
        X: Any,
        y: Any,
        options: dict[str, Any],
        threads: int | None,
        scoring: Any = None,
        ranks: Ranks = ALONE,
    ) -> None:
        encodes, *others = {any(layer.encodes for layer in template.model.layers) for template in templates}
        if others:
            raise ValueError("either every candidate begins with Encode, or none does")
        self.options, self._ranks, self._given_X = Options(**options), ranks, X
        self._scorers = {name: Scorer(scorer, X) for name, scorer in named(() if scoring is None else scoring).items()}
        self._threads = optional_count("threads", threads)
        self._cores = ranks.share_of_cores() if ranks.size > 1 else None
        count("epochs", self.options.epochs)
        if self.options.validation is not None and self.options.fraction is None:
            raise TypeError("validation must be a fraction here, which each fit takes from its own training rows")
        if self.options.callbacks:
            raise TypeError("the fits of a search take no callbacks")
        self._y, self._columns = y, (column_names(X), column_names(y))
        self._X = raw_table(X, "X") if encodes else X if is_sparse(X) else for_many_passes(feature_table(X, "X", None))
        rows, grouped = self._X.shape[0], self.options.groups is not None and self.options.fraction
        self._groups = group_codes(self.options.groups, rows) if grouped else None
        self._datasets: dict[tuple[Any, ...], Dataset] = {}
        self._bound = functools.cache(lambda reading: reading[0].bound(reading[1], self._datasets[reading].targets))
        self.recipe = functools.cache(self._recipe)
        self._start = functools.lru_cache(KEPT_STARTS)(lambda template: built(template.model, self._X.shape[1]))
        self._split = functools.lru_cache(
            min(256, 1 + KEPT_SPLIT_ROWS // (rows * self._X.shape[1] if encodes else rows))
        )(self._new_split)

    def metrics(self, template: Trainer) -> tuple[str, ...]:
        """The scores' names. Where the outputs are not predictions of y, the default is minus the loss."""
        loss, _, reading, _ = self.recipe(template)
        return tuple(self._scorers or [default_name(loss.task) if loss.predicts_targets(reading[1]) else NEG_LOSS])

    def folds(self, folds: Any, template: Trainer) -> list[Fold]:
        loss, _, reading, _ = self.recipe(template)
        data = self._datasets[reading]
        labels = preparation.labels_of(data, loss)
        X = np.empty((data.rows, 0)) if isinstance(self._X, DeviceFeatures | RawTable) else self._X
        y = data.targets if labels is None else labels
        made = make_folds(folds, X, y, labels is not None, self.options.groups, template.model.seed)
        if self._ranks.size > 1:
            self._ranks.agree("X and y", f"shape {self._X.shape} and checksum {data.checksum():08x}")
        return self._ranks.first("the folds", made)  # a splitter without a seed differs by rank

    def run(self, fits: Sequence[Fit]) -> list[Outcome]:
        """Each fit, longest first, goes to the rank that has least to do."""
        costs = [self.recipe(fit.template).cost * (fit.epochs or 1) for fit in fits]  # which checks each of them
        for template, fold, *_ in fits:
            if fold.scored is not None and len(fold.scored) == 1 and "r2" in self.metrics(template):
                raise ValueError('R² means nothing on a fold of one row; give scoring="neg_mean_squared_error"')
        ranks, loads, mine = self._ranks, [0.0] * self._ranks.size, list[int]()
        for index in sorted(range(len(fits)), key=lambda index: -costs[index]):
            rank = loads.index(min(loads))
            loads[rank] += costs[index]
            mine += [index] * (rank == ranks.rank)
        own = self.run_here([fits[index] for index in mine], ranks.rank == 0 and self.options.progress) if mine else []
        outcomes = ChainMap(*ranks.gather("the outcomes", dict(zip(mine, own, strict=True))))
        return [outcomes[index] for index in range(len(fits))]

    def run_here(self, fits: Sequence[Fit], progress: bool | None) -> list[Outcome]:
        return train_together(
            [fit.template.device for fit in fits],
            lambda index, show: self._started(fits[index], show),
            lambda index, run, threads: self._outcome(fits[index], run, threads),
            self._threads or fits[0].template.threads or self._cores,
            progress,
        )

    def _recipe(self, template: Trainer) -> _Recipe:
        """The data are checked once for each way of reading them, however many candidates there are."""
        model, loss, network = template.model, loss_of(template), self._start(template)
        architecture, rows = network.architecture, self._X.shape[0]
        reading = (
            loss,
            architecture.outputs,
            architecture.inputs,
            model.dtype,
            architecture.takes_sparse,
            network.encoder,
            *architecture.scalers,
        )
        preparation.check_trainable(architecture, rows)
        check_names(self._columns[0], network.columns, "X")
        if reading not in self._datasets:
            data, _ = preparation.examples(
                model, loss, self._X, self._y, self.options.sample_weight, network=network, to_fit=True
            )
            self._datasets[reading] = data._replace(targets=for_many_passes(data.targets))
        loss = self._bound(reading)
        cost = architecture.layout.size * (1 + 10 / (template.batch_size or rows))
        return _Recipe(loss, settings_of(template, loss, architecture.outputs), reading, cost)

    def _new_split(self, reading: tuple[Any, ...], fold: Fold, seed: int) -> preparation.Split:
        whole, groups = self._datasets[reading], self._groups
        if groups is None and fold.trained is not None and len(np.unique(fold.trained)) < len(fold.trained):
            groups = np.arange(whole.rows)  # a row that is drawn twice must not be on both sides
        data = whole._replace(subset=fold.training_rows(whole.rows))
        return preparation.Split(
            data, None, self._bound(reading), self.options, seed, classes=reading[1], groups=groups
        )

    def _started(self, fit: Fit, show: Any) -> TrainingRun:
        loss, settings, reading, _ = self.recipe(fit.template)
        seed = fit.template.model.seed
        split = self._split(reading, fit.fold, seed if self.options.fraction else 0)
        split, network = split.encoded(self._start(fit.template).copy(), seed, self._threads)
        data, held_out = split.fitted(network)
        state = OptimizerState.begun(network, seed)
        options = dataclasses.replace(self.options, epochs=fit.epochs) if fit.epochs else self.options
        sides = [(side, self._given_X) for side in (data, held_out) if side]
        monitor = monitor_for(options, loss.task, functools.partial(self._model, fit, network), sides, ALONE)
        device = fit.template.device
        return TrainingRun(state, data, held_out, lambda: settings, options, device, show=show, monitor=monitor)

    def _outcome(self, fit: Fit, run: TrainingRun, threads: int | None) -> Outcome:
        scores = (math.nan,) * len(names := self.metrics(fit.template))
        if run.divergence:
            return Outcome(scores, divergence=run.divergence)
        (loss, settings, reading, _), network = self.recipe(fit.template), run.state.network
        whole, model = self._datasets[reading], functools.partial(self._model, fit, network)
        if fit.fold.scored is not None:
            scored = network.scaled(Dataset(run.data.features, *whole[1:3], fit.fold.scored)).weighted()
            if not scored.rows:
                raise ValueError("every scored row of a fold has a weight of zero")
            session = run.loop.backend.open(scored, run.loop.training)
            objective = settings.objective if names == (NEG_LOSS,) and not self._scorers else None
            outputs, mean_loss = session.infer(network.architecture.inference.output, objective, threads)
            if not (all_finite(outputs) and math.isfinite(mean_loss)):
                return Outcome(scores, divergence="the predictions for the scored rows overflow")
            given = model, loss.task, scored.row_numbers, outputs, scored.chosen()[0]
            scorers = self._scorers.values() or [Scorer(None, None)]
            scores = (-mean_loss,) if objective else tuple(scorer(*given) for scorer in scorers)
        trainer = None
        if fit.keep_trainer:
            network.split_rows = whole.rows if self.options.fraction and fit.fold.scored is None else 0
            trainer = restore(
                fit.template.__getstate__() | {"model": model(), "optimizer_state": run.state.describe()}, Trainer
            )
        return Outcome(scores, run.stopping.epochs, None, trainer, run.history if fit.keep_history else History())

    def _model(self, fit: Fit, network: Network) -> Sequential:
        model = Sequential(network.architecture.layers, seed=fit.template.model.seed, dtype=network.architecture.dtype)
        model.network = network
        preparation.remember_columns(network, *self._columns)
        return model
