"""A surrogate that predicts a mean and a spread, trained by a likelihood that is written in NumPy."""

import numpy as np

import fastnn

rng = np.random.default_rng(0)
Z_90 = 1.645  # standard deviations on each side of a normal distribution's middle 90%


def observe(rows):
    """An experiment whose noise grows with its second setting."""
    X = rng.uniform(-1, 1, (rows, 2))
    return X, np.sin(3 * X[:, 0]) + (0.25 + 0.2 * X[:, 1]) * rng.normal(size=rows)


def gaussian(output, y):
    mean, log_std = output[:, 0], output[:, 1]
    return log_std + 0.5 * ((y[:, 0] - mean) * np.exp(-log_std)) ** 2


model = fastnn.Sequential([fastnn.Dense(32, "silu"), fastnn.Dense(32, "silu"), fastnn.Dense(2)], seed=0)
optimizer = fastnn.Adam(fastnn.CosineDecay(5e-3, steps=10_000), clip_norm=1.0)
fastnn.Trainer(model, gaussian, optimizer, batch_size=100).fit(*observe(10_000), epochs=100)

X, y = observe(20_000)
mean, log_std = model(X).T
inside = abs(y - mean) < Z_90 * np.exp(log_std)
for name, rows in (("quiet", X[:, 1] < 0), ("noisy", X[:, 1] >= 0)):
    print(f"the 90% band covers {inside[rows].mean():.1%} of new {name} observations")
    assert abs(inside[rows].mean() - 0.9) < 0.02
