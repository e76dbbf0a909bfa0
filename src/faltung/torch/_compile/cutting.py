"""Cutting a run of operations out of Dynamo's graph, for one call of a region."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, fx
from torch.fx import Node

from faltung.torch._compile.bound_graph import Blueprint
from faltung.torch._compile.examples import example, form_of, is_alias, tensors_of
from faltung.torch._compile.recorded import trains
from faltung.torch._compile.region import Region
from faltung.torch._compile.writes import is_write


def cut(graph: fx.Graph, nodes: Sequence[Node], frozen: Collection[Node]) -> bool:
    """False, with nothing changed, if the operations make no new tensor."""
    outputs, repeated = _leaving(nodes)
    if not outputs:
        return False
    inside = set(nodes)
    sources = dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in inside)
    is_training = any(map(trains, nodes))
    frozen = [] if is_training else [source for source in sources if source in frozen]
    inputs = sorted(sources, key=lambda source: (source not in frozen, not tensors_of(source)))
    region = Region(_blueprint(inputs, nodes, outputs), len(frozen), is_training)

    def faltung_region(*arguments: Any) -> Any:  # fx names a call after its function
        return region.run(arguments)

    with graph.inserting_before(nodes[0]):
        call = graph.call_function(faltung_region, tuple(inputs))
        for position, output in enumerate(outputs):
            item = graph.call_function(operator.getitem, (call, position))
            item.meta["example_value"] = example(output)
            output.replace_all_uses_with(item)
    for node in reversed(nodes):
        if node not in repeated:
            graph.erase_node(node)
    return True


def _leaving(nodes: Sequence[Node]) -> tuple[list[Node], set[Node]]:
    """The region's outputs, and the nodes that PyTorch repeats after it.

    An output is new memory. So PyTorch takes the views that leave, from the tensors that they view,
    and aliasing is as it would have been. It computes the sizes that leave, too.
    """
    inside, outputs, repeated = set(nodes), [], set()
    for node in reversed(nodes):
        if all(user in inside and user not in repeated for user in node.users):
            continue
        if isinstance(example(node), Tensor) and (is_write(node) or not is_alias(node)):
            outputs.append(node)
        else:
            repeated.add(node)
    return outputs[::-1], repeated


def _blueprint(inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]) -> Blueprint:
    """A copy that holds none of Dynamo's metadata, which refers to the model."""
    graph, copies = fx.Graph(), dict[Node, Node]()
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output([copies[node] for node in outputs])
    forms = {copy: form_of(example(node)) for node, copy in copies.items()}
    parts = ([copies[node] for node in part] for part in (inputs, nodes, outputs))
    fresh = {copies[node] for node in nodes if forms[copies[node]] and not is_alias(node)}
    return Blueprint(graph, forms, fresh, *parts)
