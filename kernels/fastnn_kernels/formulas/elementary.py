"""exp, log, tanh, sin, cos and the normal distribution, without branches or tables, so that they vectorise.

Over the whole range of float32 and float64, the error of exp, expm1, log, log1p and tanh is at
most 4 ulp. NaN and the infinities give what NumPy gives. Subnormal numbers count as zero.

The absolute error of sin and cos is at most 2 ulp of 1 up to |x| = 10⁴ in float32 and 10⁷ in float64.
Beyond, it is at most 2 ulp of x, and they stay within [−1, 1].
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import Real

LN2_HIGH = 0.693359375  # nine bits, so its product with any exponent is exact
LN2_LOW = -2.1219444005469058e-4


class Precision(NamedTuple):
    integer: type  # of the same width
    mantissa_bits: int
    exponent_bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    pi: Sequence[float]  # in parts that are so short that their products with a count of turns are exact
    # Φ(−z)·exp(z²/2)/t as a polynomial in 2t − 1, where t = 1/(1 + z/4): a Chebyshev fit over
    # the z for which Φ(−z) does not underflow.
    normal_tail: Sequence[float]


# fmt: off
PRECISIONS = {
    np.dtype(np.float32): Precision(np.int32, 23, 127, 7, 4, 6, (
        3.140625, 0.0009679794311523438, -3.258413591052874e-07,
    ), (
        0.18882128464904824, 0.15197414853627045, 0.09678417076760136, 0.046630826689441955,
        0.015101546378572948, 0.0018813506045521362, -0.0008802432059965935, -0.0003917204219452262,
        4.724912985506599e-05, 3.1389596400564026e-05,
    )),
    np.dtype(np.float64): Precision(np.int64, 52, 1023, 13, 10, 10, (
        3.141592651605606, 1.9841871617964912e-09, -2.435410355594793e-18,
    ), (
        0.18882128260393788, 0.15197416049297274, 0.09678435018555112, 0.0466304644899434,
        0.01509914372284383, 0.0018850472407764675, -0.0008699230936025637, -0.0004077046013979807,
        3.3336090869307535e-05, 5.777363087424801e-05, -4.771044063780186e-07, -8.785682185583872e-06,
        1.7915387047869368e-07, 1.4785950202586915e-06, -1.5693555854244134e-07, -2.5272891055186513e-07,
        6.635897864914938e-08, 3.587518516939577e-08, -1.8871021986326752e-08, -1.818954841419871e-09,
        2.944623145408513e-09, -5.494082731493367e-10,
    )),
}
# fmt: on


def clamp(x: Real, low: float, high: float) -> Real:
    """`x` held between the bounds. NaN stays NaN, as it would not with a min and a max."""
    x = np.where(x < low, low, x)
    return np.where(x > high, high, x)


def polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """The sum of `coefficients[k] * x**k`, as two chains so that it waits half as long as Horner's."""

    def horner(terms: Sequence[float]) -> Real:
        return terms[0] if len(terms) == 1 else horner(terms[1:]) * square + terms[0]

    square = x * x
    return horner(coefficients[1::2]) * x + horner(coefficients[0::2])


def _reduce(x: Real) -> tuple[Real, Real]:
    """The integer n and the fraction f for which exp(x) = 2**n * (1 + f)."""
    precision = PRECISIONS[x.dtype]
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    rounder = x.dtype.type(1.5 * 2.0**precision.mantissa_bits)
    shifted = x * math.log2(math.e) + rounder
    n = shifted - rounder
    rest = x - n * LN2_HIGH - n * LN2_LOW
    taylor = [1 / math.factorial(k) for k in range(2, precision.exp_terms + 1)]
    exponent = shifted.view(precision.integer) - rounder.view(precision.integer)
    return exponent, rest * rest * polynomial(rest, taylor) + rest


def _power_of_two(exponent: Real, dtype: np.dtype) -> Real:
    precision = PRECISIONS[dtype]
    return ((exponent + precision.exponent_bias) << precision.mantissa_bits).view(dtype)


def exp(x: Real) -> Real:
    limit = (PRECISIONS[x.dtype].exponent_bias + 60) * math.log(2)
    exponent, fraction = _reduce(clamp(x, -limit, limit))
    # Two factors reach past the exponent's range, so overflow and underflow take care of themselves.
    half = exponent >> 1
    first = _power_of_two(half, x.dtype)
    return (fraction * first + first) * _power_of_two(exponent - half, x.dtype)


def exp_of_negative(x: Real) -> Real:
    """exp(x) for x ≤ 0, in two thirds of the instructions. A subnormal result may be zero."""
    lowest = -PRECISIONS[x.dtype].exponent_bias * math.log(2)  # where the power's bits are all zero
    exponent, fraction = _reduce(np.where(x < lowest, lowest, x))
    power = _power_of_two(exponent, x.dtype)
    return fraction * power + power


def expm1(x: Real) -> Real:
    """exp(x) − 1 for x ≤ 40, accurate near zero."""
    exponent, fraction = _reduce(np.where(x < -50, -50, x))
    power = _power_of_two(exponent, x.dtype)
    return fraction * power + (power - 1)


def log(x: Real) -> Real:
    precision = PRECISIONS[x.dtype]
    # x = 2**exponent * mantissa, with the mantissa between √½ and √2.
    bits = x.view(precision.integer)
    exponent = (bits - x.dtype.type(math.sqrt(0.5)).view(precision.integer)) >> precision.mantissa_bits
    fraction = (bits - (exponent << precision.mantissa_bits)).view(x.dtype) - 1
    # log(1 + f) = 2 atanh(s), where s = f / (2 + f); and 2s = f − sf.
    s = fraction / (fraction + 2)
    series = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(precision.log_terms)])
    n = exponent.astype(np.int32).astype(x.dtype)
    result = n * LN2_HIGH + (fraction - (s * (fraction - series) - n * LN2_LOW))
    return np.where(x > 0, np.where(x < np.inf, result, x), np.where(x == 0, -np.inf, x * np.nan))


def log1p(x: Real) -> Real:
    """log(1 + x) for finite x > −1, accurate near zero."""
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


def tanh(x: Real) -> Real:
    less_one = expm1(-2 * np.abs(x))
    return np.copysign(less_one / (less_one + 2), x)


def _sine(x: Real, phase: float) -> Real:
    """sin(x + phase·π), from x = (n − phase)·π + rest."""
    precision = PRECISIONS[x.dtype]
    rounder = x.dtype.type(1.5 * 2.0**precision.mantissa_bits)
    shifted = (x * (1 / math.pi) + phase if phase else x * (1 / math.pi)) + rounder
    turns, rest = shifted - rounder - phase, x
    for part in precision.pi:
        rest = rest - turns * part
    rest = clamp(rest, -1.6, 1.6)  # which only a huge x outruns
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, precision.sine_terms + 1)]
    value = clamp(rest * (rest * rest) * polynomial(rest * rest, taylor) + rest, -1, 1)
    return np.where(shifted.view(precision.integer) & 1 == 0, value, -value)


def sin(x: Real) -> Real:
    return _sine(x, 0)


def cos(x: Real) -> Real:
    return _sine(x, 0.5)


def normal_distribution(z: Real) -> tuple[Real, Real]:
    """Φ(z) and φ(z), each to an absolute error of 4 ulp of 1."""
    bell = exp_of_negative(-0.5 * z * z)
    t = 4 / (np.abs(z) + 4)
    tail = bell * t * polynomial(2 * t - 1, PRECISIONS[z.dtype].normal_tail)
    return np.where(z < 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))
