"""How large a model is once its functions are expanded, found without expanding them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from faltung.onnx._errors import ForbiddenModelError
from faltung.problem.limits import MOST_NODES

_DEEPEST_CALLS = 100  # ONNX expands them by recursion, in native code

_Name = tuple[str, str, str]  # the domain, the name and the overload


def check_expansion(proto: Any) -> None:
    """A few hundred bytes of functions that call each other twice can make billions of nodes."""
    bodies = {(f.domain, f.name, f.overload): Counter(_calls(f.node)) for f in proto.functions}
    nodes: dict[_Name, int] = {}
    depths: dict[_Name, int] = {}

    def expanded(body: Counter[_Name]) -> int:
        return sum(count * max(nodes.get(name, 1), 1) for name, count in body.items())

    try:
        for name in TopologicalSorter(bodies).static_order():
            if name in bodies:
                nodes[name] = expanded(bodies[name])
                depths[name] = 1 + max((depths.get(other, 0) for other in bodies[name]), default=0)
                if depths[name] > _DEEPEST_CALLS:
                    raise ForbiddenModelError(f"its functions nest more than {_DEEPEST_CALLS} deep")
    except CycleError as error:
        raise ForbiddenModelError(f"function {error.args[1][0][1]!r} calls itself") from None
    if (total := expanded(Counter(_calls(proto.graph.node)))) > MOST_NODES:
        raise ForbiddenModelError(f"it is too large, with {total} nodes: the limit is {MOST_NODES}")


def subgraphs(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def nodes_within(nodes: Iterable[Any]) -> Iterator[Any]:
    """These, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nodes_within(graph.node)


def has_convolutions(nodes: Iterable[Any]) -> bool:
    """Of any kind and domain: ConvInteger and FusedConv count too."""
    return any("Conv" in node.op_type for node in nodes_within(nodes))


def _calls(nodes: Iterable[Any]) -> Iterator[_Name]:
    return ((node.domain, node.op_type, node.overload) for node in nodes_within(nodes))
