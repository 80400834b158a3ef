"""The parameters that both estimators share, and their checks."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer_names

from .. import activations
from .._arguments import SMALLEST_EPSILON, choice, count, flag, number, optional_count
from .._backends import backend_class
from ..activations import ActivationLike, RandomizedReLU


class InvalidParameterError(ValueError, TypeError):
    """Both, as scikit-learn's own is."""


@contextlib.contextmanager
def invalid_parameters(estimator: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise InvalidParameterError(f"{type(estimator).__name__}: {error}") from None


@dataclass(repr=False, eq=False, kw_only=True)
class Parameters(BaseEstimator):
    hidden_layer_sizes: Any = (100,)
    activation: ActivationLike = "relu"
    solver: str = "adam"
    alpha: float = 0.0001
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 0.001
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    # scikit-learn has none of these.
    dropout: float = 0.0
    batch_norm: bool = False
    stop_on: Any = "score"
    threads: int | None = None
    device: str = "cpu"

    def _hidden_sizes(self) -> list[int]:
        sizes = self.hidden_layer_sizes
        return [count("hidden_layer_sizes", size) for size in (sizes if np.iterable(sizes) else [sizes])]

    def _hidden_activation(self) -> ActivationLike:
        if isinstance(self.activation, str):
            choice("activation", self.activation, ("logistic", *activations.NAMES))
        return activations.checked("sigmoid" if self.activation == "logistic" else self.activation)

    def _check_parameters(self) -> None:
        self._hidden_sizes()
        noisy = isinstance(self._hidden_activation(), RandomizedReLU) or number("dropout", self.dropout, 0, 1)
        if choice("solver", self.solver, ("lbfgs", "sgd", "adam")) == "lbfgs" and noisy:
            raise ValueError("solver='lbfgs' needs a loss without noise, so neither dropout nor RandomizedReLU")
        choice("learning_rate", self.learning_rate, ("constant", "invscaling", "adaptive"))
        if self.stop_on not in ("score", "loss") and not callable(self.stop_on):
            choice("stop_on", self.stop_on, ("score", "loss", *get_scorer_names()))
        for name in ("alpha", "power_t", "tol"):
            number(name, getattr(self, name), 0)
        for name in ("validation_fraction", "beta_1", "beta_2"):
            number(name, getattr(self, name), 0, 1)
        for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping", "batch_norm"):
            flag(name, getattr(self, name))
        for name, exception in (
            ("max_iter", 1),
            ("max_fun", 1),
            ("batch_size", "auto"),
            ("n_iter_no_change", math.inf),
        ):
            if getattr(self, name) != exception:
                count(name, getattr(self, name))
        number("learning_rate_init", self.learning_rate_init, 0, ends="()")
        number("momentum", self.momentum, 0, 1, "[]")
        number("epsilon", self.epsilon, SMALLEST_EPSILON)
        optional_count("threads", self.threads)
        backend_class(self.device)
