"""The two halves of a step: taking a gradient, and applying one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastnn_kernels.graph.steps import Rule

from .. import schedules
from .._backends.protocol import Dataset, Plan
from .._data.tables import real_array
from .._network import Network, fill
from .optimizer_state import OptimizerState
from .options import Settings
from .run import ADVICE, DivergenceError

Tracked = Mapping[str, tuple[np.ndarray, np.ndarray]]  # batch norm's moving averages, before a batch and after it


def taken(
    state: OptimizerState, data: Dataset, settings: Settings, device: str, threads: int | None
) -> tuple[list[np.ndarray], Tracked]:
    """With the noise that the next step would have. The network is left as it was."""
    network, kept = state.network, OptimizerState(state.network, state.counters.noise_key)
    kept.use("keep")
    kept.counters.steps = state.counters.steps
    backend, tracked = network.backend(device), network.architecture.tracked
    before = {name: network.arrays[name].copy() for name in tracked}
    plan = Plan(1, settings.objective, Rule("keep"), 1, data.rows, np.zeros(1), False, settings.precision)
    try:
        loss, finite = backend.open(data).train(plan, kept, threads, lambda _: None)
    finally:
        backend.release()
        changes = {name: (before[name], network.arrays[name].copy()) for name in tracked}
        fill(network.arrays, before)
    if not (finite and np.isfinite(loss)):
        raise ValueError(f"the gradient is not finite: on these rows the loss is {loss:.3g}")
    views = network.architecture.layout.views(kept.moments[0])
    return [np.array(views[name], order="C") if name else np.zeros(shape) for name, shape in _listed(network)], changes


def flattened(network: Network, gradients: Sequence[Any]) -> np.ndarray:
    """In the parameters' layout, with nothing for what is not learned."""
    listed, architecture = _listed(network), network.architecture
    if len(gradients := list(gradients)) != len(listed):
        raise ValueError(f"the model has {len(listed)} arrays, but {len(gradients)} gradients were given")
    views = architecture.layout.views(flat := np.zeros_like(network.parameters))
    for position, ((name, shape), given) in enumerate(zip(listed, gradients, strict=True)):
        if (array := real_array(given, f"gradients[{position}]", architecture.dtype)).shape != shape:
            raise ValueError(f"gradients[{position}] has shape {array.shape}, but its weights have {shape}")
        if name:
            views[name][...] = array
    return flat


def apply(state: OptimizerState, gradient: np.ndarray, settings: Settings, tracked: Tracked, device: str) -> None:
    network = state.network
    backend = network.backend("cpu" if device.startswith("cuda") else device)  # all that it needs is on the host
    before = network.parameters.copy(), state.buffer.copy()
    state.use(settings.rule.formula)
    backend.apply(gradient, settings.rule, schedules.rates(settings.rate, state.schedule_step, 1), state)
    if not backend.is_finite(state):
        network.parameters[...], state.buffer[...] = before
        raise DivergenceError(f"training diverged in this step: an update overflowed. That was undone. {ADVICE}")
    state.counters.steps += 1
    if all(name in network.arrays and np.array_equal(network.arrays[name], old) for name, (old, _) in tracked.items()):
        fill(network.arrays, {name: new for name, (_, new) in tracked.items()})


def _listed(network: Network) -> list[tuple[str | None, tuple[int, ...]]]:
    """As `get_weights` has them: each array's name, unless it is a scaler's, and its shape."""
    own = [(name, network.arrays[name].shape) for name in network.architecture.listed]
    first, last = ([(None, x.shape) for x in network.statistics.get(side, ())] for side in ("inputs", "targets"))
    return [*first, *own, *last]
