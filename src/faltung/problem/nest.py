"""The canonical form of a convolution: one loop nest over strided views.

    y[g, k, p] = activation(Σ x[g, c, p * stride + t * dilation - before] * w[g, k, c, t]
                            + bias[g, k] + residual[g, k, p])

The letters: g is a group, k an output and c an input channel of it, p an output pixel and t a tap.
Pixels always have four axes: the batch, with a single tap, and three spatial ones.

The gradients keep the forward axes and channel counts, and `y` is always what is written:

    kind       x     w     y
    forward    x     w     y
    dgrad      dy    w     dx      a transposed convolution too
    wgrad      x     dy    dw
    fill                   y       the epilogue of an empty sum

A nest holds Python integers while it is planned and run-time integers inside a kernel, so the
methods here serve both.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import starmap
from math import prod
from operator import mul
from typing import Any

import numpy as np

from faltung.problem.activation import Activation
from faltung.problem.dtypes import BYTES, bit_dtype
from faltung.problem.formula import Formula
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import Shape as Shape
from faltung.problem.values import changed, lazy

PIXEL_AXES = 4
MATRIX_SIDE = 16  # the rows of a matrix unit's register, and the words in each
_ROLES = {"forward": ("x", "w", "y"), "dgrad": ("y", "w", "x"), "wgrad": ("x", "y", "w")}


class Slot(IntEnum):
    """Where each operand's address stands in a call."""

    WORKSPACE = 0
    X = 1
    W = 2
    Y = 3
    BIAS = 4
    RESIDUAL = 5
    TABLE = 6  # of a quantisation, or of a prologue


def dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(starmap(mul, zip(first, second, strict=True)))


def dense_strides(extents: Sequence[int], innermost: int = 1) -> Shape:
    strides = [innermost]
    for extent in reversed(extents[1:]):
        strides.append(strides[-1] * extent)
    return tuple(reversed(strides))


