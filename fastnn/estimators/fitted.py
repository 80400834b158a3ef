"""The network behind a fitted estimator, the arrays through which its user sees it, and what its solver keeps."""

import dataclasses
import math
import operator
import zlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fastnn_kernels.graph.steps import Objective

from .._architecture import Layer, architecture_of
from .._backends.protocol import Dataset
from .._data.tables import all_finite
from .._network import RECORDS, Network, fill
from .._training.optimizer_state import OptimizerState
from .._training.run import DivergenceError
from ..activations import ActivationLike
from ..layers import Activation, BatchNorm, Dense, Dropout
from ..losses import Task

OUTPUT_ACTIVATIONS = {"identity": "identity", "exp": "exp", "softmax": "softmax", "logistic": "sigmoid"}


class Problem(NamedTuple):
    """What a solver is asked to minimise."""

    data: Dataset  # its weights have a mean of 1
    held_out: Dataset | None
    objective: Objective
    task: Task
    ridge: float  # ridge × ΣW² is added to the sum of a batch's losses
    constant: float  # the part of the loss that no weight changes
    held_out_constant: float


@dataclasses.dataclass
class SolverState:
    """What one call leaves for the next."""

    stale_epochs: int = 0
    converged: bool = False
    rate_divisor: float = 1.0  # by which the schedule has lowered learning_rate_init
    best_validation_loss: float = math.inf
    seen_weight: float = 0.0  # of all the rows trained on
    seen_rows: int = 0


def diverged(cause: str) -> DivergenceError:
    return DivergenceError(
        f"{cause}. Solver produced non-finite parameter weights. The input data may contain large values "
        "and need to be preprocessed. If they do not, lower learning_rate_init."
    )


class Shape(NamedTuple):
    sizes: tuple[int, ...]  # inputs, hidden layers, outputs
    activation: ActivationLike
    output_activation: str  # by scikit-learn's name
    dtype: str
    dropout: float = 0.0
    batch_norm: bool = False

    def architecture(self) -> Any:
        layers: list[Layer] = []
        for units in self.sizes[1:-1]:
            layers += [
                Dense(units),
                *[BatchNorm()] * self.batch_norm,
                Activation(self.activation),
                Dropout(self.dropout),
            ]
        layers.append(Dense(self.sizes[-1], OUTPUT_ACTIVATIONS[self.output_activation]))
        return architecture_of(tuple(layers), self.sizes[0], np.dtype(self.dtype))


