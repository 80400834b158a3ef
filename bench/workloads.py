"""The networks that are timed, and their data."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

import fastnn


class Workload(NamedTuple):
    """One epoch of Adam in float32, with ReLU, softmax (or for one output, sigmoid) and shuffled rows."""

    sizes: tuple[int, ...]
    batch: int
    rows: int

    @property
    def flops(self):
        """Three products for each layer, less the first layer's gradient by its input. No padding."""
        products = [inputs * units for inputs, units in pairwise(self.sizes)]
        return self.rows * (6 * sum(products) - 2 * products[0])

    @property
    def binary(self):
        return self.sizes[-1] == 1

    @property
    def classes(self):
        return max(2, self.sizes[-1])

    def data(self):
        """Labels that a linear teacher gives, so that every contestant's loss falls alike."""
        rng = np.random.default_rng(0)
        X = rng.standard_normal((self.rows, self.sizes[0]), np.float32)
        return X, (X @ rng.standard_normal((self.sizes[0], self.classes), np.float32)).argmax(1)

    def trainer(self, dtype="float32", **settings):
        hidden = [fastnn.Dense(units, "relu") for units in self.sizes[1:-1]]
        last, loss = ("sigmoid", "binary_cross_entropy") if self.binary else ("softmax", "cross_entropy")
        layers = [*hidden, fastnn.Dense(self.sizes[-1], last)]
        model = fastnn.Sequential(layers, inputs=self.sizes[0], seed=0, dtype=dtype)
        return fastnn.Trainer(model, loss, fastnn.Adam(1e-3), batch_size=self.batch, **settings)


WORKLOADS = {
    "online": Workload((11, 6, 6, 3), 1, 4_000),
    "tiny": Workload((11, 6, 6, 3), 10, 8_000),
    "small": Workload((16, 64, 64, 26), 32, 16_000),
    "default": Workload((30, 100, 10), 200, 20_000),
    "deep": Workload((54, 256, 128, 64, 7), 128, 20_000),
    "images": Workload((784, 128, 10), 128, 20_000),
    "wide": Workload((512, 1024, 1024, 10), 512, 8_192),
}


def drawn(seed, index):
    """A shape whose sizes are uniform in their logarithms, with enough rows for about 30 ms of our time."""
    rng = np.random.default_rng([seed, index])

    def up_to(most):
        return int((most + 1) ** rng.random())

    sizes = (up_to(5000), *(up_to(2048) for _ in range(rng.integers(1, 7))), up_to(1000))
    row_flops = Workload(sizes, 1, 1).flops
    most_rows = int(np.clip(8e9 / row_flops, 256, min(50_000, 2e7 / sizes[0], 2e7 / sizes[-1])))
    batch = most_rows if rng.random() < 0.15 else up_to(most_rows)
    steps = int(np.clip(8e9 / (row_flops * (batch + 16) + 1e5), 8, 4000))  # an update is worth some rows
    return Workload(sizes, batch, batch * min(steps, most_rows // batch))
