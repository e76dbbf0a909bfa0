"""A graph after its rewrites, and what holds for it at every size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from faltung.api.arrays import readable
from faltung.graph.node import Node, Op, Source, named
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.views import Concat
from faltung.graph.placed import Placed
from faltung.graph.sizes import Shapes, are_known, checked_shape, nodes_behind, resolve
from faltung.graph.weights import Weights
from faltung.jit.target import host_target
from faltung.jit.tracing import memoised
from faltung.pickles import stored
from faltung.problem.nest import Shape

Nodes = dict[int, Node]  # by number, each after its inputs
# Enough of a node to infer its shape: its op and inputs, whether the op has sizes, name and kind.
_Inference = tuple[Op, tuple[int, ...], bool, str, str]
_DEEPEST_NESTING = 100  # of concatenations in place, whose places are found by recursion


class ConcatSlot(NamedTuple):
    """The part of a concatenation that a node writes its result into, to save a copy."""

    concat: int
    axis: int
    position: int


@stored("graph.Network")
class Network:
    """A rewritten node has the shape of the one that had its number, so errors name those."""

    def __init__(
        self, written: Nodes, nodes: Nodes, inputs: Sequence[int], outputs: Sequence[int]
    ) -> None:
        fixed: dict[int, Any] = {}
        rules: dict[int, _Inference] = {}
        every = dict(sorted(written.items())) | {i: n for i, n in nodes.items() if i not in written}
        for index, node in every.items():  # each after its inputs, whatever their numbers
            if are_known(node.shape) and (isinstance(node.op, Source) or _is_checked(node, every)):
                fixed[index] = node.shape
            elif not isinstance(node.op, Source):
                has_sizes = not are_known(node.op)
                rules[index] = node.op, node.inputs, has_sizes, node.name, node.kinds[0]
        self._restore(nodes, inputs, outputs, fixed, rules)

    def shapes(self, inputs: Sequence[Shape]) -> Shapes:
        shapes = Shapes(self._fixed | dict(zip(self.inputs, inputs, strict=True)))
        seen: dict[object, Shape] = {}
        for index, (op, sources, has_sizes, name, kind) in self._rules.items():
            try:
                key: Any = resolve(op, shapes) if has_sizes else op, *(shapes[i] for i in sources)
                shapes[index] = memoised(seen, key, partial(_inferred, *key))
            except (ValueError, TypeError, ArithmeticError) as error:
                raise named(error, name, kind) from None
        return shapes

    def may_overwrite(self, reader: int, source: int) -> bool:
        """Whether `source` has memory of its own, which only this one operand reads again."""
        node = self.nodes[source]
        owns = bool(node.inputs) and not (
            isinstance(node.op, Concat) or node.op.is_view or source in self.concat_slots
        )
        readers = [self._roots[other] for other in self.nodes[reader].inputs]
        return owns and self._last_reader[source] == reader and readers.count(source) == 1

    def _stored(self) -> dict[str, Any]:
        public = {name: getattr(self, name) for name in ("nodes", "inputs", "outputs")}
        return public | {"fixed": self._fixed, "rules": self._rules}

    def _restore(
        self,
        nodes: Nodes,
        inputs: Sequence[int],
        outputs: Sequence[int],
        fixed: dict[int, Any],
        rules: dict[int, _Inference],
    ) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self._fixed, self._rules = fixed, rules
        self.with_sizes = {index for index, node in nodes.items() if not are_known(node.op)}
        self.concat_slots = self._find_concat_slots()
        self.readers = dict(readers_of(nodes, outputs))
        self._roots, self._last_reader = self._find_last_readers()
        self.weights = {i: Weights() for i, n in nodes.items() if isinstance(n.op, Convolution)}
        constants = {i: node for i, node in nodes.items() if node.value is not None}
        self.placed_constants = {  # a pickle's buffers may arrive unaligned
            i: Placed.of(readable(node.name, node.value)) for i, node in constants.items()
        }
        self.constant_bytes = sum(n.value.nbytes for n in nodes.values() if n.value is not None)
        self.is_large = self.constant_bytes > host_target().l3_bytes // 2  # so not kept in cache

    def _find_concat_slots(self) -> dict[int, ConcatSlot]:
        concat_slots: dict[int, ConcatSlot] = {}
        depths: dict[int, int] = {}  # of concatenations within each
        for index, node in self.nodes.items():
            for position, source in enumerate(node.inputs):
                op, depth = self.nodes[source].op, depths.get(source, 0)
                is_written = self.nodes[source].inputs and not op.is_view
                if isinstance(node.op, Concat) and is_written and depth < _DEEPEST_NESTING:
                    concat_slots.setdefault(source, ConcatSlot(index, node.op.axis, position))
                    depths[index] = max(depths.get(index, 0), depth + 1)
        return concat_slots

    def _find_last_readers(self) -> tuple[dict[int, int], dict[int, int | None]]:
        roots: dict[int, int] = {}
        last: dict[int, int | None] = {}
        for index, node in self.nodes.items():
            roots[index] = roots[node.inputs[0]] if node.op.is_view else index
            last |= {roots[source]: index for source in node.inputs}
        return roots, last | {roots[output]: None for output in self.outputs}


def _inferred(op: Op, *shapes: Shape) -> Shape:
    return checked_shape(op.infer(*shapes))


def _is_checked(node: Node, nodes: Nodes) -> bool:
    """Whether its inference has seen all the sizes that it ever will."""
    return are_known(node.op, *(nodes[source].shape for source in node.inputs))


def needed(nodes: Mapping[int, Node], wanted: Sequence[int], for_sizes: bool = False) -> Nodes:
    """Those that the wanted ones are computed from. Sources come first."""
    kept, waiting = set(), list(wanted)
    while waiting:
        if (index := waiting.pop()) not in kept:
            kept.add(index)
            waiting += [*nodes[index].inputs, *(nodes_behind(nodes[index].op) if for_sizes else ())]
    in_order = sorted(filter(kept.__contains__, nodes), key=lambda i: bool(nodes[i].inputs))
    return {index: nodes[index] for index in in_order}


def readers_of(nodes: Nodes, outputs: Sequence[int]) -> defaultdict[int, list[int | None]]:
    """An entry for each use of each node. None is the caller."""
    readers = defaultdict[int, list[int | None]](list)
    for index, node in nodes.items():
        for source in node.inputs:
            readers[source].append(index)
    for output in outputs:
        readers[output].append(None)
    return readers
