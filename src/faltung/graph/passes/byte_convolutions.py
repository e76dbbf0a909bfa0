"""Convolutions of dequantised bytes, computed on the bytes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.node import Node
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.quantized import ByteOperands
from faltung.graph.ops.views import Reshape
from faltung.graph.passes.bytes import levels_of
from faltung.graph.passes.convolutions import fuse_epilogue
from faltung.graph.passes.rewriter import Rewriter, Use, applied, joined
from faltung.problem.dtypes import BYTES
from faltung.problem.formula import Typed

_BIAS_ROUNDING = 2.0**-22  # relative: what an integer suffers as it is scaled in float32


def convolve_bytes(rewriter: Rewriter, node: Node) -> Node | None:
    """Its result is float32 for now. A bias that is no multiple of the scales is its residual."""
    op, nodes = node.op, rewriter.nodes
    if not isinstance(op, Convolution) or op.is_gradient:
        return None
    x, w, *rest = (nodes[index] for index in node.inputs)
    levels, (function, arguments) = levels_of(rewriter, x, "dequantize"), applied(w)
    if not levels or function != "dequantize" or type(arguments[0]) is not Use:
        return None
    scale, zero = (_by_output(rewriter, each, op, w) for each in arguments[1:])
    if scale is None or zero is None or nodes[arguments[0]].dtype.name not in BYTES:
        return None
    op = replace(op, bytes=ByteOperands(levels, scale, zero.astype(np.int32)))
    inputs = [x.inputs[0], int(arguments[0])]
    if rest and (bias := _in_units(rest[0].value, levels.scale, scale)) is not None:
        inputs.append(rewriter.constant(bias, node))
    elif rest:
        shape = rest[0].shape + (1,) * (len(w.shape) - 2)
        column = replace(node, op=Reshape(shape), inputs=node.inputs[2:], shape=shape)
        op = replace(op, bias=False, residual=True)
        inputs.append(rewriter.add(column))
    return _if_possible(rewriter, replace(node, op=op, inputs=tuple(inputs)))


def fuse_byte_epilogue(rewriter: Rewriter, node: Node) -> Node | None:
    """As `fuse_epilogue`, through a rounding of the convolution's result, and into `quantize`."""
    if not applied(node)[0]:
        return None
    for index in sorted(set(node.inputs), reverse=True):
        dequantized = rewriter.nodes[index]
        if rewriter.is_private(index) and (rounding := _rounding_its_sum(rewriter, dequantized)):
            rewriter.nodes[index] = rounding  # which has the same values
            fused = _extended(rewriter, node)
            rewriter.nodes[index] = dequantized
            if fused and index not in fused.inputs:
                return fused
    return _extended(rewriter, node)


def fuse_integer_bias(rewriter: Rewriter, node: Node) -> Node | None:
    """An int32 for each channel, computed or not, joins the bias of a convolution's exact sums."""
    function, arguments = applied(node)
    if function != Typed("add", "int32", "int32"):
        return None
    for index, other in (arguments, arguments[::-1]):
        conv, shape = rewriter.nodes[index], rewriter.nodes[other].shape
        op = conv.op
        if not (isinstance(op, Convolution) and rewriter.is_private(index)):
            continue
        channels = rewriter.nodes[conv.inputs[1]].shape[:1]
        column = channels + (1,) * (0 if op.kind == "linear" else len(conv.shape) - 2)
        if shape not in ((1,) * n + column for n in range(len(conv.shape) - len(column) + 1)):
            continue
        bias = rewriter.add(replace(node, op=Reshape(channels), inputs=(other,), shape=channels))
        if op.bias:
            bias = rewriter.add(replace(node, inputs=(conv.inputs[2], bias), shape=channels))
        return joined(replace(op, bias=True), (*conv.inputs[:2], bias), conv, node)
    return None


def _extended(rewriter: Rewriter, node: Node) -> Node | None:
    fused = _requantizing(rewriter, node) or fuse_epilogue(rewriter, node)
    if not (fused and isinstance(fused.op, Convolution) and fused.op.bytes):
        return fused
    last = rewriter.nodes[fused.inputs[-1]]
    if fused.op.residual and (levels := levels_of(rewriter, last, "dequantize")):
        op = replace(fused.op, bytes=replace(fused.op.bytes, residual=levels))
        fused = replace(fused, op=op, inputs=(*fused.inputs[:-1], *last.inputs))
    return _if_possible(rewriter, fused)


def _requantizing(rewriter: Rewriter, node: Node) -> Node | None:
    levels, conv = levels_of(rewriter, node, "quantize"), rewriter.nodes[node.inputs[0]]
    op = conv.op
    if levels and isinstance(op, Convolution) and op.bytes and rewriter.is_private(node.inputs[0]):
        return joined(replace(op, bytes=replace(op.bytes, y=levels)), conv.inputs, conv, node)
    return None


def _rounding_its_sum(rewriter: Rewriter, node: Node) -> Node | None:
    """For the `dequantize` of a bare convolution's bytes: one node in the place of both."""
    levels = levels_of(rewriter, node, "dequantize")
    if not (levels and rewriter.is_private(node.inputs[0])):
        return None
    conv = rewriter.nodes[node.inputs[0]]
    op = conv.op
    if not (isinstance(op, Convolution) and op.bytes and op.bytes.y == levels):
        return None
    if op.residual or op.activation or op.bytes.sum:
        return None
    return replace(
        conv, op=replace(op, bytes=replace(op.bytes, sum=levels, y=None)), dtype=node.dtype
    )


def _if_possible(rewriter: Rewriter, node: Node) -> Node | None:
    """Not if its sums could overflow, or the ratios of its scales."""
    assert isinstance(node.op, Convolution)
    w = rewriter.nodes[node.inputs[1]]
    try:
        node.op.check_bytes(w.shape, w.dtype.name)
    except ValueError:
        return None
    return node


def _by_output(rewriter: Rewriter, argument: Any, op: Convolution, w: Node) -> Array | None:
    """The weights' scale or zero point, if it is known and differs only between output channels."""
    values: Any = rewriter.nodes[argument].value if type(argument) is Use else np.float32(argument)
    if values is None or values.size == 1:
        return None if values is None else values.reshape(1)
    if values.size != values.shape[0] * values.shape[1]:
        return None
    values = values.reshape(values.shape[:2])
    if op.kind != "transposed":
        return values[:, 0] if values.shape[1] == 1 else None
    # w is (C, K/groups, *kernel).
    shape: Any = w.shape
    by_group = np.broadcast_to(values, shape[:2]).reshape(op.sliding.groups, -1, shape[1])
    return by_group[:, 0].reshape(-1) if (by_group == by_group[:, :1]).all() else None


def _in_units(bias: Array | None, x_scale: float, w_scale: Array) -> Array | None:
    """The int32 that a bias was dequantised from, if there is one."""
    if bias is None:
        return None
    ends = np.iinfo(np.int32)
    with np.errstate(all="ignore"):
        units = bias.astype(np.float64) / (np.float32(x_scale) * w_scale)
        whole = np.rint(units).clip(ends.min, ends.max)
        is_whole = abs(units - whole) <= _BIAS_ROUNDING * abs(whole)
    return whole.astype(np.int32) if is_whole.all() else None
