"""What is kept of a network, in a file or a pickle: plain arrays by name, with no trace of layout or device."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.plan.stages import Affine, Normalization

from ._data.tables import all_finite
from .layers import Layer
from .network import Network, laid_out
from .scalers import Scaler, Statistics

VERSION = 1


def check_version(state: Mapping[str, Any]) -> None:
    if (version := state["version"]) != VERSION:
        advice = "; upgrade fastnn" if isinstance(version, int) and version > VERSION else ""
        age = "a newer" if advice else "an unknown"
        raise ValueError(f"it has {age} format, version {version!r:.20}, and this fastnn reads {VERSION}{advice}")


def network_arrays(network: Network) -> dict[str, np.ndarray]:
    statistics = {
        f"{i}.{name}": array for i, pair in network.statistics.items() for name, array in pair._asdict().items()
    }
    return network.export(network.parameters) | statistics


def restored_network(
    layers: Sequence[Layer], inputs: int, dtype: np.dtype, arrays: Mapping[str, np.ndarray]
) -> Network:
    """Nothing is allocated until the sizes that are declared are known to be those of the arrays."""
    layout, depths = laid_out(layers, inputs, dtype)
    wanted, fitted = dict[str, tuple[tuple[int, ...], np.dtype]](), []
    for index, layer in enumerate(layers):
        width, shapes = layout.width(depths[index + 1]), []
        match layout.stages[depths[index] : depths[index + 1]]:
            case (Affine(rows, _, bias), *_):
                shapes = [(rows, width), (width,)][: 1 + bias]
            case (Normalization(),):
                shapes = [(width,)] * len(layer.names)
            case () if isinstance(layer, Scaler) and (layer.is_given or f"{index}.offset" in arrays):
                shapes = [(width,)] * 2
                fitted.append(index)
        kind = np.dtype(np.float64) if isinstance(layer, Scaler) else dtype
        wanted |= {f"{index}.{name}": (shape, kind) for name, shape in zip(layer.names, shapes, strict=False)}
    check_arrays(arrays, wanted)

    network = Network(layers, inputs, dtype)
    network.restore(network.parameters, {name: arrays[name] for name in network.named(network.parameters)})
    pairs = {index: (arrays[f"{index}.offset"], arrays[f"{index}.spread"]) for index in fitted}
    network.set_statistics({i: Statistics.of(*pair, network.width(i), f"layer {i}") for i, pair in pairs.items()})
    return network


def check_arrays(arrays: Mapping[str, np.ndarray], wanted: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> None:
    if odd := sorted(set(arrays) ^ set(wanted)):
        raise ValueError(
            f"the array {odd[0]!r:.40} is {'missing' if odd[0] in wanted else 'not one that its layers have'}"
        )
    for name, (shape, dtype) in wanted.items():
        array = arrays[name]
        if (array.shape, array.dtype) != (shape, dtype):
            raise ValueError(f"the array {name!r} is {array.dtype} {array.shape}, but its layer needs {dtype} {shape}")
        if not all_finite(array) or (name.endswith((".variance", ".mass")) and array.min() < 0):
            raise ValueError(
                f"the array {name!r} has a value that no training gives: NaN, infinite or wrongly negative"
            )
