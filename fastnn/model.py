"""Sequential: a stack of layers, and their weights."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._architecture import Layer, architecture_of
from ._arguments import count, flag, optional_count, real_dtype
from ._backends.protocol import Dataset
from ._data.raw import raw_table
from ._data.sparse import is_sparse, sparse_table
from ._data.tables import check_names, column_names, feature_table, first_where, real_array
from ._exports import Exported
from ._files import storage
from ._files.saved import Saved, restore
from ._network import Network, fill
from ._summary import columns_table, summary_table
from .layers import Dense, listed
from .scalers import Statistics

MOST_LAYERS = 10_000
WHOLE_KINDS = ("Ensemble", "TabularClassifier", "TabularRegressor")  # of any other file, `load` gives the model


class Sequential(Saved, Exported):
    """Layers applied one after another.

    `inputs` is taken from the first data if it is not given. `seed` fixes the starting weights, the
    order of rows, the validation rows and all noise; without one, a seed is drawn and kept as `seed`.

    >>> from fastnn import Dense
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
        self._dtype = real_dtype("dtype", dtype)
        self._seed = secrets.randbits(63) if seed is None else count("seed", seed, 0)
        self._inputs = optional_count("inputs", inputs)
        self._layers: tuple[Layer, ...] = ()
        self.network: Network | None = None  # for the rest of the package. A new one is set once its call succeeds
        for layer in listed(layers):
            self.add(layer)

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self._layers

    @property
    def inputs(self) -> int | None:
        return self.network.inputs if self.network else self._inputs

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    def add(self, layer: Layer) -> None:
        """Appends a layer. Those before it keep their weights."""
        layers = self._layers + listed([layer])
        if self._layers and self._layers[-1].scales == "targets":
            raise ValueError("TargetScale must be the last layer")
        if len(layers) > MOST_LAYERS:
            raise ValueError(f"a model has at most {MOST_LAYERS:,} layers")
        if len(layers) == 2 and layers[0].encodes and not isinstance(layer, Dense):
            raise ValueError(f"the layer after Encode must be Dense, not {type(layer).__name__}; Encode also scales")
        if self._layers and layer.encodes:
            raise ValueError("Encode must be the first layer")
        if self._layers and layer.scales == "inputs":
            raise ValueError(f"{type(layer).__name__} must be the first layer; between layers, use BatchNorm")
        self._rebuild(layers)

    def freeze(self, *positions: int) -> None:
        """The layers at these positions, or all of them, stop learning. A trainer's optimizer then starts afresh."""
        self._rebuild(self._thawed(positions, False))

    def unfreeze(self, *positions: int) -> None:
        """Undoes `freeze`."""
        self._rebuild(self._thawed(positions, True))

    def __getitem__(self, positions: slice) -> "Sequential":
        """`model[:k]` is a new model, with a copy of those layers' weights."""
        if not isinstance(positions, slice) or positions.step not in (None, 1):
            raise TypeError("a model takes a slice of its layers, such as model[:2]; for one layer, use model.layers")
        kept, old = range(len(self._layers))[positions], self.network or (built(self) if self._inputs else None)
        if not kept:
            raise ValueError(f"that slice has none of the model's {len(self._layers)} layers")
        part = Sequential(self._layers[positions], seed=self._seed, dtype=self._dtype)
        if old:
            width = old.architecture.taps[kept.start - 1].width if kept.start else old.inputs
            new = Network.of(part.layers, width, self._dtype, None if kept.start else old.encoder)
            part.network = old.carried_to(new, self._seed, kept.start)
        return part

    __iter__ = None  # or `__getitem__` would pass for it

    def __call__(self, X: ArrayLike) -> np.ndarray:
        """`predict`, for tools that want a function."""
        return self.predict(X)

    def predict(
        self,
        X: ArrayLike,
        *,
        layer: int | None = None,
        device: str = "cpu",
        threads: int | None = None,
        keep_on_device: bool = False,
    ) -> Any:
        """The (rows, units) output of the last layer, or of `layers[layer]`.

        With `keep_on_device` it stays on the GPU, as an array with `__cuda_array_interface__`.
        """
        network = self.network
        if network is not None and (predictor := network.predictor) is not None and layer is None and device == "cpu":
            unlimited = threads is None or (type(threads) is int and threads > 0)
            if unlimited and not (keep_on_device or network.encoder) and (outputs := predictor.predict(X)) is not None:
                return outputs

        threads, keep_on_device = optional_count("threads", threads), flag("keep_on_device", keep_on_device)
        (features, network), last = checked_features(self, X, "X", threads=threads), len(self._layers) - 1
        if network.encoder and layer is not None and self._position(layer) == 0:
            raise ValueError("Encode's output is never spelled out; the first that can be had is layer=1")
        output = None if layer is None or self._position(layer) == last else network.architecture.taps[layer]
        outputs, spoilt_row = network.predict(features, output, device, threads, keep_on_device)
        if spoilt_row is not None:
            raise ValueError(f"X[{spoilt_row}] overflows {self._dtype} inside the network, which gives NaN")
        self.network = network
        return outputs

    def input_gradient(self, X: ArrayLike, *, device: str = "cpu", threads: int | None = None) -> np.ndarray:
        """Each of `predict`'s outputs differentiated by each input, in your units: (rows, outputs, inputs)."""
        if self._layers and self._layers[0].encodes:
            raise ValueError("a model that begins with Encode has no input gradient: it reads text and bins")
        features, network = checked_features(self, X, "X")
        scaling, target_scaling = network.scalings()
        session = network.backend(device).open(Dataset(features, feature_scaling=scaling))
        gradient = session.differentiate(optional_count("threads", threads))
        with np.errstate(over="ignore"):
            if target_scaling:
                gradient = gradient / target_scaling.factor[:, None]
            if scaling:
                gradient *= scaling.factor
        if (index := first_where(gradient, lambda block: ~np.isfinite(block))) is not None:
            raise ValueError(f"the gradient at X[{index[0]}] overflows {self._dtype}")
        self.network = network
        return gradient

    def get_weights(self) -> list[np.ndarray]:
        """Copies, layer by layer and depth first, in Keras's order.

        `Dense` has W, of shape (inputs, units), and b. `BatchNorm` has its gain, shift, mean and
        variance, and `LayerNorm` its gain and shift. A scaler, once it is fitted, has its offset and spread.
        """
        (network := built(self)).fitted_encoder()
        own = [network.arrays[name] for name in network.architecture.listed]
        arrays = (*network.statistics.get("inputs", ()), *own, *network.statistics.get("targets", ()))
        return [np.array(array, order="C") for array in arrays]

    def set_weights(self, weights: Sequence[ArrayLike]) -> None:
        """Takes what `get_weights` gives. The scalers' statistics may be left out, and then stay."""
        arrays = [real_array(array, f"weights[{position}]") for position, array in enumerate(weights)]
        network = built(self, len(arrays[0]) if arrays and arrays[0].ndim else None)
        network.fitted_encoder()
        own = len(network.architecture.listed)
        choices = {own + 2 * len(sides): sides for sides in ((), network.architecture.scalers, network.statistics)}
        if len(arrays) not in choices:
            raise ValueError(f"the model has {own + 2 * len(network.statistics)} arrays, but {len(arrays)} were given")

        remaining, statistics, changes = enumerate(arrays), {}, dict[str, Any]()
        for scope in network.architecture.scopes:
            if (side := scope.layer.scales) and side in choices[len(arrays)]:
                (_, offset), (_, spread) = islice(remaining, 2)
                statistics[side] = Statistics.of(offset, spread, network.width(side), type(scope.layer).__name__)
            old, new = {name: network.arrays[item.parameter.name] for name, item in scope.declared.items()}, {}
            for name, (position, array) in zip((n for n in old if scope.declared[n].listed), remaining, strict=False):
                if array.shape != old[name].shape:
                    raise ValueError(
                        f"weights[{position}] has shape {array.shape}, but layer {scope.name} needs {old[name].shape}"
                    )
                if not scope.declared[name].signed and array.min() < 0:
                    raise ValueError(f"layer {scope.name} was given a negative {name}")
                new[name] = real_array(array, f"weights[{position}]", self._dtype)
            changes |= {f"{scope.name}.{name}": array for name, array in (new | scope.layer.revised(old, new)).items()}
        fill(network.arrays, changes)
        network.set_statistics(statistics)
        self.network = network

    def save(self, path: storage.PathLike) -> None:
        """Writes a file for `fastnn.load`. If this fails or is killed, an earlier file there stays whole."""
        storage.write(path, self.__getstate__())

    def summary(self) -> None:
        """Prints each layer's width and number of parameters. `str(model)` is the same table."""
        print(self)

    def __str__(self) -> str:
        if self.network and self.network.encoder:
            layers = summary_table(self._layers, self.network.architecture, self._dtype)
            return f"{columns_table(self.network.encoder)}\n\n{layers}"
        is_sized = self.inputs and self._layers and not self._layers[0].encodes
        sized = architecture_of(self._layers, self.inputs, self._dtype) if is_sized else None
        return summary_table(self._layers, sized, self._dtype)

    def __repr__(self) -> str:
        return f"Sequential({list(self._layers)}, inputs={self.inputs}, seed={self._seed}, dtype='{self._dtype}')"

    def _networks(self) -> list[Network]:
        return [built(self)]

    def _thawed(self, positions: Iterable[int], trainable: bool) -> tuple[Layer, ...]:
        chosen = {self._position(position) for position in positions} or range(len(self._layers))
        return tuple(layer.thawed(trainable) if i in chosen else layer for i, layer in enumerate(self._layers))

    def _position(self, layer: int) -> int:
        if count("layer", layer, -len(self._layers)) >= len(self._layers):
            raise ValueError(f"layer is {layer}, but the model's layers are 0 to {len(self._layers) - 1}")
        return int(layer) % len(self._layers)

    def _rebuild(self, layers: tuple[Layer, ...]) -> None:
        if (old := self.network) and layers != self._layers:
            self.network = old.carried_to(Network.of(layers, old.inputs, self._dtype, old.encoder), self._seed)
        self._layers = layers

    def _describe(self) -> dict[str, Any]:
        kept = {"layers": self._layers, "inputs": self.inputs, "seed": self._seed, "dtype": self._dtype.name}
        return kept | (built(self).describe() if self._layers and self.inputs else {})

    def _restore(self, kept: Mapping[str, Any]) -> None:
        seed = count("seed", kept["seed"], 0)
        Sequential.__init__(self, kept["layers"], inputs=kept["inputs"], seed=seed, dtype=kept["dtype"])
        if self._layers and self._inputs:
            self.network = Network.described(self._layers, self._inputs, self._dtype, kept)


