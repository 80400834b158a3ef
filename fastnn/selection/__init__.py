"""Many networks at once: cross-validation, grid search and ensembles."""

from .ensemble import Ensemble
from .search import cross_validate, grid_search

__all__ = ["Ensemble", "cross_validate", "grid_search"]
