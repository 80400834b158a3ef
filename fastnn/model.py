"""Sequential: a stack of layers, and their weights."""

import secrets
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastnn_kernels.plan.layout import NormRow
from fastnn_kernels.plan.stages import Elementwise

from . import state, storage
from ._arguments import count, needing_extra, optional_count
from ._backends.protocol import Dataset
from ._data.sparse import is_sparse, sparse_table
from ._data.tables import check_names, column_names, feature_table, first_where, real_array
from .layers import Activation, BatchNorm, Dense, Dropout, Layer
from .network import Network
from .scalers import Scaler, Statistics, TargetScale
from .summary import summary_table

if TYPE_CHECKING:
    from fastnn_kernels.cpu.embedding import Predictor

MOST_LAYERS = 10_000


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
        self._dtype = _real_dtype("dtype", dtype)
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
        if len(self._layers) == MOST_LAYERS:
            raise ValueError(f"a model has at most {MOST_LAYERS:,} layers")
        if self._layers and isinstance(self._layers[-1], TargetScale):
            raise ValueError("TargetScale must be the last layer")
        if self._layers and isinstance(layer, Scaler) and not isinstance(layer, TargetScale):
            raise ValueError(f"{type(layer).__name__} must be the first layer; between layers, use BatchNorm")
        if (old := self._network) is not None:
            new = Network((*self._layers, layer), old.layout.inputs, self._dtype)
            new.initialize(self._seed)
            new.restore(new.parameters, old.export(old.parameters))
            new.set_statistics(old.statistics)
            new.feature_names, self._network = old.feature_names, new
        self._layers += (layer,)

    def predict(
        self, X: ArrayLike, *, layer: int | None = None, device: str = "cpu", threads: int | None = None
    ) -> np.ndarray:
        """The (rows, units) output of the last layer, or of `layers[layer]`."""
        network = self._network
        if network is not None and (shortcut := network.shortcut) is not None and layer is None and device == "cpu":
            unlimited = threads is None or (type(threads) is int and threads > 0)
            if unlimited and (outputs := shortcut.predict(X)) is not None:
                return outputs

        features, network = self._features(X, "X")
        index = len(self._layers) - 1
        if layer is not None:
            if count("layer", layer, -len(self._layers)) > index:
                raise ValueError(f"layer is {layer}, but the model's layers are 0 to {index}")
            index = layer % len(self._layers)
        threads, depth = optional_count("threads", threads), network.depths[index + 1]
        outputs, spoilt_row = network.predict(features, depth, device, threads, unscale=index == network.target_scaler)
        if spoilt_row is not None:
            raise ValueError(f"X[{spoilt_row}] overflows {self._dtype} inside the network, which gives NaN")
        self._adopt(network)
        return outputs

    def input_gradient(self, X: ArrayLike, *, device: str = "cpu", threads: int | None = None) -> np.ndarray:
        """Each of `predict`'s outputs differentiated by each input, in your units: (rows, outputs, inputs)."""
        features, network = self._features(X, "X")
        scaling, target_scaling = network.scalings()
        session = network.backend(device).open(Dataset(features, feature_scaling=scaling))
        gradient = session.differentiate(optional_count("threads", threads))
        if any(isinstance(stage, Elementwise) and stage.formula == "threshold" for stage in network.layout.stages):
            gradient.fill(0)  # only training passes a slope through it
        with np.errstate(over="ignore"):
            if target_scaling:
                gradient = gradient / target_scaling.factor[:, None]
            if scaling:
                gradient *= scaling.factor
        if (index := first_where(gradient, lambda block: ~np.isfinite(block))) is not None:
            raise ValueError(f"the gradient at X[{index[0]}] overflows {self._dtype}")
        self._adopt(network)
        return gradient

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
        network.set_statistics(statistics)
        self._adopt(network)

    def save(self, path: storage.PathLike) -> None:
        """Writes a file for `fastnn.load`. If this fails or is killed, an earlier file there stays whole."""
        storage.write(path, self.__getstate__())

    def to_onnx(self, path: storage.PathLike, *, input_dtype: DTypeLike | None = None) -> None:
        """Writes `predict` as an ONNX graph from "X" to "Y". Needs the `onnx` extra.

        "X" has the model's dtype, unless `input_dtype` is given.
        """
        with needing_extra("onnx", "to_onnx"):
            from .export import onnx_bytes

        dtype = self._dtype if input_dtype is None else _real_dtype("input_dtype", input_dtype)
        storage.replace_file(path, onnx_bytes(self._built(), dtype))

    def to_numba(self) -> "Predictor":
        """A copy of the model that `@njit` code can call on one row, as `predictor.predict(x, out)`."""
        from fastnn_kernels.cpu.embedding import Predictor

        network = self._built()
        return Predictor(network.layout, network.parameters, *network.scalings())

    def summary(self) -> None:
        """Prints each layer's width and number of parameters. `str(model)` is the same table."""
        print(self)

    def __str__(self) -> str:
        return summary_table(self._layers, self._built() if self._inputs and self._layers else None, self._dtype)

    def __repr__(self) -> str:
        return f"Sequential({list(self._layers)}, inputs={self._inputs}, seed={self._seed}, dtype='{self._dtype}')"

    def __getstate__(self) -> dict[str, Any]:
        kept: dict[str, Any] = {
            "layers": self._layers,
            "inputs": self._inputs,
            "seed": self._seed,
            "dtype": self._dtype.name,
        }
        if self._layers and self._inputs:
            network = self._built()
            kept |= {"columns": network.feature_names, "arrays": state.network_arrays(network)}
        return {"version": state.VERSION} | kept

    def __setstate__(self, kept: dict[str, Any]) -> None:
        state.check_version(kept)
        seed = count("seed", kept["seed"], 0)
        Sequential.__init__(self, kept["layers"], inputs=kept["inputs"], seed=seed, dtype=kept["dtype"])
        if self._layers and self._inputs:
            self._network = state.restored_network(self._layers, self._inputs, self._dtype, kept["arrays"])
            if (columns := kept["columns"]) is not None:
                if len(columns) != self._inputs or not all(isinstance(name, str) for name in columns):
                    raise ValueError(f"its column names are not {self._inputs} strings")
                self._network.feature_names = tuple(columns)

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


def load(path: storage.PathLike) -> Sequential:
    """The model in a file that `Sequential.save` or `Trainer.save` wrote. Loading runs no code from the file."""
    with storage.reading(path) as kept:
        return restored(kept.get("model", kept))


def restored(kept: dict[str, Any]) -> Sequential:
    model = Sequential.__new__(Sequential)
    model.__setstate__(kept)
    return model


def _real_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    if dtype is None or dtype not in ("float32", "float64", np.float32, np.float64, float):
        raise ValueError(f'{name} must be "float32" or "float64", not {dtype!r}')
    return np.dtype(dtype)
