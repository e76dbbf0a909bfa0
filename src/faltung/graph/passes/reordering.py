"""Nodes that change places with a convolution, so that it does less work, or fuses with more."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod
from operator import ge
from typing import Any

import numpy as np

from faltung.graph.node import Node, Op
from faltung.graph.ops.convolution import Convolution, Sliding
from faltung.graph.ops.stencils import Pool, Resize
from faltung.graph.ops.views import Concat, Reshape, Transpose
from faltung.graph.passes.convolutions import fuse_epilogue
from faltung.graph.passes.rewriter import Rewriter, Use, applied, applying
from faltung.graph.sizes import are_known
from faltung.problem.activation import Activation
from faltung.problem.derivation import derived
from faltung.problem.nest import Shape

_PRODUCTS_A_PASS = 24  # take as long as a pass over memory does for one element
_LANES = 16  # of the widest vector


def fuse_through_views(rewriter: Rewriter, node: Node) -> Node | None:
    """An epilogue that comes after views of a convolution's result goes before them."""
    function, arguments = applied(node)
    for source in dict.fromkeys(node.inputs) if function else ():
        views = private_views(rewriter, source)
        if not views or views[0].shape != node.shape:
            continue
        conv = views[-1].inputs[0]
        op = rewriter.nodes[conv].op
        if not isinstance(op, Convolution) or op.bytes:
            continue
        if not (isinstance(function, Activation) or _are_transposes(views)):
            continue
        moved = [
            a if type(a) is not Use else Use(conv if a == source else _undone(rewriter, a, views))
            for a in arguments
        ]
        early = replace(applying(node, function, *moved), shape=rewriter.nodes[conv].shape)
        if not (fused := fuse_epilogue(rewriter, early)):
            continue
        for view in reversed(views):
            fused = replace(view, inputs=(rewriter.add_private(fused),), half=node.half)
        return fused
    return None


def resize_last(rewriter: Rewriter, node: Node) -> Node | None:
    """A 1 x 1 convolution takes an image before it is enlarged, even one that is concatenated."""
    op, source = node.op, rewriter.nodes[node.inputs[0]]
    if not isinstance(op, Convolution) or op.residual or op.bytes:
        return None
    w = rewriter.nodes[node.inputs[1]].value
    if w is None or not _is_pointwise(op, w.shape):
        return None
    is_joined = source.op == Concat(1) and rewriter.is_private(node.inputs[0])
    parts = source.inputs if is_joined else node.inputs[:1]
    if not are_known(*(widths := [rewriter.nodes[part].shape[1] for part in parts])):
        return None
    weights = [w[:, a:b] for a, b in pairwise(accumulate(widths, initial=0))]
    pairs = list(zip(parts, weights, strict=True))
    small = [i for i, (part, w) in enumerate(pairs) if _gains_by_waiting(rewriter, part, w.shape)]
    if not small:
        return None
    rest = [pair for i, pair in enumerate(pairs) if i not in small]
    total, bias = None, node.inputs[2:]
    for part, w in map(pairs.__getitem__, small):
        resize, own = rewriter.nodes[part], () if rest or total else bias
        x = rewriter.nodes[resize.inputs[0]]
        bare = replace(op, bias=bool(own), activation=None)
        inputs = resize.inputs[0], rewriter.constant(derived(np.copy, w, "C"), node), *own
        shape = x.shape[0], len(w), *x.shape[2:]
        early = rewriter.add_private(replace(node, op=bare, inputs=inputs, shape=shape))
        term = replace(resize, inputs=(early,), shape=node.shape, half=node.half)
        total = term if total is None else _applying(rewriter, "add", total, term)
    assert total
    if not rest:
        return _applying(rewriter, op.activation, total) if op.activation else total
    w = derived(np.concatenate, [w for _, w in rest], 1)
    shape = source.shape[0], w.shape[1], *source.shape[2:]
    others = replace(source, inputs=tuple(part for part, _ in rest), shape=shape)
    x_at = rewriter.add_private(others) if len(rest) > 1 else others.inputs[0]
    inputs = x_at, rewriter.constant(w, node), *bias, rewriter.add_private(total)
    return replace(node, op=replace(op, residual=True), inputs=inputs)


def pool_first(rewriter: Rewriter, node: Node) -> Node | None:
    """An average of a 1 x 1 convolution's result is the convolution of an average."""
    pool, conv = node.op, rewriter.nodes[node.inputs[0]]
    op = conv.op
    if not (isinstance(op, Convolution) and rewriter.is_private(node.inputs[0])):
        return None
    if op.activation or op.residual or op.bytes or not _shrinks_by_averaging(pool):
        return None
    w_shape: Any = rewriter.nodes[conv.inputs[1]].shape
    if not _is_pointwise(op, w_shape) or w_shape[0] < _PRODUCTS_A_PASS:
        return None
    if op.bias and not _keeps_constants(pool, conv.shape[2:]):
        return None
    x = rewriter.nodes[conv.inputs[0]]
    shape = node.shape[0], w_shape[1], *node.shape[2:]
    early = replace(node, inputs=conv.inputs[:1], shape=shape, half=x.half)
    inputs = rewriter.add_private(early), *conv.inputs[1:]
    return replace(conv, inputs=inputs, shape=node.shape, half=node.half)


