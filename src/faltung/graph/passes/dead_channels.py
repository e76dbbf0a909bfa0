"""Channels between two layers that training or pruning has left without effect.

A filter of zeros gives a constant, or NaN where it reads a value that is not finite. One such
channel can stand in for all of them, even beside padding. A channel that the next layer multiplies
by zeros can go too, if those that stay carry every NaN and Inf that it would.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.api.reference import reference_epilogue
from faltung.graph.node import Node, Op
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.stencils import Spatial
from faltung.graph.passes.rewriter import Rewriter
from faltung.problem.derivation import derived, noted
from faltung.problem.formula import COPY

_LANES = 16  # of the widest vector, of which a whole number stay
_KEEP_INFINITY = {"relu", "leaky_relu", "hardswish", "silu", "gelu", "gelu_tanh", "mish"}


class _Layer(NamedTuple):
    """A convolution in floats with constant weights. Without a bias, it has one of zeros."""

    node: Node
    op: Convolution
    w: Array
    bias: Array

    def activated(self, values: Array) -> Array:
        """In float64, and by a call that a recipe can repeat: it must hold no biases."""
        wide = derived(np.asarray, values, np.float64)
        return derived(reference_epilogue, wide, None, self.op.activation)


def drop_dead_channels(rewriter: Rewriter, node: Node) -> Node | None:
    """From the layer that reads them back to the one that makes them."""
    reader = _layer(rewriter, node)
    if not reader or reader.op.sliding.groups != 1 or not (path := _path_to(rewriter, reader)):
        return None
    if len({each.op.averages for each in path if isinstance(each.op, Spatial)}) > 1:
        return None  # an average gives a constant a border, whose maximum depends on its sign
    layers = [layer for each in path if (layer := _layer(rewriter, each))]
    empty, unread = _are_zero(layers[0].w), _are_zero(reader.w.swapaxes(0, 1))
    if _staying(~(empty | unread)).all():
        return None
    if not all(np.isfinite(array).all() for layer in (*layers, reader) for array in layer[2:]):
        return None
    if not (empty.any() or _carry_infinities(layers, ~unread)):
        return None
    constant = empty.copy()
    for layer in layers[:-1]:  # a depthwise layer would give any other constant a border
        constant &= layer.activated(layer.bias) == 0
    stand_in = np.flatnonzero(constant if constant.any() else empty)[:1]
    needed = ~(constant | unread)
    needed[stand_in] = True
    if (kept := _staying(needed)).all():
        return None
    w, bias = _taken(reader.w, kept, 1), layers[-1].bias
    if constant.any():
        merged = constant & ~kept
        merged[stand_in] = True
        values, (unit,) = map(layers[-1].activated, (_taken(bias, merged, 0), np.ones(1)))
        is_stand_in = np.arange(len(kept)) == stand_in
        with np.errstate(all="ignore"):
            shares = derived(np.divide, values, unit)
            terms = derived(np.multiply, np.moveaxis(_taken(reader.w, merged, 1), 1, -1), shares)
            column = derived(np.asarray, derived(np.sum, terms, -1), w.dtype)[:, None]
        place = noted(is_stand_in[kept].reshape(-1, *[1] * (w.ndim - 2)), None)
        w = derived(np.where, place, column, w)
        bias = derived(np.where, noted(is_stand_in, None), bias.dtype.type(1), bias)
    if not np.isfinite(w).all():
        return None
    x = path[0].inputs[0]
    for each in path:
        own_bias = bias if each is layers[-1].node else None
        x = rewriter.add_private(_narrowed(rewriter, each, x, kept, own_bias))
    return replace(node, inputs=(x, rewriter.constant(w, node), *node.inputs[2:]))


def _taken(array: Array, wanted: Array, axis: int) -> Array:
    return derived(np.take, array, np.flatnonzero(wanted).tolist(), axis)


def _layer(rewriter: Rewriter, node: Node) -> _Layer | None:
    op = node.op
    if not isinstance(op, Convolution) or op.kind not in ("forward", "linear") or op.bytes:
        return None
    w, *bias = arrays = [rewriter.nodes[index].value for index in node.inputs[1 : 2 + op.bias]]
    if w is None or any(array is None for array in arrays) or node.inputs[0] in node.inputs[1:]:
        return None
    return _Layer(node, op, w, bias[0] if bias else np.zeros(len(w), w.dtype))  # type: ignore[arg-type]


def _path_to(rewriter: Rewriter, reader: _Layer) -> list[Node] | None:
    """The ungrouped layer before it, and the pools, resizes and depthwise layers in between."""
    path, index = list[Node](), reader.node.inputs[0]
    while rewriter.is_private(index):
        path.insert(0, node := rewriter.nodes[index])
        if layer := _layer(rewriter, node):
            groups = layer.op.sliding.groups
            if layer.op.residual or layer.op.kind != reader.op.kind:
                return None
            if groups == 1:
                return path
            if layer.w.shape[:2] != (groups, 1):
                return None
        elif reader.op.kind == "linear" or not _is_plain_stencil(node.op):
            return None
        index = node.inputs[0]
    return None


def _is_plain_stencil(op: Op) -> bool:
    return isinstance(op, Spatial) and op.before == op.after == COPY


def _are_zero(w: Array) -> Array:
    """Along its first axis. One weight of each rules out nearly all."""
    found = np.asarray(w.T[(0,) * (w.ndim - 1)] == 0)
    found[found] = ~w[found].any(tuple(range(1, w.ndim)))
    return found


def _staying(needed: Array) -> Array:
    """Those, and as many others as fill their last vector."""
    kept = needed.copy()
    kept[np.flatnonzero(~needed)[: -needed.sum() % _LANES]] = True
    return kept


def _carry_infinities(layers: list[_Layer], channels: Array) -> bool:
    """Whether any input that is not finite leaves one of these channels so, whatever its sign."""
    (_, op, w, _), *depthwise = layers
    if depthwise or (op.activation and op.activation.kind not in _KEEP_INFINITY):
        return False
    return bool(((w[channels] >= 0).any(0) & (w[channels] <= 0).any(0)).all())


def _narrowed(rewriter: Rewriter, node: Node, x: int, kept: Array, bias: Array | None) -> Node:
    shape: Any = list(node.shape)
    layer, count = _layer(rewriter, node), int(kept.sum())
    shape[-1 if layer and layer.op.kind == "linear" else 1] = count
    if not layer:
        return replace(node, inputs=(x,), shape=(*shape,))
    sliding = layer.op.sliding
    op = replace(layer.op, bias=True, sliding=replace(sliding, groups=min(sliding.groups, count)))
    arrays = layer.w, layer.bias if bias is None else bias
    constants = (rewriter.constant(_taken(array, kept, 0), node) for array in arrays)
    return replace(node, op=op, inputs=(x, *constants), shape=(*shape,))
