"""What the classifier and the regressor share: from scikit-learn's calls to a problem for a solver."""

import dataclasses
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import check_is_fitted, validate_data

from fastnn_kernels.plan.stages import Objective

from .._backends.protocol import Dataset
from .._backends.shortcuts import from_list
from .._data.sparse import is_sparse, sparse_table
from .._data.tables import all_finite, for_many_passes, real_array
from .._data.targets import sample_weights
from ..descent import DivergenceError
from ..preparation import check_trainable
from . import conversion
from .incremental import Increments
from .lbfgs import fit_lbfgs
from .parameters import Parameters, invalid_parameters
from .perceptron import Architecture, Perceptron
from .problem import Problem
from .records import Standing
from .stochastic import StochasticFit

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


class Targets(NamedTuple):
    encoded: np.ndarray  # as a Dataset holds them
    outputs: int
    activation: str  # of the last layer, by scikit-learn's name


class BaseMLP(Parameters):
    _original: ClassVar[type]  # scikit-learn's class of the same name
    _seen: tuple[float, int]  # the total weight and the number of the rows trained on
    _increments: Increments | None = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fits the network. `X_val` and `y_val`, if given, are validated on in place of a part of `X`."""
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("give both X_val and y_val, or neither")
        return self._fit(X, y, sample_weight, validation=None if X_val is None else (X_val, y_val, sample_weight_val))

    def to_sklearn(self) -> Any:
        """scikit-learn's own estimator, fitted, with the same predictions."""
        check_is_fitted(self)
        return conversion.to_sklearn(self, self._current())

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        """An estimator with the parameters of scikit-learn's, and with copies of its weights if it is fitted."""
        return conversion.from_sklearn(cls, estimator)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        state.pop("_increments", None)
        if "_perceptron" in state:
            state |= {"_perceptron": self._current(), "_standing": dataclasses.asdict(self._standing)}
            del state["coefs_"], state["intercepts_"]  # views, which would come back as copies
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_perceptron" in state:
            self._standing = Standing(**state["_standing"])
            self._expose(self._perceptron)

    # What the two estimators define.

    def _targets(self, y: Any, *, first: bool, incremental: bool) -> Targets:
        raise NotImplementedError

    def _objective(self, outputs: int) -> Objective:
        raise NotImplementedError

    def _loss_constant(self, data: Dataset) -> float:
        return 0.0

    def _strata(self, targets: Targets) -> np.ndarray | None:
        return None

    def _weigh(self, data: Dataset, incremental: bool) -> Dataset:
        return data

    # Fitting.

    def _has_partial_fit(self) -> bool:
        if self.solver == "lbfgs":
            raise AttributeError("partial_fit is only available for stochastic optimizers. lbfgs is not stochastic.")
        return True

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, *, validation: Any = None, incremental: bool = False, **known: Any
    ) -> Self:
        if incremental and sample_weight is None and self._increments and self._increments.learn(self, X, y):
            return self
        with invalid_parameters(self):
            self._check_parameters()
            stream = self._random_stream()
        if incremental and self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        if validation and self.solver == "lbfgs":
            raise ValueError("solver='lbfgs' has no epochs to validate after; leave out X_val and y_val")

        # The attributes are set on a stand-in until the input is known to be good.
        first = not (hasattr(self, "coefs_") and (incremental or self.warm_start))
        draft: Any = object.__new__(type(self))
        vars(draft).update(
            {name: x for name, x in vars(self).items() if not (first and _is_fitted_attribute(name))}, **known
        )
        problem = draft._prepare(X, y, sample_weight, validation, stream, first=first, incremental=incremental)
        vars(draft).pop("_increments", None)
        earlier, self.__dict__ = dict(vars(self)), vars(draft)

        if self.solver == "lbfgs":
            fit_lbfgs(self, self._perceptron, problem)
            return self
        try:
            (fit := StochasticFit(self, self._perceptron, problem, stream)).run(incremental=incremental)
        except DivergenceError:
            if incremental:  # its one epoch was undone, so its rows and their weight were never seen
                self.__dict__ = earlier
            raise
        if incremental and Increments.suit(self):
            self._increments = Increments(self, fit.settings, problem.data.form.labels)
        return self

    def _prepare(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        validation: Any,
        stream: np.random.RandomState,
        *,
        first: bool,
        incremental: bool,
    ) -> Problem:
        X, y = self._validated(X, y, reset=first)
        targets = self._targets(y, first=first, incremental=incremental)
        sizes = (X.shape[1], *self._hidden_sizes(), targets.outputs)
        asked = Architecture(
            sizes, self._hidden_activation(), targets.activation, X.dtype.name, self.dropout, bool(self.batch_norm)
        )
        if first:
            self._begin(Perceptron(asked))
            self._perceptron.draw_weights(stream)
        else:
            self._expose(self._continued(asked))

        data, held_out = self._dataset(X, targets, sample_weight, "sample_weight"), None
        if validation:
            X_val, y_val = self._validated(*validation[:2], reset=False)
            held_targets = self._targets(y_val, first=False, incremental=True)
            if held_targets[1:] != targets[1:]:
                raise ValueError(f"y_val has {held_targets.outputs} outputs, but y has {targets.outputs}")
            held_out = self._dataset(X_val, held_targets, validation[2], "sample_weight_val")
        elif self.early_stopping and self.solver != "lbfgs":
            rows = np.arange(data.rows)
            kept, held = train_test_split(
                rows, random_state=stream, test_size=self.validation_fraction, stratify=self._strata(targets)
            )
            data, held_out = data._replace(subset=kept), data._replace(subset=held)
        if self.early_stopping and held_out and held_out.rows < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of your dataset."
            )
        check_trainable(self._perceptron.network, 1 if self.batch_size == 1 and self.solver != "lbfgs" else data.rows)

        # Weights are measured against their mean over all rows seen, and so is the penalty.
        data = self._weigh(data, incremental)
        weight, rows_seen = self._seen if incremental else (0.0, 0)
        self._seen = (weight + _total_weight(data), rows_seen + data.rows)
        mean_weight = self._seen[0] / self._seen[1]
        data = _divided(data, mean_weight, self._perceptron.network.layout.dtype, "training")
        held_out = held_out and _divided(
            held_out, _total_weight(held_out) / held_out.rows, self._perceptron.network.layout.dtype, "validation"
        )
        constants = self._loss_constant(data), self._loss_constant(held_out) if held_out else 0.0
        return Problem(
            data, held_out, self._objective(targets.outputs), float(self.alpha) / 2 / mean_weight, *constants
        )

    def _begin(self, perceptron: Perceptron) -> None:
        self.n_iter_ = self.t_ = 0
        self._standing, self._seen = Standing(), (0.0, 0)
        self._expose(perceptron)

    def _continued(self, asked: Architecture) -> Perceptron:
        """The fitted network, for more training."""
        perceptron = self._current()
        fitted = perceptron.architecture
        for name, field in (
            ("the layer sizes", 0),
            ("activation", 1),
            ("the loss's output activation", 2),
            ("batch_norm", 5),
        ):
            if asked[field] != fitted[field]:
                raise ValueError(
                    f"a fitted network cannot go on training with {name} changed from {fitted[field]!r} to "
                    f"{asked[field]!r}; call fit with warm_start=False to start again"
                )
        return perceptron.for_training(asked.dropout)

    def _expose(self, perceptron: Perceptron) -> None:
        self._perceptron, (sizes, _, self.out_activation_, *_) = perceptron, perceptron.architecture
        self.coefs_, self.intercepts_ = list(perceptron.coefs), list(perceptron.intercepts)
        self.n_layers_, self.n_outputs_ = len(sizes), sizes[-1]

    def _dataset(self, X: Any, targets: Targets, weights: Any, name: str) -> Dataset:
        weights = np.full(X.shape[0], weights) if isinstance(weights, Real) else weights
        weights = sample_weights(weights, name, X.shape[0], np.dtype(np.float64), may_vanish=self._seen[0] > 0)
        return Dataset(for_many_passes(_features(X, self._perceptron)), for_many_passes(targets.encoded), weights)

    # Input and prediction.

    def _is_plain(self, X: Any) -> bool:
        """Whether `X` needs none of scikit-learn's validation, which costs far more than a row's arithmetic."""
        plain = type(X) is np.ndarray and X.dtype in FLOATS and X.shape[1:] == (self.n_features_in_,) and len(X) > 0
        return plain and not hasattr(self, "feature_names_in_") and all_finite(X)

    def _validated(self, X: Any, y: Any, *, reset: bool) -> tuple[Any, Any]:
        plain_y = type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "biuf" and all_finite(y)
        if not reset and plain_y and self._is_plain(X) and len(X) == len(y):
            return X, y
        _refuse_masks(X=X, y=y)
        return validate_data(self, X, y, accept_sparse=["csr", "csc"], multi_output=True, dtype=FLOATS, reset=reset)

    def _current(self) -> Perceptron:
        """`coefs_` and `intercepts_` are the truth, whatever the user has done to them."""
        perceptron = getattr(self, "_perceptron", None) or conversion.blank_perceptron(self)
        return perceptron.holding(self.coefs_, self.intercepts_)

    def _outputs(self, X: Any) -> np.ndarray:
        outputs = self._few_outputs(X)
        return self._computed(self._checked(X)) if outputs is None else outputs

    def _few_outputs(self, X: Any) -> np.ndarray | None:
        """By the network's shortcut; or None, if the call must take the long way."""
        fitted = vars(self)
        own = fitted.get("_perceptron")
        if own is None or self.device != "cpu" or "feature_names_in_" in fitted or "coefs_" not in fitted:
            return None
        shortcut, rows = own.network.shortcut, from_list(X) if type(X) is list else X
        if shortcut and own.owns(self.coefs_, self.intercepts_) and (outputs := shortcut.predict(rows)) is not None:
            return _promoted(outputs, rows)
        return None

    def _checked(self, X: Any) -> Any:
        if "coefs_" not in vars(self):
            check_is_fitted(self)
        if hasattr(self, "n_features_in_") and self._is_plain(X):
            return X
        _refuse_masks(X=X)
        return validate_data(self, X, accept_sparse=["csr", "csc"], reset=False)

    def _computed(self, X: Any, *, logits: bool = False) -> np.ndarray:
        perceptron = self._current()
        return _promoted(perceptron.outputs(_features(X, perceptron), self.device, self.threads, logits=logits), X)


