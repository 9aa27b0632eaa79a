"""Elementary functions on vectors, good to a few units of float32 rounding. All pass NaN on."""

import math

from tokenloom.kernels.cpu.jit import Floats, function, inline
from tokenloom.kernels.cpu.simd import (
    LANES,
    Vector,
    floor,
    fma,
    if_less,
    lane_max,
    lane_sum,
    load_first,
    power_of_two,
    splat,
    store_first,
)
from tokenloom.kernels.interface import Activation

# ln 2 in two parts, of which the first times a small integer is exact.
LN2_HIGH = 355 / 512
LN2_LOW = math.log(2) - LN2_HIGH


@inline
def maximum(a: Vector, b: Vector) -> Vector:
    """Returns the larger value in each lane, or `a` where either is NaN."""
    return if_less(a, b, b, a)


@inline
def minimum(a: Vector, b: Vector) -> Vector:
    """Returns the smaller value in each lane, or `a` where either is NaN."""
    return if_less(b, a, b, a)


@inline
def exp(x: Vector) -> Vector:
    """Returns e ** x. It is exactly 0 below -87, so never subnormal, and it saturates above 88."""
    clamped = minimum(maximum(x, -87.0), 88.0)
    n = floor(fma(clamped, 1 / math.log(2), 0.5))
    r = fma(n, -LN2_LOW, fma(n, -LN2_HIGH, clamped))
    series = fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return if_less(x, -87.0, 0.0, series * power_of_two(n))


@inline
def tanh(x: Vector) -> Vector:
    return 1.0 - 2.0 / (exp(x + x) + 1.0)


@inline
def normal_cdf(x: Vector) -> Vector:
    """Returns the standard normal CDF, by the approximation of erfc in Abramowitz and Stegun, 7.1.26."""
    z = maximum(x, 0.0 - x) * math.sqrt(0.5)
    t = 1.0 / fma(z, 0.3275911, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = 0.5 * t * series * exp(0.0 - z * z)
    return if_less(x, 0.0, tail, 1.0 - tail)


@function
def _activate_rarely(x: Vector, activation: int) -> Vector:
    """Computes the uncommon activations. They are not inlined, to keep `activate` small."""
    if activation == Activation.GELU_QUICK:
        return x / (1.0 + exp(-1.702 * x))
    if activation == Activation.GELU_CLIPPED:
        return minimum(x * normal_cdf(x), 10.0)
    if activation == Activation.RELU_SQUARED:
        return maximum(x, 0.0) * x
    if activation == Activation.RELU_6:
        return minimum(maximum(x, 0.0), 6.0)
    if activation == Activation.RELU_LEAKY:
        return maximum(x, 0.01 * x)
    if activation == Activation.SIGMOID:
        return 1.0 / (1.0 + exp(0.0 - x))
    if activation == Activation.TANH:
        return tanh(x)
    if activation == Activation.MISH:
        e = exp(minimum(x, 20.0))
        return x * (e * (e + 2.0) / fma(e, e + 2.0, 2.0))
    if activation == Activation.HARDSWISH:
        return x * minimum(maximum(x + 3.0, 0.0), 6.0) / 6.0
    return normal_cdf((x - 0.707107) / 0.282095)


@inline
def activate(x: Vector, activation: int) -> Vector:
    if activation == Activation.SILU:
        return x / (1.0 + exp(0.0 - x))
    if activation == Activation.GELU_TANH:
        return x / (1.0 + exp(-2 * math.sqrt(2 / math.pi) * x * fma(x * x, 0.044715, 1.0)))
    if activation == Activation.GELU:
        return x * normal_cdf(x)
    if activation == Activation.RELU:
        return maximum(x, 0.0)
    return x if activation == Activation.NONE else _activate_rarely(x, activation)


@function
def clamped_gate(gate: Vector, up: Vector, limit: float, slope: float) -> Vector:
    """Computes a `GateClamp`."""
    gate = minimum(gate, limit)
    return (minimum(maximum(up, -limit), limit) + 1.0) * (gate / (1.0 + exp(gate * -slope)))


@function
def largest(values: Floats, count: int) -> float:
    """Returns the largest of `count` values, and ignores NaN."""
    top = splat(-math.inf)
    for i in range(0, count, LANES):
        top = maximum(top, load_first(values + i, count - i, -math.inf))
    return lane_max(top)


@function
def sum_of_squares(values: Floats, count: int) -> float:
    squares = splat(0.0)
    for i in range(0, count, LANES):
        x = load_first(values + i, count - i, 0.0)
        squares = fma(x, x, squares)
    return lane_sum(squares)


@function
def fill(target: Floats, value: float, count: int) -> None:
    for i in range(0, count, LANES):
        store_first(target + i, count - i, splat(value))


@function
def copy(source: Floats, target: Floats, count: int) -> None:
    for i in range(0, count, LANES):
        store_first(target + i, count - i, load_first(source + i, count - i, 0.0))
