"""The formulas that the CPU runs also compile for a GPU, in float32 throughout. This needs no GPU."""

import importlib.util

import pytest

from cases import python

COMPILE = """
    import sys, types
    import numba
    from numba import cuda
    from fastnn_kernels.formulas import activations, updates
    from fastnn_kernels.staging import kernel

    cuda.dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))

    @kernel()
    def tanh(values, i, rate):
        values[i], values[i + 1] = activations.tanh(values[i])

    @kernel()
    def adam(values, i, rate):
        moments = values[i + 1], values[i + 2]
        blends = {"mean_blend": 0.1, "square_blend": 0.001, "epsilon": 1e-8}
        values[i], values[i + 1], values[i + 2] = updates.adam(rate, values[i], *moments, **blends)

    formula = globals()[sys.argv[1]]

    def apply(values, rate):
        formula(values, numba.int64(3 * cuda.grid(1)), rate)

    print(cuda.compile_ptx(apply, (numba.float32[::1], numba.float32), cc=(9, 0))[0])
"""


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="numba-cuda is not installed")
@pytest.mark.parametrize(("formula", "instruction"), [("tanh", "fma.rn.f32"), ("adam", "sqrt.rn.f32")])
def test_a_formula_compiles_to_ptx(formula, instruction):
    ptx = python(COMPILE, formula)
    assert instruction in ptx
    assert ".f64" not in ptx
