"""A cheap formula before a convolution, such as a norm and a ReLU, applied as that reads."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any, cast

import numpy as np

from faltung.graph.node import Node
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.views import Broadcast, Concat
from faltung.graph.passes.formulas import rewired
from faltung.graph.passes.rewriter import Rewriter, joined
from faltung.graph.sizes import Extents, are_known
from faltung.problem.activation import Activation
from faltung.problem.derivation import derived
from faltung.problem.formula import Term, operand
from faltung.problem.nest import Shape

# Blocks overlap, so some inputs pass through the formula several times.
_CHEAP = {"add", "sub", "mul", "maximum", "minimum", "prelu", "relu", "leaky_relu", "clip"}
_CHEAP |= {"normalise"}
_MOST_TERMS = 5
_FEWEST_CHANNELS = 8
_MOST_DEPTHWISE_TAPS = 9  # each row of the kernel applies the formula anew


def fuse_prologue(rewriter: Rewriter, node: Node) -> Node | None:
    """Its other operands, which have a number for each channel, become the rows of one table."""
    op, source = node.op, node.inputs[0]
    if not isinstance(op, Convolution) or not _can_read_through(rewriter, node, op):
        return None
    producer = rewriter.nodes[source]
    if source in node.inputs[1:] or not rewriter.is_private(source):
        return None
    if not _is_cheap(producer) or not (found := _image_and_rows(rewriter, producer)):
        return None
    x, rows = found
    is_pointwise = op.kind == "forward" and set(rewriter.nodes[node.inputs[1]].shape[2:]) == {1}
    if is_pointwise and _overwrites(rewriter, source, x):
        return None  # which costs no more than gathering what a 1 x 1 would read in place
    refs = {index: operand(i) for i, index in enumerate([x, *rows])}
    fused = replace(op, prologue=rewired(producer.op.formula, producer, refs))  # type: ignore[attr-defined]
    table, rest = _table(rewriter, rows, producer), 2 + op.bias
    inputs = x, *node.inputs[1:rest], table, *node.inputs[rest:]
    return joined(fused, inputs, producer, node, name=node.name)


def _can_read_through(rewriter: Rewriter, node: Node, op: Convolution) -> bool:
    if op.kind not in ("forward", "wgrad") or op.bytes or op.input_activation:
        return False
    channels = rewriter.nodes[node.inputs[0]].shape[1]
    w = node if op.kind == "wgrad" else rewriter.nodes[node.inputs[1]]
    if not are_known(w.shape, channels):
        return False
    outputs, inputs, *kernel = cast(Shape, w.shape)
    # With constant weights, a depthwise layer gains more as part of a chain.
    is_depthwise = (outputs, inputs) == (channels, 1) and w.value is None
    return inputs == channels or (is_depthwise and prod(kernel) <= _MOST_DEPTHWISE_TAPS)


def _is_cheap(node: Node) -> bool:
    def kind(term: Term) -> object:
        return term.function.kind if isinstance(term.function, Activation) else term.function

    op = node.op
    is_short = isinstance(op, Map) and len(op.formula) <= _MOST_TERMS and are_known(op)
    return is_short and _CHEAP.issuperset(map(kind, op.formula))  # type: ignore[attr-defined]


def _image_and_rows(rewriter: Rewriter, node: Node) -> tuple[int, list[int]] | None:
    """If one operand has the node's shape, and the others are the same for all pixels."""
    channels, sources = node.shape[1], {i: rewriter.nodes[i] for i in node.inputs}
    rows = [i for i, each in sources.items() if set(_padded(each, node)[2:]) == {1}]
    images = [i for i in sources if i not in rows]
    if not rows or len(images) != 1 or sources[images[0]].shape != node.shape:
        return None
    if not isinstance(channels, int) or channels < _FEWEST_CHANNELS:
        return None
    return (images[0], rows) if all(s.dtype == node.dtype for s in sources.values()) else None


def _overwrites(rewriter: Rewriter, reader: int, x: int) -> bool:
    return rewriter.readers[x][-1] == reader and not isinstance(rewriter.nodes[x].op, Concat)


def _table(rewriter: Rewriter, rows: list[int], like: Node) -> int:
    """Of shape (N or 1, rows * C, 1, ...)."""
    nodes = [rewriter.nodes[row] for row in rows]
    batch = like.shape[0] if any(_padded(each, like)[0] != 1 for each in nodes) else 1
    shape: Any = batch, like.shape[1], *[1] * (len(like.shape) - 2)
    if are_known(batch) and all(each.value is not None for each in nodes):
        values = [np.broadcast_to(each.value, shape) for each in nodes]  # type: ignore[arg-type]
        return rewriter.constant(derived(np.concatenate, values, 1), like)
    part = replace(like, op=Broadcast(shape), shape=shape, kinds=("expand",), half=None)
    parts = [
        row if each.shape == shape else rewriter.add(replace(part, inputs=(row,)))
        for row, each in zip(rows, nodes, strict=True)
    ]
    if len(parts) == 1:
        return parts[0]
    whole = batch, len(parts) * shape[1], *shape[2:]
    return rewriter.add(
        replace(part, op=Concat(1), inputs=(*parts,), shape=whole, kinds=("concat",))
    )


def _padded(operand: Node, result: Node) -> Extents:
    return (1,) * (len(result.shape) - len(operand.shape)) + operand.shape
