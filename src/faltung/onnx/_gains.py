"""The cycles that a node saves on faltung, and that a value costs to cross between the runtimes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from faltung.graph.analysis.regions import convolution_gain, crossing_cost
from faltung.onnx._messages import attribute_value
from faltung.onnx._model import Node
from faltung.onnx._values import Info

# The positions of their weights.
CONVOLUTIONS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "QLinearConv": 3}
CONVOLUTIONS["com.microsoft.QLinearConv"] = 3
_FREE = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}  # on the host too
_PASS = 0.25  # of a crossing: the host writes out each result, which we fuse or leave a view
# Images that could vary seldom do, but most calls bring a sequence a length that is new.
_PLANNING_A_CROSSING, _PLANNING_A_NODE = 2.35e6, 50e3


class Gains:
    """`estimate` may know more sizes than `inferred`, which tells those that vary."""

    def __init__(
        self,
        nodes: Sequence[Node],
        inferred: Callable[[str], Info],
        estimate: Callable[[str], Info],
    ) -> None:
        shapes = [
            inferred(node.outputs[0]).shape for node in nodes if node.operator in CONVOLUTIONS
        ]
        self._estimate, self._convolves = estimate, bool(shapes)
        self._plans_often = any(shape and shape[2:] == (None,) for shape in shapes)

    def of(self, node: Node) -> float:
        """Nothing, in a model without convolutions."""
        if not self._convolves:
            return 0.0
        size = 0 if node.operator in _FREE else _bytes(self._estimate(node.outputs[0])) or 0
        saved = _PASS * crossing_cost(size) - self._plans_often * _PLANNING_A_NODE
        return saved + (self._of_convolution(node) if node.operator in CONVOLUTIONS else 0.0)

    def crossing(self, name: str) -> float:
        return (
            crossing_cost(_bytes(self._estimate(name))) + self._plans_often * _PLANNING_A_CROSSING
        )

    def _of_convolution(self, node: Node) -> float:
        w: Any = self._estimate(node.inputs[CONVOLUTIONS[node.operator]]).shape
        y: Any = self._estimate(node.outputs[0]).shape
        found = {each.name: attribute_value(each) for each in node.proto.attribute}
        pixels = None if None in y[2:] else (y[0] or 1) * prod(y[2:])
        groups, stride = found.get("group", 1), found.get("strides", ())
        return convolution_gain(w, groups, stride, pixels, node.operator == "ConvTranspose")


def _bytes(info: Info) -> int | None:
    """A batch that varies counts as one sample."""
    if info.dtype is None or info.shape is None or not Info(None, info.shape[1:]).is_fixed:
        return None
    return prod(n if type(n) is int else 1 for n in info.shape) * info.dtype.itemsize