class Perceptron:
    def __init__(self, shape: Shape, seed: int = 0, network: Network | None = None) -> None:
        self.shape, self.seed, self.network = shape, seed, network or Network(shape.architecture())
        self.state: OptimizerState | None = None
        self.sparse_labels = False  # whether a classifier was given them so, and predicts them so
        self._stand_in: Perceptron | None = None
        self.coefs, self.intercepts = self.arrays("weights"), self.arrays("bias")
        self._views = (*self.coefs, *self.intercepts)
        for array in [] if network else self.arrays("gain") + self.arrays("variance"):
            array[...] = 1

    def arrays(self, kind: str) -> list[np.ndarray]:
        """Each layer's parameter of this name."""
        return [array for name, array in self.network.arrays.items() if name.endswith(f".{kind}")]

    def draw_weights(self, stream: np.random.RandomState) -> None:
        """The draws that scikit-learn makes. The noise's seed comes from them, so as to take nothing more."""
        spread = 2 if self.shape.activation == "sigmoid" else 6
        for coefs, intercepts in zip(self.coefs, self.intercepts, strict=True):
            bound = np.sqrt(spread / sum(coefs.shape))
            for array in (coefs, intercepts):
                array[...] = stream.uniform(-bound, bound, array.shape)
        self.seed = zlib.crc32(self.intercepts[0].tobytes())

    def owns(self, coefs: Sequence[Any], intercepts: Sequence[Any]) -> bool:
        given = (*coefs, *intercepts)
        return len(given) == len(self._views) and all(map(operator.is_, given, self._views))

    def holding(self, coefs: Sequence[Any], intercepts: Sequence[Any]) -> "Perceptron":
        """This perceptron if the arrays are its own views, and otherwise a stand-in that has their values.

        The views are not overwritten: the user may have set one aside, to put it back later.
        """
        if self.owns(coefs, intercepts):
            return self
        given = [np.asarray(array) for array in (*coefs, *intercepts)]
        shape = self.shape._replace(sizes=_sizes(given[: len(coefs)], given[len(coefs) :]))
        if shape.batch_norm and len(self.shape.sizes) > 2 and shape != self.shape:
            raise ValueError("with batch_norm, coefs_ must keep the shapes that were fitted")
        holder = self._stand_in
        if holder is None or holder.shape != shape:
            holder = self._stand_in = self._like(shape)
        for view, array in zip([*holder.coefs, *holder.intercepts], given, strict=True):
            view[...] = array
        return holder

    def for_training(self, dropout: float) -> "Perceptron":
        self._stand_in = None  # its moments are about to go stale
        return self if dropout == self.shape.dropout else self._like(self.shape._replace(dropout=dropout))

    def _like(self, shape: Shape) -> "Perceptron":
        """Another perceptron, with this one's state if that fits it."""
        if shape.sizes != self.shape.sizes:
            return Perceptron(shape, self.seed)
        return Perceptron.described(self.describe() | {"shape": shape._asdict()})

    def outputs(self, features: Any, device: str, threads: int | None, *, logits: bool = False) -> np.ndarray:
        output = self.network.architecture.inference.logits if logits else None
        outputs, spoilt_row = self.network.predict(features, output, device, threads)
        if spoilt_row is not None:
            cause = "X is too large for" if all_finite(self.network.parameters) else "a weight is not finite in"
            raise ValueError(f"the prediction is NaN: {cause} this {self.shape.dtype} network")
        return outputs

    def folded(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Copies of the weights and biases, with each batch norm folded into the layer before it."""
        coefs, intercepts = ([np.array(a, order="C") for a in arrays] for arrays in (self.coefs, self.intercepts))
        norms = zip(*map(self.arrays, ("gain", "shift", "mean", "variance")), strict=True)
        for index, (gain, shift, mean, variance) in enumerate(norms):
            factor = gain / np.sqrt(variance + BatchNorm().epsilon)
            coefs[index], intercepts[index] = coefs[index] * factor, (intercepts[index] - mean) * factor + shift
        return coefs, intercepts

    def describe(self) -> dict[str, Any]:
        kept = {"shape": self.shape._asdict(), "seed": self.seed, "sparse_labels": self.sparse_labels}
        return kept | self.network.describe() | {"optimizer_state": self.state and self.state.describe()}

    @staticmethod
    def described(kept: Mapping[str, Any]) -> "Perceptron":
        """The user may have put anything in `coefs_`, so the arrays are taken as they are."""
        shape = Shape(**kept["shape"])
        perceptron = Perceptron(shape, kept["seed"], network := Network(shape.architecture()))
        fill(network.arrays, kept["arrays"])
        vars(network).update({name: kept[name] for name in RECORDS})
        perceptron.state = kept["optimizer_state"] and OptimizerState.described(network, kept["optimizer_state"])
        perceptron.sparse_labels = kept["sparse_labels"]
        return perceptron


def _sizes(coefs: list[np.ndarray], intercepts: list[np.ndarray]) -> tuple[int, ...]:
    shapes = [array.shape for array in coefs], [array.shape for array in intercepts]
    if coefs and all(array.ndim == 2 and array.size for array in coefs):
        sizes = (len(coefs[0]), *(array.shape[1] for array in coefs))
        if shapes == (list(pairwise(sizes)), [(size,) for size in sizes[1:]]):
            return sizes
    raise ValueError(f"coefs_ of shapes {shapes[0]} and intercepts_ of shapes {shapes[1]} do not form a network")
