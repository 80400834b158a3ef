"""Drop-in replacements for scikit-learn's multi-layer perceptrons, built on its public API alone."""

from .classifier import MLPClassifier
from .regressor import MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
