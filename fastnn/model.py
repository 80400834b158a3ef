"""Sequential: a stack of layers, and their weights."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastnn_kernels.plan.layout import NormRow

from .arguments import count, optional_count
from .backends.protocol import Dataset
from .data.sparse import is_sparse, sparse_table
from .data.tables import cell, check_names, column_names, feature_table, real_array
from .layers import Activation, BatchNorm, Dense, Dropout, Layer
from .network import Network
from .scalers import Scaler, Statistics, TargetScale
from .summary import summary_table


class Sequential:
    """Layers applied one after another.

    `inputs` is taken from the first data if it is not given. `seed` fixes the starting weights, the
    order of rows, the validation rows and all noise; without one, a seed is drawn and kept as `seed`.

    >>> model = Sequential([Dense(8, "relu"), Dense(3, "softmax")], seed=0)
    >>> model.predict([[0.5, 1.0], [2.0, 0.0]]).shape
    (2, 3)
    """

    def __init__(
        self,
        layers: Iterable[Layer] = (),
        *,
        inputs: int | None = None,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> None:
        if dtype is None or dtype not in ("float32", "float64", np.float32, np.float64, float):
            raise ValueError(f'dtype must be "float32" or "float64", not {dtype!r}')
        self._dtype = np.dtype(dtype)
        self._seed = secrets.randbits(63) if seed is None else count("seed", seed, 0)
        self._inputs = optional_count("inputs", inputs)
        self._layers: tuple[Layer, ...] = ()
        self._network: Network | None = None
        if isinstance(layers, Layer):
            raise TypeError(f"layers must be a list, such as [{layers!r}]")
        for layer in layers:
            self.add(layer)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def inputs(self) -> int | None:
        return self._inputs

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    def add(self, layer: Layer) -> None:
        """Appends a layer. Those before it keep their weights."""
        if not isinstance(layer, Layer):
            raise TypeError(f"{layer!r} is not a layer, such as fastnn.Dense(10)")
        if self._layers and isinstance(self._layers[-1], TargetScale):
            raise ValueError("TargetScale must be the last layer")
        if self._layers and isinstance(layer, Scaler) and not isinstance(layer, TargetScale):
            raise ValueError(f"{type(layer).__name__} must be the first layer; between layers, use BatchNorm")
        if (old := self._network) is not None:
            new = Network((*self._layers, layer), old.layout.inputs, self._dtype)
            new.initialize(self._seed)
            new.restore(new.parameters, old.export(old.parameters))
            new.statistics |= old.statistics
            new.feature_names, self._network = old.feature_names, new
        self._layers += (layer,)

    def predict(
        self, X: ArrayLike, *, layer: int | None = None, device: str = "cpu", threads: int | None = None
    ) -> np.ndarray:
        """The (rows, units) output of the last layer, or of `layers[layer]`."""
        features, network = self._features(X, "X")
        index = len(self._layers) - 1
        if layer is not None:
            if count("layer", layer, -len(self._layers)) > index:
                raise ValueError(f"layer is {layer}, but the model's layers are 0 to {index}")
            index = layer % len(self._layers)
        data = network.scaled(Dataset(features), targets=index == network.target_scaler)
        backend, threads = network.backend(device), optional_count("threads", threads)
        outputs, _ = backend.open(data).infer(network.depths[index + 1], None, threads)
        if np.isnan(outputs.max()):
            row = int(np.isnan(outputs).any(1).argmax())
            raise ValueError(f"{cell('X', (row,))} overflows {self._dtype} inside the network, which gives NaN")
        self._adopt(network)
        return data.target_scaling.undo(outputs) if data.target_scaling else outputs

    def get_weights(self) -> list[np.ndarray]:
        """Copies, layer by layer, in Keras's order.

        `Dense` has W, of shape (inputs, units), and b. `BatchNorm` has its gain, shift, moving mean
        and moving variance. A scaler, once it is fitted, has its offset and spread.
        """
        network = self._built()
        by_layer = (network.statistics.get(index, arrays) for index, arrays in enumerate(network.weights()))
        return [np.array(array, order="C") for arrays in by_layer for array in arrays]

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Takes what `get_weights` gives. The scalers' statistics may be left out, and then stay."""
        arrays = [real_array(array, f"weights[{position}]") for position, array in enumerate(weights)]
        network = self._built(len(arrays[0]) if arrays and arrays[0].ndim else None)
        views = network.weights()
        own = sum(map(len, views))
        choices = {own + 2 * len(scalers): scalers for scalers in ({}, network.scalers, network.statistics)}
        if len(arrays) not in choices:
            raise ValueError(f"the model has {own + 2 * len(network.statistics)} arrays, but {len(arrays)} were given")

        remaining, statistics, changes = iter(enumerate(arrays)), {}, []
        for index, layer in enumerate(self._layers):
            if index in choices[len(arrays)]:
                (_, offset), (_, spread) = next(remaining), next(remaining)
                statistics[index] = Statistics.of(offset, spread, network.width(index), type(layer).__name__)
            for view, (position, array) in zip(views[index], remaining, strict=False):
                if array.shape != view.shape:
                    raise ValueError(
                        f"weights[{position}] has shape {array.shape}, but layer {index} needs {view.shape}"
                    )
                changes.append((view, real_array(array, f"weights[{position}]", self._dtype)))
            if isinstance(layer, BatchNorm):
                if changes[-1][1].min() < 0:
                    raise ValueError(f"layer {index} was given a negative moving variance")
                if not all(np.array_equal(*change) for change in changes[-2:]):
                    # Statistics from elsewhere count as settled, so that the next batch does not replace them.
                    changes.append((network.arrays(network.parameters)[index][NormRow.MASS], np.ones(1)))
        for view, array in changes:
            view[...] = array
        network.statistics |= statistics
        self._adopt(network)

    def summary(self) -> None:
        """Prints each layer's width and number of parameters. `str(model)` is the same table."""
        print(self)

    def __str__(self) -> str:
        return summary_table(self._layers, self._built() if self._inputs and self._layers else None, self._dtype)

    def __repr__(self) -> str:
        return f"Sequential({list(self._layers)}, inputs={self._inputs}, seed={self._seed}, dtype='{self._dtype}')"

    def __getstate__(self) -> dict[str, Any]:
        state = {"layers": self._layers, "inputs": self._inputs, "seed": self._seed, "dtype": self._dtype.name}
        if (network := self._network) is None:
            return state
        statistics = {index: tuple(pair) for index, pair in network.statistics.items()}
        return state | {"built": (network.export(network.parameters), statistics, network.feature_names)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Sequential.__init__(self, state["layers"], inputs=state["inputs"], seed=state["seed"], dtype=state["dtype"])
        if "built" in state:
            network = self._network = Network(self._layers, state["inputs"], self._dtype)
            arrays, statistics, network.feature_names = state["built"]
            network.restore(network.parameters, arrays)
            network.statistics = {index: Statistics(*map(np.array, pair)) for index, pair in statistics.items()}

    # What follows is for the rest of the package.

    def _features(self, X: Any, name: str, network: Network | None = None) -> tuple[Any, Network]:
        """`X` checked, and a network for it. A new network joins the model only by `_adopt`."""
        scaled = bool(self._layers) and isinstance(self._layers[0], Scaler)
        features: Any
        if not is_sparse(X):
            features = feature_table(X, name, None if scaled else self._dtype)
        elif self._layers and not isinstance(self._layers[0], Dense):
            raise ValueError(
                f"{name} is sparse, so the first layer must be Dense, not {type(self._layers[0]).__name__}"
            )
        else:
            features = sparse_table(X, name, self._dtype)
        network = network or self._built(features.shape[1])
        check_names(column_names(X), network.feature_names, name)
        if features.shape[1] != network.layout.inputs:
            raise ValueError(
                f"{name} has {features.shape[1]} columns, but the model takes {network.layout.inputs} inputs"
            )
        return features, network

    def _built(self, inputs: int | None = None) -> Network:
        if self._network is not None:
            return self._network
        if not self._layers:
            raise ValueError("the model has no layers")
        if not (inputs := self._inputs or inputs):
            raise ValueError("the model has no weights yet: give Sequential its `inputs`, or fit it")
        network = Network(self._layers, inputs, self._dtype)
        network.initialize(self._seed)
        return network

    def _adopt(self, network: Network) -> None:
        self._network, self._inputs = network, network.layout.inputs

    def _last_activation(self) -> str:
        for layer in reversed(self._layers):
            if isinstance(layer, Dense):
                return str(layer.activation)
            if isinstance(layer, Activation) and layer.name != "identity":
                return str(layer.name)
            if isinstance(layer, BatchNorm) or (isinstance(layer, Dropout) and layer.rate):
                return type(layer).__name__
        return "identity"
