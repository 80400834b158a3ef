"""The network behind a fitted estimator, and the arrays through which its user sees it."""

import operator
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._data.tables import all_finite
from ..activations import ActivationLike
from ..descent import Descent
from ..layers import Activation, BatchNorm, Dense, Dropout, Layer
from ..network import Network
from ..state import VERSION, check_version

OUTPUT_ACTIVATIONS = {"identity": "identity", "exp": "exp", "softmax": "softmax", "logistic": "sigmoid"}


class Architecture(NamedTuple):
    sizes: tuple[int, ...]  # inputs, hidden layers, outputs
    activation: ActivationLike
    output_activation: str  # by scikit-learn's name
    dtype: str
    dropout: float = 0.0
    batch_norm: bool = False

    def layers(self) -> list[Layer]:
        layers: list[Layer] = []
        for units in self.sizes[1:-1]:
            layers += [
                Dense(units),
                *[BatchNorm()] * self.batch_norm,
                Activation(self.activation),
                Dropout(self.dropout),
            ]
        return [*layers, Dense(self.sizes[-1], OUTPUT_ACTIVATIONS[self.output_activation])]


class Perceptron:
    def __init__(self, architecture: Architecture, seed: int = 0) -> None:
        self.architecture, self.seed = architecture, seed
        self.network = Network(architecture.layers(), architecture.sizes[0], np.dtype(architecture.dtype))
        self.descent: Descent | None = None
        self._stand_in: Perceptron | None = None
        by_layer = list(zip(self.network.layers, self.network.arrays(self.network.parameters), strict=True))
        self.coefs, self.intercepts = (
            [a[part] for layer, a in by_layer if isinstance(layer, Dense)] for part in (0, 1)
        )
        self._views = (*self.coefs, *self.intercepts)
        self.norms = [arrays for layer, arrays in by_layer if isinstance(layer, BatchNorm)]
        for arrays in self.norms:
            BatchNorm().initialize(arrays, np.random.default_rng(seed))

    def draw_weights(self, stream: np.random.RandomState) -> None:
        """The draws that scikit-learn makes. The noise's seed comes from them, so as to take nothing more."""
        spread = 2 if self.architecture.activation == "sigmoid" else 6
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
        architecture = self.architecture._replace(sizes=_sizes(given[: len(coefs)], given[len(coefs) :]))
        if self.norms and architecture != self.architecture:
            raise ValueError("with batch_norm, coefs_ must keep the shapes that were fitted")
        holder = self._stand_in
        if holder is None or holder.architecture != architecture:
            holder = self._stand_in = self._like(architecture)
        for view, array in zip([*holder.coefs, *holder.intercepts], given, strict=True):
            view[...] = array
        return holder

    def for_training(self, dropout: float) -> "Perceptron":
        self._stand_in = None  # its moments are about to go stale
        return self if dropout == self.architecture.dropout else self._like(self.architecture._replace(dropout=dropout))

    def _like(self, architecture: Architecture) -> "Perceptron":
        """Another perceptron, with this one's state if that fits it."""
        if architecture.sizes != self.architecture.sizes:
            return Perceptron(architecture, self.seed)
        other = Perceptron.__new__(Perceptron)
        other.__setstate__(self.__getstate__() | {"architecture": architecture._asdict()})
        return other

    def outputs(self, features: Any, device: str, threads: int | None, *, logits: bool = False) -> np.ndarray:
        depth = len(self.network.layout.stages) - logits
        outputs, spoilt_row = self.network.predict(features, depth, device, threads, unscale=False)
        if spoilt_row is not None:
            cause = "X is too large for" if all_finite(self.network.parameters) else "a weight is not finite in"
            raise ValueError(f"the prediction is NaN: {cause} this {self.architecture.dtype} network")
        return outputs

    def folded(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Copies of the weights and biases, with each batch norm folded into the layer before it."""
        coefs, intercepts = ([np.array(a, order="C") for a in arrays] for arrays in (self.coefs, self.intercepts))
        for index, (gain, shift, mean, variance, _) in enumerate(self.norms):
            factor = gain / np.sqrt(variance + BatchNorm().epsilon)
            coefs[index], intercepts[index] = coefs[index] * factor, (intercepts[index] - mean) * factor + shift
        return coefs, intercepts

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "architecture": self.architecture._asdict(),
            "seed": self.seed,
            "arrays": self.network.export(self.network.parameters),
            "descent": self.descent and self.descent.export(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state)
        Perceptron.__init__(self, Architecture(**state["architecture"]), state["seed"])
        self.network.restore(self.network.parameters, state["arrays"])
        if state["descent"]:
            self.descent = Descent(self.network, self.seed)
            self.descent.restore(state["descent"])


def _sizes(coefs: list[np.ndarray], intercepts: list[np.ndarray]) -> tuple[int, ...]:
    shapes = [array.shape for array in coefs], [array.shape for array in intercepts]
    if coefs and all(array.ndim == 2 and array.size for array in coefs):
        sizes = (len(coefs[0]), *(array.shape[1] for array in coefs))
        if shapes == (list(pairwise(sizes)), [(size,) for size in sizes[1:]]):
            return sizes
    raise ValueError(f"coefs_ of shapes {shapes[0]} and intercepts_ of shapes {shapes[1]} do not form a network")
