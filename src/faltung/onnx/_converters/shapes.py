"""Arithmetic on shapes and constants. It runs at import, or once for each size of call."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.graph import Graph
from faltung.graph.sizes import are_known, derive
from faltung.onnx._converters.logic import cast_target
from faltung.onnx._converters.node_view import ON_ARRAYS, NodeView, converts, require
from faltung.onnx._tensors import to_array
from faltung.onnx._values import MOST_ENTRIES, Info, Symbolic, Tabulated, settled
from faltung.ort.element_types import is_plain
from faltung.pickles import stored

_INT64 = np.dtype(np.int64)


@stored("onnx.divide")
def _divide(a: Array, b: Array) -> Any:
    """Integers are rounded towards zero."""
    if a.dtype.kind == "f":
        return a / b
    require(b.all(), "it divides an integer by zero")
    return (a - np.fmod(a, b)) // b


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Max": lambda *terms: reduce(np.maximum, terms),
    "Min": lambda *terms: reduce(np.minimum, terms),
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
}


def _elementwise(function: Callable[..., Any], node: NodeView, count: int | None = None) -> Any:
    positions = range(len(node.inputs))[:count]
    arrays, dtypes = [node.array(i) for i in positions], [node.value(i).dtype for i in positions]
    if not any(isinstance(node.value(i), Symbolic) for i in positions):
        return np.asarray(function(*arrays))

    def on_numbers(*numbers: Any) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(function(*map(np.array, numbers, dtypes)))

    columns = np.broadcast(*(array.astype(object) for array in arrays))
    require(columns.size <= MOST_ENTRIES, "it is too large for arithmetic on shapes")
    entries = [derive(lambda *n: on_numbers(*n).item(), *column) for column in columns]
    dtype = on_numbers(*[1] * len(arrays)).dtype
    return settled(np.array(entries, object).reshape(columns.shape), dtype)


ON_ARRAYS.update({name: partial(_elementwise, function) for name, function in _FUNCTIONS.items()})


@converts("Mod", ON_ARRAYS)
def modulo(node: NodeView) -> Any:
    return _elementwise(np.fmod if node.attribute("fmod") else np.mod, node)


@converts("Cast", ON_ARRAYS)
@converts("CastLike", ON_ARRAYS)
def cast(node: NodeView) -> Any:
    dtype, entries = cast_target(node), node.array(0)
    require(is_plain(dtype), f"it casts to {dtype}")
    if node.value(0).dtype == dtype:
        return settled(entries, dtype)
    return _elementwise(lambda x: x.astype(dtype), node, count=1)


def _extents(node: NodeView) -> Any:
    value = node.value(0)
    require(not isinstance(value, Info) or value.is_fixed, "its input is not in faltung")
    return value.shape


@converts("Shape", ON_ARRAYS)
def shape(node: NodeView) -> Any:
    extents = _extents(node)[node.attribute("start") : node.attribute("end")]
    return settled(np.array(extents, object), _INT64)


@converts("Size", ON_ARRAYS)
def size(node: NodeView) -> Any:
    return settled(np.array(prod(_extents(node)), object), _INT64)


@converts("ReduceProd", ON_ARRAYS)
def product(node: NodeView) -> Any:
    entries, dtype = node.array(0), node.value(0).dtype
    require(entries.ndim == 1 and node.axes(1, 1) in (None, [0]), "its input is not a shape")
    total = np.array(prod(entries.tolist()), object)
    require(not node.attribute("noop_with_empty_axes"), "noop_with_empty_axes is not supported")
    return settled(total.reshape([1] * node.attribute("keepdims", 1)), dtype)


@converts("Range", ON_ARRAYS)
def range_(node: NodeView) -> Any:
    (start,), (limit,), (delta,) = map(node.sizes, range(3))
    dtype = node.value(0).dtype
    require(dtype.itemsize >= 4 or dtype.kind != "f", f"it counts in {dtype}")
    array = derive(_counted, start, limit, delta, dtype)
    return array if are_known(array) else Tabulated(array, dtype, (derive(len, array),))


@stored("onnx.counted")
def _counted(start: float, limit: float, delta: float, dtype: np.dtype[Any]) -> Array:
    return (start + np.arange(max(-((start - limit) // delta), 0)) * delta).astype(dtype)


def _filling(node: NodeView) -> Array:
    tensor = node.attribute("value")
    value: Array = np.zeros((), np.float32) if tensor is None else to_array(tensor, None)
    return value.reshape(())


@converts("ConstantOfShape", ON_ARRAYS)
def filled_array(node: NodeView) -> Any:
    sizes = node.sizes(0)
    require(are_known(*sizes), "the shape varies")
    return np.broadcast_to(_filling(node), sizes)


@converts("ConstantOfShape")
def filled_tensor(graph: Graph, node: NodeView) -> Any:
    return graph.expand(_filling(node), node.sizes(0))
