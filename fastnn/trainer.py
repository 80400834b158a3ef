"""Trainer: a model, a loss and an optimizer."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from . import losses, optimizers, schedules
from ._arguments import choice, count, flag, number, optional_count
from ._backends import backend_class
from ._backends.protocol import Dataset
from ._data.splits import group_codes
from ._data.tables import column_names
from ._files import storage
from ._files.saved import Saved, restore
from ._network import Network, check_arrays
from ._ranks import ALONE, Ranks
from ._training import gradients, preparation
from ._training.monitor import monitor_for
from ._training.optimizer_state import OptimizerState
from ._training.options import Options, Settings
from ._training.progress import Progress
from ._training.run import TrainingRun, exclusive, train
from .history import Epoch, History
from .losses import Loss, LossLike
from .metrics import evaluate
from .model import Sequential, built
from .optimizers import LBFGS, OptimizerLike

_PLACEMENT = ("device", "threads")  # which a pickle keeps, and a file does not
_ONE_EPOCH = Options(epochs=1)


class Trainer(Saved):
    """Trains `model` in place.

    `batch_size=1` is per-sample descent, and None takes all rows at once. `device` is "cpu", "cuda", or
    "numpy" for the reference. `threads` is the most that may be used; results do not depend on it.
    `precision="bfloat16"` rounds the factors of large layers' products in training, for speed;
    CUDA also has "tf32".
    `shuffle="blocks"` suits a file that is larger than memory. With an mpi4py `comm`, each rank passes its own rows.
    These attributes may be changed between calls; and but for `loss`, `device` and `threads`, by a callback.

    >>> import fastnn
    >>> model = fastnn.Sequential([fastnn.Dense(1)], seed=0)
    >>> history = Trainer(model, "mse", fastnn.SGD(0.1)).fit([[0], [1], [2]], [1, 3, 5], epochs=300)
    >>> model.predict([[3]]).round(2)
    array([[7.]], dtype=float32)
    """

    def __init__(
        self,
        model: Sequential,
        loss: LossLike,
        optimizer: OptimizerLike,
        *,
        batch_size: int | None = 32,
        shuffle: bool | str = True,
        device: str = "cpu",
        threads: int | None = None,
        comm: Any = None,
        average_every: int | None = None,
        precision: str | None = None,
    ) -> None:
        if not isinstance(model, Sequential):
            raise TypeError(f"model must be a fastnn.Sequential, not {type(model).__name__}")
        self._begin(model)
        self.loss, self.optimizer = loss, optimizer
        self.batch_size, self.shuffle, self.device, self.threads = batch_size, shuffle, device, threads
        self.comm, self.average_every, self.precision = comm, average_every, precision
        settings_of(self, losses.NAMED["mse"], 1)
        if model.layers:
            loss_of(self)

    def _begin(self, model: Sequential) -> None:
        self._model = model
        self._state: OptimizerState | None = None
        self._run: TrainingRun | None = None  # while it fits
        self._paused: Mapping[str, Any] | None = None  # the stopping state of a fit that was cut short
        self._tracked: gradients.Tracked = {}  # by the last `gradients`, for `apply_gradients`
        self._stepper: Any = None
        self._stepper_checks_targets = False
        self._stepper_made_for: tuple[Any, ...] = ()

    @property
    def model(self) -> Sequential:
        return self._model

    @property
    def loss(self) -> Any:
        return self._loss

    @loss.setter
    def loss(self, loss: LossLike) -> None:
        self._loss = losses.checked(loss)

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: OptimizerLike) -> None:
        rate = (optimizer := optimizers.checked(optimizer)).learning_rate
        if state := self._current_state():
            runs_on = rate == self._optimizer.learning_rate and state.schedule_step < schedules.length(rate)
            state.schedule_start = state.schedule_start if runs_on else state.counters.steps
        self._optimizer: Any = optimizer

    @property
    def epochs_trained(self) -> int:
        """Over all calls of `fit`, including those before a checkpoint."""
        return state.counters.epochs if (state := self._current_state()) else 0

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        epochs: int,
        validation: float | tuple[ArrayLike, ...] | None = None,
        patience: int | None = None,
        sample_weight: ArrayLike | None = None,
        class_weight: Mapping[int, float] | str | None = None,
        groups: ArrayLike | None = None,
        metrics: Any = (),
        monitor: str | None = None,
        callbacks: Iterable[Callable[[Epoch], object]] = (),
        progress: bool | None = None,
    ) -> History:
        """Trains on from the present state, and returns this call's losses by epoch.

        `validation` is (X, y), or a fraction of the rows to hold out: the same rows at each call,
        stratified if there are classes, and whole `groups` if they are given. With `patience`, training
        stops after that many epochs without a lower validation loss (or, with no validation, training loss),
        and the best epoch's weights are restored however it ends. Each callback is called with an `Epoch`.

        `metrics` lists scikit-learn's scorers or their names, and the history has each by epoch. `monitor`
        names the one that `patience` watches in place of the loss.

        An epoch that is interrupted is undone. A fit that diverges goes back to its best state.
        """
        given = {name: value for name, value in locals().items() if name not in ("self", "X", "y")}
        with (ranks := Ranks(self.comm)).together(), exclusive(self._model):
            options = Options(**given)
            self._match(ranks, epochs=options.epochs, patience=options.patience, monitor=options.monitor)
            with contextlib.closing(Progress(options.epochs, "epochs", ranks.rank == 0 and options.progress)) as bar:
                run, outer = self._started(X, y, options, ranks, bar.show if bar.enabled else None), self._run
                if options.epochs and self._paused:
                    run.resume(self._paused, self.threads)
                try:
                    self._run = run
                    train([run], self.threads)
                finally:
                    self._run, self._paused = outer, run.paused if options.epochs else self._paused
                    if options.epochs and (run.keeps_best or run.divergence):
                        _tell(options.callbacks, "went_back", self)
            if run.divergence:
                raise run.error()
            return run.history

    def _started(self, X: Any, y: Any, options: Options, ranks: Ranks, show: Any) -> TrainingRun:
        model, loss = self._model, loss_of(self)
        data, held_out, network = preparation.for_fit(
            model, loss, X, y, options, optional_count("threads", self.threads)
        )
        ranks.agree("columns", (column_names(X), column_names(y), network.architecture.inputs))
        loss = loss.bound(outputs := network.architecture.outputs, data.targets)
        settings = settings_of(self, loss, outputs)
        _tell(options.callbacks, "beginning", self)
        groups = None if options.groups is None else group_codes(options.groups, data.rows)
        first_rows = network.split_rows if 0 < network.split_rows <= data.rows else data.rows
        split = preparation.Split(
            data,
            held_out,
            loss,
            options,
            model.seed,
            classes=outputs,
            groups=groups,
            first_rows=first_rows,
            ranks=ranks,
        )
        held_X = X if held_out is None else options.validation[0]
        split, network = split.encoded(network, model.seed, self.threads)
        data, held_out = split.fitted(network)
        sides = [(data, X), (held_out, held_X)][: 1 + bool(held_out)]
        monitor = monitor_for(options, loss.task, lambda: model, sides, ranks)
        network.split_rows = first_rows if options.fraction else network.split_rows

        def settings_now() -> Settings:
            if model.network is not network:
                raise ValueError("the model's layers were changed during its fit")
            return settings_of(self, loss, outputs) if options.callbacks else settings

        state = self._adopt(network, X, y)
        return TrainingRun(
            state,
            data,
            held_out,
            settings_now,
            options,
            self.device,
            ranks=ranks,
            show=show,
            trainer=self,
            monitor=monitor,
        )

    def step(self, X: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
        """One update, with these rows as the batch. Returns their loss before it."""
        stepper = self._stepper if self._stepper_made_for == self._stepper_needs() else None
        if stepper and sample_weight is None and self._stepper_checks_targets:
            with exclusive(self._model):
                if (result := stepper.step(X, y)) is not None:
                    return result

        with (ranks := Ranks(self.comm)).together(), exclusive(self._model):
            self._match(ranks)
            data, network, loss = self._examples(X, y, sample_weight)
            ranks.agree("columns", (column_names(X), column_names(y), network.architecture.inputs))
            data, limits = preparation.for_step(network, data, loss, ranks)
            settings = settings_of(self, loss, network.architecture.outputs)._replace(batch_size=None)
            state, labels = self._adopt(network, X, y), data.form.labels
            # The long way can undo a change of rule.
            if ranks.size == 1 and state.rule == settings.rule.formula and not settings.history:
                if not (stepper and stepper.labels == labels and stepper.state is state):
                    stepper = network.backend(self.device).stepper(state, settings, network.scalings(), labels, limits)
                    self._stepper, self._stepper_made_for = stepper, self._stepper_needs()
                    # Only the long way encodes, and checks that probabilities sum to 1.
                    self._stepper_checks_targets = (labels or loss.formula != "cross_entropy") and not network.encoder
                if stepper and (result := stepper.step(data.features, data.targets, data.weights)) is not None:
                    return result
            run = TrainingRun(
                state, data, None, lambda: settings, _ONE_EPOCH, self.device, ranks=ranks, incremental=True
            )
            train([run], self.threads)
            if run.divergence:
                raise run.error()
            return run.history["loss"][0]

    def gradients(self, X: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> list[np.ndarray]:
        """Of the training loss on these rows, with its penalties, in the order and shapes of `get_weights`.

        What is not learned has zeros. No weight changes, and with `comm` each rank has its own rows' gradient.
        """
        with exclusive(self._model):
            data, network, loss = self._examples(X, y, sample_weight)
            data, _ = preparation.for_step(network, data, loss, ALONE)
            settings = settings_of(self, loss, network.architecture.outputs)
            arrays, self._tracked = gradients.taken(
                self._adopt(network, X, y), data, settings, self.device, self.threads
            )
            return arrays

    def apply_gradients(self, arrays: Sequence[ArrayLike]) -> None:
        """One update by the optimizer. Batch norm's moving averages take in the rows of the last `gradients`."""
        with exclusive(self._model):
            if isinstance(self._optimizer, LBFGS):
                raise TypeError("LBFGS searches along the loss itself, so it cannot apply a gradient; use fit or step")
            (network := built(self._model)).fitted_encoder()
            gradient = gradients.flattened(network, arrays)
            settings = settings_of(self, losses.NAMED["mse"], 1)
            gradients.apply(self._adopt(network, None, None), gradient, settings, self._tracked, self.device)
            self._tracked = {}

    def evaluate(self, X: ArrayLike, y: ArrayLike) -> dict[str, float]:
        """The "loss", with "accuracy" for classes or else "r2", and the mean "log_likelihood" where there is one.

        It scores the rows that it is given, so one rank may call it alone.
        """
        data, network, loss = self._examples(X, y, None)
        figures = evaluate(network, network.scaled(data), loss, self.device, optional_count("threads", self.threads))
        self._model.network = network
        return figures

    def save(self, path: storage.PathLike) -> None:
        """Writes a checkpoint, from which `Trainer.load` resumes bit for bit. It does not name a device."""
        storage.write(path, {name: value for name, value in self.__getstate__().items() if name not in _PLACEMENT})

    @classmethod
    def load(cls, path: storage.PathLike, *, device: str = "cpu", threads: int | None = None, comm: Any = None) -> Self:
        """The trainer in a file that `save` wrote. Loading runs no code from the file. With `comm`, rank 0 reads it."""
        with (ranks := Ranks(comm)).together():
            trainer: Any = None
            placement = {"device": device, "threads": optional_count("threads", threads)}
            backend_class(device)
            if ranks.rank == 0:
                with storage.reading(path) as kept:
                    if "model" not in kept:
                        raise ValueError("it holds a model and no trainer; use fastnn.load")
                    trainer = restore(kept | placement | {"model": restore(kept["model"], Sequential)}, cls)
            trainer = ranks.first("a checkpoint", trainer)
            vars(trainer).update(placement, comm=comm)
            return trainer

    def _describe(self) -> dict[str, Any]:
        """In the middle of a fit with patience, its model is the one that the fit would leave if it ended now."""
        state, model, paused = self._current_state(), self._model, self._paused
        if self._run and (best := self._run.best_arrays()):
            kept, paused = model.__getstate__(), self._run.describe()
            model = restore(kept | {"arrays": kept["arrays"] | best}, type(model))
        kept = {
            "model": model,
            "loss": self._loss,
            "optimizer": self._optimizer,
            "optimizer_state": state and state.describe(),
        }
        kept |= {name: getattr(self, name) for name in _PLACEMENT}
        return kept | _checked(vars(self)) | {"stopping": paused if state else None}

    def _restore(self, kept: Mapping[str, Any]) -> None:
        self._begin(kept["model"])
        self.loss, self.optimizer = kept["loss"], kept["optimizer"]
        vars(self).update(_checked(kept), comm=None, **{name: kept[name] for name in _PLACEMENT})
        if kept["optimizer_state"] is not None:
            self._model.network = network = built(self._model)
            self._state = OptimizerState.described(network, kept["optimizer_state"])
            if (paused := kept["stopping"]) is not None:
                check_arrays(paused["arrays"], network.architecture.layout.shapes, network.architecture.dtype)
                figures = {
                    "best": number("best", paused["best"]),
                    "stale": min(count("stale", paused["stale"], 0), 2**62),
                }
                self._paused = {"fit": list(paused["fit"]), "arrays": paused["arrays"], **figures}

    def _match(self, ranks: Ranks, **arguments: Any) -> None:
        """Every rank goes on from rank 0's seed, weights, moments and stopping state."""
        if ranks.size == 1:
            return
        model, state = self._model, self._current_state()
        ranks.agree("model", (list(model.layers), model.dtype.name))
        ranks.agree("settings", {"loss": self.loss, "precision": self.precision, **arguments})
        buffers: list[Any] = [*model.network.statistics.values(), model.network.parameters] if model.network else []
        buffers += [model.network.encoder.knots] if model.network and model.network.encoder else []
        buffers += [state.used] if state else []
        digest = (model.seed, self._paused is None, *(zlib.crc32(np.ascontiguousarray(x).data) for x in buffers))
        if len(set(digests := ranks.gather("the state's digest", digest))) > 1:
            kept: Any = ranks.first("the state", (model.__getstate__(), state and state.describe(), self._paused))
            if digests[ranks.rank] != digests[0]:
                model.__setstate__(kept[0])
                self._state, self._paused = kept[1] and OptimizerState.described(built(model), kept[1]), kept[2]

    def _examples(self, X: Any, y: Any, weights: Any) -> tuple[Dataset, Network, Loss]:
        data, network = preparation.examples(self._model, loss := loss_of(self), X, y, weights)
        return data, network, loss.bound(network.architecture.outputs, data.targets)

    def _stepper_needs(self) -> tuple[Any, ...]:
        network = self._model.network
        return (
            self._loss,
            self._optimizer,
            self.device,
            self.precision,
            self.comm,
            network,
            network and network.revision,
        )

    def _current_state(self) -> OptimizerState | None:
        """None before training, and after the model's layers were changed."""
        return self._state if self._state and self._state.network is self._model.network else None

    def _adopt(self, network: Network, X: Any, y: Any) -> OptimizerState:
        """Called once every argument is known to be good."""
        self._model.network = network
        preparation.remember_columns(network, column_names(X), column_names(y))
        if (state := self._current_state()) is None:
            state, self._paused = OptimizerState.begun(network, self._model.seed), None
        self._state = state
        return state


