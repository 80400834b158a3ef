"""Networks that share one encoded table, trained side by side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._backends.protocol import Dataset
from .._encoder import Encoder
from .._network import Network
from .._training.optimizer_state import OptimizerState
from .._training.options import Options, Settings
from .._training.run import TrainingRun
from .._training.together import Planned, train_together
from ..layers import Dense, Dropout, Encode
from ..losses import NAMED, Loss
from ..optimizers import Adam
from ..scalers import Statistics, TargetScale

DTYPE = np.dtype(np.float32)


class Member(NamedTuple):
    """How one network is built and trained."""

    widths: tuple[int, ...]
    epochs: int
    batch_rows: int
    rate: float  # at its peak
    l1: float = 0.0  # on the first layer, against the loss summed over the rows
    dropout: tuple[float, ...] = (0.0, 0.0, 0.0)
    decay: float = 3.0  # the weight decay of all the steps together, at the peak rate
    warm: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.99
    activation: str = "relu"
    init: float = 1.0
    init2: float = 1.0
    power: float = 1.0
    last: float = 0.0
    l2: float = 0.0


class Problem(NamedTuple):
    encoder: Encoder
    data: Dataset  # of positions
    loss: Loss
    constant: np.ndarray  # the last layer's bias that gives the best constant prediction
    targets: Statistics | None  # by which they are scaled
    seed: int
    device: str
    threads: int | None

    def on(self, rows: np.ndarray) -> "Problem":
        return self._replace(data=self.data._replace(subset=rows))

    def trained(self, members: Sequence[Member], finish: Callable[[Network, int | None], Any] | None = None) -> list[Any]:
        """Each member's network, or what `finish` makes of that."""

        def finished(run: TrainingRun, threads: int | None) -> Any:
            if run.divergence:
                raise run.error()
            return finish(run.state.network, threads) if finish else run.state.network.copy()  # without its scratch

        starts = (functools.partial(self._started, member, self.seed + index) for index, member in enumerate(members))
        return train_together([Planned(self.device, start, finished) for start in starts], self.threads, None)

    def untrained(self, member: Member, seed: int) -> Network:
        """It starts as the best constant."""
        layers: list[Any] = [Encode()]
        for width, dropout in zip(member.widths, member.dropout, strict=False):
            layers += [Dense(width, member.activation, l1=member.l1 / self.data.rows * (len(layers) == 1), l2=member.l2 / self.data.rows * (len(layers) == 1)), Dropout(dropout)]
        last = len(layers)
        layers += [Dense(len(self.constant), self.loss.link or "identity"), *[TargetScale()] * bool(self.targets)]
        network = Network.of(tuple(layers), len(self.encoder.columns), DTYPE, self.encoder).initialize(seed)
        network.arrays["1.weights"] *= member.init
        network.arrays["3.weights"] *= member.init2
        network.arrays[f"{last}.weights"] *= member.last
        network.arrays[f"{last}.bias"][...] = self.constant
        network.set_statistics({"targets": self.targets} if self.targets else {})
        return network

    def _started(self, member: Member, seed: int, show: Any) -> TrainingRun:
        network, steps = self.untrained(member, seed), member.epochs * -(-self.data.rows // member.batch_rows)

        def rate(step: np.ndarray) -> np.ndarray:
            return member.rate * np.minimum((step + 1) / (member.warm * steps), ((1 - step / steps) / (1 - member.warm)) ** member.power).clip(0, 1)

        rule = Adam(0, member.beta_1, member.beta_2, weight_decay=min(member.decay / steps, 0.1) / member.rate).rule()
        settings = Settings(self.loss.objective(len(self.constant)), rule, rate, member.batch_rows, True)
        state, options = OptimizerState.begun(network, seed), Options(epochs=member.epochs)
        return TrainingRun(state, network.scaled(self.data), None, lambda: settings, options, self.device, show=show)


def classification(labels: np.ndarray, classes: int, weights: np.ndarray | None) -> tuple[Loss, np.ndarray, None]:
    """A problem's loss, constant and scaling."""
    totals = np.bincount(labels, weights, classes) + 1e-3
    return NAMED["cross_entropy"], np.log(totals / totals.sum()), None
