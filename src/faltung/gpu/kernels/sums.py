"""Forming sums, and the epilogue: activation(sum + bias + residual), all in float32."""

import triton
import triton.language as tl

from faltung.gpu.kernels.activations import activate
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