def loss_of(trainer: Trainer) -> Loss:
    layers, ending = trainer.model.layers, "identity"
    if not layers:
        raise ValueError("the model has no layers")
    for layer in layers:
        ending = layer.ending(ending)
    return losses.resolved(trainer.loss, ending, layers[-1].scales == "targets")


def settings_of(trainer: Trainer, loss: Loss, outputs: int) -> Settings:
    """The trainer's attributes as they are now, checked."""
    given, optimizer = _checked(vars(trainer)), trainer.optimizer
    history = optimizer.history if isinstance(optimizer, LBFGS) else 0
    given |= {"batch_size": None, "average_every": None} if history else {}
    if given["batch_size"] == 1 and any(layer.needs_batches for layer in trainer.model.layers):
        raise ValueError(preparation.ONE_ROW_BATCH_NORM)
    if Ranks(trainer.comm).size > 1 and trainer.device != "cpu":
        raise ValueError(f'training with comm needs device="cpu", not {trainer.device!r}')
    backend = backend_class(trainer.device)
    trainer.threads = optional_count("threads", trainer.threads)
    if precision := given["precision"]:
        if trainer.model.dtype != "float32":
            raise ValueError(f"precision={precision!r} needs a float32 model")
        backend.check_precision(precision)
    rule, rate = optimizer.rule(), optimizer.learning_rate
    return Settings(
        loss.objective(outputs),
        rule,
        rate,
        given["batch_size"],
        given["shuffle"],
        precision,
        given["average_every"],
        history,
    )


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The plain arguments that a file keeps."""
    shuffle, precision = given["shuffle"], given["precision"]
    return {
        "batch_size": optional_count("batch_size", given["batch_size"]),
        "shuffle": choice("shuffle", shuffle, ["blocks"]) if isinstance(shuffle, str) else flag("shuffle", shuffle),
        "average_every": optional_count("average_every", given["average_every"]),
        "precision": None if precision is None else choice("precision", precision, ["bfloat16", "tf32"]),
    }


def _tell(callbacks: Iterable[Any], event: str, trainer: Trainer) -> None:
    """Beside being called after each epoch, a callback may have a method for an event."""
    for callback in callbacks:
        if hasattr(type(callback), event):
            getattr(callback, event)(trainer)
