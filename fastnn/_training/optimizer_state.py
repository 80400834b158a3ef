"""What an optimizer remembers."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn_kernels.formulas.hashing import derive
from fastnn_kernels.formulas.stopping import Counters
from fastnn_kernels.formulas.updates import RULES, moment_count
from fastnn_kernels.memory import LINE_BYTES, aligned_zeros, structure

from .._arguments import choice, count
from .._network import Network, Stream, check_arrays, fill, generator, plain
from .curvature import Curvature

NAMES, MOMENTS = list(RULES), [moment_count(rule) for rule in RULES.values()]
# The keys come from the seed, but by NumPy's generator, which a later NumPy may change. So they are saved.
LIMITS = {"steps": 2**62, "epochs": 2**62, "noise_key": 2**32, "shuffle_key": 2**32}


class OptimizerState:
    """Its counters and its moments lie in one buffer, so that compiled code can change and copy them together."""

    def __init__(self, network: Network, noise_key: int = 0, shuffle_key: int = 0) -> None:
        self.network, layout = network, network.architecture.layout
        self._size, self._header = layout.size, LINE_BYTES // layout.dtype.itemsize
        self.buffer = aligned_zeros(self._header + max(MOMENTS) * layout.size, layout.dtype)
        self.counters = structure(Counters).from_buffer(self.buffer)
        self.counters.noise_key, self.counters.shuffle_key = noise_key, shuffle_key
        self.schedule_start = 0  # the step at which the learning rate's schedule began
        self.curvature: Curvature | None = None

    @staticmethod
    def begun(network: Network, seed: int) -> "OptimizerState":
        """With noise that no earlier training of this network has had."""
        network.optimizer_states += 1
        return OptimizerState(network, _keys(seed, network.optimizer_states - 1)[0], _keys(seed, 0)[1])

    @property
    def rule(self) -> str:
        return NAMES[self.counters.rule]

    @property
    def used(self) -> np.ndarray:
        """The part of the buffer that this rule uses."""
        return self.buffer[: self._header + MOMENTS[self.counters.rule] * self._size]

    @property
    def moments(self) -> np.ndarray:
        return self.used[self._header :].reshape(MOMENTS[self.counters.rule], self._size)

    @property
    def schedule_step(self) -> int:
        return max(0, self.counters.steps - self.schedule_start)

    def use(self, rule: str) -> None:
        """Another rule's moments and count of steps mean nothing to this one."""
        if rule != self.rule:
            if steps := self.counters.steps:  # which are about to be counted again, and must not bring the same noise
                key, counter = np.array([[self.counters.noise_key], [steps % 2**32]], np.uint32)
                self.counters.noise_key = derive(key, counter).item()
            self.counters.rule, self.counters.steps = NAMES.index(rule), 0
            self.moments.fill(0)
            self.curvature = None
        self.schedule_start = min(self.schedule_start, self.counters.steps)

    def describe(self) -> dict[str, Any]:
        moments = [plain(self.network.architecture.layout.views(moment)) for moment in self.moments]
        counters = {name: getattr(self.counters, name) for name in LIMITS}
        kept = {"rule": self.rule, **counters, "schedule_start": self.schedule_start, "moments": moments}
        return kept | {"curvature": self.curvature.describe()} if self.curvature else kept

    @staticmethod
    def described(network: Network, kept: Mapping[str, Any]) -> "OptimizerState":
        state, layout = OptimizerState(network), network.architecture.layout
        state.use(choice("rule", kept["rule"], NAMES))
        for name, limit in LIMITS.items():
            if count(name, kept[name], 0) >= limit:
                raise ValueError(f"{name} is {kept[name]}, which no training reaches")
            setattr(state.counters, name, kept[name])
        state.schedule_start = min(count("schedule_start", kept["schedule_start"], 0), kept["steps"])
        if len(kept["moments"]) != len(state.moments):
            raise ValueError(f"{state.rule} has {len(state.moments)} moment(s), not {len(kept['moments'])}")
        for moment, arrays in zip(state.moments, kept["moments"], strict=True):
            check_arrays(arrays, layout.shapes, layout.dtype)
            fill(layout.views(moment), arrays)
        if "curvature" in kept:
            state.curvature = Curvature.described(layout, kept["curvature"])
        return state


@functools.lru_cache
def _keys(seed: int, index: int) -> list[int]:
    return generator(seed, Stream.TRAINING, index).integers(2**32, size=2).tolist()
