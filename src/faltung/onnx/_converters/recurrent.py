"""One step of a recurrent layer, as streaming models have it between their convolutions."""

from __future__ import annotations

from typing import Any

from faltung.graph.graph import Graph
from faltung.onnx._converters.node_view import NodeView, converts, require


@converts("LSTM")
def lstm(graph: Graph, node: NodeView) -> Any:
    x, w, r = (node.tensor(position) for position in range(3))
    bias, h, c = (node.optional(position) for position in (3, 5, 6))
    require(not node.attribute("layout") and x.shape[0] == 1, "it may take more than one step")
    require(node.attribute("direction", "forward") == "forward", "it runs backwards")
    require(not node.has(4) and not node.has(7), "it has lengths or peepholes")
    require(not node.attribute("input_forget"), "it couples its gates")
    size = node.attribute("hidden_size", r.shape[2])
    require(w.shape[:2] == r.shape[:2] == (1, 4 * size), "its weights do not fit hidden_size")
    biases = None if bias is None else graph.sum(graph.reshape(bias, (2, 4 * size)), 0)
    gates = graph.linear(x, graph.reshape(w, w.shape[1:]), biases)
    gates = gates if h is None else gates + graph.linear(h, graph.reshape(r, r.shape[1:]))
    enter, leave, forget, new = graph.split(gates, 4, 2)
    cell = graph.activation(enter, "sigmoid") * graph.activation(new, "tanh")
    cell = cell if c is None else graph.activation(forget, "sigmoid") * c + cell
    hidden = graph.activation(leave, "sigmoid") * graph.activation(cell, "tanh")
    return [graph.reshape(hidden, (1, *hidden.shape)), hidden, cell]