def _promoted(outputs: np.ndarray, X: Any) -> np.ndarray:
    return outputs if outputs.dtype is X.dtype else outputs.astype(np.promote_types(X.dtype, outputs.dtype), copy=False)


def _is_fitted_attribute(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


def _refuse_masks(**arrays: Any) -> None:
    for name, array in arrays.items():
        if np.ma.is_masked(array):
            raise ValueError(f"{name} has masked values; fill them or drop their rows")


def _features(X: Any, perceptron: Perceptron) -> Any:
    layout = perceptron.network.layout
    if X.shape[1] != layout.inputs:
        raise ValueError(f"X has {X.shape[1]} features, but coefs_[0] has {layout.inputs} rows")
    if is_sparse(X):
        return sparse_table(X, "X", layout.dtype)
    return X if X.dtype == layout.dtype else real_array(X, "X", layout.dtype)


def _total_weight(data: Dataset) -> float:
    if data.weights is None:
        return data.rows
    return float((data.weights if data.subset is None else data.weights[data.subset]).sum())


def _divided(data: Dataset, mean_weight: float, dtype: np.dtype, purpose: str) -> Dataset:
    if not mean_weight:
        raise ValueError(f"every {purpose} row has a weight of zero")
    if data.weights is None and mean_weight == 1:
        return data
    weights = np.ones(data.features.shape[0]) if data.weights is None else data.weights
    return data._replace(weights=(weights / mean_weight).astype(dtype))