def load(path: storage.PathLike) -> Any:
    """The model, ensemble or tabular estimator in a file that a `save` wrote. Loading runs no code from the file."""
    with storage.reading(path) as kept:
        return restore(kept) if kept.get("kind") in WHOLE_KINDS else restore(kept.get("model", kept), Sequential)


def built(model: Sequential, inputs: int | None = None) -> Network:
    """The model's network; or, if it has none yet, the one that it would start with."""
    if model.network:
        return model.network
    if not model.layers:
        raise ValueError("the model has no layers")
    if not (inputs := model.inputs or inputs):
        raise ValueError("the model has no weights yet: give Sequential its `inputs`, or fit it")
    return Network(architecture_of(model.layers, inputs, model.dtype)).initialize(model.seed)


def checked_features(
    model: Sequential,
    X: Any,
    name: str,
    network: Network | None = None,
    *,
    threads: int | None = None,
    to_fit: bool = False,
) -> tuple[Any, Network]:
    """As a backend takes them; but a table that an `Encode` is yet `to_fit` stays raw."""
    if model.layers and model.layers[0].encodes:
        table = raw_table(X, name)
        network = network or built(model, table.shape[1])
        encoder = network.encoder if to_fit else network.fitted_encoder()
        return encoder.positions(table, model.dtype, threads) if encoder else table, network
    scaled, sparse = bool(model.layers and model.layers[0].scales), is_sparse(X)
    features = sparse_table(X, name, model.dtype) if sparse else feature_table(X, name, None if scaled else model.dtype)
    network = network or built(model, features.shape[1])
    if sparse and not network.architecture.takes_sparse:
        raise ValueError(f"{name} is sparse, so the first layer must be Dense, not {type(model.layers[0]).__name__}")
    check_names(column_names(X), network.columns, name)
    if features.shape[1] != (inputs := network.architecture.inputs):
        raise ValueError(f"{name} has {features.shape[1]} columns, but the model takes {inputs} inputs")
    return features, network
