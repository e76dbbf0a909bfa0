"""From some of a model's nodes to a graph. What they read from elsewhere becomes an input."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.building.core import Tensor
from faltung.graph.graph import Graph
from faltung.graph.sizes import derive
from faltung.onnx._converters import REFUSALS, convert
from faltung.onnx._converters.node_view import Check
from faltung.onnx._model import Model, Node
from faltung.onnx._parameters import parameters
from faltung.onnx._values import STORED, Info, Symbolic, Value, info_of, settled
from faltung.problem.values import lazy

FIRST_OPSET = 11
_ALSO_IN_OPSET_10 = "QuantizeLinear", "DequantizeLinear", "ConvInteger", "QLinearConv"
_HALF = 1 << 32


class Feed(NamedTuple):
    """One value from elsewhere: a tensor, or integers that the graph takes as sizes."""

    name: str
    as_sizes: bool

    def arguments(self, array: Array) -> list[Array]:
        """Each half of an integer travels as the length of an empty array."""
        if not self.as_sizes:
            return [array]
        halves = (half for n in array.flat for half in divmod(int(n) + _HALF * _HALF, _HALF))
        return [np.empty((0, half), np.float32) for half in halves]


class Importer:
    def __init__(
        self, model: Model, constants: Mapping[str, Array], outside: Callable[[str], Info]
    ) -> None:
        self.graph = Graph()
        self.values: dict[str, Value] = dict(constants)
        self.feeds: list[Feed] = []
        self.checks: list[Check] = []
        self._model, self._outside = model, outside
        self._seen: dict[str, Info] = {}  # of results that are refused after all
        self._size_names: set[str] = set()

    def add(self, node: Node) -> str | None:
        """Add a node, or say why not. Its results then come from elsewhere."""
        if self._model.opset < FIRST_OPSET - (node.operator in _ALSO_IN_OPSET_10):
            return f"opset {self._model.opset} is older than {FIRST_OPSET}"
        inputs = [self._value(name) if name else None for name in node.inputs]
        if node.operator in ("Conv", "ConvTranspose") and len(inputs) > 1:
            x, w = inputs[:2]
            if isinstance(x, Info) and x.shape is None and isinstance(w, np.ndarray):
                inputs[0] = self._take(node.inputs[0], x._replace(shape=(None,) * w.ndim))
        wanted = [name in self._model.used for name in node.outputs]
        try:
            results, checks = convert(self.graph, node, inputs, wanted, self._model.opset)
        except REFUSALS as refusal:
            return str(refusal)
        named = dict(zip(node.outputs, results, strict=False))
        if any(isinstance(y, Tensor) and self._is_sizes(n, info_of(y)) for n, y in named.items()):
            self._seen |= {name: info_of(y) for name, y in named.items()}
            return "it turns data into sizes"  # which the next part can then be planned for
        self.values |= named
        self.checks += checks
        return None

    def value(self, name: str) -> Value:
        """As it is known so far, without making it an input."""
        return self.values[name] if name in self.values else self._info(name)

    def _value(self, name: str) -> Value:
        return self.values[name] if name in self.values else self._take(name, self._info(name))

    def _info(self, name: str) -> Info:
        return self._seen.get(name) or self._outside(name)

    def _take(self, name: str, info: Info) -> Value:
        value: Tensor | Array | Symbolic
        if info.dtype is None or info.shape is None:
            return info
        if self._is_sizes(name, info):
            shape: Any = info.shape
            sizes = [self._integer(f"{name}[{i}]") for i in range(prod(shape))]
            entries = np.array(sizes, object).reshape(shape)
            value = settled(entries, info.dtype)
        elif info.dtype in STORED:
            value = self.graph.input(name, list(map(self._named_once, info.shape)), info.dtype)
        else:
            return info
        self.feeds.append(Feed(name, not isinstance(value, Tensor)))
        self.values[name] = value
        return value

    def _is_sizes(self, name: str, info: Info) -> bool:
        return info.is_whole_and_small and name in self._parameters

    @lazy
    def _parameters(self) -> set[str]:
        return parameters(self._model)

    def _named_once(self, size: int | str | None) -> int | str | None:
        """ONNX Runtime lets sizes of one name differ, and models rely on that."""
        if size in self._size_names:
            return None
        if isinstance(size, str):
            self._size_names.add(size)
        return size

    def _integer(self, name: str) -> Any:
        halves = (self.graph.input(f"{name}.{part}", (0, None)) for part in ("high", "low"))
        return derive(lambda high, low: (high - _HALF) * _HALF + low, *(h.shape[1] for h in halves))
