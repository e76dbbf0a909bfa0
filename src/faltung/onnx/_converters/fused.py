"""ONNX Runtime's product with transposes. Unlike its other fusions, it needs ranks to spell out."""

from __future__ import annotations

from typing import Any

from faltung.graph.graph import Graph
from faltung.onnx._converters.node_view import NodeView, converts


@converts("com.microsoft.FusedMatMul")
def fused_matmul(graph: Graph, node: NodeView) -> Any:
    factors = []
    for side, factor in zip("AB", node.tensors(), strict=True):
        order = list(range(factor.ndim))
        if node.attribute(f"transBatch{side}"):  # its first axis has the rows
            order.insert(-1, order.pop(0))
        if node.attribute(f"trans{side}"):
            order[-2:] = reversed(order[-2:])
        factors.append(graph.transpose(factor, order))
    y, alpha = graph.matmul(*factors), node.attribute("alpha", 1.0)
    return y if alpha == 1 else y * alpha
