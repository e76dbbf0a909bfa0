"""How far a network's outputs reach into its input, along one axis: the halo and the alignment.

A tile is the input with a multiple of the alignment cut from each end. Every stride then keeps its
phase, and every size its remainder, so each node computes a part of what it does for the whole.
Only its elements near a cut are wrong, since they saw padding there. A `Trace` counts those.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from math import ceil, floor, lcm, prod
from typing import Any, NamedTuple

import numpy as np

from faltung.graph.network import Network
from faltung.graph.node import Node, Op
from faltung.graph.ops.attention import Attention
from faltung.graph.ops.channels import GroupStatistics, Interleave
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.matrices import MatMul
from faltung.graph.ops.padding import Pad
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.rows import Rowwise, Softmax
from faltung.graph.ops.stencils import AdaptivePool, Pool, Resize
from faltung.graph.ops.views import Broadcast, Concat, Reshape, Slice, Transpose
from faltung.graph.sizes import resolve
from faltung.problem.errors import UnsupportedError
from faltung.problem.geometry import Geometry
from faltung.problem.nest import Shape

_LONGEST_PERIOD = 256  # of a resize's pattern, and of arithmetic such as `-size % 32`
_DEPENDS_ON_SIZE = "depends on the size of the whole axis"
_ROUNDS_BY_PLACE = "rounds places whose last bits depend on the size of the whole axis"


class NotLocalError(UnsupportedError):
    """A node keeps tiles from giving what the whole input gives."""


class Trace(NamedTuple):
    """What has become of the input's axis in a node's result."""

    axis: int
    scale: Fraction = Fraction(1)  # its elements for each of the input's
    wrong: tuple[int, int] = (0, 0)  # so many after a cut at the start, and before one at the end
    needed: int = 1  # right elements that a tile must have, for a mirror to find enough


class Reach:
    """For a network with one input, of a shape that it takes. Raises `NotLocalError`.

    An axis of fixed size stands for a tile of a longer one, and the network for its extension.
    """

    def __init__(self, network: Network, shape: Shape, axis: int) -> None:
        self._network, self._shape, self._axis = network, shape, axis
        self.size = shape[axis]
        self._shapes = network.shapes([shape])
        self._traces = self._follow()
        self.outputs = [self._output(index) for index in network.outputs]
        self.alignment = lcm(*(trace.scale.denominator for trace in self._traces.values()))
        self.least_size = self.size - min(
            floor((self._shapes[i][t.axis] - sum(t.wrong) - t.needed) / t.scale)
            for i, t in self._traces.items()
        )
        self.is_fixed = type(network.nodes[network.inputs[0]].shape[axis]) is int
        if not self.is_fixed:
            self.alignment = self._period()

    def output_sizes(self, size: int) -> list[int]:
        """For a size that differs from its own by a multiple of the alignment."""
        return [
            self._shapes[index][trace.axis] + int((size - self.size) * trace.scale)
            for index, trace in zip(self._network.outputs, self.outputs, strict=True)
        ]

    def check(self, size: int) -> None:
        """Arithmetic on sizes can do anything, so the nodes are asked what they do at this one."""
        axis, network = self._axis, self._network
        try:
            shapes = network.shapes([(*self._shape[:axis], size, *self._shape[axis + 1 :])])
        except (ValueError, TypeError) as error:
            raise NotLocalError(f"axis {axis} cannot have a size of {size}: {error}") from None
        for index, node in network.nodes.items():
            expected: list[Any] = list(self._shapes[index])
            if trace := self._traces.get(index):
                expected[trace.axis] += (size - self.size) * trace.scale
            differs = index in network.with_sizes and (
                _settings(node, shapes) != _settings(node, self._shapes)
            )
            if differs or list(shapes[index]) != expected:
                raise self._obstacle(node, _DEPENDS_ON_SIZE)
            if trace and trace.axis > 1 and isinstance(node.op, Resize):
                sizes = (shapes[i][trace.axis] for i in (node.inputs[0], index))
                if _rounds_by_place(resolve(node.op, shapes), trace.axis - 2, *sizes):
                    raise self._obstacle(node, _ROUNDS_BY_PLACE)

    def _follow(self) -> dict[int, Trace]:
        shapes, traces = self._shapes, {self._network.inputs[0]: Trace(self._axis)}
        for index, node in self._network.nodes.items():
            if any(source in traces for source in node.inputs):
                inputs = [_Operand(shapes[source], traces.get(source)) for source in node.inputs]
                try:
                    traces[index] = _through(resolve(node.op, shapes), inputs, shapes[index])
                except NotLocalError as reason:
                    raise self._obstacle(node, str(reason)) from None
        return traces

    def _output(self, index: int) -> Trace:
        if index not in self._traces:
            raise self._obstacle(self._network.nodes[index], "is an output that lacks it")
        return self._traces[index]

    def _period(self) -> int:
        """The least multiple of the strides after which the arithmetic on sizes repeats too."""
        obstacles = []
        for count in range(1, max(_LONGEST_PERIOD // self.alignment, 1) + 1):
            try:
                for repeats in (1, 2, 3):
                    self.check(self.size + repeats * count * self.alignment)
                return count * self.alignment
            except NotLocalError as obstacle:
                obstacles.append(obstacle)
        raise obstacles[-1]

    def _obstacle(self, node: Node, reason: str) -> NotLocalError:
        return NotLocalError(
            f"no halo makes tiles exact along axis {self._axis}: "
            f"node {node.name!r} ({' + '.join(node.kinds)}) {reason}"
        )


class _Operand(NamedTuple):
    shape: Shape
    trace: Trace | None  # None if it is not computed from the input


def _through(op: Op, inputs: Sequence[_Operand], shape: Shape) -> Trace:
    """The trace of a node's result, whose shape is given."""
    if isinstance(op, Convolution):
        return _convolved(op, inputs, shape)
    if isinstance(op, MatMul | Attention):
        return _multiplied(op, inputs, len(shape))
    if isinstance(op, Map | Reduce | Concat | Rowwise | Interleave | GroupStatistics):
        trace = _joined(inputs, len(shape))
        if isinstance(op, Rowwise) and trace.axis == op.axis % len(shape):
            raise NotLocalError("reduces over the whole axis")
        if isinstance(op, Softmax) and op.causal and trace.axis == len(shape) - 2:
            raise NotLocalError(_DEPENDS_ON_SIZE)
        if isinstance(op, Reduce) and trace.axis in op.axes:
            raise NotLocalError("reduces over the whole axis")
        if isinstance(op, GroupStatistics) and trace.axis > 0:
            raise NotLocalError("reduces over the whole axis")
        if isinstance(op, Interleave) and trace.axis == 1:
            raise NotLocalError("shuffles the axis")
        if isinstance(op, Concat) and trace.axis == op.axis:
            raise NotLocalError("concatenates along the axis")
        return trace
    before, found = inputs[0]
    if found is None:
        raise NotLocalError("looks up another tensor along the axis")
    axis, trace = found.axis, found._replace(needed=1)
    size = before[axis]
    match op:
        case Transpose():
            return trace._replace(axis=op.axes.index(axis))
        case Broadcast():
            moved = trace._replace(axis=axis + len(shape) - len(before))
            return _joined([_Operand(before, trace), _Operand(shape, moved)], len(shape))
        case Reshape():
            return _reshaped(trace, before, shape)
        case Slice():
            taken = range(size)[slice(*op.bounds)] if op.axis == axis else range(size)
            if taken.step < 0:
                raise NotLocalError("reverses the axis")
            return _slid(trace, size, len(taken), 1, taken.step, -taken.start)
        case Pad():
            padded = _slid(trace, size, shape[axis], 1, 1, op.pairs[axis][0])
            return _bordered(padded, op.mode, op.pairs[axis])
        case Pool() | AdaptivePool() | Resize() if axis < 2:
            return trace
        case Pool():
            return _slid(trace, size, shape[axis], *_window(op.window, before, axis))
        case Resize():
            return _resized(op, trace, size, shape[axis])
    raise NotLocalError(_DEPENDS_ON_SIZE)


