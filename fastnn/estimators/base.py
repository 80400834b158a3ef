"""What the classifier and the regressor share: from scikit-learn's calls to a problem for a solver."""

import copy
import dataclasses
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data

from fastnn_kernels.graph.steps import Objective

from .._backends.protocol import Dataset
from .._data.frames import as_table, numeric_frame
from .._data.sparse import is_sparse, sparse_table
from .._data.tables import all_finite, column_names, for_many_passes, from_list, is_frame, real_array
from .._data.targets import check_target_names, sample_weights
from .._files.saved import Saved
from .._training.preparation import check_trainable, remember_columns
from .._training.run import DivergenceError, exclusive
from ..losses import Task
from ..model import Sequential
from . import conversion
from .fitted import Perceptron, Problem, Shape, SolverState
from .lbfgs import fit_lbfgs
from .parameters import Parameters, invalid_parameters
from .stochastic import Increments, fit_stochastic

FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


class Targets(NamedTuple):
    encoded: np.ndarray  # as a Dataset holds them
    outputs: int
    activation: str  # of the last layer, by scikit-learn's name


def is_stochastic(estimator: Any) -> bool:
    if estimator.solver == "lbfgs":
        raise AttributeError("partial_fit is only available for stochastic optimizers. lbfgs is not stochastic.")
    return True


class ChecksTargets:
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        if perceptron := vars(self).get("_perceptron"):
            check_target_names(column_names(y), perceptron.network.target_columns, "y")
        return super().score(X, y, sample_weight)  # type: ignore[misc]