@dataclass(frozen=True)
class Axis:
    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def span(self, outputs: int, taps: int) -> int:
        """The distance that neighbouring outputs and taps cover in the input."""
        return (outputs - 1) * self.stride + (taps - 1) * self.dilation + 1

    def interleaved(self, first: int) -> tuple[Axis, int]:
        """The dense axis of the outputs that lie whole gaps after one, and its first input.

        For a stride of 1 and padding that is not negative.
        """
        gap = self.dilation
        before = (self.before + gap - 1 - first) // gap
        skipped = first + before * gap - self.before
        size, outputs = ((n + gap - 1) // gap for n in (self.size - skipped, self.outputs - first))
        return Axis(size, outputs, self.taps, 1, 1, before), skipped

    @property
    def padded(self) -> bool:
        return self.before > 0 or self.span(self.outputs, self.taps) - self.before > self.size


@dataclass(frozen=True)
class Prologue:
    """A formula of each element of x, and then of its channel's number in each row of the table.

    It comes before the padding. Samples' rows lie `sample` apart, and groups' numbers `group`.
    """

    formula: Formula
    rows: int
    pitch: int
    sample: int
    group: int
    offset: int = 0


@dataclass(frozen=True)
class View:
    """An operand's strides, in elements.

    `axes` are the pixel axes. For weights, `channel` is the output channel, and the input channel
    takes the place of the batch, so that `axes` are the four that are summed over.

    `dtype` names its elements where they are not the nest's. Each has `zero` taken off. With
    `flushes`, a denormal may be stored as zero. With `truncates`, floats become integers as in C.
    """

    slot: int
    group: int
    channel: int
    axes: Shape
    offset: int = 0
    dtype: str | None = None
    zero: int | None = None
    flushes: bool = False
    prologue: Prologue | None = None
    truncates: bool = False

    @property
    def strides(self) -> Shape:
        """In the order of the extents that `Nest.operands` gives."""
        return self.group, self.channel, *self.axes

    def moved(self, group: int = 0, channel: int = 0, pixel: Shape = (0, 0, 0, 0)) -> View:
        distance = group * self.group + channel * self.channel + dot(pixel, self.axes)
        if not (own := self.prologue):
            return replace(self, offset=self.offset + distance)
        within = group * own.group + channel + pixel[0] * own.sample
        prologue = replace(own, offset=own.offset + within)
        return replace(self, offset=self.offset + distance, prologue=prologue)


@dataclass(frozen=True)
class Box:
    """A block of an index space."""

    start: Shape
    extents: Shape

    def times(self, size: Shape) -> Box:
        """The elements of a box of tiles."""
        return Box(tuple(map(mul, self.start, size)), tuple(map(mul, self.extents, size)))


@dataclass(frozen=True)
class Nest:
    """`dtype` is that of the sums. With `terms`, each product is a dot product over one word of
    input channels, which are of that narrower type. "split" terms are bfloat16 too, but each factor
    has a high and a low part. On the `matrix` unit, zeros fill the channels up to whole rows."""

    dtype: np.dtype[Any]
    groups: int
    inputs: int
    outputs: int
    axes: tuple[Axis, ...]
    padding_mode: str
    x: View
    w: View
    y: View
    bias: View | None
    residual: View | None
    activation: Activation | None
    kind: str = "forward"
    input_activation: Activation | None = None  # of x, before it is padded; not for "wgrad"
    terms: str | None = None
    scale: View | None = None  # of integer sums, by output channel
    w_zero: View | None = None  # by output channel, in place of `w.zero`
    sum_levels: tuple[int, int] | None = None
    matrix: bool = False
    residual_last: bool = False  # added after the activation; only for "forward"

    @property
    def fold(self) -> int:
        """The input channels in one product."""
        return self.dtype.itemsize // self.input_dtype.itemsize if self.terms else 1

    @property
    def input_dtype(self) -> np.dtype[Any]:
        """What x is gathered as."""
        return bit_dtype(self.terms.replace("split", "bfloat16")) if self.terms else self.dtype

    @property
    def rounds_factors(self) -> bool:
        return self.terms in ("bfloat16", "split")

    @property
    def grain(self) -> int:
        """The words of input channels that are multiplied at once."""
        return MATRIX_SIDE if self.matrix else 1

    @property
    def quantized(self) -> bool:
        return self.x.dtype in BYTES

    def itemsize(self, view: View) -> int:
        return (bit_dtype(view.dtype) if view.dtype else self.dtype).itemsize

    def with_channel_views(self, change: Callable[[View], View]) -> Nest:
        """With a change to each view that has an entry for each output channel."""
        views = {"bias": self.bias, "scale": self.scale, "w_zero": self.w_zero}
        return changed(self, **{name: change(view) for name, view in views.items() if view})

    @lazy
    def pixels(self) -> Shape:
        return tuple(axis.outputs for axis in self.axes)

    @lazy
    def kernel(self) -> Shape:
        return tuple(axis.taps for axis in self.axes)

    @lazy
    def reduction(self) -> Shape:
        """The extents that are summed over, in the order of `w.axes`."""
        at_once = self.fold * self.grain
        return ((self.inputs + (at_once - 1)) // at_once * self.grain, *self.kernel[1:])

    @lazy
    def padded(self) -> bool:
        return any(axis.padded for axis in self.axes)

    @property
    def changes_inputs(self) -> bool:
        return bool(self.input_activation or self.x.prologue)

    @property
    def needs_gathering(self) -> bool:
        """Whether the values that the taps read differ from what is in x."""
        in_words = not self.terms or all(stride % self.fold == 0 for stride in self.x.axes)
        return (
            self.padded
            or self.changes_inputs
            or self.x.dtype != self.terms
            or not in_words
            or self.inputs % (self.fold * self.grain) != 0
        )

    @property
    def multiplications(self) -> int:
        return self.groups * self.outputs * prod(self.pixels) * prod(self.reduction)

    @property
    def phasing(self) -> Hashable:
        """What decides how the taps are dealt to stride phases, each of which is packed apart."""
        axes = self.axes[1:]
        if self.kind != "dgrad":
            return None
        if self.padding_mode == "zeros":  # then only an image shorter than a stride lacks phases
            return tuple((a.stride, a.dilation, a.before, min(a.size, a.stride)) for a in axes)
        return axes, self.padding_mode

    def operands(self) -> list[tuple[View, Shape]]:
        """Each view, with its extents: the groups, the channels and the four axes."""
        image = (self.groups, self.inputs, *(axis.size for axis in self.axes))
        extents = {
            "x": image,
            "w": (self.groups, self.outputs, self.inputs, *self.kernel[1:]),
            "y": (self.groups, self.outputs, *self.pixels),
        }
        first, second, result = (extents[role] for role in _ROLES[self.kind])
        views = [(self.x, first), (self.w, second), (self.y, result)]
        return views + [(view, result) for view in (self.bias, self.residual) if view]

    def within(self, pixels: Box) -> Nest:
        """The same views, with the axes of a box of output pixels."""
        axes = tuple(
            replace(axis, outputs=extent, before=axis.before - start * axis.stride)
            for axis, start, extent in zip(self.axes, pixels.start, pixels.extents, strict=True)
        )
        return replace(self, axes=axes)

    def crop(self, group: int, first_output: int, outputs: int, box: Box) -> Nest:
        """The part that computes some output channels of one group, over a box of y's axes."""
        if self.kind == "wgrad":
            axes = [
                replace(axis, taps=taps, before=axis.before - first * axis.dilation)
                for axis, first, taps in zip(self.axes, box.start, box.extents, strict=True)
            ]
            x = self.x.moved(channel=box.start[0])
            part = replace(self, inputs=box.extents[0], axes=(self.axes[0], *axes[1:]), x=x)
        else:
            part = self.within(box)
        return replace(
            part.with_channel_views(lambda view: view.moved(group, first_output)),
            groups=1,
            outputs=outputs,
            x=part.x.moved(group),
            w=self.w.moved(group, first_output),
            y=self.y.moved(group, first_output, box.start),
            residual=self.residual and self.residual.moved(group, first_output, box.start),
        )

    def weights_only(self) -> Nest:
        """Without what would specialise a kernel that reads nothing but the weights."""
        return replace(
            self,
            padding_mode="zeros",
            bias=None,
            residual=None,
            activation=None,
            input_activation=None,
            residual_last=False,
            scale=None,
            sum_levels=None,
            x=self.w,
            y=self.w,
        )

    def plain(self) -> Nest:
        """The same sums in channels-last memory, with no epilogue and, if it can, one sample."""

        def laid_out(view: View, group: int, channel: int, axes: Shape) -> View:
            return replace(view, slot=0, group=group, channel=channel, axes=axes, offset=0)

        def image(view: View, channels: int, extents: Shape) -> View:
            return laid_out(view, channels, 1, dense_strides(extents, self.groups * channels))

        depth, taps = self.inputs * prod(self.kernel), dense_strides(self.kernel[1:], self.inputs)
        x = image(self.x, self.inputs, tuple(axis.size for axis in self.axes))
        w = laid_out(self.w, self.outputs * depth, depth, (1, *taps))
        y = image(self.y, self.outputs, self.pixels)
        bare = replace(self, x=x, w=w, y=y, bias=None, residual=None, activation=None)
        return replace(bare, w=y, y=w) if self.kind == "wgrad" else bare.with_batch(1)

    def with_batch(self, batch: int) -> Nest:
        return replace(self, axes=(Axis(batch, batch), *self.axes[1:]))


def make_nest(
    *,
    dtype: np.dtype[Any],
    x_shape: Shape,
    w_shape: Shape,
    y_shape: Shape,
    stride: Shape,
    padding: Sequence[tuple[int, int]],
    dilation: Shape,
    groups: int,
    padding_mode: str,
    activation: Activation | None,
    x_strides: Shape,
    w_strides: Shape,
    y_strides: Shape,
    bias_stride: int | None,
    residual_strides: Shape | None,
    direction: str = "forward",
) -> Nest:
    """Build the nest of a checked problem, given in PyTorch's axis order.

    x, w and y are those of the forward convolution in every direction. The bias and the residual
    go with whichever of them is the result.
    """
    inputs, outputs = w_shape[1], w_shape[0] // groups
    missing = PIXEL_AXES - 1 - len(stride)
    spatial = [
        # A step that is never taken may be absurdly long, so it is dropped.
        Axis(size, count, taps, step if count > 1 else 1, gap if taps > 1 else 1, before)
        for size, count, taps, step, gap, (before, _) in zip(
            x_shape[2:], y_shape[2:], w_shape[2:], stride, dilation, padding, strict=True
        )
    ]
    axes = (Axis(x_shape[0], y_shape[0]), *[Axis(1, 1)] * missing, *spatial)

    def view(slot: Slot, channels: int, channel: int, outer: int, rest: Shape) -> View:
        # A single channel is as good as contiguous, whatever its stride says.
        lane = channel if channels > 1 else 1
        return View(slot, channels * channel, lane, (outer, *[0] * missing, *rest))

    def operand(name: str, slot: Slot, strides: Shape) -> View:
        if name == "w":
            return view(slot, outputs, strides[0], strides[1], tuple(strides[2:]))
        return view(slot, channels[name], strides[1], strides[0], tuple(strides[2:]))

    channels = {"x": inputs, "w": outputs, "y": outputs}
    strides = {"x": x_strides, "w": w_strides, "y": y_strides}
    first, second, result = _ROLES[direction]
    bias = None
    if bias_stride is not None:
        bias = view(Slot.BIAS, channels[result], bias_stride, 0, (0,) * len(stride))
    return Nest(
        dtype=dtype,
        groups=groups,
        inputs=inputs,
        outputs=outputs,
        axes=axes,
        padding_mode=padding_mode if any(axis.padded for axis in axes) else "zeros",
        x=operand(first, Slot.X, strides[first]),
        w=operand(second, Slot.W, strides[second]),
        y=operand(result, Slot.Y, strides[result]),
        bias=bias,
        residual=operand(result, Slot.RESIDUAL, residual_strides) if residual_strides else None,
        activation=activation,
        kind=direction,
    )
