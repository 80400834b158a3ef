"""A cell's rows of the table of running sums, as staged code for either device. `graph/encoding.py` has the idea."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .staging import Variable, span


def emit_running_sums(
    size: Any,
    is_ramp: Any,
    zero: Any,
    scaling: Callable[[Any], tuple[Any, Any]],
    weights: Callable[[Any], Any],
    store: Callable[[Any, Any], None],
) -> None:
    """For some columns. `scaling(j)` has input j's centre and factor, and `weights(j)` its weights."""
    origin = Variable(zero)
    for index in span(size):
        centre, factor = scaling(index)
        origin.value = origin.value.plus_product(-centre * factor, weights(index))
    store(0, origin.value)
    for index in span(size):
        store(index + 1, total := origin.value.plus_product(scaling(index)[1], weights(index)))
        origin.value = np.where(is_ramp, total, origin.value)


def between(below: Any, above: Any, fraction: Any) -> Any:
    return (below * (1 - fraction)).plus_product(fraction, above)
