"""Implicit GEMM: products of tiles, one of which is gathered from x as it is needed."""

import triton
import triton.language as tl

from faltung.gpu.kernels.indexing import (
    as_index,
    blocks_of_terms,
    destination,
    indices,
    load_inputs,
    load_weights,
    offset,
    pixel_at,
    share_of,
    split,
    take_phase,
    terms,
)
from faltung.gpu.kernels.sums import carry, empty_sums, finish, multiply


@triton.jit
def gemm(x, w, y, bias, residual, sizes, FORM: tl.constexpr):
    """y[p, k] = Σ x[p, (t, c)] * w[(t, c), k]. Neighbouring tasks read the same pixels."""
    layer = sizes
    task = as_index(tl.program_id(0), FORM)
    task, column_block = split(task, tl.cdiv(layer.outputs, FORM.columns))
    task, group = split(task, layer.groups)
    task, walks = take_phase(task, layer, FORM)
    row_block, share = split(task, layer.shares)
    pixel = pixel_at(indices(row_block, FORM.rows, FORM.planar), layer)
    k = indices(column_block, FORM.columns, not FORM.planar)
    has_k = k < layer.outputs

    sums = empty_sums(FORM)
    total = sums
    first, end = share_of(share, blocks_of_terms(layer, walks, FORM.depth, FORM), layer)
    for step in range(first, end):
        block = as_index(step, FORM)
        c, tap, exists = terms(block, layer, walks, FORM.depth, not FORM.planar, FORM)
        inputs = load_inputs(x, layer, walks, group, c, pixel, tap, exists, FORM)
        w_c, w_tap, w_exists = terms(block, layer, walks, FORM.depth, FORM.planar, FORM)
        weights = load_weights(w, layer, walks, group, k, w_c, w_tap, w_exists & has_k)
        total, sums = carry(total, multiply(inputs, weights, sums, FORM), block, FORM)

    place, inside = destination(layer, walks, pixel)
    finish(total + sums, (y, bias, residual), layer, share, group, k, place, has_k, inside, FORM)


@triton.jit
def gemm_wgrad(x, dy, dw, bias, residual, sizes, FORM: tl.constexpr):
    """dw[k, (t, c)] = Σ dy[k, p] * x[p, (t, c)]. Neighbouring tasks read the same pixels."""
    layer = sizes
    task, walks = take_phase(as_index(tl.program_id(0), FORM), layer, FORM)
    task, column_block = split(task, blocks_of_terms(layer, walks, FORM.columns, FORM))
    task, row_block = split(task, tl.cdiv(layer.outputs, FORM.rows))
    share, group = split(task, layer.groups)
    c, tap, exists = terms(column_block, layer, walks, FORM.columns, not FORM.planar, FORM)
    k = indices(row_block, FORM.rows, FORM.planar)
    has_k = k < layer.outputs

    sums = empty_sums(FORM)
    total = sums
    first, end = share_of(share, tl.cdiv(layer.pixels, FORM.depth), layer)
    for step in range(first, end):
        block = as_index(step, FORM)
        place = pixel_at(indices(block, FORM.depth, not FORM.planar), layer)
        has_place = place[0] < layer.batch
        slopes = tl.load(dy + offset(layer.w, group, k, place), has_k & has_place, 0.0)
        pixel = pixel_at(indices(block, FORM.depth, FORM.planar), layer)
        inputs = load_inputs(x, layer, walks, group, c, pixel, tap, exists, FORM)
        total, sums = carry(total, multiply(slopes, inputs, sums, FORM), block, FORM)

    results = dw, bias, residual
    finish(total + sums, results, layer, share, group, k, (c,) + tap, has_k, exists, FORM)
