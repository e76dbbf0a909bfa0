"""A part of a model that runs on faltung."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.building.core import Tensor
from faltung.graph.network import Network, needed
from faltung.graph.sizes import nodes_behind, resolve
from faltung.onnx._importer import Importer
from faltung.onnx._model import Node
from faltung.onnx._values import Symbolic, Tabulated

_MOST_SIZES = 64


class NativePart:
    """It keeps the options that are in force. `graph` is None if it only computes on shapes."""

    def __init__(self, importer: Importer, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        self.nodes, self.feeds, self.outputs = nodes, importer.feeds, outputs
        self.inputs = [feed.name for feed in self.feeds]
        values, graph = {name: importer.values[name] for name in outputs}, importer.graph
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        tensors |= {
            name: graph._table(value.array, value.shape, value.dtype)
            for name, value in values.items()
            if isinstance(value, Tabulated)
        }
        self._tensors = list(tensors)
        self._symbolic = {
            n: value.array for n, value in values.items() if isinstance(value, Symbolic)
        }
        self._constants = {n: value for n, value in values.items() if isinstance(value, np.ndarray)}
        self._faults = [check.message for check in importer.checks]
        results = [*tensors.values(), *(check.flag for check in importer.checks)]
        self.graph = graph.compile(results) if results else None
        if self._symbolic:
            arrays = tuple(self._symbolic.values())
            wanted = [*graph._inputs, *nodes_behind(arrays)]
            written = needed(dict(enumerate(graph._nodes)), wanted, for_sizes=True)
            network = Network(written, {}, graph._inputs, [])
            self._resolved = lru_cache(_MOST_SIZES)(lambda s: resolve(arrays, network.shapes(s)))

    def arguments(self, values: Mapping[str, Any]) -> list[Array]:
        """What its graph is called with."""
        return [array for feed in self.feeds for array in feed.arguments(values[feed.name])]

    def run(self, values: dict[str, Any], run_options: Any = None) -> None:
        arguments = self.arguments(values)
        if self.graph:
            results = self.graph(*arguments)
            for message, flag in zip(self._faults, results[len(self._tensors) :], strict=True):
                if flag > 0:
                    raise ValueError(message)
            values.update(zip(self._tensors, results, strict=False))
        if self._symbolic:
            arrays = self._resolved(tuple(array.shape for array in arguments))
            values.update(zip(self._symbolic, map(np.copy, arrays), strict=True))
        for name, constant in self._constants.items():
            values[name] = constant.copy()
