"""Networks that share one encoded table, trained side by side."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocol import Dataset
from .._encoder import Encoder
from .._network import Network
from .._training.optimizer_state import OptimizerState
from .._training.options import Options, Settings
from .._training.run import TrainingRun
from .._training.together import train_together
from ..layers import Dense, Dropout, Encode
from ..optimizers import Adam
from ..scalers import TargetScale
from .goals import Goal

DTYPE = np.dtype(np.float32)
GAINS = (1.2, 1.45, 0.35)  # of each layer's starting weights, over Glorot's
BETAS = (0.935, 0.99)
WARM_SHARE, DECAY_POWER = 0.1, 0.75  # the rate rises in a line, and then falls to 0
MOST_DECAY = 0.1  # of the weights in one step


class Member(NamedTuple):
    """How one network of two hidden layers is built and trained."""

    goal: Goal
    widths: tuple[int, int]
    epochs: int
    batch_rows: int
    rate: float  # at its peak
    l1: float  # on the first layer, against the loss summed over the rows
    dropout: tuple[float, float] = (0.0, 0.0)
    decay: float = 0.0  # the weight decay of all the steps together, were they at the peak rate


class Problem(NamedTuple):
    encoder: Encoder
    data: Dataset  # of positions. Each member's goal has its targets
    seed: int
    device: str
    threads: int | None

    def on(self, rows: np.ndarray) -> "Problem":
        return self._replace(data=self.data._replace(subset=rows))

    def trained(self, members: Sequence[Member], finish: Callable[[Network], Any] | None = None) -> list[Any]:
        """Each member's network as it is to predict; or what `finish` makes of the one that trained."""

        def started(index: int, show: Any) -> TrainingRun:
            return self._started(members[index], self.seed + index, show)

        def finished(index: int, run: TrainingRun, threads: int | None) -> Any:
            if run.divergence:
                raise run.error()
            return finish(run.state.network) if finish else _for_prediction(run.state.network, members[index].goal)

        return train_together([self.device] * len(members), started, finished, self.threads, None)

    def loss(self, network: Network, goal: Goal) -> float:
        session = network.backend(self.device).open(network.scaled(self.data._replace(targets=goal.targets)))
        return session.infer(None, goal.loss.objective(len(goal.constant)), self.threads)[1]

    def _started(self, member: Member, seed: int, show: Any) -> TrainingRun:
        network, goal = self._untrained(member, seed), member.goal
        steps = member.epochs * -(-self.data.rows // member.batch_rows)

        def rate(step: np.ndarray) -> np.ndarray:
            rise, fall = (step + 1) / (WARM_SHARE * steps), (1 - step / steps) / (1 - WARM_SHARE)
            return member.rate * np.minimum(np.minimum(rise, fall**DECAY_POWER), 1)

        rule = Adam(0, *BETAS).rule()._replace(weight_decay=min(member.decay / steps, MOST_DECAY) / member.rate)
        settings = Settings(goal.loss.objective(len(goal.constant)), rule, rate, member.batch_rows, True)
        state, data = OptimizerState.begun(network, seed), network.scaled(self.data._replace(targets=goal.targets))
        return TrainingRun(state, data, None, lambda: settings, Options(epochs=member.epochs), self.device, show=show)

    def _untrained(self, member: Member, seed: int) -> Network:
        goal, (first, second) = member.goal, member.widths
        layers = (
            Encode(),
            Dense(first, "relu", l1=member.l1 / self.data.rows),
            Dropout(member.dropout[0]),
            Dense(second, "relu"),
            Dropout(member.dropout[1]),
            Dense(len(goal.constant), goal.loss.link or "identity"),
            *[TargetScale()] * bool(goal.scaling and not goal.loss.link),
        )
        network = Network.of(layers, len(self.encoder.columns), DTYPE, self.encoder).initialize(seed)
        for position, gain in zip((1, 3, 5), GAINS, strict=True):
            network.arrays[f"{position}.weights"] *= gain
        network.arrays["5.weights"] *= goal.varies  # so that a constant is met exactly
        network.arrays["5.bias"][...] = goal.constant
        network.set_statistics({"targets": goal.scaling} if goal.scaling and network.architecture.scalers else {})
        return network


def _for_prediction(trained: Network, goal: Goal) -> Network:
    """Without its scratch, and with the layers that take its outputs to the user's units."""
    if not goal.scaling or trained.architecture.scalers:
        return trained.copy()
    mean = () if goal.values is None else (Dense(1, bias=False),)
    network = Network.of((*trained.architecture.layers, *mean, TargetScale()), trained.inputs, DTYPE, trained.encoder)
    for name, array in network.arrays.items():
        array[...] = trained.arrays.get(name, goal.values)
    network.set_statistics({"targets": goal.scaling})
    return network
