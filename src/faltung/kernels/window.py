"""Gathering a window of the input into channels-last scratch. All padding is applied here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import add
from typing import Any, Literal

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, is_known, maximum, minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.activations import activate
from faltung.kernels.copies import Slices, copy_rows, fill_with_zeros
from faltung.kernels.operands import Operand, bind_input, input_zero, rounding
from faltung.problem.activation import Activation
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, dot

# What is gathered at once: nothing (x is read in place), all that a block reads, one piece of the
# sum, or one piece with a window for each tap.
Staging = Literal["none", "block", "piece", "tap"]
ONE_CHANNEL = Const(1)


@dataclass(frozen=True)
class TileInput:
    """Where the tile finds x: its strides by pixel and by summed axis, in place or in the window.

    The window samples each axis of the input at every `sampling`th position, and is laid out with
    `strides`. If x is split, a second window with the low parts follows at a distance of `low`.
    `in_planes`, each channel has a window of its own.
    """

    staging: Staging
    pixel_strides: Shape
    step_strides: Shape
    sampling: Shape
    strides: Shape
    low: int | None = None
    in_planes: bool = False

    def stage(
        self,
        builder: Builder,
        worker: Worker,
        nest: Nest,
        summed: Box,
        channels: int,
        window: Pointer,
        slices: Slices | None = None,
    ) -> None:
        """Gather what a nest's pixels read for a box of its channels and taps."""
        if self.staging == "tap":
            single = replace(self, staging="piece")
            for tap in builder.grid(summed.extents[1:]):
                box = Box((summed.start[0], *map(add, summed.start[1:], tap)), (channels, 1, 1, 1))
                copy = window + dot(tap, self.step_strides[1:])
                single.stage(builder, worker, nest, box, channels, copy, slices)
            return
        first, room, spans = summed.start[0] * nest.fold, channels, self.spans(nest, summed)
        if nest.terms:
            channels = minimum(channels * nest.fold, nest.inputs - first)
        x, form = bind_input(builder, worker, nest, nest.x.moved(0, first)), InputRules.of(nest)
        rounds = nest.rounds_factors and x.start.dtype == nest.dtype
        target = rounding(window, self.low) if rounds else window.cast(x.start.dtype)
        strides = tuple(stride * nest.fold for stride in self.strides)
        if self.in_planes:
            for c in builder.range(channels):
                plane, copy = x.plane(c), target + c * self.step_strides[0]
                gather_window(builder, plane, spans, ONE_CHANNEL, form, copy, strides)
            return
        gather_window(builder, x, spans, channels, form, target, strides, slices)
        if nest.rounds_factors:  # the weights there are zero, but NaN times zero is not
            counts, spare = tuple(span.count for span in spans), room * nest.fold - channels
            with builder.when(spare > 0):
                _clear_channels(builder, target + channels, counts, strides, spare)

    def spans(self, nest: Nest, summed: Box) -> tuple[Span, ...]:
        first_taps, taps = (0, *summed.start[1:]), (1, *summed.extents[1:])
        return tuple(
            Span(
                first * axis.dilation - axis.before,
                ceil_div(axis.span(axis.outputs, count), step),
                step,
                axis.size,
            )
            for axis, first, count, step in zip(
                nest.axes, first_taps, taps, self.sampling, strict=True
            )
        )


@routine
def _clear_channels(
    builder: Builder, start: Pointer, pixels: Shape, strides: Shape, channels: int
) -> None:
    for pixel in builder.grid(pixels):
        for c, count in builder.vectors(channels, start.lanes):
            (start + (dot(pixel, strides) + c)).store(builder.zero(start.dtype), count)


def first_input(builder: Builder, worker: Worker, nest: Nest) -> Pointer:
    """What the first tap of the first pixel reads, in place."""
    corner = tuple(-axis.before for axis in nest.axes)
    first = Operand.bind(builder, worker, nest.x, nest.dtype).at(pixel=corner)
    return first.cast(nest.dtype) if nest.terms else first


@dataclass(frozen=True)
class Span:
    """The coordinates `origin + i * step` for i < count, on an axis of `size`."""

    origin: int
    count: int
    step: int
    size: int


@dataclass(frozen=True)
class InputRules:
    """What lies around an image, and the activation that it is read through."""

    padding_mode: str = "zeros"
    activation: Activation | None = None
    zero: int | None = None

    @classmethod
    def of(cls, nest: Nest) -> InputRules:
        return cls(nest.padding_mode, nest.input_activation, input_zero(nest))


