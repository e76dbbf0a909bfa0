"""Large depthwise kernels on tensor cores: a row of taps is a banded matrix.

    y[r, j] = Σ x[r + t, i] * T[t][i, j],    T[t][i, j] = w[t, i - origin - j * step]

Here r is a row of any image of the batch, and t a row of the kernel.
"""

import triton
import triton.language as tl

from faltung.gpu.kernels.indexing import (
    as_index,
    destination,
    indices,
    load_inputs,
    load_weights,
    offset,
    source,
    split,
    take_phase,
    tap_at,
)
from faltung.gpu.kernels.sums import empty_sums, finish, multiply


@triton.jit
def toeplitz(x, w, y, bias, residual, sizes, FORM: tl.constexpr):
    """Neighbouring tasks write neighbouring channels, which meet in the cache."""
    layer = sizes
    task, channel = split(as_index(tl.program_id(0), FORM), layer.groups * layer.outputs)
    group, k = split(channel, layer.outputs)
    task, walks = take_phase(task, layer, FORM)
    row_block, column_block = split(task, tl.cdiv(layer.axes[2].positions, FORM.columns))
    rest, row = split(indices(row_block, FORM.rows, False), layer.axes[1].positions)
    sample, plane = split(rest, layer.axes[0].positions)
    j = indices(column_block, FORM.columns, True)
    pixel, along = (sample, plane, row, j), walks[2]

    # Blocks of inputs start at multiples of their size, so that they load as vectors.
    leftmost = along.origin + column_block * FORM.columns * along.step
    end = tl.minimum(leftmost + (FORM.columns - 1) * along.step + along.taps, layer.axes[2].size)
    first_block = tl.maximum(leftmost, 0) // FORM.depth
    blocks = tl.maximum(tl.cdiv(end, FORM.depth) - first_block, 0)

    sums = empty_sums(FORM)
    for step in range(walks[0].taps * walks[1].taps * blocks):
        tap_row, block = split(as_index(step, FORM), tl.maximum(blocks, 1))
        deep, down = split(tap_row, tl.maximum(walks[1].taps, 1))
        i = indices(first_block + block, FORM.depth, True)
        place, inside = source(layer, walks, pixel, (deep, down), 2, FORM)
        at = offset(layer.x, group, 0, place + (i,))
        inputs = tl.load(x + at, inside & (i < layer.axes[2].size), 0.0)
        u = indices(first_block + block, FORM.depth, False) - along.origin - j * along.step
        in_band = (u >= 0) & (u < along.taps)
        band = load_weights(w, layer, walks, group, k, 0, (deep, down, u), in_band)
        sums = multiply(inputs, band, sums, FORM)

    has_k, results = group < layer.groups, (y, bias, residual)
    if tl.sum(sums * 0) == 0:
        place, inside = destination(layer, walks, pixel)
        finish(sums, results, layer, 0, group, k, place, has_k, inside, FORM)
    else:  # the zeros beside the band have spread a NaN or an Inf
        _directly(x, w, results, layer, walks, group, k, row_block, j, FORM)


@triton.jit
def _directly(x, w, results, layer, walks, group, k, row_block, j, FORM: tl.constexpr):
    """The same tile tap by tap, in strips that need few registers."""
    has_k = group < layer.groups
    for strip in range(FORM.rows // 16):
        rows = indices(row_block * (FORM.rows // 16) + strip, 16, False)
        rest, row = split(rows, layer.axes[1].positions)
        sample, plane = split(rest, layer.axes[0].positions)
        pixel = sample, plane, row, j
        sums = tl.zeros((16, FORM.columns), tl.float32)
        for number in range(walks[0].taps * walks[1].taps * walks[2].taps):
            tap = tap_at(as_index(number, FORM), walks)
            inputs = load_inputs(x, layer, walks, group, 0, pixel, tap, has_k, FORM)
            weight = load_weights(w, layer, walks, group, k, 0, tap, has_k)
            sums += inputs.to(tl.float32) * weight.to(tl.float32)
        place, inside = destination(layer, walks, pixel)
        finish(sums, results, layer, 0, group, k, place, has_k, inside, FORM)
