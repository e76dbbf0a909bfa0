"""A small function for each operator, by subject. Importing a module registers its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.onnx._converters import (  # noqa: F401
    arranging,
    convolutions,
    pointwise,
    quantized,
    reductions,
    shapes,
    windows,
)
from faltung.onnx._converters.node_view import ON_ARRAYS, ON_TENSORS, NodeView
from faltung.onnx._model import Node
from faltung.onnx._values import Value

OPERATORS = frozenset([*ON_TENSORS, *ON_ARRAYS])
_REFUSALS = ValueError, TypeError, LookupError, ArithmeticError


def convert(
    graph: Graph, node: Node, inputs: Sequence[Value | None], wanted: Sequence[bool], opset: int
) -> list[Value] | str:
    """The node's results, or the reason why it is unsupported."""
    reason = ""
    if rule := ON_ARRAYS.get(node.operator):
        try:
            with np.errstate(all="ignore"):
                view = NodeView(graph, node, inputs, wanted, opset)
                return view.finish(rule(view))
        except _REFUSALS as refusal:
            reason = str(refusal)
    if node.operator not in ON_TENSORS:
        return reason
    is_constant = all(each is None or isinstance(each, np.ndarray) for each in inputs)
    if is_constant and node.operator in quantized.DEQUANTIZERS:  # weights must stay bytes
        is_constant = all(np.size(each) == 1 for each in inputs[:1])  # type: ignore[arg-type]
    view = NodeView(Graph() if is_constant else graph, node, inputs, wanted, opset)
    with view.graph._adding(node.operator, node.name):
        try:
            results = view.finish(ON_TENSORS[node.operator](view.graph, view))
        except _REFUSALS as refusal:
            return str(refusal)
    return [_evaluated(view.graph, each) for each in results] if is_constant else results


def _evaluated(graph: Graph, value: Any) -> Any:
    """Now, so that both runtimes can have it as a constant."""
    return graph.compile(value)() if isinstance(value, Tensor) else value