def gather_window(
    builder: Builder,
    x: Operand,
    spans: tuple[Span, ...],
    channels: int,
    reading: InputRules,
    window: Pointer,
    strides: Shape,
    slices: Slices | None = None,
) -> None:
    """window[dot(i, strides) + c] = activation(x[c, coordinates of i]), or that for each slice.

    A prologue of x takes the place of the activation.
    It may write one vector too far. The window's elements may be words of several channels.
    """
    if window.storage is None:
        fold = window.itemsize // x.start.dtype.itemsize
        window, strides = window.cast(x.start.dtype), tuple(stride * fold for stride in strides)
    if slices is None or (is_known(x.channel, 1) and not (reading.activation or x.prologue)):
        _gather(builder, x, spans, channels, reading, window, strides, slices)
        return
    for c in builder.range(channels, step=slices.width):  # a few planes at a time
        planes, count = x.from_channel(c), minimum(slices.width, channels - c)
        _gather(builder, planes, spans, count, reading, slices.place(window, c), strides, None)


@routine
def _gather(
    builder: Builder,
    x: Operand,
    spans: tuple[Span, ...],
    channels: int,
    reading: InputRules,
    window: Pointer,
    strides: Shape,
    slices: Slices | None,
) -> None:
    padding_mode, activation = (
        reading.padding_mode,
        partial(activate, activation=reading.activation),
    )
    *outer, row = spans
    pitch = strides[-1]
    for index in builder.grid([span.count for span in outer]):
        real: Any = True
        coordinates = []
        for span, i in zip(outer, index, strict=True):
            coordinate, exists = padded_source(span.origin + i * span.step, span.size, padding_mode)
            coordinates.append(coordinate)
            real &= exists
        line, copy = x.at(pixel=(*coordinates, 0)), window + dot(index, strides[:-1])
        prologue, done = x.prologue and x.prologue.moved(0, coordinates[0]), builder.variable(0)
        with builder.loop() as leave_if:
            first = done.value
            leave_if(first == row.count)
            position = row.origin + first * row.step
            column, exists = padded_source(position, row.size, padding_mode)
            length = minimum(run_length(position, row, padding_mode), row.count - first)
            target = copy + first * pitch
            for copied in builder.branch(real & exists):
                if not copied:
                    for c in builder.range(channels, step=slices.width) if slices else [0]:
                        place = slices.place(target, c) if slices else target
                        fill_with_zeros(builder, place, length * pitch, reading.zero)
                    continue
                source, along = line + column * x.axes[3], x.axes[3]
                step = along if is_known(row.step, 1) else along * row.step
                shape = length, channels
                if slices:
                    slices.copy(builder, source, step, target, pitch, shape)
                elif type(channels) is Const:  # a plane: its vectors lie along the row
                    change = prologue and prologue.function(builder, Pointer.broadcast)
                    _copy_line(builder, source, step, target, length, change or activation)
                elif prologue:
                    prologue.copy_rows(builder, source, (step, x.channel), target, pitch, shape)
                else:
                    copy_rows(builder, source, (step, x.channel), target, pitch, shape, activation)
            done.value = first + length


def _copy_line(
    builder: Builder,
    source: Pointer,
    step: int,
    target: Pointer,
    length: int,
    change: Callable[[Vector], Vector],
) -> None:
    for dense in builder.branch(step == 1):
        strides = 0, Const(1) if dense else step
        copy_rows(builder, source, strides, target, 0, (1, length), change)


def padded_source(position: int, size: int, mode: str) -> tuple[int, Any]:
    """The coordinate that a position of the padded axis reads, and whether it reads one."""
    if mode == "zeros":
        return position, (position >= 0) & (position < size)
    if mode == "replicate":
        return minimum(maximum(position, 0), size - 1), True
    if mode == "circular":
        return select(position < 0, size - 1 - (-1 - position) % size, position % size), True
    # Both mirror the axis; "symmetric" repeats its edges and "reflect" does not.
    repeat = int(mode == "symmetric")
    period = maximum(2 * (size - 1 + repeat), 1)
    phase = select(position < 0, -repeat - position, position) % period
    return select(phase < size, phase, period - repeat - phase), True


def run_length(position: int, span: Span, mode: str) -> int:
    """How many positions from this one on can be handled at once."""
    inside = (position >= 0) & (position < span.size)
    steps = ceil_div(select(inside, span.size - position, -position), span.step)
    if mode != "zeros":
        return select(inside, steps, 1)
    return select(position < span.size, steps, span.count)
