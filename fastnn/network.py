"""A model's layers, built for a number of inputs: their parameters and their scalers' statistics."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import pairwise
from typing import Any

import numpy as np

from fastnn_kernels.plan.layout import Layout, NormRow, aligned_zeros
from fastnn_kernels.plan.stages import Affine, Stage

from ._backends import backend_class
from ._backends.protocol import Backend, Dataset, Scaling
from ._backends.shortcuts import PredictionShortcut
from ._memory import require_memory
from .layers import BatchNorm, Layer
from .scalers import Scaler, Statistics, TargetScale


class Stream(IntEnum):
    """The independent uses of a model's seed."""

    WEIGHTS = 0
    VALIDATION = 1
    TRAINING = 2


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, index)))


def laid_out(layers: Sequence[Layer], inputs: int, dtype: np.dtype) -> tuple[Layout, list[int]]:
    """The layout, and how many stages come before each layer and then in all. This allocates nothing."""
    stages, depths = list[Stage](), [0]
    for index, layer in enumerate(layers):
        stages += layer.stages(stages[-1].width if stages else inputs, index)
        depths.append(len(stages))
    return Layout(inputs, stages, dtype), depths


class Network:
    def __init__(self, layers: Sequence[Layer], inputs: int, dtype: np.dtype) -> None:
        self.layers = tuple(layers)
        self.layout, self.depths = laid_out(layers, inputs, dtype)
        require_memory(3 * self.layout.size * self.layout.dtype.itemsize, "building")  # weights are drawn in float64
        self.outputs = self.layout.width(self.depths[-1])
        self.parameters = aligned_zeros(self.layout.size, dtype)

        self.scalers = {index: layer for index, layer in enumerate(layers) if isinstance(layer, Scaler)}
        self.input_scaler = next((i for i, layer in self.scalers.items() if not isinstance(layer, TargetScale)), None)
        self.target_scaler = next((i for i, layer in self.scalers.items() if isinstance(layer, TargetScale)), None)
        self.statistics: dict[int, Statistics] = {}
        self.revision = 0  # of the statistics
        self.shortcut: PredictionShortcut | None = None
        self.set_statistics(
            {index: given for index, layer in self.scalers.items() if (given := layer.given(self.width(index)))}
        )
        self.normalizes_batches = any(isinstance(layer, BatchNorm) for layer in layers)
        self.feature_names: tuple[str, ...] | None = None
        self._backends: dict[str, Backend] = {}

    def initialize(self, seed: int) -> None:
        self.parameters.fill(0)
        for index, (layer, arrays) in enumerate(zip(self.layers, self.arrays(self.parameters), strict=True)):
            if arrays:
                layer.initialize(arrays, generator(seed, Stream.WEIGHTS, index))

    def set_statistics(self, statistics: Mapping[int, Statistics]) -> None:
        if statistics:
            self.statistics |= statistics
            self.revision, self.shortcut = self.revision + 1, None

    def width(self, layer: int) -> int:
        """Of a layer's output."""
        return self.layout.width(self.depths[layer + 1])

    def arrays(self, buffer: np.ndarray) -> list[list[np.ndarray]]:
        """Each layer's views of a buffer that is laid out as the parameters are."""
        by_stage = self.layout.views(buffer)
        return [[array for arrays in by_stage[first:stop] for array in arrays] for first, stop in pairwise(self.depths)]

    def weights(self) -> list[list[np.ndarray]]:
        """The views that users see: all but a batch norm's mass."""
        return [arrays[: NormRow.MASS] for arrays in self.arrays(self.parameters)]

    def named(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        """The same views, by names such as "2.weights"."""
        by_layer = enumerate(zip(self.layers, self.arrays(buffer), strict=True))
        return {
            f"{i}.{name}": view
            for i, (layer, views) in by_layer
            for name, view in zip(layer.names, views, strict=False)
        }

    def export(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        """A buffer as plain arrays, with no trace of its layout."""
        return {name: np.array(view, order="C") for name, view in self.named(buffer).items()}

    def restore(self, buffer: np.ndarray, exported: Mapping[str, np.ndarray]) -> None:
        """Fills a buffer from `export`, perhaps of a network with fewer layers."""
        views = self.named(buffer)
        for name, array in exported.items():
            views[name][...] = array

    def penalty(self, backend: Backend) -> float:
        total = 0.0
        for stage, segments in zip(self.layout.stages, self.layout.segments, strict=True):
            if isinstance(stage, Affine) and (stage.l1 or stage.l2):
                weights = segments[0].view(backend.current()).astype(np.float64)
                with np.errstate(over="ignore", invalid="ignore"):
                    total += stage.l1 * np.abs(weights).sum() + stage.l2 * np.square(weights).sum()
        return float(total)

    def scaled(self, data: Dataset, *, targets: bool = True) -> Dataset:
        """The dataset with the scalers' statistics attached."""
        if not self.scalers:
            return data
        target_scaling = self._scaling(self.target_scaler) if targets else None
        return data._replace(feature_scaling=self._scaling(self.input_scaler), target_scaling=target_scaling)

    def scalings(self) -> tuple[Scaling | None, Scaling | None]:
        """Of the features, and of the targets."""
        return self._scaling(self.input_scaler), self._scaling(self.target_scaler)

    def predict(
        self, features: Any, depth: int, device: str, threads: int | None, *, unscale: bool
    ) -> tuple[np.ndarray, int | None]:
        """The outputs of the first `depth` stages, for checked features; and the first row that has a NaN."""
        if device == "cpu" and depth == self.depths[-1] and unscale == (self.target_scaler is not None):
            shortcut = self.shortcut = self.shortcut or PredictionShortcut(
                self.layout, self.parameters, self.scalings()
            )
            if (outputs := shortcut.predict(features)) is not None:
                return outputs, None
        outputs, loss = (
            self.backend(device).open(self.scaled(Dataset(features), targets=unscale)).infer(depth, None, threads)
        )
        return outputs, int(np.isnan(outputs).any(1).argmax()) if np.isnan(loss) else None

    def backend(self, device: str) -> Backend:
        if device not in self._backends:
            self._backends[device] = backend_class(device)(self.layout, self.parameters)
        return self._backends[device]

    def _scaling(self, index: int | None) -> Scaling | None:
        if index is None:
            return None
        if index not in self.statistics:
            name = type(self.layers[index]).__name__
            raise ValueError(f"{name} is not fitted yet: call Trainer.fit first, or give it its statistics")
        offset, spread = self.statistics[index]
        return Scaling(offset, 1 / spread)
