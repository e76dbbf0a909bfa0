"""Activations in float32, by the methods of `faltung.kernels.activations`."""

import triton
import triton.language as tl

_LIFT = tl.constexpr(2.0**48)  # makes all denormals normal
_UNDERFLOW = tl.constexpr(-175 * 0.6931471805599453)  # where a lifted exponential is 0
_SATURATION = tl.constexpr(18.0)  # where exp(-v) vanishes beside 1


@triton.jit
def _clip(v, low, high):
    """Comparisons keep a NaN, which `tl.maximum` would drop."""
    return tl.where(v < low, low, tl.where(v > high, high, v))


@triton.jit
def _lifted_exp(v, more):
    """exp(v + more) * _LIFT, for a small `more`. The card's own is accurate only near 0."""
    n = tl.floor(v * 1.4426950408889634 + 0.5)
    scale = ((n.to(tl.int32) + 175) << 23).to(tl.float32, bitcast=True)
    return scale * tl.exp(v - n * 0.693359375 + (n * 2.1219444005469058e-4 + more))


@triton.jit
def _odds(v):
    """Those of sigmoid(v), lifted."""
    return _lifted_exp(_clip(v, _UNDERFLOW, _SATURATION), 0.0)


@triton.jit
def _tanh(v):
    """Near zero the quotient cancels, and a continued fraction takes over."""
    small, square = tl.exp(-2 * tl.abs(v)), v * v
    size = (1 - small) / (1 + small)
    near = v * (1 - square * (315 + square * 14) / (945 + square * (420 + square * 15)))
    return tl.where(square < 0.4, near, tl.where(v < 0, -size, size))


@triton.jit
def _gelu(v):
    """relu(v) - |v| P(X > |v|). The square is taken in two parts, of which the first is exact."""
    size = tl.abs(_clip(v, -15.58, 6.0))
    high = (size.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)
    bell = _lifted_exp(-0.5 * high * high, -0.5 * (size - high) * (size + high))
    above = 0.182837829 + size * (0.0404915468 + size * 0.00409296754)
    above = 0.5 + size * (0.437794563 + size * above)
    below = 0.4684148 + size * (0.101503765 + size * 0.0102594274)
    below = 1 + size * (1.67347397 + size * (1.20091074 + size * below))
    tail = bell * (above / below)
    return tl.where(v > 0, v * (1 - tail * (1 / _LIFT)), v * tail * (1 / _LIFT))


@triton.jit
def activate(v, parameters, KIND: tl.constexpr):
    if KIND == "relu":
        v = tl.where(v < 0, 0.0, v)
    elif KIND == "clip":
        v = _clip(v, parameters[0], parameters[1])
    elif KIND == "leaky_relu":
        v = tl.where(v < 0, v * parameters[0], v)
    elif KIND == "hardswish":
        v *= _clip(v + 3, 0.0, 6.0) * (1 / 6)
    elif KIND == "sigmoid":
        odds = _odds(v)
        v = odds / (odds + _LIFT)
    elif KIND == "silu":
        odds = _odds(v)
        v = tl.where(v > _SATURATION, v, v * odds / (odds + _LIFT))
    elif KIND == "tanh":
        v = _tanh(v)
    elif KIND == "gelu":
        v = _gelu(v)
    return v
