"""The two networks of a training step, and what the first saves for the second."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from faltung.graph.network import Network, Nodes, needed
from faltung.graph.node import Node, Source
from faltung.graph.ops.channels import channels_last
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.gradients import Tallied, Tally
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.stencils import Spatial
from faltung.graph.ops.views import Transpose
from faltung.graph.passes import optimise
from faltung.graph.passes.formulas import spreads
from faltung.graph.training.backward import Derivation, differentiate, varying
from faltung.graph.training.forward import Differentiable
from faltung.kernels.formulas import has_long_activation
from faltung.problem.nest import Shape

_LONGEST_REPEAT = 6  # nodes


class Backward(NamedTuple):
    """Its inputs are those of the forward pass, the saved tensors and the outputs' gradients."""

    network: Network
    positions: list[int]  # of the inputs whose gradients it gives


class Tape:
    """The `forward` network gives the `saved` tensors, and then the outputs.

    A cheap formula of one saved tensor, such as a norm and a ReLU, is not saved too. Each reader
    in the backward pass repeats it, and mostly within a pass that reads that tensor anyway.
    """

    def __init__(
        self, graph: Differentiable, outputs: Sequence[int], wanted: Sequence[int]
    ) -> None:
        """`wanted` are the positions of the inputs that may be asked for a gradient."""
        self._graph, self._outputs, inputs = graph, outputs, graph._inputs
        varies = varying(graph, [inputs[position] for position in wanted])
        self.differentiable = tuple(at for at, index in enumerate(outputs) if index in varies)
        whole = self._derive(self.differentiable, wanted)
        read = _read_by(whole, len(graph._nodes))
        self._repeated = _worth_repeating(graph._nodes, read, set(inputs))
        read = self._with_repeats(whole)[1]
        self.saved = sorted(index for index in read if graph._nodes[index].inputs)
        self.read_inputs = [at for at, index in enumerate(inputs) if index in read]
        orders = _memory_orders(graph._nodes)
        self.orders = [orders[index] for index in self.saved]
        results = [*self.saved, *outputs]
        written = needed(dict(enumerate(graph._nodes)), [*inputs, *results], for_sizes=True)
        self.forward = Network(written, optimise(written, inputs, results), inputs, results)

    def backward(self, given: Sequence[int], wanted: Sequence[int]) -> Backward | None:
        """From the gradients of the outputs to those of the inputs at these positions, if any."""
        derived, inputs = self._derive(given, wanted), self._graph._inputs
        if not derived.gradients:
            return None
        nodes, _ = self._with_repeats(derived)
        nodes |= {index: replace(nodes[index], op=Source(), inputs=()) for index in self.saved}
        sources, results = [*inputs, *self.saved, *derived.seeds], [*derived.gradients.values()]
        written = needed(dict(enumerate(derived.nodes)), [*sources, *results], for_sizes=True)
        network = Network(written, _tallying(optimise(nodes, sources, results)), sources, results)
        return Backward(network, [at for at in wanted if inputs[at] in derived.gradients])

    def _derive(self, given: Sequence[int], wanted: Sequence[int]) -> Derivation:
        inputs = [self._graph._inputs[position] for position in wanted]
        return differentiate(self._graph, [self._outputs[at] for at in given], inputs)

    def _with_repeats(self, derived: Derivation) -> tuple[Nodes, set[int]]:
        """All nodes, and the forward ones that the backward pass then reads."""
        forward, numbers = self._graph._nodes, count(len(derived.nodes))
        nodes, read = dict(enumerate(forward)), set[int]()

        def fetched(index: int, copies: dict[int, int]) -> int:
            if index not in self._repeated:
                read.update([index] * (index < len(forward)))
                return index
            if index not in copies:
                inputs = tuple(fetched(source, copies) for source in forward[index].inputs)
                copies[index] = next(numbers)
                nodes[copies[index]] = replace(forward[index], inputs=inputs)
            return copies[index]

        live = set(_backward_nodes(derived, len(forward)))
        for index, node in enumerate(derived.nodes[len(forward) :], len(forward)):
            copies: dict[int, int] = {}
            if index in live:
                node = replace(node, inputs=tuple(fetched(i, copies) for i in node.inputs))
            nodes[index] = node
        return nodes, read


