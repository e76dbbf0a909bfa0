"""Forming sums, and the epilogue: activation(sum + bias + residual), all in float32."""

import triton
import triton.language as tl

from faltung.gpu.kernels.indexing import offset


@triton.jit
def empty_sums(FORM: tl.constexpr):
    if FORM.planar:
        sums = tl.zeros((FORM.columns, FORM.rows), tl.float32)
    else:
        sums = tl.zeros((FORM.rows, FORM.columns), tl.float32)
    return sums


@triton.jit
def multiply(left, right, sums, FORM: tl.constexpr):
    """sums + left @ right, or the same for transposed tiles."""
    precision: tl.constexpr = "tf32" if FORM.math == "tf32" else "ieee"
    if FORM.planar:
        sums = tl.dot(right, left, sums, input_precision=precision)
    else:
        sums = tl.dot(left, right, sums, input_precision=precision)
    return sums


@triton.jit
def carry(total, sums, step, FORM: tl.constexpr):
    """Every few steps, move the running sums to a total: one long sum would lose digits."""
    if FORM.math == "ieee":
        if step % 32 == 31:
            total += sums
            sums = tl.zeros_like(sums)
    return total, sums


@triton.jit
def _clip(v, low, high):
    """Comparisons keep a NaN, which `tl.maximum` would drop."""
    return tl.where(v < low, low, tl.where(v > high, high, v))


@triton.jit
def _tanh(v):
    """Near zero the quotient cancels, and the series takes over."""
    small, square = tl.exp(-2 * tl.abs(v)), v * v
    size = (1 - small) / (1 + small)
    series = v * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, tl.where(v < 0, -size, size))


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
        v = tl.sigmoid(v)
    elif KIND == "silu":
        v *= tl.sigmoid(v)
    elif KIND == "tanh":
        v = _tanh(v)
    elif KIND == "gelu":
        v *= 0.5 + 0.5 * tl.erf(v * 0.7071067811865476)
    return v


@triton.jit
def finish(sums, results, layer, share, group, k, place, has_k, has_place, FORM: tl.constexpr):
    """Store a tile, after the epilogue. `results` has the pointers to y, bias and residual."""
    exists = has_k & has_place
    if FORM.bias:
        at = group * layer.bias.group + k * layer.bias.channel
        sums += tl.load(results[1] + at, has_k, 0.0).to(tl.float32)
    if FORM.residual:
        at = offset(layer.residual, group, k, place)
        sums += tl.load(results[2] + at, exists, 0.0).to(tl.float32)
    sums = activate(sums, layer.parameters, FORM.activation)
    y = results[0] + share * layer.share_stride + offset(layer.y, group, k, place)
    if FORM.atomic:
        tl.atomic_add(y, sums, exists, sem="relaxed")
    else:
        tl.store(y, sums.to(y.dtype.element_ty), exists)
