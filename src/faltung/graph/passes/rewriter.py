"""What rules see of the graph that they rewrite."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from faltung.api.arrays import Array
from faltung.graph.network import Nodes, needed, readers_of
from faltung.graph.node import Node, Op, Source
from faltung.graph.ops.pointwise import Map
from faltung.problem.formula import Ref, Term, operand

Rule = Callable[["Rewriter", Node], Node | None]


class Use(int):
    """A node's number, among arguments that may be plain numbers too."""


class Rewriter:
    def __init__(self, nodes: Nodes, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        self.nodes, self._inputs, self._outputs = dict(nodes), inputs, outputs
        self._numbers = count(max(nodes) + 1)
        self.current = 0  # the number of the node that the rules are given
        self._passed: dict[tuple[int, ...], list[int]] = {}  # by their inputs
        self._prune()

    def apply(self, rules: Sequence[Rule]) -> None:
        self._passed.clear()
        for index in (before := dict(self.nodes)):
            self.current = index
            for rule in rules:
                if self.nodes[index].inputs:
                    self.nodes[index] = rule(self, self.nodes[index]) or self.nodes[index]
            self.nodes[index] = self.nodes.pop(index)  # after those that the rules have added
            self._passed.setdefault(self.nodes[index].inputs, []).append(index)
        if self.nodes != before:
            self._prune()

    def is_private(self, index: int) -> bool:
        """Whether a single node read it when this pass began."""
        return len(set(self.readers[index])) == 1 and None not in self.readers[index]

    def earlier(self, op: Op, inputs: tuple[int, ...]) -> int | None:
        """Such a node, among those that this pass has been through."""
        return next((i for i in self._passed.get(inputs, ()) if self.nodes[i].op == op), None)

    def add(self, node: Node) -> int:
        """A new node, which will come just before the current one."""
        index = next(self._numbers)
        self.nodes[index] = node
        return index

    def add_private(self, node: Node) -> int:
        """A new node that only one other will read."""
        index = self.add(node)
        self.readers[index] = [self.current]
        return index

    def constant(self, value: Array, like: Node) -> int:
        return self.add(Node(Source(value), (), value.shape, value.dtype, like.name, ("constant",)))

    def match(self, argument: Any, *functions: object) -> list[Any] | None:
        """The arguments of a private node that applies just one of these functions."""
        if type(argument) is not Use or not self.is_private(argument):
            return None
        function, arguments = applied(self.nodes[argument])
        return arguments if function in functions else None

    def _prune(self) -> None:
        self.nodes = needed(self.nodes, [*self._inputs, *self._outputs])
        self.readers = readers_of(self.nodes, self._outputs)


def applied(node: Node) -> tuple[Any, list[Any]]:
    """The function and arguments of a node with a single term, and otherwise None for the first."""
    if not isinstance(node.op, Map) or len(node.op.formula) > 1:
        return None, []
    (term,) = node.op.formula
    return term.function, [
        Use(node.inputs[a.index]) if type(a) is Ref else a for a in term.arguments
    ]


def applying(node: Node, function: Any, *arguments: Any) -> Node:
    """The inverse of `applied`."""
    inputs = tuple(dict.fromkeys(int(a) for a in arguments if type(a) is Use))
    wired = tuple(operand(inputs.index(a)) if type(a) is Use else a for a in arguments)
    return replace(node, op=Map((Term(function, wired),)), inputs=inputs)


def joined(op: Op, inputs: Sequence[int], *nodes: Node, name: str | None = None) -> Node:
    """One node for several, of which the last gives the result. It goes by the first one's name."""
    kinds = list(nodes[0].kinds)
    for node in nodes[1:]:
        kinds += node.kinds[node.kinds[0] == kinds[-1] :]
    return replace(
        nodes[-1], op=op, inputs=tuple(inputs), name=name or nodes[0].name, kinds=tuple(kinds)
    )
