"""From a task to its pixels, channels and taps, and from those to addresses."""

from typing import NamedTuple

import triton
import triton.language as tl


class Walk(NamedTuple):
    """One axis of a task. Its j-th output is `first_output + j * output_step`, which reads
    `origin + j * step + u * gap` through the tap `first_tap + u * tap_step`, for u < `taps`."""

    first_output: int
    output_step: int
    origin: int
    step: int
    gap: int
    first_tap: int
    tap_step: int
    taps: int


@triton.jit
def as_index(value, FORM: tl.constexpr):
    return tl.cast(value, tl.int64 if FORM.wide else tl.int32)


@triton.jit
def split(index, extent):
    """Quotient and remainder. Nothing is negative, and unsigned division is the shorter one."""
    unsigned: tl.constexpr = tl.uint64 if index.dtype == tl.int64 else tl.uint32
    quotient = (index.to(unsigned) // tl.cast(extent, unsigned)).to(index.dtype)
    return quotient, index - quotient * extent


@triton.jit
def indices(block, SIZE: tl.constexpr, ACROSS: tl.constexpr):
    return tl.expand_dims(block * SIZE + tl.arange(0, SIZE), 0 if ACROSS else 1)


@triton.jit
def offset(strides, group, channel, place):
    pixel = place[0] * strides.axes[0] + place[1] * strides.axes[1]
    pixel += place[2] * strides.axes[2] + place[3] * strides.axes[3]
    return pixel + (group * strides.group + channel * strides.channel)


@triton.jit
def share_of(share, steps, layer):
    """The first step of a sum that falls to one share, and the one after its last."""
    each = tl.cdiv(steps, layer.shares)
    return share * each, tl.minimum((share + 1) * each, steps)


@triton.jit
def _take_walk(task, axis, FORM: tl.constexpr):
    """dx[i] = Σ dy[(i + before - t * dilation) / stride] * w[t], over the taps t that divide.

    Those depend on the phase, i modulo the stride: they are every `period`-th tap, from the one
    that solves the congruence. In reverse order, they make a forward convolution without zeros.
    """
    if FORM.backwards:
        task, phase = split(task, axis.phases)
        period = axis.stride // axis.common
        reach, missed = split(phase + axis.before, axis.common)
        first = reach % period * axis.inverse % period
        taps = tl.where(missed == 0, tl.cdiv(axis.taps - first, period), 0)
        last = first + (taps - 1) * period
        gap = axis.dilation // axis.common
        walk = Walk(phase, axis.stride, (reach - last * gap) // period, 1, gap, last, -period, taps)
    else:
        walk = Walk(0, 1, -axis.before, axis.stride, axis.dilation, 0, 1, axis.taps)
    return task, walk


@triton.jit
def take_phase(task, layer, FORM: tl.constexpr):
    """What is left of a task's number, and the walks of its phase on the three spatial axes."""
    task, deep = _take_walk(task, layer.axes[0], FORM)
    task, down = _take_walk(task, layer.axes[1], FORM)
    task, along = _take_walk(task, layer.axes[2], FORM)
    return task, (deep, down, along)


@triton.jit
def pixel_at(index, layer):
    """The sample, and j on each axis."""
    index, column = split(index, layer.axes[2].positions)
    index, row = split(index, layer.axes[1].positions)
    sample, plane = split(index, layer.axes[0].positions)
    return sample, plane, row, column


@triton.jit
def tap_at(index, walks):
    """u on each axis. A phase may have no taps, and then none is read."""
    index, column = split(index, tl.maximum(walks[2].taps, 1))
    plane, row = split(index, tl.maximum(walks[1].taps, 1))
    return plane, row, column


@triton.jit
def blocks_of_terms(layer, walks, SIZE: tl.constexpr, FORM: tl.constexpr):
    taps = walks[0].taps * walks[1].taps * walks[2].taps
    if FORM.folded:
        blocks = tl.cdiv(taps * layer.inputs, SIZE)
    else:
        blocks = taps * tl.cdiv(layer.inputs, SIZE)
    return blocks


@triton.jit
def terms(block, layer, walks, SIZE: tl.constexpr, ACROSS: tl.constexpr, FORM: tl.constexpr):
    """A block of the sum: its channels, its taps, and which of them exist.

    It is some channels of one tap, which load as vectors. Few channels are `folded` with the taps.
    """
    if FORM.folded:
        tap, c = split(indices(block, SIZE, ACROSS), layer.inputs)
        exists = tap < walks[0].taps * walks[1].taps * walks[2].taps
    else:
        tap, chunk = split(block, tl.cdiv(layer.inputs, SIZE))
        c = indices(chunk, SIZE, ACROSS)
        exists = c < layer.inputs
    return c, tap_at(tap, walks), exists


@triton.jit
def _padded_source(i, size, MODE: tl.constexpr):
    if MODE == "reflect":
        i = size - 1 - tl.abs(size - 1 - tl.abs(i))
    elif MODE == "symmetric":
        i = tl.where(i < 0, -1 - i, tl.where(i < size, i, 2 * size - 1 - i))
    elif MODE == "circular":
        i = tl.where(i < 0, i + size, tl.where(i < size, i, i - size))
    elif MODE == "replicate":
        i = tl.minimum(tl.maximum(i, 0), size - 1)
    return i


@triton.jit
def source(layer, walks, pixel, tap, AXES: tl.constexpr, FORM: tl.constexpr):
    """The place in x that a tap of a pixel reads on the first few axes, and whether it exists."""
    place, inside = (pixel[0],), pixel[0] < layer.batch
    for a in tl.static_range(AXES):
        i = pixel[a + 1] * walks[a].step + walks[a].origin + tap[a] * walks[a].gap
        if FORM.guarded[a]:
            i = _padded_source(i, layer.axes[a].size, FORM.padding)
            unsigned = i.to(tl.uint64 if FORM.wide else tl.uint32)  # a negative one is then huge
            inside &= unsigned < layer.axes[a].size.to(unsigned.dtype)
        place += (i,)
    return place, inside


@triton.jit
def destination(layer, walks, pixel):
    """The place of a pixel in y, and whether it exists."""
    place, inside = (pixel[0],), pixel[0] < layer.batch
    for a in tl.static_range(3):
        i = walks[a].first_output + pixel[a + 1] * walks[a].output_step
        place, inside = place + (i,), inside & (i < layer.axes[a].outputs)
    return place, inside


@triton.jit
def load_inputs(x, layer, walks, group, c, pixel, tap, exists, FORM: tl.constexpr):
    place, inside = source(layer, walks, pixel, tap, 3, FORM)
    if FORM.padding == "zeros":
        # A loop changes the pixels or the taps, so one of these terms is computed ahead of it.
        corner, spread = (pixel[0],), (0,)
        for a in tl.static_range(3):
            corner += (pixel[a + 1] * walks[a].step + walks[a].origin,)
            spread += (tap[a] * walks[a].gap,)
        at = offset(layer.x, group, 0, corner) + offset(layer.x, 0, c, spread)
    else:
        at = offset(layer.x, group, c, place)
    return tl.load(x + at, inside & exists, 0.0)


@triton.jit
def load_weights(w, layer, walks, group, k, c, tap, exists):
    place = (c,)
    for a in tl.static_range(3):
        place += (walks[a].first_tap + tap[a] * walks[a].tap_step,)
    return tl.load(w + offset(layer.w, group, k, place), exists, 0.0)
