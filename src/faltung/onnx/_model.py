"""A model as it is read: constants as arrays, and the nodes that matter in an order that runs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from faltung._arrays import Array
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._expansion import check_expansion, subgraphs
from faltung.onnx._messages import DecodeError, ModelProto, attribute_value, package
from faltung.onnx._tensors import densified, embed, to_array
from faltung.onnx._values import Info, declared

_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class Node(NamedTuple):
    """An input or output that is left out is "". `reads` includes what its subgraphs read."""

    name: str
    operator: str  # with its domain, unless that is ONNX's own
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    proto: Any


@dataclass(frozen=True)
class Model:
    name: str
    proto: Any  # without the constants
    opset: int
    inputs: dict[str, Info]
    outputs: list[str]
    constants: dict[str, Array]
    nodes: list[Node]
    used: frozenset[str]


def load(source: Any) -> Model:
    """From a path, bytes or a `ModelProto`, which is not changed."""
    if isinstance(source, ModelProto):
        source = source.SerializeToString()
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"the model must be a path or bytes, got {type(source).__name__}")
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    name = str(path or "the model")
    try:
        proto = ModelProto.FromString(path.read_bytes() if path else bytes(source))  # type: ignore[arg-type]
    except DecodeError:
        raise InvalidModelError(f"{name} is truncated, or is not an ONNX model") from None
    if not (proto.graph.output and proto.opset_import):
        raise InvalidModelError(
            f"{name} is truncated, or is not an ONNX model: it names no outputs or no opset"
        )
    try:
        return _read(name, proto, path)
    except (ValueError, IndexError) as error:
        raise InvalidModelError(f"{name} is invalid: {error}") from None


def _read(name: str, proto: Any, path: Path | None) -> Model:
    check_expansion(proto)
    graph = proto.graph
    constants = {tensor.name: to_array(tensor, path) for tensor in graph.initializer}
    constants |= {each.values.name: densified(each, path) for each in graph.sparse_initializer}
    for node in graph.node:
        if (value := _constant(node, path)) is not None:
            constants[node.output[0]] = value
            node.ClearField("attribute")
    for owner in (graph, *proto.functions):
        for tensor in _tensors_within(owner.node):
            embed(tensor, path)
    graph.ClearField("initializer")
    graph.ClearField("sparse_initializer")
    # A message keeps the memory of all that was ever in it, and its copy does not.
    proto = ModelProto.FromString(proto.SerializeToString())
    if proto.functions:
        proto = _inlined(proto)
    graph = proto.graph
    inputs = {each.name: declared(each.type) for each in graph.input if each.name not in constants}
    outputs = [each.name for each in graph.output]
    nodes = [_node(node) for node in graph.node if node.op_type != "Constant" or node.attribute]
    nodes = _needed(nodes, {*inputs, *constants}, outputs)
    used = frozenset([*outputs, *(value for node in nodes for value in node.reads)])
    versions = [each.version for each in proto.opset_import if each.domain in ("", "ai.onnx")]
    return Model(name, proto, max(versions, default=0), inputs, outputs, constants, nodes, used)


def _constant(node: Any, path: Path | None) -> Array | None:
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx"):
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return to_array(attribute.t, path)
    if attribute.name == "sparse_value":
        return densified(attribute.sparse_tensor, path)
    dtype = _LITERALS.get(attribute.name)
    return None if dtype is None else np.array(attribute_value(attribute), dtype)


def _inlined(proto: Any) -> Any:
    from onnx.inliner import inline_local_functions

    try:
        return inline_local_functions(proto)
    except (RuntimeError, package().checker.ValidationError) as error:
        raise ValueError(f"its functions cannot be expanded: {error}") from None


def _node(proto: Any) -> Node:
    operator = proto.op_type
    if proto.domain not in ("", "ai.onnx"):
        operator = f"{proto.domain}.{operator}"
    name = proto.name or next(filter(None, proto.output), operator)
    reads = tuple(dict.fromkeys(_reads(proto)))
    return Node(name, operator, tuple(proto.input), tuple(proto.output), reads, proto)


def _reads(node: Any) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(each.values.name for each in graph.sparse_initializer)
        own.update(output for inner in graph.node for output in inner.output)
        read = [value for inner in graph.node for value in _reads(inner)]
        yield from (v for v in (*read, *(each.name for each in graph.output)) if v not in own)


def _tensors_within(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        sparse = []
        for attribute in node.attribute:
            yield from (attribute.t, *attribute.tensors)
            sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
        for graph in subgraphs(node):
            yield from (*graph.initializer, *_tensors_within(graph.node))
            sparse += graph.sparse_initializer
        yield from (part for each in sparse for part in (each.values, each.indices))


def _needed(nodes: Sequence[Node], given: set[str], outputs: Sequence[str]) -> list[Node]:
    """Those that the outputs depend on, in the model's own order if that is one that runs."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for value in filter(None, node.outputs):
            if value in given or producers.setdefault(value, position) != position:
                raise ValueError(f"{value!r} is defined twice")
    sources: dict[int, list[int]] = {}
    waiting = [(value, "the graph returns") for value in outputs]
    while waiting:
        value, reader = waiting.pop()
        if value not in given and value not in producers:
            raise ValueError(f"{reader} {value!r}, which nothing defines")
        if value in producers and (position := producers[value]) not in sources:
            node = nodes[position]
            sources[position] = [producers[read] for read in node.reads if read in producers]
            waiting += [(read, f"node {node.name!r} reads") for read in node.reads]
    if all(source < position for position, before in sources.items() for source in before):
        return [nodes[position] for position in sorted(sources)]
    try:
        return [nodes[position] for position in TopologicalSorter(sources).static_order()]
    except CycleError as error:
        raise ValueError(f"node {nodes[error.args[1][0]].name!r} depends on itself") from None
