"""MLPClassifier."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import scipy.sparse
from scipy.special import log_expit, log_softmax
from sklearn import get_config, neural_network
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import is_multilabel, unique_labels
from sklearn.utils.validation import column_or_1d

from fastnn_kernels.graph.steps import Objective

from .._backends.protocol import Dataset
from .._data.targets import class_labels, class_weights, sample_weights
from ..activations import ActivationLike
from ..losses import Task
from ..metrics import BLOCK_OUTPUTS
from .base import BaseMLP, ChecksTargets, Targets, is_stochastic


@dataclass(repr=False, eq=False)
class MLPClassifier(ChecksTargets, ClassifierMixin, BaseMLP):
    """scikit-learn's `MLPClassifier`, with the same parameters, methods and fitted attributes.

    It also takes `dropout`, `batch_norm`, `class_weight`, `stop_on`, `threads`, `device`, and any of
    fastnn's activations. docs/scikit-learn.md describes them, and lists the differences.
    """

    hidden_layer_sizes: Any = (100,)
    activation: ActivationLike = "relu"
    _: KW_ONLY
    class_weight: Any = None

    loss = "log_loss"
    _original = neural_network.MLPClassifier

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch on these rows. The first call needs all the `classes`."""
        if classes is None and not hasattr(self, "classes_"):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if classes is None or _same_classes(classes, getattr(self, "classes_", None)):
            return self._fit(X, y, sample_weight, incremental=True, classes_=self.classes_)
        classes = unique_labels(classes)
        if not np.array_equal(classes, getattr(self, "classes_", classes)):
            raise ValueError(
                f"`classes={classes!r}` is not the same as on last call to partial_fit, was: {self.classes_!r}"
            )
        return self._fit(X, y, sample_weight, incremental=True, classes_=classes)

    def predict(self, X: Any) -> Any:
        """Each row's class; or, if the targets were multilabel, its row of 0 and 1."""
        outputs = self._few_outputs(X)
        if outputs is None:  # in blocks, since the probabilities can be many times larger than the answer
            X = self._checked(X)
            X = X.tocsr() if scipy.sparse.issparse(X) else X
            step = max(1, BLOCK_OUTPUTS // len(self.intercepts_[-1]))
            blocks = (self._computed(X[start : start + step]) for start in range(0, X.shape[0], step))
            chosen = np.concatenate([self._chosen(block) for block in blocks])
        else:
            chosen = self._chosen(outputs)
        if chosen.ndim == 1:
            return self.classes_[chosen]
        return self._as_labels(chosen)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The (rows, classes) probabilities, in the order of `classes_`."""
        outputs = self._outputs(X)
        return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Their logarithms, computed from the logits, and so finite however confident."""
        logits = self._computed(self._checked(X), logits=True)
        if self.out_activation_ == "softmax":
            return log_softmax(logits, axis=1)
        if logits.shape[1] == 1:
            return log_expit(np.hstack([-logits, logits]))
        # Labels whose probabilities round to the same number near 1 must tie here too.
        return np.log(self._outputs(X), out=log_expit(logits), where=logits > 0)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _chosen(self, outputs: np.ndarray) -> np.ndarray:
        """Positions in `classes_`, or a multilabel indicator."""
        if self.out_activation_ == "softmax":
            return outputs.argmax(1)
        chosen = (outputs > 0.5).astype(int)
        return chosen if outputs.shape[1] > 1 else chosen[:, 0] * (len(self.classes_) - 1)

    def _targets(self, y: Any, *, first: bool, incremental: bool) -> Targets:
        if y.ndim == 2 and y.shape[1] == 1:
            y = column_or_1d(y.toarray() if scipy.sparse.issparse(y) else y, warn=True)
        if y.ndim == 2 and not is_multilabel(y):
            raise ValueError(
                "Multioutput target data is not supported: a y with several columns must hold only 0 and 1"
            )
        if not incremental:
            classes = unique_labels(y)
            if not first and set(classes) != set(self.classes_):
                raise ValueError(
                    "warm_start can only be used where `y` has the same classes as in the previous call to fit. "
                    f"Previously got {self.classes_}, `y` has {classes}"
                )
            self.classes_: np.ndarray = classes
        count = len(self.classes_)

        if y.ndim == 2:
            if y.shape[1] != count:
                raise ValueError(f"`y` has {y.shape[1]} labels, but `self.classes_` has {self.classes_}")
            return Targets((y.toarray() if scipy.sparse.issparse(y) else y) > 0, count, "logistic")
        labels = self._positions(y)
        return Targets(labels, count, "softmax") if count > 2 else Targets(labels[:, None], 1, "logistic")

    def _positions(self, y: np.ndarray) -> np.ndarray:
        try:
            positions = self.classes_.searchsorted(y)
            if (self.classes_.take(positions, mode="clip") == y).all():
                return positions.astype(np.int32)
        except TypeError:
            pass  # text among numbers
        raise ValueError(
            f"`y` has classes not in `self.classes_`. `self.classes_` has {self.classes_}. 'y' has {np.unique(y)}."
        )

    def _objective(self, outputs: int) -> Objective:
        return Objective(
            "cross_entropy" if self.out_activation_ == "softmax" else "binary_cross_entropy", from_logits=True
        )

    @property
    def _task(self) -> Task:  # type: ignore[override]
        return Task.MULTICLASS if self.out_activation_ == "softmax" else Task.BINARY

    def _as_labels(self, indicators: np.ndarray) -> Any:
        if not self._current().sparse_labels:
            return indicators
        wants_array = get_config().get("sparse_interface") == "sparray"
        return (scipy.sparse.csr_array if wants_array else scipy.sparse.csr_matrix)(indicators)

    def _split(self, data: Dataset, stream: np.random.RandomState, strata: Any = None) -> list[np.ndarray]:
        """scikit-learn's; but a class that it would leave untrained gets one of its rows back."""
        multilabel = self._task == Task.BINARY and self.n_outputs_ > 1
        kept, held = super()._split(data, stream, data.targets.astype(bool) if self.n_outputs_ == 1 else None)
        labels, counts = (
            class_labels(data.targets),
            np.ones(data.rows, bool) if data.weights is None else data.weights > 0,
        )
        trained = (
            data.targets[kept[counts[kept]]].any(0)
            if multilabel
            else np.bincount(labels[kept], counts[kept], len(self.classes_))
        )
        for lost in np.flatnonzero(trained == 0):
            has_it = counts[held] & (data.targets[held, lost] if multilabel else labels[held] == lost)
            if has_it.any():
                kept, held = np.append(kept, held[has_it.argmax()]), np.delete(held, has_it.argmax())
        return [kept, held]

    def _weigh(self, data: Dataset, incremental: bool) -> Dataset:
        if self.class_weight is None:
            return data
        if incremental and isinstance(self.class_weight, str):
            raise ValueError("partial_fit cannot balance classes from one batch; give class_weight as a dict")
        if self.out_activation_ == "logistic" and self.n_outputs_ > 1:
            weights = compute_sample_weight(
                self.class_weight,
                data.targets.astype(int),
                indices=data.subset if isinstance(self.class_weight, str) else None,
            )
        else:
            labels = class_labels(data.targets)
            if isinstance(self.class_weight, str) and self.class_weight == "balanced":
                totals = np.bincount(labels[data.row_numbers], data.chosen()[1], len(self.classes_))
                weights = class_weights("balanced", totals)[labels]
            else:
                weights = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_[labels])[
                    labels
                ]
        weights = weights if data.weights is None else weights * data.weights
        return data._replace(
            weights=sample_weights(weights, "the weight by class", len(weights), weights.dtype, may_vanish=True)
        )

    def _specimen_targets(self) -> Any:
        if self.out_activation_ == "softmax" or self.n_outputs_ == 1:
            return self.classes_
        return self._as_labels(np.eye(self.n_outputs_, dtype=int))


def _same_classes(given: Any, known: np.ndarray | None) -> bool:
    """As lists, which for a few classes is several times faster than comparing arrays."""
    return known is not None and np.asarray(given).tolist() == known.tolist()
