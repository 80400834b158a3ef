"""A network stands in for a costly force law, inside a simulation that Numba compiles."""

import numba
import numpy as np

import fastnn


@numba.njit
def force(position, velocity):
    return -np.sin(position) - 0.2 * velocity * np.abs(velocity)


@numba.njit
def swing(surrogate, steps, dt):
    """A damped pendulum's last position: by the true law, and by the surrogate."""
    true, learned, out = np.array([1.5, 0.0]), np.array([1.5, 0.0]), np.empty(surrogate.outputs)
    for _ in range(steps):
        true[1] += dt * force(true[0], true[1])
        true[0] += dt * true[1]
        surrogate.predict(learned, out)  # allocates nothing
        learned[1] += dt * out[0]
        learned[0] += dt * learned[1]
    return true[0], learned[0]


states = np.random.default_rng(0).uniform(-2, 2, (20_000, 2))
model = fastnn.Sequential([fastnn.Dense(32, "tanh"), fastnn.Dense(32, "tanh"), fastnn.Dense(1)], seed=0)
optimizer = fastnn.Adam(fastnn.CosineDecay(3e-3, steps=30 * 625))
fastnn.Trainer(model, "mse", optimizer).fit(states, force(*states.T), epochs=30)

true, learned = swing(model.to_numba(), 10_000, 1e-3)
stiffness = -model.input_gradient([[0.0, 0.0]])[0, 0, 0]
print(f"after 10 s: {true:.3f} by the law, {learned:.3f} by the network; its stiffness at rest is {stiffness:.2f}")
assert abs(true - learned) < 0.02
