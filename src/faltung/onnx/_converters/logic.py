"""Comparisons, booleans, casts, and the arithmetic that integers share with floats."""

from __future__ import annotations

from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
from faltung.onnx._converters.node_view import ON_TENSORS, NodeView, converts, require
from faltung.onnx._values import BOOL, DTYPES, INTEGERS, NUMBERS, STORED
from faltung.ort.element_types import numpy_dtype


def _arithmetic(function: str, graph: Graph, node: NodeView) -> Any:
    return reduce(partial(graph._arithmetic, function), node.tensors(NUMBERS))


def _of_one(function: str, graph: Graph, node: NodeView) -> Any:
    return graph._arithmetic(function, node.tensor(0, NUMBERS))


def _test(function: str, dtypes: Any, order: int, graph: Graph, node: NodeView) -> Any:
    return graph._test(function, *node.tensors(dtypes)[::order])


ON_TENSORS.update(
    Add=partial(_arithmetic, "add"),
    Sub=partial(_arithmetic, "sub"),
    Mul=partial(_arithmetic, "mul"),
    Max=partial(_arithmetic, "maximum"),
    Min=partial(_arithmetic, "minimum"),
    Neg=partial(_of_one, "neg"),
    Abs=partial(_of_one, "abs"),
    Equal=partial(_test, "equal", DTYPES, 1),
    Less=partial(_test, "less", NUMBERS, 1),
    Greater=partial(_test, "less", NUMBERS, -1),
    LessOrEqual=partial(_test, "less_equal", NUMBERS, 1),
    GreaterOrEqual=partial(_test, "less_equal", NUMBERS, -1),
    **{name: partial(_test, name.lower(), [BOOL], 1) for name in ("And", "Or", "Xor", "Not")},
)


def _divided(function: str, graph: Graph, node: NodeView, dtypes: Any) -> Any:
    a, b = node.tensors(dtypes)
    divisor = node.value(1)
    if b.dtype in INTEGERS and not (isinstance(divisor, np.ndarray) and divisor.all()):
        node.forbid(graph._test("equal", b, 0), "it divides an integer by zero")
    return graph._arithmetic(function, a, b)


@converts("Div")
def divide(graph: Graph, node: NodeView) -> Any:
    return _divided("div", graph, node, NUMBERS)


@converts("Mod")
def modulo(graph: Graph, node: NodeView) -> Any:
    return _divided("fmod" if node.attribute("fmod") else "mod", graph, node, INTEGERS)


@converts("Where")
def where(graph: Graph, node: NodeView) -> Any:
    return graph._where(node.tensor(0, [BOOL]), node.tensor(1, DTYPES), node.tensor(2, DTYPES))


@converts("Sign")
def sign(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0, NUMBERS)
    y = graph._where(graph._test("less", 0, x), 1, x)
    return y if x.dtype.kind == "u" else graph._where(graph._test("less", x, 0), -1, y)


@converts("IsNaN")
def is_nan(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0)
    return graph._test("not", graph._test("equal", x, x))


@converts("IsInf")
def is_inf(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0)
    ends = {"detect_positive": inf, "detect_negative": -inf}
    wanted = [end if node.attribute(name, 1) else np.nan for name, end in ends.items()]
    return graph._test("or", *(graph._test("equal", x, end) for end in wanted))


def cast_target(node: NodeView) -> np.dtype[Any]:
    """Of Cast or CastLike. Their other attributes concern 8-bit floats."""
    node.attribute("saturate"), node.attribute("round_mode")
    dtype: np.dtype[Any] = node.value(1).dtype if node.has(1) else numpy_dtype(node.attribute("to"))
    require(dtype is not None, "the type to cast to is unknown")
    return dtype


@converts("Cast")
@converts("CastLike")
def cast(graph: Graph, node: NodeView) -> Any:
    x, dtype = node.tensor(0, STORED), cast_target(node)
    require(dtype in STORED, f"it casts to {dtype}")
    return graph._cast(x, dtype)
