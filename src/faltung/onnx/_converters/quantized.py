"""Quantised operators. Most are a float operator between `dequantize` and `quantize`, which the
graph turns back into arithmetic on bytes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
from faltung.graph.ops.convolution import Convolution
from faltung.onnx._converters.convolutions import forward_geometry
from faltung.onnx._converters.node_view import ON_TENSORS, NodeView, converts, require
from faltung.onnx._values import BYTES
from faltung.ort.element_types import numpy_dtype
from faltung.problem.dtypes import FLOAT32, INT32

_LEVELS = *BYTES, INT32
DEQUANTIZERS = "DequantizeLinear", "com.microsoft.DequantizeLinear"


def _scale_and_zero(node: NodeView, first: int, dtypes: Sequence[Any] = _LEVELS) -> tuple[Any, Any]:
    """Constants stay arrays, whose values the graph checks."""

    def read(position: int, allowed: Sequence[Any]) -> Any:
        value = node.value(position)
        if isinstance(value, np.ndarray) and value.dtype in allowed:
            return value
        return node.tensor(position, allowed)

    return read(first, [FLOAT32]), read(first + 1, dtypes) if node.has(first + 1) else 0


def _dequantized(graph: Graph, node: NodeView, first: int, axis: int = 1) -> Any:
    """From three inputs: integers, their scale and their zero point."""
    x = node.tensor(first, _LEVELS)
    return graph.dequantize(x, *_scale_and_zero(node, first + 1, [x.dtype]), axis=axis)


def _axis(node: NodeView) -> int:
    require(not node.attribute("block_size"), "block_size is not supported")
    return int(node.attribute("axis", 1))


def _stated_dtype(node: NodeView, attribute: str) -> np.dtype[Any] | None:
    code = node.attribute(attribute)
    return numpy_dtype(code) if code else None


@converts("QuantizeLinear")
@converts("com.microsoft.QuantizeLinear")
def quantize(graph: Graph, node: NodeView) -> Any:
    node.attribute("saturate")  # of 8-bit floats
    precision, dtype = _stated_dtype(node, "precision"), _stated_dtype(node, "output_dtype")
    require(precision is None or precision == FLOAT32, f"it divides in {precision}")
    x, numbers = node.tensor(0, [FLOAT32]), _scale_and_zero(node, 1, BYTES)
    return graph.quantize(x, *numbers, dtype, axis=_axis(node))


@converts("DequantizeLinear")
@converts("com.microsoft.DequantizeLinear")
def dequantize(graph: Graph, node: NodeView) -> Any:
    dtype = _stated_dtype(node, "output_dtype")
    require(dtype is None or dtype == FLOAT32, f"its result is {dtype}")
    return _dequantized(graph, node, 0, _axis(node))


@converts("DynamicQuantizeLinear")
def quantize_dynamically(graph: Graph, node: NodeView) -> Any:
    """The range takes in 0, and passes over a NaN, as in ONNX Runtime."""
    x = node.tensor(0, [FLOAT32])
    low = graph.minimum(graph.min(graph._where(graph._test("less", x, 0), x, 0)), 0)
    high = graph.maximum(graph.max(graph._where(graph._test("less", 0, x), x, 0)), 0)
    scale = graph._where(graph._test("equal", low, high), 1, (high - low) / 255)
    zero = graph.quantize(-low, scale)
    return [graph.quantize(x, scale, zero), scale, zero]


def _has_fixed_weights(node: NodeView) -> bool:
    """Whether integer kernels will do. They take one zero point for x, even a computed one."""
    is_single = not node.has(2) or all(n == 1 for n in node.value(2).shape)
    return is_single and (not node.has(3) or isinstance(node.value(3), np.ndarray))


def _zero_points(node: NodeView) -> tuple[Any, Any]:
    is_computed = node.has(2) and not isinstance(node.value(2), np.ndarray)
    return node.tensor(2, BYTES) if is_computed else node.numbers(2) or 0, node.numbers(3) or 0


def _centred(graph: Graph, node: NodeView, position: int, later_axes: int) -> Any:
    """In float64, whose sums are exact too. A vector of zero points has so many axes after it."""
    x = graph._cast(node.tensor(position, BYTES), np.float64)
    if not node.has(position + 2):
        return x
    zero = graph._cast(node.tensor(position + 2, BYTES), np.float64)
    return x - (graph.reshape(zero, (*zero.shape, *[1] * later_axes)) if zero.ndim == 1 else zero)


def _wrapped(graph: Graph, sums: Any) -> Any:
    return graph._cast(graph._cast(sums, np.int64), INT32)


@converts("ConvInteger")
def conv_integer(graph: Graph, node: NodeView) -> Any:
    x, w = node.tensor(0, BYTES), node.tensor(1, BYTES)
    geometry = forward_geometry(node, x, w)
    if _has_fixed_weights(node):
        return graph.conv_integer(x, w, *_zero_points(node), **geometry)
    require(not node.has(2) or prod(node.value(2).shape) == 1, "x has several zero points")
    x, w = _centred(graph, node, 0, 0), _centred(graph, node, 1, w.ndim - 1)
    return _wrapped(graph, graph.conv(x, w, **geometry))


@converts("MatMulInteger")
def matmul_integer(graph: Graph, node: NodeView) -> Any:
    a, b = node.tensor(0, BYTES), node.value(1)
    if isinstance(b, np.ndarray) and b.ndim == 2 and _has_fixed_weights(node):
        return graph._on_bytes(Convolution("linear"), a, graph._borrow(b.T), *_zero_points(node))
    factors = _centred(graph, node, 0, min(a.ndim - 1, 1)), _centred(graph, node, 1, 0)
    return _wrapped(graph, graph.matmul(*factors))


def _through(
    operator: str, graph: Graph, node: NodeView, operands: Sequence[Any], result: int | None
) -> Any:
    """A float operator with the node's attributes. `result` is the position of its scale."""
    require(not node.attribute("channels_last"), "channels_last is not supported")
    inputs, node.inputs = node.inputs, operands
    y = ON_TENSORS[operator](graph, node)
    node.inputs = inputs
    if result is None:
        return y
    dtype = node.value(result + 1 if node.has(result + 1) else 0).dtype
    return graph.quantize(y, *_scale_and_zero(node, result, BYTES), dtype, axis=-2)


