"""The networks that are timed, and their data."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

import fastnn


class Workload(NamedTuple):
    """One epoch of Adam in float32, with ReLU, softmax and shuffled rows."""

    sizes: tuple[int, ...]
    batch: int
    rows: int

    @property
    def flops(self):
        """Three products for each layer, less the first layer's gradient by its input. No padding."""
        products = [inputs * units for inputs, units in pairwise(self.sizes)]
        return self.rows * (6 * sum(products) - 2 * products[0])

    def data(self):
        """Labels that a linear teacher gives, so that every contestant's loss falls alike."""
        rng = np.random.default_rng(0)
        X = rng.standard_normal((self.rows, self.sizes[0]), np.float32)
        return X, (X @ rng.standard_normal((self.sizes[0], self.sizes[-1]), np.float32)).argmax(1)

    def trainer(self, dtype="float32", **settings):
        hidden = [fastnn.Dense(units, "relu") for units in self.sizes[1:-1]]
        model = fastnn.Sequential(
            [*hidden, fastnn.Dense(self.sizes[-1], "softmax")], inputs=self.sizes[0], seed=0, dtype=dtype
        )
        return fastnn.Trainer(model, "cross_entropy", fastnn.Adam(1e-3), batch_size=self.batch, **settings)


WORKLOADS = {
    "online": Workload((11, 6, 6, 3), 1, 4_000),
    "tiny": Workload((11, 6, 6, 3), 10, 8_000),
    "small": Workload((16, 64, 64, 26), 32, 16_000),
    "default": Workload((30, 100, 10), 200, 20_000),
    "deep": Workload((54, 256, 128, 64, 7), 128, 20_000),
    "images": Workload((784, 128, 10), 128, 20_000),
    "wide": Workload((512, 1024, 1024, 10), 512, 8_192),
}