def shuffle_last(rewriter: Rewriter, node: Node) -> Node | None:
    """Where a transposed convolution's windows just tile its result, their taps become channels.

    Few outputs then fill a vector. Those of the last axis' taps already lie where they belong.
    """
    op = node.op
    if not isinstance(op, Convolution) or op.kind != "transposed" or op.residual or op.bytes:
        return None
    x, w, *bias = (rewriter.nodes[index] for index in node.inputs)
    if w.value is None or any(b.value is None for b in bias) or not _tiles(op, w.value.shape):
        return None
    inputs, outputs, *kernel = w.value.shape
    kept = len(kernel) - 1 if outputs * kernel[-1] >= _LANES else 0  # axes that keep their taps
    if outputs % _LANES == 0 or (taps := prod(kernel[kept:])) == 1:
        return None
    moved = [2 + axis for axis in range(kept, len(kernel))]
    by_tap = w.value.transpose(0, *moved, 1, *range(2, 2 + kept))
    stride = (*kernel[:kept], *[1] * len(moved))
    arrays = [derived(np.copy, by_tap, "C").reshape(inputs, taps * outputs, *stride)]
    arrays += [derived(np.tile, each.value, taps) for each in bias]
    batch, sizes = x.shape[0], (*node.shape[2 : 2 + kept], *x.shape[2 + kept :])
    y = replace(
        node,
        op=replace(op, sliding=Sliding(stride)),
        inputs=(node.inputs[0], *(rewriter.constant(array, node) for array in arrays)),
        shape=(batch, taps * outputs, *sizes),
    )
    split, channel = (batch, *kernel[kept:], outputs, *sizes), 1 + len(moved)
    pairs = (axis for i in range(len(moved)) for axis in (channel + 1 + kept + i, 1 + i))
    order = (0, channel, *range(channel + 1, channel + 1 + kept), *pairs)
    y = view_of(rewriter, y, Reshape(split), split)
    y = view_of(rewriter, y, Transpose(order), [split[axis] for axis in order])
    return view_of(rewriter, y, Reshape(node.shape), node.shape)


def private_views(rewriter: Rewriter, index: int) -> list[Node]:
    """Those that lead to this node and keep every element, from the last one back."""
    views = []
    while isinstance((node := rewriter.nodes[index]).op, Transpose | Reshape):
        if not rewriter.is_private(index):
            return []
        views.append(node)
        index = node.inputs[0]
    return views


def _are_transposes(views: list[Node]) -> bool:
    return all(isinstance(view.op, Transpose) for view in views)


def _undone(rewriter: Rewriter, index: int, transposes: list[Node]) -> int:
    """Another operand of what follows the transposes, as it would look before them."""
    node, rank = rewriter.nodes[index], len(transposes[0].shape)
    axes = np.arange(rank)
    for view in transposes:
        axes = axes[np.argsort(view.op.axes)]  # type: ignore[attr-defined]
    padded: Any = (1,) * (rank - len(node.shape)) + node.shape
    if node.value is not None:
        return rewriter.constant(node.value.reshape(padded).transpose(axes), node)
    if len(node.shape) < rank:
        index = rewriter.add(viewing(node, index, Reshape(padded), padded))
    order = tuple(axes.tolist())
    return rewriter.add(viewing(node, index, Transpose(order), [padded[a] for a in order]))


def _is_pointwise(op: Convolution, w_shape: Shape) -> bool:
    return op.kind == "forward" and set(w_shape[2:]) == {1} and _tiles(op, w_shape)


def _shrinks_by_averaging(op: Op) -> bool:
    return isinstance(op, Pool) and op.averages and prod(op.window.stride) > 1


def _keeps_constants(pool: Any, sizes: Any) -> bool:
    """Whether an average counts nothing but its inputs."""
    window = pool.window
    if window.keeps_size or any(map(any, window.padding_for(window.stride))):
        return False
    fits = are_known(sizes) and all(map(ge, sizes, window.spans))
    return fits or pool.overhang != "padding"


def _tiles(op: Convolution, w_shape: Shape) -> bool:
    """Whether it has one group, and windows that abut and need no padding."""
    geometry = op.geometry(w_shape)
    abut = geometry.stride == geometry.spans == w_shape[2:] and not any(geometry.output_padding)
    return abut and geometry.groups == 1 and not any(map(any, geometry.padding_for(w_shape[2:])))


def _gains_by_waiting(rewriter: Rewriter, index: int, w_shape: Shape) -> bool:
    """Whether it is a resize that had better follow a convolution with these weights."""
    node, (outputs, inputs) = rewriter.nodes[index], w_shape[:2]
    if not isinstance(node.op, Resize) or not rewriter.is_private(index) or not inputs:
        return False
    before: Any = rewriter.nodes[node.inputs[0]].shape[2:]
    after: Any = node.shape[2:]
    if are_known(before, after):
        growth = prod(after) / prod(before)
    else:
        growth = prod(node.op.scales) if node.op.scales and are_known(node.op.scales) else 1
    saved = inputs * outputs * (1 - 1 / growth)  # products, for each pixel
    return growth > 1 and saved > _PRODUCTS_A_PASS * max(outputs, 2 * outputs - inputs)


def _applying(rewriter: Rewriter, function: Any, *operands: Node) -> Node:
    node = applying(operands[0], function, *(Use(rewriter.add_private(each)) for each in operands))
    return replace(node, kinds=(function if isinstance(function, str) else function.kind,))


def view_of(rewriter: Rewriter, node: Node, op: Op, shape: Any) -> Node:
    return viewing(node, rewriter.add_private(node), op, shape)


def viewing(node: Node, index: int, op: Op, shape: Any) -> Node:
    kinds = (type(op).__name__.lower(),)
    return replace(node, op=op, inputs=(index,), shape=tuple(shape), kinds=kinds)
