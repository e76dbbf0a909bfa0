"""A small function for each operator, by subject. Importing a module registers its own."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.graph.network import needed
from faltung.graph.sizes import are_known, derive
from faltung.onnx._converters import (  # noqa: F401
    arranging,
    attention,
    convolutions,
    evaluation,
    fused,
    logic,
    lookups,
    pointwise,
    quantized,
    recurrent,
    reductions,
    shapes,
    windows,
)
from faltung.onnx._converters.node_view import ON_ARRAYS, ON_TENSORS, Check, NodeView, require
from faltung.onnx._model import Node
from faltung.onnx._values import MOST_ENTRIES, Info, Symbolic, Tabulated, Value
from faltung.pickles import stored

OPERATORS = frozenset([*ON_TENSORS, *ON_ARRAYS])
REFUSALS = ValueError, TypeError, LookupError, ArithmeticError


def convert(
    graph: Graph, node: Node, inputs: Sequence[Any], wanted: Sequence[bool], opset: int
) -> tuple[list[Value], list[Check]]:
    """The node's results, and what each call must check. It raises `REFUSALS` if unsupported."""
    reads_data = any(isinstance(each, Tensor | Info) for each in inputs)
    varies = not reads_data and any(isinstance(each, Symbolic | Tabulated) for each in inputs)
    try:
        results, checks = _by_rule(graph, node, inputs, wanted, opset)
    except REFUSALS:
        if reads_data or not evaluation.is_evaluable(node):
            raise
        if not varies:
            return evaluation.evaluate(node, inputs, opset), []
        return _tabulated(node, inputs, wanted, opset, evaluation.infer(node, inputs, opset)), []
    if varies and any(isinstance(each, Tensor) for each in results):
        return _tabulated(node, inputs, wanted, opset, results), []
    return results, checks


def _tabulated(
    node: Node, inputs: Sequence[Any], wanted: Sequence[bool], opset: int, types: Sequence[Any]
) -> list[Value]:
    """Results that wait for the sizes. Each of the `types` has the dtype and the shape of one."""
    given = tuple(each.array if isinstance(each, Symbolic | Tabulated) else each for each in inputs)
    arrays, results = derive(_at_one_size, node, given, tuple(wanted), opset), list[Any]()
    for position, each in enumerate(types):
        if each.dtype is None:  # it is left out
            results.append(each)
            continue
        require(each.shape is not None, "the rank of its result depends on the size")
        array = derive(_result, arrays, position, each.shape)
        extents = enumerate(each.shape)
        shape = tuple(derive(np.size, array, axis) if n is None else n for axis, n in extents)
        if are_known(shape) and 0 < prod(shape) <= MOST_ENTRIES:
            entries = [derive(np.ndarray.item, array, index) for index in range(prod(shape))]
            results.append(Symbolic(np.array(entries, object).reshape(shape), each.dtype))
        else:
            results.append(Tabulated(array, each.dtype, shape))
    return results


@stored("onnx.at_one_size")
def _at_one_size(node: Node, inputs: Sequence[Any], wanted: Sequence[bool], opset: int) -> Any:
    try:
        results, _ = convert(graph := Graph(), node, inputs, wanted, opset)
    except REFUSALS as refusal:
        raise ValueError(f"{node.name!r} ({node.operator}): {refusal}") from None
    return [_evaluated(graph, each) for each in results]


@stored("onnx.result")
def _result(arrays: Sequence[Any], position: int, inferred: Any) -> Any:
    shape = arrays[position].shape
    require(Info(None, inferred).admits(shape), f"shape {shape} is not what was inferred")
    return arrays[position]


def _by_rule(
    graph: Graph, node: Node, inputs: Sequence[Value | None], wanted: Sequence[bool], opset: int
) -> tuple[list[Value], list[Check]]:
    require(node.operator in OPERATORS, "faltung lacks this operator")
    if rule := ON_ARRAYS.get(node.operator):
        try:
            with np.errstate(all="ignore"):
                view = NodeView(graph, node, inputs, wanted, opset)
                return view.finish(rule(view)), []
        except REFUSALS:
            if node.operator not in ON_TENSORS:
                raise
    is_constant = all(each is None or isinstance(each, np.ndarray) for each in inputs)
    if is_constant and node.operator in quantized.DEQUANTIZERS:  # weights must stay bytes
        is_constant = all(np.size(each) == 1 for each in inputs[:1])  # type: ignore[arg-type]
    view = NodeView(Graph() if is_constant else graph, node, inputs, wanted, opset)
    with view.graph._calling(node.operator, node.name):
        results = view.finish(ON_TENSORS[node.operator](view.graph, view))
    if not is_constant:
        return results, view.checks
    for flag, message in view.checks:
        require(_evaluated(view.graph, flag) <= 0, message)
    return [_evaluated(view.graph, each) for each in results], []


def _evaluated(graph: Graph, value: Any) -> Any:
    """Now, so that both runtimes can have it as a constant."""
    if not isinstance(value, Tensor):
        return value
    arrays = {index: node.value for index, node in enumerate(graph._nodes)}
    for index, node in needed(dict(enumerate(graph._nodes)), [value._index]).items():
        if node.inputs:  # NumPy is quicker than a plan, where it will do
            folded = None if node.half else node.op.fold(*map(arrays.get, node.inputs))  # type: ignore[arg-type]
            if folded is None:
                return graph.compile(value)()
            arrays[index] = folded.astype(node.dtype, copy=False)
    return np.asarray(arrays[value._index], value.dtype)
