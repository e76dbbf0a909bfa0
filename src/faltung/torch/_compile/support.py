"""Which operations a region could hold, and why not the others."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from faltung.graph.training.backward import has_gradient
from faltung.graph.training.forward import Differentiable
from faltung.torch._compile.building import convert, declare
from faltung.torch._compile.converters import CONVERTERS
from faltung.torch._compile.examples import (
    can_cross,
    example,
    form_of,
    objection_to,
    records_gradient,
    storages_of,
    tensors_of,
)
from faltung.torch._compile.recorded import (
    is_counter,
    private_statistics,
    running_statistics,
    trains,
)
from faltung.torch._compile.writes import hide_writes, is_write, reshaped_storages
from faltung.torch._private import log_api_usage

_NO_GRADIENT = "faltung has no gradient for it"


def operations_of(graph: fx.Graph) -> list[Node]:
    """But for counters, which `tidy` has moved to the start."""
    return [node for node in graph.nodes if node.op.startswith("call_") and not is_counter(node)]


def is_item(node: Node) -> bool:
    """Whether it picks an entry of a shape, or one of several results."""
    if node.target is not operator.getitem or not isinstance(node.args[0], Node):
        return False
    return isinstance(node.args[1], int) and isinstance(example(node.args[0]), tuple | list)


def tidy(graph: fx.Graph) -> None:
    """Move what computes nothing out of the way of regions, or next to what it belongs to."""
    first = next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr"))
    for node in list(graph.nodes):
        if node.op in ("placeholder", "get_attr") and node > first:
            first.prepend(node)
    for node in list(graph.nodes):
        if is_counter(node) and node > first:
            first.prepend(node)
    for node in list(graph.nodes):
        if not node.users and (is_item(node) or node.target is log_api_usage):
            graph.erase_node(node)
        elif is_item(node) and node.prev is not node.args[0]:
            node.args[0].append(node)


def find_objections(graph: fx.Graph) -> dict[Node, str]:
    """Each run of operations between these has been converted once, as a trial."""
    hidden, reshaped = hide_writes(graph), reshaped_storages(graph)
    objections, trial, private = {}, _Trial(), private_statistics(graph)
    for node in operations_of(graph):
        reason = _plain_objection(node)
        if not reason and is_write(node) and node not in hidden:
            reason = "it writes to an input, or to memory that another view reads"
        if not reason and reshaped and _touched(node) & reshaped:
            reason = "a tensor's shape is changed in place"
        if not reason and not private.issuperset(running_statistics(node)):
            reason = "something else reads its running statistics"
        if reason := reason or trial.add(node):
            objections[node], trial = reason, _Trial()
    return objections


def _touched(node: Node) -> set[int]:
    return storages_of(node).union(*map(storages_of, node.all_input_nodes))


def _plain_objection(node: Node) -> str | None:
    if node.op == "call_module" or node.target not in CONVERTERS:
        return "faltung has no such operation"
    results = _results(node)
    if any(map(records_gradient, results)) and not CONVERTERS[node.target].is_differentiable:
        return _NO_GRADIENT
    sources = [] if is_item(node) else node.all_input_nodes
    tensors = [*results, *(tensor for source in sources for tensor in tensors_of(source))]
    if reason := next(filter(None, map(objection_to, tensors)), None):
        return reason
    are_double = {tensor.dtype is torch.float64 for tensor in tensors}
    return "the dtypes differ" if len(are_double) > 1 else None


def _results(node: Node) -> list[Any]:
    """Of several, those that are read: `max` has indices that may not be."""
    if node.users and all(map(is_item, node.users)):
        return [tensor for user in node.users for tensor in tensors_of(user)]
    return tensors_of(node)


class _Trial:
    def __init__(self) -> None:
        self._graph, self._values = Differentiable(), dict[Node, Any]()
        self._is_training = False

    def add(self, node: Node) -> str | None:
        """Returns what is in the way."""
        graph, values = self._graph, self._values
        if "example_value" not in node.meta:
            return "its result is not known"
        for source in node.all_input_nodes:
            if source not in values and not can_cross(source):
                return f"PyTorch computes {source.name}"
            if source not in values:
                values[source] = declare(graph, source.name, form_of(example(source)))
        first = len(graph._nodes)
        try:
            values[node] = convert(graph, node, values, form_of(example(node)))
        except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
            return str(error).partition("): ")[2] or str(error)  # without the node's name
        self._is_training = self._is_training or trains(node)
        tensors = [tensor for each in (node, *node.all_input_nodes) for tensor in tensors_of(each)]
        if self._is_training and any(x.dtype in (torch.float16, torch.bfloat16) for x in tensors):
            return "it trains in half precision"
        is_recorded = any(map(records_gradient, tensors_of(node)))
        return (
            _NO_GRADIENT
            if is_recorded and not all(map(has_gradient, graph._nodes[first:]))
            else None
        )
