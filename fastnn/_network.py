"""An architecture with its numbers: its parameters, and what it has learned of the data."""

import functools
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Self

import numpy as np

from fastnn_kernels.graph.tensors import Tensor
from fastnn_kernels.memory import aligned_zeros

from ._architecture import Architecture, Layer, architecture_of
from ._backends import backend_class
from ._backends.protocol import Backend, Dataset, Scaling
from ._data.tables import all_finite
from ._encoder import Encoder
from ._memory import require_memory
from .scalers import Scaler, Statistics

# What a network remembers of the data that it was trained on.
RECORDS = ("columns", "target_columns", "split_rows", "optimizer_states")


class Stream(IntEnum):
    """The independent uses of a model's seed."""

    WEIGHTS = 0
    VALIDATION = 1
    TRAINING = 2


def generator(seed: int, stream: Stream, *path: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *(path or [0]))))


class Network:
    columns: tuple[str, ...] | None = None
    target_columns: tuple[str, ...] | None = None
    split_rows = 0  # that the table had when rows were first held out of it
    optimizer_states = 0  # that have begun on it, each with noise of its own

    def __init__(self, architecture: Architecture, encoder: Encoder | None = None) -> None:
        self.architecture, self.encoder, layout = architecture, encoder, architecture.layout
        require_memory(3 * layout.size * layout.dtype.itemsize, "building")  # weights are drawn in float64
        self.parameters = aligned_zeros(layout.size, layout.dtype)
        self.statistics: Mapping[str, Statistics] = {}  # by what they scale
        self.revision = 0  # of the statistics
        self.predictor: Any = None  # the CPU's, for a few rows
        self._backends: dict[str, Backend] = {}

    @staticmethod
    def of(layers: tuple[Layer, ...], inputs: int, dtype: np.dtype, encoder: Encoder | None) -> "Network":
        return Network(_architecture(layers, inputs, dtype, encoder), encoder)

    @property
    def inputs(self) -> int:
        """The columns of its X."""
        return len(self.encoder.columns) if self.encoder else self.architecture.inputs

    @property
    def column_names(self) -> tuple[str, ...] | None:
        return self.encoder.names if self.encoder and self.encoder.named else self.columns

    @property
    def awaits_encoder(self) -> bool:
        """Until its `Encode` is fitted, it stands in for a network whose first layer's size is not known."""
        return self.architecture.encodes and not self.encoder

    def fitted_encoder(self) -> Encoder | None:
        if self.awaits_encoder:
            raise ValueError("Encode is not fitted yet: call Trainer.fit first")
        return self.encoder

    def initialize(self, seed: int) -> Self:
        for scope in self.architecture.scopes:
            rng = functools.cache(functools.partial(generator, seed, Stream.WEIGHTS, *scope.path))
            for parameter, start, *_ in scope.declared.values():
                self.arrays[parameter.name][...] = start(rng(), *parameter.shape) if callable(start) else start
        given = {side: self.scaler(side).given(self.width(side)) for side in self.architecture.scalers}
        self.set_statistics({side: statistics for side, statistics in given.items() if statistics})
        return self

    def copy(self) -> "Network":
        other = Network(self.architecture, self.encoder)
        other.parameters[...], other.statistics = self.parameters, self.statistics
        vars(other).update((name, getattr(self, name)) for name in RECORDS)
        return other

    def carried_to(self, new: "Network", seed: int, first: int = 0) -> "Network":
        """`new`, with this one's numbers for those of its layers, from position `first` on."""
        architecture, old = new.initialize(seed).architecture, self.architecture
        for name, array in new.arrays.items():
            position, rest = name.split(".", 1)
            kept = self.arrays.get(f"{int(position) + first}.{rest}", array)
            if not (self.awaits_encoder and name == "1.weights" and new.encoder):
                array[...] = kept
        new.set_statistics({side: x for side, x in self.statistics.items() if side in architecture.scalers})
        new.columns, new.split_rows, new.optimizer_states = (
            None if first else self.columns,
            self.split_rows,
            self.optimizer_states,
        )
        new.target_columns = self.target_columns if first + len(architecture.layers) == len(old.layers) else None
        return new

    @functools.cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """Views of the parameters, by names such as "2.weights"."""
        return self.architecture.layout.views(self.parameters)

    def scaler(self, side: str) -> Scaler:
        return self.architecture.layers[self.architecture.scalers[side]]  # type: ignore[return-value]

    def width(self, side: str) -> int:
        return self.architecture.inputs if side == "inputs" else self.architecture.outputs

    def set_statistics(self, statistics: Mapping[str, Statistics]) -> None:
        if statistics:
            self.statistics, self.revision, self.predictor = {**self.statistics, **statistics}, self.revision + 1, None

    def scaling(self, side: str) -> Scaling | None:
        if side not in self.architecture.scalers:
            return None
        if side not in self.statistics:
            name = type(self.scaler(side)).__name__
            raise ValueError(f"{name} is not fitted yet: call Trainer.fit first, or give it its statistics")
        return Scaling(self.statistics[side].offset, 1 / self.statistics[side].spread)

    def scalings(self) -> tuple[Scaling | None, Scaling | None]:
        return self.scaling("inputs"), self.scaling("targets")

    def scaled(self, data: Dataset) -> Dataset:
        return Dataset(*data[:4], *self.scalings()) if self.architecture.scalers else data

    def backend(self, device: str) -> Backend:
        if device not in self._backends:
            self._backends[device] = backend_class(device)(self.architecture, self.parameters, device)
        return self._backends[device]

    def predict(
        self, features: Any, output: Tensor | None, device: str, threads: int | None, keep_on_device: bool = False
    ) -> tuple[Any, int | None]:
        """For checked features: a tensor, or else the outputs in the user's units; and the first row with a NaN."""
        if device == "cpu" and output is None and not keep_on_device:
            predictor = self.predictor = self.predictor or self.backend(device).predictor(self.scalings())
            if (outputs := predictor.predict(features)) is not None:
                return outputs, None
        data = Dataset(features, feature_scaling=self.scaling("inputs"))
        data, output = (data, output) if output else (self.scaled(data), self.architecture.inference.output)
        if keep_on_device:
            table, has_nan = self.backend(device).predict_on_device(data, output)
            if not has_nan:  # or else the host finds the row
                return table, None
        outputs, loss = self.backend(device).open(data).infer(output, None, threads)
        return outputs, int(np.isnan(outputs).any(1).argmax()) if np.isnan(loss) else None

    def describe(self, *, with_encoder: bool = True) -> dict[str, Any]:
        """Plain arrays by name, with no trace of layout or device."""
        arrays = plain(self.arrays)
        for side, statistics in self.statistics.items():
            arrays |= {f"{self.architecture.scalers[side]}.{name}": x for name, x in statistics._asdict().items()}
        encoder = {"encoder": self.encoder.describe()} if self.encoder and with_encoder else {}
        return {"arrays": arrays} | encoder | {name: getattr(self, name) for name in RECORDS}

    @staticmethod
    def described(
        layers: tuple[Layer, ...], inputs: int, dtype: np.dtype, kept: Mapping[str, Any], encoder: Encoder | None = None
    ) -> "Network":
        """Nothing is allocated until the sizes that are declared are known to be those of the arrays."""
        encoder = encoder or (kept.get("encoder") and Encoder.described(kept["encoder"]))
        if encoder and not (layers[0].encodes and len(encoder.columns) == inputs):
            raise ValueError("its encoder does not fit its layers")
        architecture = _architecture(layers, inputs, dtype, encoder or None)
        arrays, widths = dict(kept["arrays"]), {"inputs": architecture.inputs, "targets": architecture.outputs}
        statistics = {}
        for side, index in architecture.scalers.items():
            if f"{index}.offset" in arrays or architecture.layers[index].is_given:  # type: ignore[attr-defined]
                names = [f"{index}.{name}" for name in Statistics._fields]
                pair = {name: arrays.pop(name) for name in names if name in arrays}
                check_arrays(pair, dict.fromkeys(names, (widths[side],)), np.dtype(np.float64))
                statistics[side] = Statistics.of(pair[names[0]], pair[names[1]], widths[side], f"layer {index}")
        check_arrays(arrays, architecture.layout.shapes, architecture.dtype)
        if odd := [name for name, item in architecture.declared.items() if not item.signed and arrays[name].min() < 0]:
            raise ValueError(f"the array {odd[0]!r} has a negative value, which no training gives")

        network = Network(architecture, encoder or None)
        fill(network.arrays, arrays)
        network.set_statistics(statistics)
        for name, width in (("columns", architecture.inputs), ("target_columns", architecture.outputs)):
            if (names := kept[name]) is not None:
                if len(names) != width or not all(isinstance(column, str) for column in names):
                    raise ValueError(f"its {name} are not {width} strings")
                setattr(network, name, tuple(names))
        for name in ("split_rows", "optimizer_states"):
            if type(kept[name]) is not int or not 0 <= kept[name] < 2**62:
                raise ValueError(f"its {name} is {kept[name]!r:.40}, which no training gives")
            setattr(network, name, kept[name])
        return network


def _architecture(layers: tuple[Layer, ...], inputs: int, dtype: np.dtype, encoder: Encoder | None) -> Architecture:
    if encoder:
        return architecture_of(layers, encoder.encoding.cells, dtype, encoder.encoding)
    return architecture_of(layers, inputs, dtype)


def plain(views: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.array(view, order="C") for name, view in views.items()}


def fill(views: Mapping[str, np.ndarray], arrays: Mapping[str, Any]) -> None:
    for name, array in arrays.items():
        views[name][...] = array


def check_arrays(arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype) -> None:
    if odd := sorted(set(arrays) ^ set(shapes)):
        cause = "missing" if odd[0] in shapes else "not one that its layers have"
        raise ValueError(f"the array {odd[0]!r:.40} is {cause}")
    for name, shape in shapes.items():
        array = arrays[name]
        if (array.shape, array.dtype) != (shape, dtype):
            raise ValueError(f"the array {name!r} is {array.dtype} {array.shape}, but its layer needs {dtype} {shape}")
        if not all_finite(array):
            raise ValueError(f"the array {name!r} has a NaN or an infinity, which no training gives")
