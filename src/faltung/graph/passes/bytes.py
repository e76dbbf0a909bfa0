"""Tensors stay in bytes: `quantize` moves up, `dequantize` moves down, and pairs of them cancel."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from faltung.graph.node import Node
from faltung.graph.ops.padding import Pad
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.quantized import Levels
from faltung.graph.ops.stencils import Spatial
from faltung.graph.ops.views import Slice, Transpose
from faltung.graph.passes.constants import fold_constant
from faltung.graph.passes.rewriter import Rewriter, Use, applied, joined
from faltung.problem.activation import Activation
from faltung.problem.dtypes import BYTE_RANGES, BYTES
from faltung.problem.formula import COPY, operand

_FURTHEST_MOVE = 32  # nodes; it is made by recursion


def levels_of(rewriter: Rewriter, node: Node, function: str) -> Levels | None:
    """Of a node that does just this to bytes, with one scale and zero point that are known."""
    own, arguments = applied(node)
    if own != function or [type(a) is Use for a in arguments[:3]] != [True, False, False]:
        return None
    dtype = (node if function == "quantize" else rewriter.nodes[arguments[0]]).dtype.name
    return Levels(arguments[1], int(arguments[2]), dtype) if dtype in BYTES else None


def dequantize_after_view(rewriter: Rewriter, node: Node) -> Node | None:
    """A transpose, as of a matrix of weights, takes the scales of an axis along."""
    source = rewriter.nodes[node.inputs[0]]
    if not node.op.is_view or applied(source)[0] != "dequantize":
        return None
    operands = [rewriter.nodes[index] for index in source.inputs]
    have_all_axes = all(len(each.shape) == len(source.shape) for each in operands)
    if len(operands) > 1 and not (isinstance(node.op, Transpose) and have_all_axes):
        return None
    views = []
    for index, each in zip(source.inputs, operands, strict=True):
        shape: Any = tuple(node.op.infer(each.shape)) if len(operands) > 1 else node.shape
        view = replace(node, inputs=(index,), shape=shape, dtype=each.dtype)
        views.append(rewriter.add(fold_constant(rewriter, view) or view))
    return replace(source, inputs=tuple(views), shape=node.shape)


def quantize_early(rewriter: Rewriter, node: Node, moves: int = 0) -> Node | None:
    """Quantising keeps the order of numbers, so it may come before what only selects among them."""
    levels = levels_of(rewriter, node, "quantize")
    if levels is None or moves == _FURTHEST_MOVE:
        return None

    def quantized(index: int) -> Node:
        earlier = replace(node, inputs=(index,), shape=rewriter.nodes[index].shape)
        return quantize_early(rewriter, earlier, moves + 1) or earlier

    source = rewriter.nodes[node.inputs[0]]
    op, (function, _) = source.op, applied(source)
    if levels_of(rewriter, source, "dequantize") == levels:
        return replace(node, op=Map(COPY), inputs=source.inputs)
    is_private = rewriter.is_private(node.inputs[0])
    if _saturation_implies(levels, function):
        return quantized(source.inputs[0]) if is_private else replace(node, inputs=source.inputs)
    is_wasteful = isinstance(op, Slice | Reduce)  # most of what it reads is dropped
    if not op.selects or is_wasteful or not is_private:
        return None
    if isinstance(op, Pad):
        op = replace(op, fill=float(levels.nearest(op.fill)))
    parts = {index: rewriter.add(quantized(index)) for index in dict.fromkeys(source.inputs)}
    inputs = tuple(_original(rewriter, parts[index]) for index in source.inputs)
    return replace(source, op=op, inputs=inputs, dtype=node.dtype)


def skip_copies(rewriter: Rewriter, node: Node) -> Node | None:
    return replace(node, inputs=tuple(_original(rewriter, index) for index in node.inputs))


def prefer_unsigned(rewriter: Rewriter, node: Node) -> Node | None:
    """int8 that only the graph sees moves up by 128. Dot products read uint8 in place."""
    if node.dtype != np.int8 or not levels_of(rewriter, node, "quantize"):
        return None
    nodes, moved = rewriter.nodes, dict[int, Node]()
    waiting: list[int | None] = [rewriter.current]
    while waiting:
        if (index := waiting.pop()) in moved:
            continue
        if index is None or not (unsigned := _unsigned(rewriter, nodes[index])):
            return None
        moved[index] = unsigned
        waiting += rewriter.readers[index] if nodes[index].dtype == np.int8 else ()
        waiting += nodes[index].inputs if nodes[index].op.selects else ()
    nodes.update(moved)
    return moved[rewriter.current]


def fuse_dequantize(rewriter: Rewriter, node: Node) -> Node | None:
    """Into the pool or resize after it."""
    source = rewriter.nodes[node.inputs[0]]
    if not isinstance(node.op, Spatial) or not levels_of(rewriter, source, "dequantize"):
        return None
    assert isinstance(source.op, Map)
    fused = replace(node.op, before=source.op.formula)
    return joined(fused, source.inputs, source, node, name=node.name)


def fuse_quantize(rewriter: Rewriter, node: Node) -> Node | None:
    """Into the pool, resize or reduction before it."""
    source, levels = rewriter.nodes[node.inputs[0]], levels_of(rewriter, node, "quantize")
    op = source.op
    if not (levels and isinstance(op, Spatial | Reduce) and rewriter.is_private(node.inputs[0])):
        return None
    fused = replace(op, after=(levels.quantizing(operand(0)),))
    return joined(fused, source.inputs, source, node)


def _saturation_implies(levels: Levels, function: object) -> bool:
    if not (isinstance(function, Activation) and function.kind in ("relu", "clip")):
        return False
    return tuple(map(levels.nearest, function.parameters or (0, inf))) == BYTE_RANGES[levels.dtype]


def _original(rewriter: Rewriter, index: int) -> int:
    node = rewriter.nodes[index]
    return node.inputs[0] if node.op == Map(COPY) else index


def _unsigned(rewriter: Rewriter, node: Node) -> Node | None:
    """The same node for bytes that are 128 higher, if it can be told."""
    op, dtype = node.op, np.dtype(np.uint8)
    if levels := levels_of(rewriter, node, "quantize"):
        term = Levels(levels.scale, levels.zero + 128, dtype.name).quantizing(operand(0))
        return replace(node, op=Map((term,)), dtype=dtype)
    if levels := levels_of(rewriter, node, "dequantize"):
        term = levels._replace(zero=levels.zero + 128).dequantizing(operand(0))
        return replace(node, op=Map((term,)))
    if isinstance(op, Pad):
        op = replace(op, fill=op.fill + 128)
    return replace(node, op=op, dtype=dtype) if op.selects else None
