"""How much of a model's convolution work runs on faltung, and why the rest does not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

from faltung.graph.analysis.regions import NOMINAL_PIXELS
from faltung.onnx._expansion import nodes_within, subgraphs
from faltung.onnx._host import HostPart
from faltung.onnx._model import Node
from faltung.onnx._partitioner import Partitioner
from faltung.onnx._values import Info

_MOST_CAUSES = 3
_NOMINAL_WEIGHTS = 64, 64, 3, 3


class Coverage(NamedTuple):
    """The `share` of so many `products` is None without convolutions."""

    share: float | None
    cause: str = ""
    products: int = 0


def coverage(partitioner: Partitioner) -> Coverage:
    products, hosted = {False: 0, True: 0}, dict[str, Node]()
    for part in partitioner.divided:
        for node in part.nodes:
            for count in _products(node, partitioner.likely):
                products[isinstance(part, HostPart)] += count
                hosted |= {node.outputs[0]: node} if isinstance(part, HostPart) else {}
    if not (total := sum(products.values())):
        return Coverage(None)
    if not hosted:
        return Coverage(1.0, "", total)
    return Coverage(products[False] / total, _cause(partitioner, hosted), total)


def _products(node: Node, info: Callable[[str], Info]) -> Iterator[int]:
    """Of each convolution in a node or its subgraphs. Typical sizes stand in for unknown ones."""
    protos = list(nodes_within([node.proto]))
    inner = {t.name: tuple(t.dims) for p in protos for g in subgraphs(p) for t in g.initializer}
    for proto in protos:
        position = 3 if proto.op_type == "QLinearConv" else 1
        if "Conv" not in proto.op_type or len(proto.input) <= position:
            continue
        w: Any = inner.get(proto.input[position]) or info(proto.input[position]).shape
        # Each weight meets each pixel of the result, or of a transposed convolution's input.
        image: Any = info(proto.input[0] if "Transpose" in proto.op_type else proto.output[0]).shape
        has_pixels = bool(image) and Info(None, image[2:]).is_fixed
        w = w if Info(None, w).is_fixed else _NOMINAL_WEIGHTS
        pixels = prod(image[2:]) if has_pixels else NOMINAL_PIXELS.get(len(w) - 2, 1)
        batch = image[0] if image and type(image[0]) is int else 1
        yield batch * pixels * prod(w)


def _cause(partitioner: Partitioner, hosted: Mapping[str, Node]) -> str:
    """The refusals of those nodes themselves, or else of the nodes around them."""
    refused = [(partitioner.nodes[i], why) for i, why in sorted(partitioner.refusals.items())]
    own = [(node, why) for node, why in refused if node.outputs[0] in hosted]
    listed = list(dict.fromkeys(f"{node.operator}: {why}" for node, why in own or refused))
    text = "; ".join(listed[:_MOST_CAUSES]) + "; and more" * (len(listed) > _MOST_CAUSES)
    return text if own else f"the switches between runtimes would not pay, around {text}"