def _multiplied(op: MatMul | Attention, inputs: Sequence[_Operand], rank: int) -> Trace:
    """Along a batch axis, or along the rows of a product's first factor."""
    from_the_end = [trace and trace.axis - len(shape) for shape, trace in inputs]
    if isinstance(op, MatMul) and from_the_end == [-2, None]:
        return _joined(inputs[:1], rank)
    if {-1, -2} & {*from_the_end}:
        raise NotLocalError("mixes values from the whole axis")
    return _joined(inputs, rank)


def _convolved(op: Convolution, inputs: Sequence[_Operand], shape: Shape) -> Trace:
    (before, trace), (w_shape, _), *_ = inputs
    if op.is_gradient:
        raise NotLocalError("is a gradient")
    if any(each.trace for each in inputs[1 : 2 + op.bias]):
        raise NotLocalError("takes its weights or bias from the input")
    if op.prologue and (trace or inputs[2 + op.bias].trace):
        trace = _joined([inputs[0], inputs[2 + op.bias]], len(before))
    if trace and trace.axis == (len(before) - 1 if op.kind == "linear" else 1):
        raise NotLocalError("sums over the whole axis")
    own: Any = op.product_shape(*(each.shape for each in inputs))
    if trace and op.kind != "linear" and trace.axis > 1:
        axis, geometry = trace.axis, op.geometry(w_shape)
        move = _spread if geometry.transposed else _slid
        trace = move(trace, before[axis], own[axis], *_window(geometry, before, axis))
        pair = geometry.padding_for(before[2:])[axis - 2]
        trace = _bordered(trace, geometry.padding_mode, pair)
    return _joined([_Operand(own, trace), *[inputs[-1]] * op.residual], len(shape))


def _window(geometry: Geometry, shape: Shape, axis: int) -> tuple[int, int, int]:
    """The span, the stride, and the padding at the start."""
    padding, _ = geometry.padding_for(shape[2:])[axis - 2]
    return geometry.spans[axis - 2], geometry.stride[axis - 2], padding


