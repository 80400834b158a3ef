"""How long a predictor lives in the user's compiled code, and what a call needs of its thread."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
from numba.experimental import jitclass

from cases import python
from fastnn import Dense, Sequential

ROW = np.ones(3)


def model(seed=0, width=8):
    return Sequential([Dense(width, "tanh"), Dense(1)], inputs=3, seed=seed)


@numba.njit(nogil=True)
def all_rows(predictor, rows):
    out = np.empty((len(rows), predictor.outputs))
    for index in range(len(rows)):
        predictor.predict(rows[index], out[index])
    return out


def test_a_jitclass_keeps_its_predictor_and_then_frees_it():
    @jitclass([("predictor", numba.typeof(model().to_numba()))])
    class Simulation:
        def __init__(self, predictor):
            self.predictor = predictor

        def run(self, x):
            out = np.empty(1)
            self.predictor.predict(x, out)
            return out[0]

    simulations = [Simulation(model(seed).to_numba()) for seed in range(4)]
    gc.collect()
    expected = [model(seed).predict([ROW]).item() for seed in range(4)]
    assert [each.run(ROW) for each in simulations] == pytest.approx(expected, rel=1e-5)
    predictor = weakref.ref(simulations[0].predictor)
    assert predictor() is simulations[0].predictor
    del simulations
    gc.collect()
    assert predictor() is None


def test_a_predictor_comes_back_from_compiled_code():
    constant, given = model().to_numba(), model(1).to_numba()
    assert numba.njit(lambda predictor: (predictor, constant))(given) == (given, constant)
    given.predict(ROW, np.empty(1))
    alive = weakref.ref(given)
    del given
    assert alive() is None


def test_wide_networks_run_on_a_small_stack():
    source = """
        import threading, numba, numpy as np, fastnn as f
        call = numba.njit(lambda predictor, x, out: predictor.predict(x, out))
        for width in (8, 900, 40_000, 100_000):
            model, x, out = f.Sequential([f.Dense(width), f.Dense(1)], inputs=3), np.ones(3), np.zeros(1)
            call(predictor := model.to_numba(), x, np.zeros(1))
            threading.stack_size(128 << 10)
            (thread := threading.Thread(target=call, args=(predictor, x, out))).start()
            thread.join()
            print(np.allclose(out, model.predict([x]), atol=1e-4))
    """
    assert python(source).split() == ["True"] * 4


def test_threads_share_a_wide_predictor_and_bad_rows_use_up_nothing():
    predictor, rows = model(width=5000).to_numba(), np.random.default_rng(0).normal(size=(8, 500, 3))
    for _ in range(1000):
        with pytest.raises(ValueError, match="NaN"):
            predictor.predict(ROW * np.nan, np.empty(1))
    expected = [all_rows(predictor, part) for part in rows]
    np.testing.assert_allclose(expected[0], model(width=5000).predict(rows[0]), atol=1e-5)
    with ThreadPoolExecutor(8) as pool:
        np.testing.assert_array_equal(list(pool.map(all_rows, [predictor] * 8, rows)), expected)


def test_a_call_works_in_a_parallel_loop():
    source = """
        import numba, numpy as np, fastnn as f
        @numba.njit(parallel=True)  # which warns if the loop cannot be parallel
        def in_parallel(predictor, rows, out):
            for index in numba.prange(len(rows)):
                predictor.predict(rows[index], out[index])
        model, rows, out = f.Sequential([f.Dense(1)], inputs=99), np.eye(99), np.empty((99, 1))
        in_parallel(model.to_numba(), rows, out)
        print(np.allclose(out, model.predict(rows)))
    """
    assert python(source, PYTHONWARNINGS="error") == "True\n"


def test_a_bad_row_can_be_caught_in_compiled_code():
    @numba.njit
    def succeeds(predictor, x):
        try:
            predictor.predict(x, out=np.empty(1))
        except Exception:
            return False
        return True

    predictor = model().to_numba()
    references = sys.getrefcount(predictor)
    assert [succeeds(predictor, x) for x in (ROW, ROW * np.nan, ROW[1:])] == [True, False, False]
    assert sys.getrefcount(predictor) == references
