"""A network of sines fits a chirp, to which one of tanh is nearly blind. L-BFGS finishes what Adam began."""

import numpy as np

import fastnn

t = np.linspace(-1, 1, 400)[:, None]
chirp = np.sin(20 * t * (t + 1))
errors = {}
for name, first, second in (("tanh", "tanh", "tanh"), ("sine", lambda z: np.sin(100 * z), "sin")):
    layers = [fastnn.Dense(32, first), fastnn.Dense(32, second), fastnn.Dense(1)]
    trainer = fastnn.Trainer(fastnn.Sequential(layers, seed=0, dtype="float64"), "mse", "adam")
    trainer.fit(t[::2], chirp[::2], epochs=300)
    trainer.optimizer = fastnn.LBFGS()
    trainer.fit(t[::2], chirp[::2], epochs=500)
    errors[name] = trainer.evaluate(t[1:-1:2], chirp[1:-1:2])["loss"] ** 0.5
    print(f"{name}: an error of {errors[name]:.2g} between the training points")
assert errors["sine"] < errors["tanh"] / 10
