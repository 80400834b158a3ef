"""Trainer: a model, a loss and an optimizer."""

import contextlib
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastnn_kernels.cpu.tuning import HAS_BFLOAT16

from . import losses, metrics, optimizers, preparation, state, storage
from ._arguments import choice, count, flag, optional_count
from ._backends import backend_class
from ._backends.group import Group
from ._backends.work import serve
from ._data.tables import column_names
from .descent import Course, Descent, Settings
from .fitting import Callback, run_epochs
from .history import History
from .layers import BatchNorm
from .losses import LossLike
from .model import Sequential, restored
from .network import Network
from .online import Learner
from .optimizers import Optimizer
from .progress import Progress
from .scalers import TargetScale

_PLACEMENT = ("device", "threads")  # which a pickle keeps, and a file does not


class Trainer:
    """Trains `model` in place.

    `batch_size=1` is per-sample descent, and None takes all rows at once. `device` is "cpu", "cuda", or
    "numpy" for the reference. `threads` is the most that may be used; results do not depend on it.
    `precision="bfloat16"` rounds the factors of large layers' products in training, for speed.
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
        optimizer: Optimizer | str,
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
        self._model = model
        self.loss, self.optimizer = losses.checked(loss), optimizers.checked(optimizer)
        self.batch_size, self.shuffle, self.device, self.threads = batch_size, shuffle, device, threads
        self.comm, self.average_every, self.precision = comm, average_every, precision
        self._descent: Descent | None = None
        self._learner: Learner | None = None
        self._learner_state: tuple[Any, ...] = ()  # what it was made for
        self._settings(outputs=1)
        if model.layers:
            losses.check_fits(self.loss, model._last_activation(), isinstance(model.layers[-1], TargetScale))

    @property
    def model(self) -> Sequential:
        return self._model

    @property
    def epochs_trained(self) -> int:
        """Over all calls of `fit`, including those before a checkpoint."""
        descent = self._current_descent()
        return descent.epochs if descent else 0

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
        callbacks: Iterable[Callback] = (),
        progress: bool | None = None,
    ) -> History:
        """Trains on from the present state, and returns this call's losses by epoch.

        `validation` is (X, y), or a fraction of the rows to hold out: the same rows at each call,
        and stratified if there are classes. With `patience`, training stops after that many epochs
        without a lower validation loss (or, with no validation, training loss), and the best
        epoch's weights are restored however it ends. Each callback is called with an `Epoch`.

        An epoch that diverges or is interrupted is undone before the exception leaves.
        """
        with (group := Group(self.comm)).together():
            epochs, patience = count("epochs", epochs, 0), optional_count("patience", patience, 0)
            progress = None if progress is None else flag("progress", progress)
            if callable(callbacks) or not all(map(callable, callbacks := list(callbacks))):
                raise TypeError("callbacks must be a list of functions that take an Epoch")
            self._match(group, epochs=epochs, patience=patience)
            data, held_out, network = preparation.for_fit(
                self._model, losses.checked(self.loss), X, y, sample_weight, class_weight, validation, group
            )
            preparation.check_together(network, data, X, group)
            settings = self._settings(network.outputs)
            network.set_statistics(preparation.missing_statistics(network, data, group=group))

            def settings_now() -> Settings:
                if self._model._network is not network:
                    raise ValueError("a layer was added to the model during its fit")
                return self._settings(network.outputs)._replace(objective=settings.objective) if callbacks else settings

            data, held_out = network.scaled(data), held_out and network.scaled(held_out)
            course = Course(self._begin(network, X), self.device, data, held_out, group)
            with contextlib.closing(Progress(epochs, "epochs", group.rank == 0 and progress)) as bar:
                work = run_epochs(
                    course,
                    settings_now,
                    epochs=epochs,
                    patience=patience,
                    callbacks=list(callbacks),
                    show=bar.show,
                    trainer=self,
                )
                return serve(work, self.threads)

    def step(self, X: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
        """One update, with these rows as the batch. Returns their loss before it."""
        learner = self._learner if self._learner_state == self._state_for_learner() else None
        if learner and sample_weight is None and learner.checks_targets and (loss := learner.step(X, y)) is not None:
            return loss

        with (group := Group(self.comm)).together():
            self._match(group)
            data, network = preparation.examples(self._model, losses.checked(self.loss), X, y, sample_weight)
            preparation.check_together(network, data, X, group)
            data, settings = network.scaled(data), self._settings(network.outputs)._replace(batch_size=None)
            # A change of rule takes the long way, which can undo it.
            descent = self._current_descent()
            if self.device == "cpu" and group.size == 1 and descent and descent.formula == settings.rule.formula:
                if not (learner and learner.serves(data.form.labels)):
                    learner = Learner(descent, settings, data.form.labels)
                    self._learner, self._learner_state = learner, self._state_for_learner()
                if (loss := learner.step(data.features, data.targets, data.weights)) is not None:
                    network.feature_names = network.feature_names or column_names(X)
                    return loss
            course = Course(self._begin(network, X), self.device, data, group=group)
            try:
                return serve(course.advance(settings, None), self.threads)[0]
            finally:
                course.backend.release()

    def evaluate(self, X: ArrayLike, y: ArrayLike) -> dict[str, float]:
        """The "loss", with "accuracy" for classes or else "r2", and the mean "log_likelihood" where there is one.

        It scores the rows that it is given, so one rank may call it alone.
        """
        data, network = preparation.examples(self._model, losses.checked(self.loss), X, y)
        settings = self._settings(network.outputs)
        figures = metrics.evaluate(
            network, network.scaled(data), settings.objective, self.device, self.threads, self._model._last_activation()
        )
        self._model._adopt(network)
        return figures

    def save(self, path: storage.PathLike) -> None:
        """Writes a checkpoint, from which `Trainer.load` resumes bit for bit. It does not name a device."""
        kept = {name: value for name, value in self.__getstate__().items() if name not in _PLACEMENT}
        storage.write(path, kept | {"model": self._model.__getstate__()})

    @classmethod
    def load(cls, path: storage.PathLike, *, device: str = "cpu", threads: int | None = None, comm: Any = None) -> Self:
        """The trainer in a file that `save` wrote. Loading runs no code from the file. With `comm`, rank 0 reads it."""
        with (group := Group(comm)).together():
            trainer, placement = cls.__new__(cls), {"device": device, "threads": optional_count("threads", threads)}
            backend_class(device)
            if group.rank == 0:
                with storage.reading(path) as kept:
                    if "model" not in kept:
                        raise ValueError("it holds a model and no trainer; use fastnn.load")
                    trainer.__setstate__(kept | placement | {"model": restored(kept["model"])})
            trainer = group.first("a checkpoint", trainer)
            vars(trainer).update(placement, comm=comm)
            return trainer

    def __getstate__(self) -> dict[str, Any]:
        descent, placement = self._current_descent(), {name: getattr(self, name) for name in _PLACEMENT}
        kept = {"version": state.VERSION, "model": self._model, "descent": descent and descent.export()}
        return kept | placement | _checked(vars(self))

    def __setstate__(self, kept: dict[str, Any]) -> None:
        state.check_version(kept)
        self._model, self._descent, self._learner, self._learner_state = kept["model"], None, None, ()
        vars(self).update(_checked(kept), comm=None, **{name: kept[name] for name in _PLACEMENT})
        if kept["descent"] is not None:
            self._begin(self._model._built()).restore(kept["descent"])

    def _match(self, group: Group, **arguments: Any) -> None:
        """Every rank goes on from rank 0's seed, weights and moments."""
        if group.size == 1:
            return
        model, descent = self._model, self._current_descent()
        group.agree("model", f"{list(model.layers)} in {model.dtype}")
        group.agree("settings", {"loss": self.loss, "precision": self.precision, **arguments})
        buffers: list[Any] = [*model._network.statistics.values(), model._network.parameters] if model._network else []
        buffers += [descent.moments, (descent.steps, descent.epochs)] if descent else []
        digest = [model.seed, *(zlib.crc32(np.ascontiguousarray(buffer).data) for buffer in buffers)]
        digests = group.gather("the state's digest", tuple(digest))
        if len(set(digests)) > 1:
            kept = group.first("the state", (model.__getstate__(), descent and descent.export()))
            if digests[group.rank] != digests[0]:
                model.__setstate__(kept[0])
                if kept[1]:
                    self._begin(model._built()).restore(kept[1])

    def _state_for_learner(self) -> tuple[Any, ...]:
        network = self._model._network
        return self.loss, self.optimizer, self.device, self.precision, self.comm, network, network and network.revision

    def _current_descent(self) -> Descent | None:
        """None before training, and after a layer was added."""
        return self._descent if self._descent and self._descent.network is self._model._network else None

    def _settings(self, outputs: int) -> Settings:
        """The attributes as they are now, checked."""
        given = _checked(vars(self))
        if given["batch_size"] == 1 and any(isinstance(layer, BatchNorm) for layer in self._model.layers):
            raise ValueError(preparation.ONE_ROW_BATCH_NORM)
        if Group(self.comm).size > 1 and self.device != "cpu":
            raise ValueError(f'training with comm needs device="cpu", not {self.device!r}')
        backend_class(self.device)
        self.threads = optional_count("threads", self.threads)
        return Settings(
            losses.objective(given["loss"], outputs),
            given["optimizer"].rule(),
            given["optimizer"].learning_rate,
            given["batch_size"],
            given["shuffle"],
            self._rounds_products(),
            given["average_every"],
        )

    def _rounds_products(self) -> bool:
        if self.precision is None:
            return False
        if self.device != "cpu" or self._model.dtype != "float32":
            raise ValueError('precision="bfloat16" needs device="cpu" and a float32 model')
        if not HAS_BFLOAT16:
            raise ValueError('precision="bfloat16" needs AVX-512 BF16, which this processor lacks; use precision=None')
        return True

    def _begin(self, network: Network, X: Any = None) -> Descent:
        """Called once every argument is known to be good."""
        self._model._adopt(network)
        network.feature_names = network.feature_names or column_names(X)
        self._descent = self._current_descent() or Descent(network, self._model.seed)
        return self._descent


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a file keeps. It may leave out the last two."""
    shuffle, precision = given["shuffle"], given.get("precision")
    return {
        "loss": losses.checked(given["loss"]),
        "optimizer": optimizers.checked(given["optimizer"]),
        "batch_size": optional_count("batch_size", given["batch_size"]),
        "shuffle": choice("shuffle", shuffle, ["blocks"]) if isinstance(shuffle, str) else flag("shuffle", shuffle),
        "average_every": optional_count("average_every", given.get("average_every")),
        "precision": None if precision is None else choice("precision", precision, ["bfloat16"]),
    }
