"""A copy of a model, in which nodes are replaced by others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._expansion import nodes_within, subgraphs
from faltung.onnx._inference import infer_types
from faltung.onnx._messages import ModelProto, attribute_value, package
from faltung.onnx._model import Model, assembled, operator_of
from faltung.onnx._values import Info, info_of
from faltung.problem.values import lazy

# It adds nodes, and names the value of each output. None keeps the node as it is.
Rule = Callable[["Editor", "Original"], str | Sequence[str] | None]


class Original:
    """A node that a rule may replace. The rule takes the attributes that it translates."""

    def __init__(self, proto: Any) -> None:
        self.proto, self.operator = proto, operator_of(proto)
        self.inputs, self.outputs = proto.input, proto.output
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}

    def input(self, position: int) -> str:
        """It is "" if it is left out."""
        return self.inputs[position] if position < len(self.inputs) else ""

    def take(self, name: str, default: Any = None) -> Any:
        return attribute_value(self._attributes.pop(name)) if name in self._attributes else default

    def rest(self) -> dict[str, Any]:
        return {name: self.take(name) for name in list(self._attributes)}


class Editor:
    """Its `constants` leave out the initializers that a call may feed."""

    def __init__(self, model: Model) -> None:
        self._fed = {each.name: model.constants[each.name] for each in model.overridable}
        self.model = model
        self.constants = {n: array for n, array in model.constants.items() if n not in self._fed}
        self.proto = ModelProto()
        self.proto.CopyFrom(model.proto)
        self.nodes: list[Any] = []  # that have been added, and are not yet in a graph
        self._stem = ""
        self._taken = {*model.constants, *(each.name for each in _named(model.proto.graph))}
        for node in nodes_within(model.proto.graph.node):
            self._taken.update(node.output, (v.name for g in subgraphs(node) for v in _named(g)))
        self.set_nodes(self.proto.graph, [node.proto for node in model.nodes])

    def add(self, operator: str, *operands: str | Array, **attributes: Any) -> str:
        """A node with one result, which it names. An array becomes a constant."""
        domain, _, kind = operator.rpartition(".")
        inputs, result = list(map(self._name, operands)), self.fresh(f"{self._stem}/{kind}")
        while inputs and not inputs[-1]:
            inputs.pop()
        node = package().helper.make_node(kind, inputs, [result], domain=domain, **attributes)
        self.nodes.append(node)
        return result

    def fresh(self, stem: str) -> str:
        """A name that no value has."""
        name = next(each for n in count() if (each := f"{stem}.{n}") not in self._taken)
        self._taken.add(name)
        return name

    def info(self, name: str) -> Info:
        """As far as ONNX can infer it."""
        if (array := self.constants.get(name, self._fed.get(name))) is not None:
            return info_of(array)
        return self._types.get(name, Info())

    def number(self, value: float, like: str) -> Array:
        """A scalar of the same type. Both runtimes refuse the model if float32 is a wrong guess."""
        return np.array(value, self.info(like).dtype or np.float32)

    def apply(self, rule: Rule, graph: Any = None, nested: bool = False) -> None:
        """To the model's nodes in order, and if `nested` also to those of their subgraphs."""
        graph = self.proto.graph if graph is None else graph
        nodes = []
        for node in graph.node:
            for inner in subgraphs(node) if nested else ():
                self.apply(rule, inner, nested)
            self.nodes, self._stem = [], node.output[0]
            results = rule(self, Original(node))
            nodes += [node] if results is None else self._in_place_of(node, results)
        self.set_nodes(graph, nodes)

    def finished(self) -> Model:
        """Without the constants that nothing reads any more."""
        constants = self.constants | self._fed
        model = assembled(self.model.name, self.proto, constants, self.model.has_files)
        kept = model.used.union(each.name for each in self.proto.graph.input)
        return replace(model, constants={n: a for n, a in constants.items() if n in kept})

    @staticmethod
    def set_nodes(graph: Any, nodes: Sequence[Any]) -> None:
        graph.ClearField("node")
        graph.node.extend(nodes)

    @lazy
    def _types(self) -> dict[str, Info]:
        return infer_types(self.model)

    def _name(self, operand: str | Array) -> str:
        if isinstance(operand, str):
            return operand
        self.constants[name := self.fresh(f"{self._stem}/constant")] = operand
        return name

    def _in_place_of(self, old: Any, results: str | Sequence[str]) -> list[Any]:
        """The added nodes, under the names that the old one had."""
        results = [results] if isinstance(results, str) else results
        added, names = {name for node in self.nodes for name in node.output}, dict[str, str]()
        for result, output in zip(results, old.output, strict=False):
            if result and output:
                is_free = result in added and result not in names
                names[result if is_free else self.add("Identity", result)] = output
        rename(self.nodes, names)
        self.nodes[0].name = old.name
        return self.nodes


def rename(nodes: Sequence[Any], names: dict[str, str]) -> None:
    """Values, wherever these nodes and their subgraphs read or write them."""
    for node in nodes_within(nodes):
        for values in (node.input, node.output):
            values[:] = [names.get(value, value) for value in values]
        for each in (each for graph in subgraphs(node) for each in _named(graph)):
            each.name = names.get(each.name, each.name)


def _named(graph: Any) -> list[Any]:
    sparse = (each.values for each in graph.sparse_initializer)
    return [*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse]
