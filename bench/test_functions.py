"""Users' own activations and losses, beside the built-in ones and JAX; and L-BFGS, beside SciPy."""

import itertools
import time
from importlib.util import find_spec

import numpy as np
import pytest

import fastnn
import peers
from fastnn_kernels import arrays
from rivals import Local, at_each_thread_count
from workloads import WORKLOADS

needs_jax = pytest.mark.skipif(not find_spec("optax"), reason="needs JAX")
# Each takes NumPy or JAX's NumPy, and gives an activation and a loss.
OWN = {
    "snake": lambda xp: (lambda z: z + xp.sin(z) ** 2, lambda output, y: (output - y) ** 2),
    "softsign": lambda xp: (lambda z: z / (1 + xp.abs(z)), lambda output, y: (output - y) ** 2),
    "cauchy loss": lambda xp: (lambda z: xp.maximum(z, 0), lambda output, y: xp.log1p((output - y) ** 2)),
}
x = np.linspace(-1, 1, 200)[:, None]
GOAL = 1e-10  # the mean squared error
SEEDS = range(5)


def one_hot_data(workload):
    X, labels = workload.data()
    return X, np.eye(workload.classes, dtype=np.float32)[labels]


def epoch(workload, activation, loss):
    layers = [*(fastnn.Dense(units, activation) for units in workload.sizes[1:-1]), fastnn.Dense(workload.classes)]
    trainer = fastnn.Trainer(fastnn.Sequential(layers, seed=0), loss, "adam", batch_size=workload.batch)
    X, y = one_hot_data(workload)
    return lambda: trainer.fit(X, y, epochs=1)["loss"][0]


def jax_epoch(workload, name):
    import jax

    return peers.jax_epoch(workload, *one_hot_data(workload), *OWN[name](jax.numpy)[::-1])


@pytest.mark.parametrize("size", ["tiny", "small", "deep"])
@pytest.mark.parametrize("part", ["activation", "loss"])
def test_hand_written(part, size, race):
    own = (lambda z: np.tanh(z), "mse") if part == "activation" else ("tanh", lambda output, y: (output - y) ** 2)
    ours, built_in = epoch(WORKLOADS[size], *own), epoch(WORKLOADS[size], "tanh", "mse")
    assert ours() == pytest.approx(built_in(), rel=1e-3)
    race(ours, [Local("built in", built_in)], turns=5)


@needs_jax
@pytest.mark.parametrize("size", ["small", "deep"])
@pytest.mark.parametrize("name", OWN)
def test_own_function(name, size, race):
    ours, rivals = epoch(WORKLOADS[size], *OWN[name](np)), at_each_thread_count("JAX", jax_epoch, WORKLOADS[size], name)
    assert ours() == pytest.approx(rivals[0].answer(), rel=0.3)
    race(ours, rivals)


@pytest.mark.parametrize("part", ["activation", "loss"])
def test_compiling_a_new_function(part, race):
    """A constant from the clock makes it one that no cache has."""
    arrays.activation("sin", np.zeros(1, np.float32))
    workload = WORKLOADS["small"]._replace(rows=64)

    def first_epoch():
        new, (snake, _) = time.time() % 1, OWN["snake"](np)
        if part == "activation":
            return epoch(workload, lambda z: snake(z) * new, "mse")()
        return epoch(workload, "relu", lambda a, y: a[:, 1] + new * ((y[:, 0] - a[:, 0]) * np.exp(-a[:, 1])) ** 2)()

    race(first_epoch)


def sine_model(seed):
    layers = [fastnn.Dense(20, "tanh"), fastnn.Dense(20, "tanh"), fastnn.Dense(1)]
    return fastnn.Sequential(layers, inputs=1, seed=seed, dtype="float64")


def our_seconds(seed):
    trainer, began = fastnn.Trainer(sine_model(seed), "mse", fastnn.LBFGS()), time.perf_counter()
    for _ in range(1000):
        if trainer.fit(x, np.sin(3 * x), epochs=100)["loss"][-1] < GOAL:
            return time.perf_counter() - began
    raise AssertionError("it never reached the goal")


def scipy_seconds(history):
    """From the same weights, with the gradient compiled beforehand."""
    import jax
    import scipy.optimize
    from jax.flatten_util import ravel_pytree

    jax.config.update("jax_enable_x64", True)
    unravel = ravel_pytree(sine_model(0).get_weights())[1]

    def loss(point):
        a, b, c, d, e, f = unravel(point)
        return ((jax.numpy.tanh(jax.numpy.tanh(x @ a + b) @ c + d) @ e + f - np.sin(3 * x)) ** 2).mean()

    def stop_at_goal(intermediate_result):
        if intermediate_result.fun < GOAL:
            raise StopIteration

    compiled, seeds = jax.jit(jax.value_and_grad(loss)), itertools.cycle(SEEDS)
    options = {"maxcor": history, "ftol": 0, "gtol": 0, "maxiter": 30_000, "maxfun": 10**6}

    def seconds():
        start = np.array(ravel_pytree(sine_model(next(seeds)).get_weights())[0])
        compiled(start)
        began = time.perf_counter()
        scipy.optimize.minimize(
            lambda point: jax.device_get(compiled(point)),
            start,
            (),
            "L-BFGS-B",
            True,
            callback=stop_at_goal,
            options=options,
        )
        return time.perf_counter() - began

    return seconds


class SelfTimed:
    def __init__(self, name, seconds):
        self.name, self.seconds = name, seconds


@needs_jax
def test_lbfgs_to_five_places(relay):
    """Medians over the seeds. SciPy is let off after 30,000 iterations, whether it has reached the goal or not."""
    our_seconds(0)
    seeds = iter(SEEDS)
    rivals = [at_each_thread_count(f"SciPy, history {history}", scipy_seconds, history)[0] for history in (10, 50)]
    ours = SelfTimed("fastnn", lambda: our_seconds(next(seeds)))
    relay(ours, [SelfTimed(rival.name, rival.answer) for rival in rivals], turns=len(SEEDS))