def _backward_nodes(derived: Derivation, first: int) -> Iterator[int]:
    live = needed(dict(enumerate(derived.nodes)), [*derived.gradients.values()])
    return (index for index in live if index >= first)


def _read_by(derived: Derivation, first: int) -> set[int]:
    """The forward nodes that the later ones read, also through views."""
    nodes = derived.nodes
    read = {source for index in _backward_nodes(derived, first) for source in nodes[index].inputs}
    for index in reversed(range(first)):
        if index in read and nodes[index].op.is_view:
            read.add(nodes[index].inputs[0])
    return read


def _worth_repeating(nodes: Sequence[Node], read: set[int], inputs: set[int]) -> set[int]:
    """Views, and short formulas whose only operand of their own size is read anyway.

    So must be the inputs that they spread, which may otherwise change before the backward pass, as
    a moving average does. A norm's bias is exempt: it changes with its weight.
    """
    origins: dict[int, int] = {}
    lengths: dict[int, int] = {}
    for index, node in enumerate(nodes):
        whole = [i for i in node.inputs if not spreads(nodes[i].shape, node.shape)]
        own = {origins.get(source, source) for source in whole}
        length = sum(lengths.get(source, 0) for source in whole)
        is_short = _is_cheap(node) and length < _LONGEST_REPEAT
        operands = {origins.get(source, source) for source in node.inputs}
        is_stable = _is_norm(node) or operands & inputs <= read
        if node.op.is_view:
            origins[index], lengths[index] = origins.get(node.inputs[0], node.inputs[0]), length
        elif is_short and is_stable and len(own) == 1 and own <= read:
            origins[index], lengths[index] = own.pop(), length + 1
    return set(origins)


def _is_cheap(node: Node) -> bool:
    return isinstance(node.op, Map) and not has_long_activation(node.op.formula)


def _is_norm(node: Node) -> bool:
    return isinstance(node.op, Map) and node.op.formula[0].function == "normalise"


def _memory_orders(nodes: Sequence[Node]) -> list[Shape]:
    """Those in which the nodes are likely to write."""
    orders: list[Shape] = []
    for node in nodes:
        op, plain = node.op, tuple(range(len(node.shape)))
        if isinstance(op, Transpose):
            orders.append(tuple(map(op.axes.index, orders[node.inputs[0]])))
        elif isinstance(op, Convolution | Spatial):
            is_linear = isinstance(op, Convolution) and op.kind == "linear"
            orders.append(plain if is_linear else channels_last(plain))
        else:
            inherited = (orders[i] for i in node.inputs if len(orders[i]) == len(plain))
            orders.append(next((order for order in inherited if order != plain), plain))
    return orders


def _tallying(nodes: Nodes) -> Nodes:
    """A formula that makes the gradient of a norm's result takes the norm's sums as it goes."""
    early: Nodes = {}  # the sources and their views, which any node may read
    for index, node in nodes.items():
        if not node.inputs or (node.op.is_view and node.inputs[0] in early):
            early[index] = node
    nodes = early | nodes
    for index, node in nodes.items():
        if isinstance(node.op, Tally) and all(source in early for source in node.inputs[1:]):
            g, *rest = node.inputs
            if isinstance(op := nodes[g].op, Map):
                tallied = Tallied(op.formula, index, node.op.over_batch)
                nodes[g] = replace(nodes[g], op=tallied, inputs=(*nodes[g].inputs, *rest))
                nodes[index] = replace(node, op=replace(node.op, ticket=index))
    return nodes
