"""Fast training and prediction for dense neural networks."""

from .activations import LeakyReLU, RandomizedReLU
from .descent import DivergenceError
from .history import Epoch, History
from .layers import Activation, BatchNorm, Dense, Dropout
from .losses import Quantile
from .model import Sequential
from .optimizers import SGD, Adam, RMSprop
from .scalers import MinMax, Standardize, TargetScale
from .schedules import CosineDecay, ExponentialDecay, StepDecay, WarmUp
from .trainer import Trainer

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "BatchNorm",
    "CosineDecay",
    "Dense",
    "DivergenceError",
    "Dropout",
    "Epoch",
    "ExponentialDecay",
    "History",
    "LeakyReLU",
    "MinMax",
    "Quantile",
    "RMSprop",
    "RandomizedReLU",
    "Sequential",
    "Standardize",
    "StepDecay",
    "TargetScale",
    "Trainer",
    "WarmUp",
]
