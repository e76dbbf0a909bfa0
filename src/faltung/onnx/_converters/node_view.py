"""A node as its converter sees it, and the tables of converters."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.building.core import Tensor, checked_axis
from faltung.graph.graph import Graph
from faltung.graph.sizes import are_known
from faltung.onnx._messages import attribute_value
from faltung.onnx._model import Node
from faltung.onnx._values import FLOATS, Info, Symbolic, Tabulated, Value
from faltung.ort.element_types import is_plain
from faltung.problem.dtypes import name_of
from faltung.problem.errors import UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])

ON_TENSORS: dict[str, Callable[[Graph, NodeView], Any]] = {}  # they add nodes to a graph
ON_ARRAYS: dict[str, Callable[[NodeView], Any]] = {}  # they compute on constants and shapes


def converts(operator: str, table: dict[str, Any] = ON_TENSORS) -> Callable[[F], F]:
    return lambda function: table.setdefault(operator, function)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


class Check(NamedTuple):
    """Kernels cannot raise, so a graph returns a `flag`, which is positive after a fault."""

    flag: Tensor
    message: str


class NodeView:
    """An attribute that the converter does not ask for makes the node unsupported."""

    def __init__(
        self,
        graph: Graph,
        node: Node,
        inputs: Sequence[Value | None],
        wanted: Sequence[bool],
        opset: int,
    ) -> None:
        self.graph, self.inputs, self.wanted, self.opset = graph, inputs, wanted, opset
        self._node, self.checks = node, list[Check]()
        self._attributes = {attribute.name: attribute for attribute in node.proto.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self._attributes:
            return default
        return attribute_value(self._attributes.pop(name))

    def peek(self, name: str, default: Any = None) -> Any:
        """An attribute that another converter will ask for."""
        return attribute_value(self._attributes[name]) if name in self._attributes else default

    def axis(self, rank: int, default: int | None = None) -> int:
        return checked_axis(self.attribute("axis", default), rank)

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def value(self, position: int) -> Any:
        require(self.has(position), f"input {position} is missing")
        return self.inputs[position]

    def tensor(self, position: int, dtypes: Container[Any] = FLOATS) -> Any:
        value = self.value(position)
        require(value.dtype is not None, f"the type of input {position} is unknown")
        require(value.dtype in dtypes, f"input {position} is {name_of(value.dtype)}")
        require(not isinstance(value, Info), f"the rank of input {position} is unknown")
        if isinstance(value, np.ndarray):
            return self.graph._borrow(value)
        if isinstance(value, Symbolic | Tabulated):
            return self.graph._table(value.array, value.shape, value.dtype)
        return value

    def optional(self, position: int) -> Any:
        return self.tensor(position) if self.has(position) else None

    def tensors(self, dtypes: Sequence[Any] = FLOATS) -> list[Any]:
        return [self.tensor(position, dtypes) for position in range(len(self.inputs))]

    def array(self, position: int) -> Array:
        """A constant, or an array of numbers and sizes."""
        value = self.value(position)
        require(isinstance(value, np.ndarray | Symbolic), f"input {position} depends on data")
        require(is_plain(value.dtype), f"input {position} is {value.dtype}")
        array: Array = value.entries if isinstance(value, Symbolic) else value
        return array

    def sizes(self, position: int, attribute: str = "") -> Any:
        """The entries of an input, or of the attribute that it was in older opsets; or None."""
        if self.has(position):
            return self.array(position).reshape(-1).tolist()
        return self.attribute(attribute)

    def numbers(self, position: int, attribute: str = "") -> Any:
        """As `sizes`, where they must be known now."""
        entries = self.sizes(position, attribute)
        require(are_known(*entries or ()), f"input {position} is not a constant")
        return entries

    def axes(self, position: int, rank: int) -> list[int] | None:
        given = self.numbers(position, "axes")
        axes = None if given is None else [checked_axis(axis, rank) for axis in given]
        require(axes is None or len(set(axes)) == len(axes), f"axes {given} are not distinct")
        return axes

    def forbid(self, condition: Tensor, reason: str) -> None:
        """A call must fail if this holds for any element."""
        flag = self.graph.max(self.graph._cast(condition, np.float32))
        self.checks.append(
            Check(flag, f"node {self._node.name!r} ({self._node.operator}): {reason}")
        )

    def finish(self, result: Any) -> list[Value]:
        results = result if type(result) is list else [result]
        require(not self._attributes, f"attribute {', '.join(self._attributes)} is not supported")
        require(not any(self.wanted[len(results) :]), f"output {len(results)} is not supported")
        return results