def _slid(trace: Trace, size: int, outputs: int, span: int, stride: int, padding: int) -> Trace:
    """Output i reads `span` inputs from i * stride - padding on."""
    first = -(-(trace.wrong[0] + padding) // stride)
    last = (size - trace.wrong[1] + padding - span) // stride
    return Trace(trace.axis, trace.scale / stride, (max(first, 0), max(outputs - 1 - last, 0)))


def _spread(trace: Trace, size: int, outputs: int, span: int, stride: int, padding: int) -> Trace:
    """Input i adds to `span` outputs from i * stride - padding on."""
    first = (trace.wrong[0] - 1) * stride - padding + span
    stop = (size - trace.wrong[1]) * stride - padding
    return Trace(trace.axis, trace.scale * stride, (max(first, 0), max(outputs - stop, 0)))


def _bordered(trace: Trace, mode: str, pair: tuple[int, int]) -> Trace:
    """A border that is copied from the tile must find right elements, away from the other end."""
    if mode in ("zeros", "constant") or not any(pair):
        return trace
    if mode == "circular":
        raise NotLocalError("wraps around the axis")
    return trace._replace(needed=max(pair) + 1)


def _resized(op: Resize, trace: Trace, size: int, outputs: int) -> Trace:
    """Its own places tell what is read: on a short axis of the same phase, with a margin."""
    axis = trace.axis - 2
    ratio = Fraction(outputs, size) if op.scales is None else Fraction(op.scales[axis])
    if op.coordinates == "align_corners" and outputs != size:
        raise NotLocalError("aligns the corners of the whole axis")
    if (period := ratio.denominator) > _LONGEST_PERIOD:
        raise NotLocalError(f"scales by {float(ratio)}, which is no simple fraction")
    if (op.mode, op.coordinates) == ("nearest", "half_pixel_symmetric") and size * ratio != outputs:
        raise NotLocalError(_ROUNDS_BY_PLACE)
    if _rounds_by_place(op, axis, size, outputs):
        raise NotLocalError(_ROUNDS_BY_PLACE)
    margin = 4 * period  # more than a cubic reads beyond the ends
    right = range(margin + trace.wrong[0], margin + trace.wrong[0] + 2 * margin)
    short = right.stop + trace.wrong[1] + margin
    extra = (size - short) % period
    right, short = range(right.start, right.stop + extra), short + extra
    count = outputs + int((short - size) * ratio)
    places = replace(op, arithmetic="float64").places(axis, short, count)
    further = (op.mode == "cubic") * (places != np.floor(places))
    lowest, highest = np.floor(places) - further, np.ceil(places) + further
    # Right outputs may lie among the wrong: one that falls on an input reads no other.
    early, late = np.flatnonzero(lowest < right.start), np.flatnonzero(highest >= right.stop)
    wrong = early[-1] + 1, count - late[0]
    first, last = (max(int(n) - int(margin * ratio), 0) for n in wrong)
    return Trace(trace.axis, trace.scale * ratio, (first, last), needed=2)  # one is a special case


def _rounds_by_place(op: Resize, axis: int, size: int, outputs: int) -> bool:
    """Whether float32 picks another input than the pattern does, which a tile would not repeat."""
    if op.averages:
        return False
    own, exact = (
        each.places(axis, size, outputs).clip(0, size - 1)
        for each in (op, replace(op, arithmetic="float64"))
    )
    return not np.array_equal(own, exact)


def _reshaped(trace: Trace, before: Shape, after: Shape) -> Trace:
    """The axis may split, or merge with later ones, as long as its outermost part stays apart."""
    size, outer = before[trace.axis], prod(before[: trace.axis])
    for axis, extent in enumerate(after):
        if prod(after[:axis]) == outer and (extent > 1 or size == 1):
            ratio = Fraction(extent, size)
            first, last = (ceil(count * ratio) for count in trace.wrong)
            return Trace(axis, trace.scale * ratio, (first, last))
    raise NotLocalError("merges the axis into an earlier one")


def _joined(inputs: Sequence[_Operand], rank: int) -> Trace:
    """Of operands that are broadcast together."""
    traces = [t._replace(axis=t.axis + rank - len(s)) for s, t in inputs if t is not None]
    axis, scale = traces[0][:2]
    extents = {s[axis - rank] for s, t in inputs if t is not None}
    if len(extents) > 1 or any(trace[:2] != (axis, scale) for trace in traces):
        raise NotLocalError("combines distant places on the axis")
    if any(t is None and len(s) >= rank - axis and s[axis - rank] != 1 for s, t in inputs):
        raise NotLocalError("has an operand that is tied to places on the axis")
    first, last = (max(trace.wrong[end] for trace in traces) for end in (0, 1))
    return Trace(axis, scale, (first, last), max(trace.needed for trace in traces))


def _settings(node: Node, shapes: Mapping[int, Shape]) -> object:
    """What an operation with sizes in it does, beyond deciding its result's shape."""
    op = resolve(node.op, shapes)
    if isinstance(op, Slice):
        taken = range(shapes[node.inputs[0]][op.axis])[slice(*op.bounds)]
        return taken.start, taken.step
    if isinstance(op, Resize):
        return op.scales
    return None if isinstance(op, Reshape | Broadcast) else op
