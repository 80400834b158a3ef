"""Prices in the hundreds of thousands, from columns in their own units. The houses are simulated."""

import numpy as np

import fastnn

rng = np.random.default_rng(0)
area, year, distance = rng.uniform(30, 250, 4000), rng.integers(1900, 2020, 4000), rng.uniform(0, 40_000, 4000)
price = area * 6000 * np.exp(-distance / 30_000) * (1 + ((year - 1965) / 100) ** 2) * rng.lognormal(0, 0.1, 4000)
X = np.column_stack([area, year, distance])

hidden = [fastnn.Dense(32, "relu"), fastnn.Dense(32, "relu")]
model = fastnn.Sequential([fastnn.Standardize(), *hidden, fastnn.Dense(1), fastnn.TargetScale()], seed=0)
trainer = fastnn.Trainer(model, "huber", fastnn.Adam(1e-3))
history = trainer.fit(X[:3000], price[:3000], epochs=300, validation=0.1, patience=15)

r2 = trainer.evaluate(X[3000:], price[3000:])["r2"]
print(f"best epoch {history.best_epoch}, test R² {r2:.3f}")
print(f"100 m², built in 1990, 5 km out: {model.predict([[100, 1990, 5000]]).item():,.0f}")
assert r2 > 0.93