class BaseMLP(Saved, Parameters):
    _original: ClassVar[Any]  # scikit-learn's class of the same name
    _task: Task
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
        return conversion.to_sklearn(self, self._current(), self._original, self._specimen_targets())

    def to_sequential(self) -> Sequential:
        """A copy of the fitted network. A classifier's outputs follow `classes_`; of two, it gives the second."""
        check_is_fitted(self)
        return conversion.to_sequential(self._current(), getattr(self, "feature_names_in_", None))

    @classmethod
    def from_sklearn(cls, estimator: Any) -> Self:
        """An estimator with the parameters of scikit-learn's, and with copies of its weights if it is fitted."""
        if not isinstance(estimator, cls._original):
            raise TypeError(f"expected scikit-learn's {cls._original.__name__}, not {estimator!r}")
        ours = cls(**copy.deepcopy(estimator.get_params()))
        if hasattr(estimator, "coefs_"):
            ours.coefs_, ours.intercepts_ = estimator.coefs_, estimator.intercepts_
            ours.out_activation_ = estimator.out_activation_
            cls._begin(ours, cls._current(ours))
            conversion.copy_records(estimator, ours)
        return ours

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _describe(self) -> dict[str, Any]:
        left_out = ["_claim", "_increments", "_perceptron", "_solver"]
        if fitted := "_perceptron" in vars(self):
            left_out += ["coefs_", "intercepts_"]  # views, which would come back as copies
        kept: dict[str, Any] = {
            "attributes": {name: value for name, value in vars(self).items() if name not in left_out}
        }
        if callable(self.activation):  # so that a lambda pickles, and needs no source to be read
            kept["attributes"]["activation"] = self._hidden_activation()
        if not fitted:
            return kept | {"fitted": None}
        return kept | {"fitted": self._current().describe(), "solver": dataclasses.asdict(self._solver)}

    def _restore(self, kept: Mapping[str, Any]) -> None:
        self.__dict__.update(kept["attributes"])
        if kept["fitted"]:
            self._solver = SolverState(**kept["solver"])
            self._expose(Perceptron.described(kept["fitted"]))

    # What the two estimators define.

    def _targets(self, y: Any, *, first: bool, incremental: bool) -> Targets:
        raise NotImplementedError

    def _objective(self, outputs: int) -> Objective:
        raise NotImplementedError

    def _loss_constant(self, data: Dataset) -> float:
        return 0.0

    def _specimen_targets(self) -> Any:
        raise NotImplementedError

    def _split(self, data: Dataset, stream: np.random.RandomState, strata: Any = None) -> list[np.ndarray]:
        rows = np.arange(data.rows)
        return train_test_split(rows, random_state=stream, test_size=self.validation_fraction, stratify=strata)

    def _weigh(self, data: Dataset, incremental: bool) -> Dataset:
        return data

    # Fitting.

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, *, validation: Any = None, incremental: bool = False, **known: Any
    ) -> Self:
        with exclusive(self):
            if not (incremental and sample_weight is None and self._increments and self._increments.learn(self, X, y)):
                self._solve(X, y, sample_weight, validation, incremental, known)
        return self

    def _solve(self, X: Any, y: Any, weights: Any, validation: Any, incremental: bool, known: dict[str, Any]) -> None:
        with invalid_parameters(self):
            self._check_parameters()
            stream = check_random_state(self.random_state)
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
        problem = BaseMLP._prepare(draft, X, y, weights, validation, stream, first=first, incremental=incremental)
        vars(draft).pop("_increments", None)
        earlier, self.__dict__ = dict(vars(self)), vars(draft)

        perceptron, solver = self._perceptron, self._solver
        if self.solver == "lbfgs":
            return fit_lbfgs(self, perceptron, problem)
        if not problem.data.weighted().rows:  # a part of a stream, with nothing to learn from
            return None
        try:
            settings = fit_stochastic(self, perceptron, solver, problem, stream, incremental=incremental)
        except DivergenceError:
            if incremental:  # its one epoch was undone, so its rows and their weight were never seen
                self.__dict__ = earlier
            raise
        weighted = solver.seen_weight != solver.seen_rows or getattr(self, "class_weight", None) is not None
        multilabel = self._task == Task.BINARY and self.n_outputs_ > 1
        if incremental and not (weighted or multilabel or self.loss == "poisson" or hasattr(self, "feature_names_in_")):
            limits, backend = (-np.inf, np.inf), perceptron.network.backend(self.device)
            stepper = backend.stepper(perceptron.state, settings, (None, None), problem.data.form.labels, limits)
            self._increments = stepper and Increments(self, perceptron, solver, stepper)
        return None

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
        names, (X, y) = column_names(y), self._validated(X, y, reset=first)
        targets = self._targets(y, first=first, incremental=incremental)
        sizes = (X.shape[1], *self._hidden_sizes(), targets.outputs)
        asked = Shape(
            sizes, self._hidden_activation(), targets.activation, X.dtype.name, self.dropout, bool(self.batch_norm)
        )
        if first:
            self._begin(Perceptron(asked))
            self._perceptron.draw_weights(stream)
        else:
            self._expose(self._continued(asked))
            check_target_names(names, self._perceptron.network.target_columns, "y")
            self._solver = copy.copy(self._solver)  # the estimator's own stays until the call is known to be good
        network, solver = self._perceptron.network, self._solver
        self._perceptron.sparse_labels |= first and is_sparse(y)

        data, held_out = self._dataset(X, targets, sample_weight, "sample_weight"), None
        if validation:
            check_target_names(column_names(validation[1]), names, "y_val")
            X_val, y_val = self._validated(*validation[:2], reset=False)
            held_targets = self._targets(y_val, first=False, incremental=True)
            if held_targets[1:] != targets[1:]:
                raise ValueError(f"y_val has {held_targets.outputs} outputs, but y has {targets.outputs}")
            held_out = self._dataset(X_val, held_targets, validation[2], "sample_weight_val")
        elif self.early_stopping and self.solver != "lbfgs":
            kept, held = self._split(data, stream)
            data, held_out = data._replace(subset=kept), data._replace(subset=held)
        if self.early_stopping and held_out and held_out.rows < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of your dataset."
            )
        check_trainable(network.architecture, 1 if self.batch_size == 1 and self.solver != "lbfgs" else data.rows)

        # Weights are measured against their mean over all rows seen, and so is the penalty.
        data = self._weigh(data, incremental)
        solver.seen_weight = _total_weight(data) + solver.seen_weight * incremental
        solver.seen_rows = data.rows + solver.seen_rows * incremental
        data = _divided(data, mean_weight := solver.seen_weight / solver.seen_rows, "training")
        held_out = held_out and _divided(held_out, _total_weight(held_out) / held_out.rows, "validation")
        constants = self._loss_constant(data), self._loss_constant(held_out) if held_out else 0.0
        remember_columns(network, None, names)
        ridge = float(self.alpha) / 2 / mean_weight
        return Problem(data, held_out, self._objective(targets.outputs), self._task, ridge, *constants)

    def _begin(self, perceptron: Perceptron) -> None:
        self.n_iter_ = self.t_ = 0
        self._solver = SolverState()
        self._expose(perceptron)

    def _continued(self, asked: Shape) -> Perceptron:
        """The fitted network, for more training."""
        perceptron = self._current()
        fitted = perceptron.shape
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
        self._perceptron, (sizes, _, self.out_activation_, *_) = perceptron, perceptron.shape
        self.coefs_, self.intercepts_ = list(perceptron.coefs), list(perceptron.intercepts)
        self.n_layers_, self.n_outputs_ = len(sizes), sizes[-1]

    def _dataset(self, X: Any, targets: Targets, weights: Any, name: str) -> Dataset:
        weights = np.full(X.shape[0], weights) if isinstance(weights, Real) else weights
        weights = sample_weights(
            weights, name, X.shape[0], np.dtype(np.float64), may_vanish=self._solver.seen_weight > 0
        )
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
        if is_frame(X):
            return check_X_y(self._frame(X, reset=reset), y, multi_output=True, ensure_all_finite=False, estimator=self)
        return validate_data(self, X, y, accept_sparse=["csr", "csc"], multi_output=True, dtype=FLOATS, reset=reset)

    def _frame(self, X: Any, *, reset: bool) -> np.ndarray:
        validate_data(self, as_table(X), reset=reset, skip_check_array=True)  # which checks its names alone
        return numeric_frame(X, "X")

    def _current(self) -> Perceptron:
        """`coefs_` and `intercepts_` are the truth, whatever the user has done to them."""
        if (perceptron := getattr(self, "_perceptron", None)) is None:  # they were fitted elsewhere, and give the sizes
            dtype = "float32" if np.asarray(self.coefs_[0]).dtype == np.float32 else "float64"
            perceptron = Perceptron(Shape((1, 2), self._hidden_activation(), self.out_activation_, dtype))
        return perceptron.holding(self.coefs_, self.intercepts_)

    def _outputs(self, X: Any) -> np.ndarray:
        outputs = self._few_outputs(X)
        return self._computed(self._checked(X)) if outputs is None else outputs

    def _few_outputs(self, X: Any) -> np.ndarray | None:
        """By the network's predictor; or None, if the call must take the long way."""
        fitted = vars(self)
        own = fitted.get("_perceptron")
        if own is None or self.device != "cpu" or "feature_names_in_" in fitted or "coefs_" not in fitted:
            return None
        predictor, rows = own.network.predictor, from_list(X) if type(X) is list else X
        if predictor and own.owns(self.coefs_, self.intercepts_) and (outputs := predictor.predict(rows)) is not None:
            return _promoted(outputs, rows)
        return None

    def _checked(self, X: Any) -> Any:
        if "coefs_" not in vars(self):
            check_is_fitted(self)
        if hasattr(self, "n_features_in_") and self._is_plain(X):
            return X
        _refuse_masks(X=X)
        if is_frame(X):
            return check_array(self._frame(X, reset=False), ensure_all_finite=False, estimator=self)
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
    inputs, dtype = perceptron.network.architecture.inputs, perceptron.network.architecture.dtype
    if X.shape[1] != inputs:
        raise ValueError(f"X has {X.shape[1]} features, but coefs_[0] has {inputs} rows")
    if is_sparse(X):
        return sparse_table(X, "X", dtype)
    return X if isinstance(X, np.ndarray) and X.dtype == dtype else real_array(X, "X", dtype)


def _total_weight(data: Dataset) -> float:
    if data.weights is None:
        return data.rows
    return float((data.weights if data.subset is None else data.weights[data.subset]).sum())


def _divided(data: Dataset, mean_weight: float, purpose: str) -> Dataset:
    if not mean_weight:
        raise ValueError(f"every {purpose} row has a weight of zero")
    if data.weights is None and mean_weight == 1:
        return data
    weights = np.ones(data.features.shape[0]) if data.weights is None else data.weights
    return data._replace(weights=weights / mean_weight)
