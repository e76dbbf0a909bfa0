"""Reverse-mode differentiation of a graph's nodes, as they were written."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import reduce
from itertools import accumulate, pairwise
from math import prod
from operator import add
from typing import Any, NamedTuple

from faltung.graph.building.core import Tensor
from faltung.graph.node import Node, Source
from faltung.graph.ops.channels import GroupStatistics
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.gradients import Adjoint, Tally, Unpool
from faltung.graph.ops.matrices import MatMul
from faltung.graph.ops.padding import Pad
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.stencils import AdaptivePool, Pool, Resize
from faltung.graph.ops.views import Broadcast, Concat, Reshape, Slice, Transpose
from faltung.graph.sizes import Extents, are_known, derive
from faltung.graph.training.forward import Differentiable
from faltung.graph.training.slopes import SLOPES
from faltung.problem.activation import Activation
from faltung.problem.formula import Ref

Shares = Iterator[tuple[Any, Any]]  # inputs, each with a term of its gradient
_LINEAR = MatMul | Reshape | Transpose | Broadcast | Concat | Resize


def has_gradient(node: Node) -> bool:
    op = node.op
    if node.half:
        return False
    match op:
        case Map():
            name, arguments = _call(op)
            tensors = [at for at, argument in enumerate(arguments) if type(argument) is Ref]
            if name == "pow" and not (type(arguments[1]) is float and arguments[1]):
                return False
            return name == "normalise" or max(tensors) < len(SLOPES.get(name, ()))
        case Convolution() if op.kind == "transposed":
            return all(a < b for a, b in zip(op.output_padding, op.sliding.stride, strict=True))
        case Reduce() | AdaptivePool():
            return op.kind in ("sum", "mean")
        case Slice():
            return op.bounds[2] in (None, 1)
        case Pad():
            return op.mode == "constant" or (len(op.pairs) > 2 and op.pairs[:2] == ((0, 0), (0, 0)))
    return not node.inputs or isinstance(op, _LINEAR | Convolution | GroupStatistics | Pool)


def varying(graph: Differentiable, inputs: Collection[int]) -> set[int]:
    """These inputs, and the nodes through which a gradient reaches them."""
    found = set(inputs)
    for index, node in enumerate(graph._nodes):
        if index not in graph.detached and not found.isdisjoint(node.inputs):
            found.add(index)
    return found


class Derivation(NamedTuple):
    """The forward nodes and then the new ones, of which `seeds` are inputs."""

    nodes: list[Node]
    seeds: list[int]
    gradients: dict[int, int]  # by input. One that no seed reaches has none


def differentiate(
    graph: Differentiable, outputs: Sequence[int], inputs: Sequence[int]
) -> Derivation:
    """It leaves the graph as it is."""
    own = copy(graph)
    own._nodes = list(graph._nodes)
    return _Backward(own, varying(graph, inputs)).derive(outputs, inputs)


class _Piece(NamedTuple):
    """A gradient that is zero outside a range of one axis."""

    axis: int
    start: Any
    values: Any


class _Backward:
    def __init__(self, graph: Differentiable, varies: set[int]) -> None:
        self._graph: Any = graph
        self._varies = varies
        self._terms = defaultdict[int, list[Any]](list)

    def derive(self, outputs: Sequence[int], inputs: Sequence[int]) -> Derivation:
        graph, forward, seeds, gradients = self._graph, list(self._graph._nodes), [], {}
        for index in outputs:
            node = forward[index]
            with graph._calling("input", f"{node.name}'"):
                seeds.append(graph._append(Source(), (), node.shape, node.dtype))
            self._terms[index].append(seeds[-1])
        for index, node in reversed(list(enumerate(forward))):
            if index not in self._terms or index not in self._varies:
                continue
            if not has_gradient(node):
                raise ValueError(f"faltung has no gradient for {node.name}")
            with graph._calling(f"{node.kinds[0]}'", f"{node.name}'"):
                gradients[index] = g = self._total(self._terms.pop(index), node.shape)
                operands = [Tensor(graph, source) for source in node.inputs]
                for x, term in self._shares(node.op, g, Tensor(graph, index), operands):
                    self._terms[x._index].append(term)
        found = {index: gradients[index]._index for index in inputs if index in gradients}
        return Derivation(graph._nodes, [seed._index for seed in seeds], found)

    def _wants(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x._index in self._varies

    def _total(self, terms: list[Any], shape: Extents) -> Any:
        pieces = [term for term in terms if isinstance(term, _Piece)]
        whole = [term for term in terms if not isinstance(term, _Piece)]
        if tiles := _tiling(pieces, shape):
            return reduce(add, [*whole, self._graph.concat(tiles, pieces[0].axis)])
        for axis, start, values in pieces:
            ends = start, shape[axis] - start - values.shape[axis]
            whole.append(self._graph.pad(values, [ends, *[0] * (len(shape) - axis - 1)]))
        return reduce(add, whole)

    def _shares(self, op: Any, g: Any, y: Any, inputs: list[Any]) -> Shares:
        graph = self._graph
        match op:
            case Source():
                return
            case Map():
                yield from self._of_map(op, g, y, inputs)
            case Convolution():
                yield from self._of_convolution(op, g, *inputs)
            case MatMul():
                a, b = inputs
                for x, pair in (a, (g, self._swapped(b))), (b, (self._swapped(a), g)):
                    if self._wants(x):
                        yield x, self._summed_to(graph._add(MatMul(), *pair), x.shape)
            case Concat():
                ends = accumulate((x.shape[op.axis] for x in inputs), initial=0)
                for x, bounds in zip(inputs, pairwise(ends), strict=True):
                    yield x, graph.slice(g, op.axis, *bounds)
            case _:
                yield inputs[0], self._of_one(op, g, y, inputs[0])

    def _of_one(self, op: Any, g: Any, y: Any, x: Any) -> Any:
        graph = self._graph
        match op:
            case Reshape():
                return graph.reshape(g, x.shape)
            case Transpose():
                return graph.transpose(g, sorted(range(x.ndim), key=op.axes.__getitem__))
            case Broadcast():
                return self._summed_to(g, x.shape)
            case Slice():
                return _Piece(op.axis, derive(_start, x.shape[op.axis], op.bounds), g)
            case Reduce():
                count = prod(x.shape[axis] for axis in op.axes)
                return graph.expand(g / count if op.kind == "mean" else g, x.shape)
            case GroupStatistics():
                return self._of_statistics(op, g, y, x)
            case Pool() if op.kind == "max":
                return graph._add(Unpool(op), x, g)
            case Pad() if op.mode == "constant":
                for axis, (before, after) in enumerate(op.pairs):
                    if (before, after) != (0, 0):
                        g = graph.slice(g, axis, before, before + x.shape[axis])
                return g
        for axis, size in enumerate(x.shape[2:]):
            g = graph._add(Adjoint(op, axis, size), g)
        return g

    def _of_map(self, op: Map, g: Any, y: Any, inputs: list[Any]) -> Shares:
        name, wired = _call(op)
        arguments = [inputs[each.index] if type(each) is Ref else each for each in wired]
        if name == "normalise":
            yield from self._of_normalising(g, *arguments)
            return
        for x, slope in zip(arguments, SLOPES[name], strict=False):
            if self._wants(x):
                yield x, self._summed_to(slope(self._graph, g, y, *arguments), x.shape)

    def _of_normalising(self, g: Any, x: Any, centre: Any, scale: Any, shift: Any) -> Shares:
        """(x - centre) * scale + shift. A sample has its own scale if it has its own centre."""
        if any(map(self._wants, (centre, scale, shift))):
            over_batch = centre.ndim < x.ndim or centre.shape[0] == 1
            sums, products = self._graph.split(self._graph._add(Tally(over_batch), g, x, centre), 2)
            for each, term in (centre, -(sums * scale)), (scale, products), (shift, sums):
                if self._wants(each):
                    yield each, self._summed_to(term, each.shape)
        yield x, g * scale

    def _of_statistics(self, op: GroupStatistics, g: Any, y: Any, x: Any) -> Any:
        graph, members = self._graph, x.shape[1] // op.groups
        count = prod(x.shape[2:], start=members * (x.shape[0] if op.over_batch else 1))
        if members > 1:
            grouped = graph.reshape(g, (g.shape[0], 2 * op.groups, members))
            g = graph.reshape(graph.expand(graph.sum(grouped, 2, True), grouped.shape), g.shape)
        (mean, _), (of_mean, of_variance) = graph.split(y, 2), graph.split(g, 2)
        terms = of_variance * (2 / count), of_mean / count
        return graph._pointwise("normalise", None, x, mean, *terms)

    def _of_convolution(self, op: Convolution, g: Any, x: Any, w: Any, bias: Any = None) -> Shares:
        """The gradient of x comes last, so that it is still in cache for the layer before."""
        graph, sliding = self._graph, op.sliding
        if self._wants(bias):
            channels = g.ndim - 1 if op.kind == "linear" else 1
            yield bias, graph.sum(g, [axis for axis in range(g.ndim) if axis != channels])
        if self._wants(w) and op.kind == "linear":
            dw = graph._add(Convolution("wgrad", shape=(*w.shape, 1)), *map(self._signal, (x, g)))
            yield w, graph.reshape(dw, w.shape)
        elif self._wants(w):
            operands = (x, g) if op.kind == "forward" else (g, x)
            yield w, graph._add(Convolution("wgrad", sliding, shape=w.shape), *operands)
        if self._wants(x) and op.kind == "linear":
            yield x, graph.linear(g, self._swapped(w))
        elif self._wants(x) and op.kind == "forward":
            yield x, graph._add(Convolution("dgrad", sliding, shape=x.shape), g, w)
        elif self._wants(x):
            yield x, graph._add(Convolution("forward", sliding), g, w)

    def _signal(self, features: Any) -> Any:
        """(..., C) as (1, C, rows)."""
        shape = 1, prod(features.shape[:-1]), features.shape[-1]
        return self._swapped(self._graph.reshape(features, shape))

    def _swapped(self, x: Any) -> Any:
        return self._graph.transpose(x, (*range(x.ndim - 2), -1, -2))

    def _summed_to(self, g: Any, shape: Extents) -> Any:
        """Undo a broadcast. `check_broadcasts` makes sure that no size that varies took part."""
        pairs = zip((1,) * (g.ndim - len(shape)) + shape, g.shape, strict=True)
        if axes := [axis for axis, (own, whole) in enumerate(pairs) if own == 1 != whole]:
            g = self._graph.sum(g, axes, keepdims=True)
        return g if g.ndim == len(shape) else self._graph.reshape(g, shape)


def check_broadcasts(nodes: Sequence[Node], shapes: Mapping[int, Sequence[int]]) -> None:
    """At one size of call, for a forward pass."""
    for index, node in enumerate(nodes):
        if index in shapes and isinstance(node.op, Map | Broadcast | MatMul):
            batch = slice(-3 if isinstance(node.op, MatMul) else -1, None, -1)
            for source in node.inputs:
                columns = nodes[source].shape[batch], shapes[source][batch], shapes[index][batch]
                if any(a != 1 == b != c for a, b, c in zip(*columns, strict=False)):
                    raise ValueError(f"{node.name} broadcasts an axis whose size varies")


def _call(op: Map) -> tuple[str, tuple[Any, ...]]:
    (term,) = op.formula
    if isinstance(term.function, Activation):
        return term.function.kind, (*term.arguments, *term.function.parameters)
    return str(term.function), term.arguments


def _start(extent: int, bounds: tuple[Any, Any, Any]) -> int:
    return slice(*bounds).indices(extent)[0]


def _tiling(pieces: Sequence[_Piece], shape: Extents) -> list[Any]:
    """Their values in order, if they cover one axis exactly."""
    if len({piece.axis for piece in pieces}) != 1:
        return []
    axis, reached = pieces[0].axis, 0
    if not are_known(shape[axis], *((p.start, p.values.shape[axis]) for p in pieces)):
        return []
    pieces = sorted(pieces, key=lambda piece: piece.start)
    for piece in pieces:
        if piece.start != reached:
            return []
        reached += piece.values.shape[axis]
    return [piece.values for piece in pieces] if reached == shape[axis] else []
