"""Group and instance norms, as statistics for each channel, so that the image keeps its layout."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

import numpy as np

from faltung.graph.node import Node
from faltung.graph.ops.channels import GroupStatistics
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.views import Reshape, Slice
from faltung.graph.passes.patterns import standardising
from faltung.graph.passes.rewriter import Rewriter, Use, applied, applying, joined
from faltung.graph.sizes import are_known

_NEUTRAL = {"mul": 1, "add": 0}


def recognise_group_norm(rewriter: Rewriter, node: Node) -> Node | None:
    """A reshape into groups, an instance norm of those, and a reshape back."""
    if not isinstance(node.op, Reshape):
        return None
    index, affine = node.inputs[0], list[tuple[str, Any]]()
    for function in ("add", "mul"):
        index, amounts = _before_constant(rewriter, index, function)
        affine[:0] = [] if np.all(amounts == _NEUTRAL[function]) else [(function, amounts)]
    norm = rewriter.nodes[index]
    if not rewriter.is_private(index) or not (found := _over_all_but_channels(rewriter, norm)):
        return None
    grouped, epsilon = rewriter.nodes[found[0]], found[1]
    if not isinstance(grouped.op, Reshape):
        return None
    x, groups = rewriter.nodes[grouped.inputs[0]], cast(int, grouped.shape[1])
    if len(x.shape) < 3 or x.shape[0] != grouped.shape[0] or not are_known(x.shape[1]):
        return None
    if not x.shape[1] or x.shape[1] % groups:
        return None
    y = _standardised(rewriter, norm, grouped.inputs[0], GroupStatistics(groups, epsilon))
    for function, amounts in affine:
        each = np.repeat(amounts, x.shape[1] // groups).reshape(-1, *[1] * (len(x.shape) - 2))
        y = applying(y, function, Use(rewriter.add(y)), Use(rewriter.constant(each, y)))
    if node.shape == x.shape:
        return replace(y, half=node.half)
    return replace(node, inputs=(rewriter.add(y),))


def recognise_instance_norm(rewriter: Rewriter, node: Node) -> Node | None:
    """With one spatial axis, only a convolution before it tells it from a layer norm."""
    if not (found := _over_all_but_channels(rewriter, node)):
        return None
    x, epsilon = found
    op = rewriter.nodes[x].op
    if len(node.shape) == 3 and not (isinstance(op, Convolution) and op.kind != "linear"):
        return None
    return _standardised(rewriter, node, x, GroupStatistics(cast(int, node.shape[1]), epsilon))


def weigh_statistics(rewriter: Rewriter, node: Node) -> Node | None:
    """A norm's weight multiplies each channel's factor, rather than each element."""
    function, arguments = applied(node)
    inner = rewriter.match(arguments[0], "mul") if function == "mul" else None
    if not inner or not all(type(a) is Use for a in (*inner, *arguments)):
        return None
    (centred, factor), weight = inner, arguments[1]
    row, shape = rewriter.nodes[factor], rewriter.nodes[weight].shape
    if not (row.inputs and isinstance(rewriter.nodes[row.inputs[0]].op, GroupStatistics)):
        return None
    if shape not in (row.shape[1:], (1, *row.shape[1:]), row.shape):
        return None
    weighed = replace(applying(row, "mul", factor, weight), kinds=node.kinds)
    y = applying(node, "mul", centred, Use(rewriter.add(weighed)))
    return joined(y.op, y.inputs, rewriter.nodes[arguments[0]], y)


def _over_all_but_channels(rewriter: Rewriter, node: Node) -> tuple[int, float] | None:
    """What a node standardises for each sample and channel, and its ε."""
    found = standardising(rewriter, node)
    if not found or len(node.shape) < 3 or found.axes != tuple(range(2, len(node.shape))):
        return None
    return (found.x, found.epsilon) if are_known(node.shape[1]) and node.shape[1] else None


def _before_constant(rewriter: Rewriter, index: int, function: str) -> tuple[int, Any]:
    """What a node combines with a constant for each channel, and those. Or else the node itself."""
    shape = rewriter.nodes[index].shape
    x, other = rewriter.match(Use(index), function) or (None, None)
    value = rewriter.nodes[other].value if type(other) is Use else other
    if type(x) is Use and isinstance(value, float | np.ndarray) and len(shape) > 2:
        value = np.array(value, rewriter.nodes[index].dtype, ndmin=len(shape))
        if (
            value.size == value.shape[1]
            and rewriter.nodes[x].shape == shape
            and are_known(shape[1])
        ):
            return int(x), np.full(shape[1], value.ravel())
    return index, _NEUTRAL[function]


def _standardised(rewriter: Rewriter, norm: Node, x: int, op: GroupStatistics) -> Node:
    shape = rewriter.nodes[x].shape
    (batch, channels), ones = shape[:2], (1,) * (len(shape) - 2)
    both = replace(norm, op=op, inputs=(x,), shape=(batch, 2 * channels, *ones), half=None)
    half = replace(both, inputs=(rewriter.add(both),), shape=(batch, channels, *ones))
    mean, factor = (
        Use(rewriter.add(replace(half, op=Slice(1, bounds), kinds=("slice",))))
        for bounds in ((None, channels, None), (channels, None, None))
    )
    y = replace(norm, shape=shape)
    return applying(y, "mul", Use(rewriter.add(applying(y, "sub", Use(x), mean))), factor)
