"""Depthwise layers and narrow groups: each column of a tile is one output channel, of any group."""

import triton
import triton.language as tl

from faltung.gpu.kernels.indexing import (
    as_index,
    destination,
    indices,
    load_inputs,
    load_weights,
    offset,
    pixel_at,
    share_of,
    split,
    take_phase,
    tap_at,
)
from faltung.gpu.kernels.sums import carry, empty_sums, finish


@triton.jit
def _take_channels(task, layer, FORM: tl.constexpr):
    """What is left of a task's number, its groups and outputs, and which of them exist."""
    task, block = split(task, tl.cdiv(layer.groups * layer.outputs, FORM.columns))
    group, k = split(indices(block, FORM.columns, not FORM.planar), layer.outputs)
    return task, group, k, group < layer.groups


@triton.jit
def lanes(x, w, y, bias, residual, sizes, FORM: tl.constexpr):
    """y[p, g, k] = Σ x[p + t, g, c] * w[g, k, c, t], for a run of outputs below each pixel.

    A window slides down x, so that each value that is loaded serves the whole run.
    """
    layer = sizes
    task, group, k, has_k = _take_channels(as_index(tl.program_id(0), FORM), layer, FORM)
    task, walks = take_phase(task, layer, FORM)
    block, share = split(task, layer.shares)
    sample, plane, row, column = pixel_at(indices(block, FORM.rows, FORM.planar), layer)
    pixel = sample, plane, row * FORM.run, column

    zeros = empty_sums(FORM)
    runs = (zeros,) * FORM.run
    totals = runs
    first, end = share_of(share, walks[0].taps * walks[2].taps * layer.inputs, layer)
    for step in range(first, end):
        rest, c = split(as_index(step, FORM), layer.inputs)
        deep, along = split(rest, tl.maximum(walks[2].taps, 1))
        window = ()
        for i in tl.static_range(FORM.run - 1):
            ahead = load_inputs(x, layer, walks, group, c, pixel, (deep, i, along), has_k, FORM)
            window += (ahead.to(tl.float32),)
        for down in tl.range(walks[1].taps, loop_unroll_factor=FORM.run):
            u = as_index(down, FORM)
            last = deep, u + (FORM.run - 1), along
            newest = load_inputs(x, layer, walks, group, c, pixel, last, has_k, FORM)
            weights = load_weights(w, layer, walks, group, k, c, (deep, u, along), has_k)
            runs, window = _slide(runs, window + (newest.to(tl.float32),), weights, FORM)
        totals, runs = _carry_each(totals, runs, step, FORM)

    results = y, bias, residual
    for i in tl.static_range(FORM.run):
        place, inside = destination(layer, walks, (sample, plane, pixel[2] + i, column))
        finish(totals[i] + runs[i], results, layer, share, group, k, place, has_k, inside, FORM)


@triton.jit
def _slide(runs, window, weights, FORM: tl.constexpr):
    """Add one tap to each sum of a run, and drop the oldest input."""
    sums, rest = (), ()
    for i in tl.static_range(FORM.run):
        sums += (runs[i] + window[i] * weights.to(tl.float32),)
        if i > 0:
            rest += (window[i],)
    return sums, rest


@triton.jit
def _carry_each(totals, runs, step, FORM: tl.constexpr):
    new_totals, new_runs = (), ()
    for i in tl.static_range(FORM.run):
        total, sums = carry(totals[i], runs[i], step, FORM)
        new_totals, new_runs = new_totals + (total,), new_runs + (sums,)
    return new_totals, new_runs


@triton.jit
def lanes_wgrad(x, dy, dw, bias, residual, sizes, FORM: tl.constexpr):
    """dw[g, k, c, t] = Σ dy[p, g, k] * x[p + t, g, c], for one c and one t."""
    layer = sizes
    task, walks = take_phase(as_index(tl.program_id(0), FORM), layer, FORM)
    task, c = split(task, layer.inputs)
    task, tap_number = split(task, walks[0].taps * walks[1].taps * walks[2].taps)
    share, group, k, has_k = _take_channels(task, layer, FORM)
    tap = tap_at(tap_number, walks)

    sums = empty_sums(FORM)
    total = sums
    first, end = share_of(share, tl.cdiv(layer.pixels, FORM.rows), layer)
    for step in range(first, end):
        block = as_index(step, FORM)
        pixel = pixel_at(indices(block, FORM.rows, FORM.planar), layer)
        has_pixel = pixel[0] < layer.batch
        slopes = tl.load(dy + offset(layer.w, group, k, pixel), has_k & has_pixel, 0.0)
        inputs = load_inputs(x, layer, walks, group, c, pixel, tap, has_k, FORM)
        sums += slopes.to(tl.float32) * inputs.to(tl.float32)
        total, sums = carry(total, sums, block, FORM)

    sums = _sum_of_pixels(total + sums, FORM)
    finish(sums, (dw, bias, residual), layer, share, group, k, (c,) + tap, has_k, has_k, FORM)


@triton.jit
def _sum_of_pixels(sums, FORM: tl.constexpr):
    """In pairs. The order of a longer `tl.sum` would depend on which thread holds what."""
    if FORM.planar:
        sums = tl.trans(sums)
    for level in tl.static_range(10):
        if FORM.rows >> level > 1:
            sums = tl.sum(tl.reshape(sums, (2, sums.shape[0] // 2, FORM.columns)), 0)
    if FORM.planar:
        sums = tl.trans(sums)
    return sums
