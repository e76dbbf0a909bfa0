"""Runs of reshapes and transposes, each of which might copy, as one permutation."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from faltung.graph.node import Node
from faltung.graph.ops.views import Reshape, Transpose
from faltung.graph.passes.reordering import private_views, view_of, viewing
from faltung.graph.passes.rewriter import Rewriter
from faltung.graph.sizes import are_known
from faltung.problem.nest import Shape

_MOST_AXES = 8


class _Factor(NamedTuple):
    """Part of an axis. Its `step` is its stride in a C-contiguous source."""

    extent: int
    step: int


def compose_views(rewriter: Rewriter, node: Node) -> Node | None:
    """If a reshape stands between two transposes."""
    if not isinstance(node.op, Reshape | Transpose):
        return None
    views = [node, *private_views(rewriter, node.inputs[0])][::-1]
    source = views[0].inputs[0]
    shapes: list[Any] = [each.shape for each in (rewriter.nodes[source], *views)]
    if sum(isinstance(view.op, Transpose) for view in views) < 2:
        return None
    if not are_known(*shapes) or prod(shapes[0]) < 2:
        return None
    axes = _regrouped([_Factor(prod(shapes[0]), 1)], shapes[0])
    for view, shape in zip(views, shapes[1:], strict=True):
        if axes and isinstance(view.op, Transpose):
            axes = [axes[axis] for axis in view.op.axes]
        elif axes:
            axes = _regrouped([factor for axis in axes for factor in axis], shape)
    factors = [factor for axis in axes or () for factor in axis]
    if not 0 < len(factors) <= _MOST_AXES:
        return None
    if node.shape[0] == 1:  # a reshape keeps channels last only if it can tell them from the batch
        factors.insert(0, _Factor(1, prod(shapes[0])))
    given = sorted(factors, key=lambda factor: -factor.step)
    split = tuple(factor.extent for factor in given)
    y = viewing(node, source, Reshape(split), split)
    order = tuple(map(given.index, factors))
    y = view_of(rewriter, y, Transpose(order), [factor.extent for factor in factors])
    return view_of(rewriter, y, Reshape(node.shape), node.shape)


def _regrouped(factors: list[_Factor], shape: Shape) -> list[list[_Factor]] | None:
    """The factors of each axis, unless one would end within a factor that it does not divide."""
    left, axes = factors[::-1], []
    for extent in shape:
        axes.append(axis := list[_Factor]())
        while extent > 1:
            size, step = left.pop()
            taken = min(size, extent)
            if size % taken or extent % taken:
                return None
            axis.append(_Factor(taken, step * (size // taken)))
            left += [_Factor(size // taken, step)] * (size > taken)
            extent //= taken
    return axes