def _bias(graph: Graph, node: NodeView, position: int, alpha: float = 1.0) -> Any:
    """It is in units of the product of the two factors' scales."""
    if not node.has(position):
        return None
    (x_scale, _), (w_scale, _) = _scale_and_zero(node, 1), _scale_and_zero(node, 4)
    return graph.dequantize(node.tensor(position, [INT32]), x_scale * w_scale * alpha, axis=-1)


@converts("QLinearConv")
@converts("com.microsoft.QLinearConv")
def conv(graph: Graph, node: NodeView) -> Any:
    x, w = _dequantized(graph, node, 0), _dequantized(graph, node, 3, axis=0)
    return _through("Conv", graph, node, [x, w, _bias(graph, node, 8)], 6)


@converts("QLinearMatMul")
def matmul(graph: Graph, node: NodeView) -> Any:
    """The first factor and the result may have a scale for each row, the second for each column."""
    a, b = _dequantized(graph, node, 0, axis=-2), _dequantized(graph, node, 3, axis=-1)
    return _through("MatMul", graph, node, [a, b], 6)


@converts("com.microsoft.QGemm")
def gemm(graph: Graph, node: NodeView) -> Any:
    columns, alpha = 0 if node.peek("transB") else 1, node.peek("alpha", 1.0)
    a, b = _dequantized(graph, node, 0), _dequantized(graph, node, 3, columns)
    operands = [a, b, _bias(graph, node, 6, alpha)]
    return _through("Gemm", graph, node, operands, 7 if node.has(7) else None)


@converts("com.microsoft.QLinearConcat")
def concat(graph: Graph, node: NodeView) -> Any:
    parts = [_dequantized(graph, node, first) for first in range(2, len(node.inputs), 3)]
    return _through("Concat", graph, node, parts, 0)


@converts("com.microsoft.QLinearSoftmax")
def softmax(graph: Graph, node: NodeView) -> Any:
    node.opset = node.attribute("opset", node.opset)
    return _operator_on(1, "Softmax", graph, node)


def _operator_on(count: int, operator: str, graph: Graph, node: NodeView) -> Any:
    operands = [_dequantized(graph, node, 3 * position) for position in range(count)]
    return _through(operator, graph, node, operands, 3 * count)


for _name in ("LeakyRelu", "Sigmoid", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    ON_TENSORS[f"com.microsoft.QLinear{_name}"] = partial(_operator_on, 1, _name)
for _name in ("Add", "Mul"):
    ON_TENSORS[f"com.microsoft.QLinear{_name}"] = partial(_operator_on, 2, _name)
