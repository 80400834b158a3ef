"""To a `Sequential`; and to and from scikit-learn's own estimators, through their public attributes."""

import copy
import dataclasses
import warnings
from typing import Any

import numpy as np
import scipy.sparse

from ..layers import Activation, Dense, Dropout
from ..model import Sequential, built
from .fitted import Perceptron

ACTIVATIONS = {"identity": "identity", "sigmoid": "logistic", "tanh": "tanh", "relu": "relu"}
RECORDS = (
    "classes_",
    "n_features_in_",
    "feature_names_in_",
    "n_iter_",
    "t_",
    "loss_",
    "loss_curve_",
    "best_loss_",
    "validation_scores_",
    "best_validation_score_",
)


def to_sklearn(estimator: Any, perceptron: Perceptron, kind: type, y: Any) -> Any:
    """`y` is a specimen of the targets."""
    sizes, activation, output_activation, dtype, *_ = perceptron.shape
    if len(sizes) > 2 and activation not in ACTIVATIONS:
        raise ValueError(f"scikit-learn has no activation {activation!r}")
    original = kind()
    parameters = {name: copy.deepcopy(getattr(estimator, name)) for name in original.get_params()}
    parameters |= {"hidden_layer_sizes": sizes[1:-1], "activation": ACTIVATIONS.get(str(activation), "relu")}
    if "loss" in parameters:
        parameters["loss"] = "poisson" if output_activation == "exp" else "squared_error"

    # Only a fit sets up its private state, so give it the shortest one with the right shapes.
    brief = {"max_iter": 1, "random_state": 0}
    original.set_params(**parameters | brief | {"early_stopping": False, "verbose": False, "batch_size": "auto"})
    with warnings.catch_warnings(action="ignore"):
        original.fit(scipy.sparse.csr_array((y.shape[0], sizes[0]), dtype=dtype), y)
    original.set_params(**parameters)
    original.coefs_, original.intercepts_ = perceptron.folded()
    copy_records(estimator, original)
    if getattr(original, "best_validation_score_", None) is not None:
        # The best weights that it privately keeps are the brief fit's, so no score may send it back to them.
        original.best_validation_score_ = -np.inf
    return original


def to_sequential(perceptron: Perceptron, columns: Any) -> Sequential:
    architecture = perceptron.network.architecture
    layers: list[Any] = []
    for layer in architecture.layers:
        if isinstance(layer, Activation) and isinstance(layers[-1], Dense):
            layers[-1] = dataclasses.replace(layers[-1], activation=layer.name)
        elif layer != Dropout(0):
            layers.append(layer)
    model = Sequential(layers, inputs=architecture.inputs, seed=perceptron.seed, dtype=architecture.dtype)
    model.network = network = built(model)
    network.parameters[...] = perceptron.network.parameters  # they lie in the same order
    network.columns = None if columns is None else tuple(map(str, columns))
    network.target_columns = perceptron.network.target_columns
    return model


def copy_records(source: Any, target: Any) -> None:
    vars(target).update({name: copy.deepcopy(getattr(source, name)) for name in RECORDS if hasattr(source, name)})
