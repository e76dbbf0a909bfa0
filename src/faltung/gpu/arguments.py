"""What the kernels are given. Sizes and strides are read at run time, unless they are 0 or 1."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from faltung.jit.integers import ceil_div
from faltung.problem.activation import Activation
from faltung.problem.layout import significant
from faltung.problem.nest import Axis, Nest, Shape, View, dense_strides
from faltung.problem.values import changed

VECTOR = 8  # elements: 16 bytes of the narrowest dtype
_NARROW_REACH = (1 << 31) - (1 << 20)  # leaves room for tiles that overhang


class Aligned(int):
    """A multiple of `VECTOR`. Kernels are specialised on that, which lets them load vectors."""


def hinted(value: int) -> int:
    return value if value % VECTOR else Aligned(value)


@dataclass(frozen=True)
class KernelForm:
    """What a kernel is compiled for. A tile is `rows` x `columns`, and a step sums `depth` terms.

    planar: tiles are transposed, since the pixels of x are neighbours in memory.
    folded: a step takes channels of several taps.
    run: the outputs, one below the other, that share a window of inputs.
    guarded: for each spatial axis, whether taps may fall outside x.
    wide: indices have 64 bits.
    atomic: results are added to y, in no fixed order.
    """

    rows: int
    columns: int
    depth: int = 1
    run: int = 1
    planar: bool = False
    folded: bool = False
    backwards: bool = False
    guarded: tuple[bool, ...] = ()
    padding: str = "zeros"
    math: str = "ieee"
    wide: bool = False
    bias: bool = False
    residual: bool = False
    activation: str = "none"
    atomic: bool = False


class Strides(NamedTuple):
    group: int
    channel: int
    axes: Shape


class Course(NamedTuple):
    """A spatial axis: x has `size` there, and y has `outputs`, in `phases` of `positions` each.

    Going backwards, `common` divides both stride and dilation, and `inverse` is that of what is
    left of the dilation, modulo what is left of the stride.
    """

    size: int
    outputs: int
    positions: int
    taps: int
    stride: int
    dilation: int
    before: int
    phases: int = 1
    common: int = 1
    inverse: int = 0


class NestSizes(NamedTuple):
    """A nest. Its sums fall into `shares`, whose results lie `share_stride` apart."""

    groups: int
    inputs: int
    outputs: int
    batch: int
    pixels: int
    axes: tuple[Course, ...]
    x: Strides
    w: Strides
    y: Strides
    bias: Strides | None
    residual: Strides | None
    parameters: tuple[float, ...] | None
    shares: int
    share_stride: int


class CopyBox(NamedTuple):
    """Extents, and the strides of each operand along them. x is `shares` such boxes."""

    extents: Shape
    x: Shape
    y: Shape
    bias: Shape | None
    residual: Shape | None
    parameters: tuple[float, ...] | None
    shares: int
    share_stride: int


def flattened(nest: Nest) -> Nest:
    """If no tap reaches sideways and pixels are evenly spaced, all pixels as one long batch.

    That spares a kernel the divisions that find a pixel's coordinates.
    """
    count = prod(nest.pixels)
    if not count or any(axis != Axis(axis.size, axis.size) for axis in nest.axes):
        return nest
    names = ("x", "w") if nest.kind == "wgrad" else ("x", "y", "residual")
    images, usual = {}, significant(nest.pixels, dense_strides(nest.pixels))
    for name, view in ((name, getattr(nest, name)) for name in names if getattr(nest, name)):
        step = view.axes[usual.index(1)] if count > 1 else 0
        if significant(nest.pixels, view.axes) != tuple(step * stride for stride in usual):
            return nest
        images[name] = changed(view, axes=(step, 0, 0, 0))
    return changed(nest, axes=(Axis(count, count), *[Axis(1, 1)] * 3), **images)


def channels_of(nest: Nest) -> tuple[int, int]:
    """How many channels of a group the kernel sums over, and how many it writes."""
    return (nest.outputs, nest.inputs) if nest.kind == "dgrad" else (nest.inputs, nest.outputs)


def weights_of(nest: Nest) -> Strides:
    """As the kernel reads them: `channel` is the one that it writes."""
    w = strides_of(nest.w)
    return Strides(w.group, w.axes[0], (w.channel, *w.axes[1:])) if nest.kind == "dgrad" else w


def courses_of(nest: Nest, run: int = 1) -> tuple[Course, ...]:
    """With a run, a position on the middle axis stands for so many outputs."""
    deep, down, along = map(_backwards if nest.kind == "dgrad" else _forwards, nest.axes[1:])
    return deep, down._replace(positions=ceil_div(down.positions, run)), along


def layer_of(nest: Nest, run: int, shares: int, share_stride: int) -> NestSizes:
    axes, batch = courses_of(nest, run), nest.axes[0].size
    inputs, outputs = channels_of(nest)
    return NestSizes(
        groups=hinted(nest.groups),
        inputs=hinted(inputs),
        outputs=hinted(outputs),
        batch=batch,
        pixels=batch * prod(axis.positions for axis in axes),
        axes=axes,
        x=strides_of(nest.x),
        w=weights_of(nest),
        y=strides_of(nest.y),
        bias=strides_of(nest.bias) if nest.bias else None,
        residual=strides_of(nest.residual) if nest.residual else None,
        parameters=parameters_of(nest.activation),
        shares=shares,
        share_stride=hinted(share_stride),
    )


def strides_of(view: View) -> Strides:
    return Strides(hinted(view.group), hinted(view.channel), tuple(map(hinted, view.axes)))


def parameters_of(activation: Activation | None) -> tuple[float, ...] | None:
    return (activation and activation.parameters) or None


def reach(strides: Shape, extents: Shape) -> int:
    """A bound on the offsets in an operand, and on the number of its elements."""
    distance = sum(abs(stride) * extent for stride, extent in zip(strides, extents, strict=True))
    return max(distance, prod(extents))


def is_wide(*numbers: int) -> bool:
    return max(numbers) >= _NARROW_REACH


def needs_wide_indices(nest: Nest, share_reach: int) -> bool:
    """Offsets that are masked may wrap. Coordinates, which decide the masks, must not."""
    offsets = [reach(view.strides, extents) for view, extents in nest.operands()]
    coordinates = [
        2 * (axis.size + abs(axis.before) + axis.span(axis.outputs + 256, axis.taps + 8))
        + axis.stride**2 * (nest.kind == "dgrad")
        for axis in nest.axes
    ]
    # A phase's positions are rounded up on each of three axes.
    return is_wide(share_reach + max(offsets), 8 * prod(nest.pixels), *coordinates)


def _forwards(axis: Axis) -> Course:
    sliding = axis.taps, axis.stride, axis.dilation, axis.before
    return Course(axis.size, axis.outputs, axis.outputs, *sliding)


def _backwards(axis: Axis) -> Course:
    common, phases = gcd(axis.stride, axis.dilation), min(axis.stride, axis.size)
    inverse = pow(axis.dilation // common, -1, axis.stride // common)
    sliding = axis.taps, axis.stride, axis.dilation, axis.before
    positions = ceil_div(axis.size, axis.stride)
    return Course(axis.outputs, axis.size, positions, *sliding, phases, common, inverse)
