"""Fast training and prediction for dense neural networks."""

import importlib
from typing import TYPE_CHECKING, Any

from ._files import migration as _migration
from ._files.saved import restore as _restore  # noqa: F401 (pickles name it)
from ._precompile import precompile
from ._training.run import DivergenceError
from .activations import LeakyReLU, RandomizedReLU
from .callbacks import Checkpoint
from .history import Epoch, History
from .layers import Activation, BatchNorm, Dense, Dropout, Encode, LayerNorm, Residual
from .losses import Quantile
from .model import Sequential, load
from .optimizers import LBFGS, SGD, Adam, RMSprop
from .scalers import MinMax, Standardize, TargetScale
from .schedules import CosineDecay, ExponentialDecay, StepDecay, WarmUp
from .trainer import Trainer

if TYPE_CHECKING:
    from .estimators import MLPClassifier, MLPRegressor
    from .selection import Ensemble, cross_validate, grid_search
    from .tabular import TabularClassifier, TabularRegressor

_migration.install(DivergenceError)

# These need scikit-learn, which takes a second to import.
_ON_FIRST_USE = {
    "MLPClassifier": "estimators",
    "MLPRegressor": "estimators",
    "TabularClassifier": "tabular",
    "TabularRegressor": "tabular",
    "Ensemble": "selection",
    "cross_validate": "selection",
    "grid_search": "selection",
}

__all__ = [
    "LBFGS",
    "SGD",
    "Activation",
    "Adam",
    "BatchNorm",
    "Checkpoint",
    "CosineDecay",
    "Dense",
    "DivergenceError",
    "Dropout",
    "Encode",
    "Ensemble",
    "Epoch",
    "ExponentialDecay",
    "History",
    "LayerNorm",
    "LeakyReLU",
    "MLPClassifier",
    "MLPRegressor",
    "MinMax",
    "Quantile",
    "RMSprop",
    "RandomizedReLU",
    "Residual",
    "Sequential",
    "Standardize",
    "StepDecay",
    "TabularClassifier",
    "TabularRegressor",
    "TargetScale",
    "Trainer",
    "WarmUp",
    "cross_validate",
    "grid_search",
    "load",
    "precompile",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'fastnn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fastnn.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
