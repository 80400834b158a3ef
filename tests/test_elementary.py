"""The approximations keep their stated bounds when compiled, over the whole range."""

import numpy as np
import pytest
from numba import njit
from scipy.special import ndtr

import fastnn_kernels
from fastnn_kernels.cpu.matrix import first_element
from fastnn_kernels.cpu.tuning import lanes_of
from fastnn_kernels.formulas import elementary
from fastnn_kernels.staging import cases, kernel, span

DOMAINS = {"exp": None, "log": None, "tanh": None, "expm1": (-np.inf, 0), "log1p": (0, 1)}


@kernel()
def apply_staged(which, values, count):
    lanes = lanes_of(values.dtype)
    for name in cases(which, DOMAINS):
        for index in span(count, lanes):
            values[index] = getattr(elementary, name)(values.load(index, lanes))


@njit
def apply(which, values):
    apply_staged(which, first_element(values), len(values))


def whole_range(dtype):
    """Random bit patterns, dense samples where the functions bend, and the special values."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edges = np.log([info.max, info.tiny])[:, None] + np.linspace(-1, 1, 2001)
    special = [0, -0.0, 1, np.inf, -np.inf, np.nan, info.max, -info.max, info.tiny]
    dense = [rng.uniform(-scale, scale, 50_000) for scale in (0.01, 1, 2, 20, 800)]
    x = np.concatenate(
        [np.concatenate([special, edges.ravel(), *dense]).astype(dtype), np.frombuffer(rng.bytes(1 << 20), dtype)]
    )
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(x) < info.tiny, 0 * x, x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DOMAINS)
def test_within_four_ulp(name, dtype):
    x = whole_range(dtype)
    if DOMAINS[name]:
        x = x[~((x < DOMAINS[name][0]) | (x > DOMAINS[name][1]))]
    x = x[: len(x) // 16 * 16]
    ours = x.copy()
    apply(list(DOMAINS).index(name), ours)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        finite = np.isfinite(rounded)
        ulp = np.maximum(np.abs(rounded - np.nextafter(rounded, 0)), np.finfo(dtype).smallest_subnormal)
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    assert (np.abs(ours[finite] - exact[finite]) / ulp[finite]).max() <= 4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_is_the_exact_one(dtype):
    z = np.linspace(-45, 45, 200_001).astype(dtype)
    value, _ = fastnn_kernels.activation("gelu", z)
    error = np.abs(value - z * ndtr(z.astype(np.float64)))
    assert (error <= 4 * np.finfo(dtype).eps * np.abs(z)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("threshold", [0, 1]),
        ("sigmoid", [0, 1]),
        ("tanh", [-1, 1]),
        ("relu", [0, np.inf]),
        ("gelu", [0, np.inf]),
        ("exp", [0, np.inf]),
    ],
)
def test_activations_at_infinity_and_nan(name, limits, dtype):
    value, _ = fastnn_kernels.activation(name, np.array([-np.inf, np.inf, np.nan], dtype))
    np.testing.assert_array_equal(value, [*limits, np.nan])
