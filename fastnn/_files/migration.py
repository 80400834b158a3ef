"""From each earlier format to today's. The names in old pickles that no longer exist are importable from here alone."""

import sys
import types
from collections import namedtuple
from typing import Any

import numpy as np

import fastnn

UNRECORDED = {"target_columns": None, "split_rows": 0, "optimizer_states": 0}
# Version 1 took the text of an Arrow column, with ten of its values, for that column's name.
ARROW_TEXT = ("[\n", "\n-- dictionary:")


def from_version_1(kind: str, old: dict[str, Any]) -> dict[str, Any]:
    match kind:
        case "Sequential":
            leaked = any(str(name).startswith(ARROW_TEXT) for name in old.get("columns") or ())
            return old | UNRECORDED | ({"columns": None} if leaked else {})
        case "Trainer":
            later = {"average_every": None, "precision": None, "stopping": None}
            return later | old | {"optimizer_state": _optimizer_state(old["descent"])}
        case "MLPClassifier" | "MLPRegressor":
            return _estimator(old)
        case "Ensemble":
            return {name.lstrip("_"): value for name, value in old.items()}
    return old


def from_version_2(kind: str, old: dict[str, Any]) -> dict[str, Any]:
    if kind == "Predictor":  # its members had one list of layers between them
        return old | {"members": [member | {"layers": old["layers"]} for member in old["members"]]}
    return old


def _optimizer_state(descent: dict[str, Any] | None) -> dict[str, Any] | None:
    return descent and descent | {"schedule_start": 0}


def _estimator(old: dict[str, Any]) -> dict[str, Any]:
    if "_perceptron" not in old:
        return {"attributes": old, "fitted": None}
    kept, solver, (weight, rows) = vars(old.pop("_perceptron")), old.pop("_standing"), old.pop("_seen")
    network = UNRECORDED | {"arrays": kept["arrays"], "columns": None, "optimizer_states": 1}
    fitted = {"shape": kept["architecture"], "seed": kept["seed"], **network}
    fitted |= {"optimizer_state": _optimizer_state(kept["descent"]), "sparse_labels": old.pop("_sparse_labels", False)}
    return {"attributes": old, "fitted": fitted, "solver": solver | {"seen_weight": weight, "seen_rows": rows}}


class _Kept:
    """Its state becomes its attributes."""


_Segment = namedtuple("_Segment", "start rows columns stride transposed")
_Affine = namedtuple("_Affine", "inputs width bias l1 l2 trainable")
_Elementwise = namedtuple("_Elementwise", "width formula settings layer")
_Softmax = namedtuple("_Softmax", "width")
_Normalization = namedtuple("_Normalization", "width momentum epsilon")


def _predictor(layout: Any, parameters: np.ndarray, features: Any, targets: Any) -> Any:
    """Its pickle has the stages of its network, and where their parameters lay in a padded buffer."""
    layers: list[Any] = [fastnn.Standardize(features[0], 1 / features[1])] if features else []
    weights: list[np.ndarray] = []
    for stage, segments in zip(layout.stages, layout.segments, strict=True):
        stored = [parameters[s.start :][: s.rows * s.stride].reshape(s.rows, -1)[:, : s.columns] for s in segments]
        match stage:
            case _Affine():
                layers.append(fastnn.Dense(stage.width, bias=stage.bias))
                weights += [stored[0].T if segments[0].transposed else stored[0], *(bias[0] for bias in stored[1:])]
            case _Normalization():
                layers.append(fastnn.BatchNorm(epsilon=stage.epsilon))
                weights += list(stored[0][:4])
            case _Softmax():
                layers.append(fastnn.Activation("softmax"))
            case _Elementwise(formula="leaky_relu" | "randomized_relu"):
                layers.append(fastnn.Activation(fastnn.LeakyReLU(sum(stage.settings) / len(stage.settings))))
            case _Elementwise(formula=formula) if formula != "dropout":
                layers.append(fastnn.Activation(formula))
    layers.append(fastnn.TargetScale(targets[0], 1 / targets[1]))
    model = fastnn.Sequential(layers, inputs=layout.inputs, seed=0, dtype=layout.dtype)
    model.set_weights(weights)
    return model.to_numba()


def _old_module(name: str, **names: Any) -> None:
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(names)


def install(divergence_error: type) -> None:
    stages = {"Affine": _Affine, "Elementwise": _Elementwise, "Softmax": _Softmax, "Normalization": _Normalization}
    _old_module("fastnn.descent", DivergenceError=divergence_error)
    _old_module("fastnn.estimators.perceptron", Perceptron=_Kept)
    _old_module("fastnn.backends.protocol", Scaling=namedtuple("Scaling", "offset factor"))
    _old_module("fastnn_kernels.cpu.embedding", Predictor=_predictor)
    _old_module("fastnn_kernels.plan.layout", Layout=_Kept, Segment=_Segment)
    _old_module("fastnn_kernels.plan.stages", **stages)
