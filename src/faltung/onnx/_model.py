"""A model as it is read: constants as arrays, and the nodes that matter in an order that runs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._errors import InvalidModelError, restated
from faltung.onnx._expansion import check_expansion, has_convolutions, nodes_within, subgraphs
from faltung.onnx._files import DataFolder, ModelFiles
from faltung.onnx._messages import DecodeError, ModelProto, attribute_value, package
from faltung.onnx._tensors import densified, embed, to_array
from faltung.onnx._values import Info, declared
from faltung.pickles import stored
from faltung.problem.frozen import dataclass

OWN_DOMAINS = "", "ai.onnx"
_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@stored("onnx.Node")
class Node(NamedTuple):
    """An input or output that is left out is "". `reads` includes what its subgraphs read."""

    name: str
    operator: str  # with its domain, unless that is ONNX's own
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    reads: tuple[str, ...]
    proto: Any


@stored("onnx.Model")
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
    has_files: bool = False  # of external data

    @property
    def overridable(self) -> list[Any]:
        """The declarations of the initializers that a call may feed."""
        declared_inputs = self.proto.graph.input if self.proto.ir_version >= 4 else ()
        return [each for each in declared_inputs if each.name in self.constants]

    def varied(self, outputs: Collection[str], fed: Collection[str]) -> Model:
        """With only these of its outputs, and with these initializers as inputs."""
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        proto.graph.ClearField("output")
        proto.graph.output.extend(each for each in self.proto.graph.output if each.name in outputs)
        constants = {name: array for name, array in self.constants.items() if name not in fed}
        return assembled(self.name, proto, constants, self.has_files)

    def fix_sizes(self, sizes: Mapping[str, Mapping[int, int]]) -> None:
        """Of its inputs, by name and axis."""
        for each in self.proto.graph.input:
            for axis, size in sizes.get(each.name, {}).items():
                each.type.tensor_type.shape.dim[axis].dim_value = size
                self.inputs[each.name] = declared(each.type)


def load(files: ModelFiles) -> Model:
    name, folder = files.name, files.folder
    try:
        proto = ModelProto.FromString(files.take_content())
    except DecodeError:
        raise InvalidModelError(f"{name} is truncated, or is not an ONNX model") from None
    if not (proto.graph.output and proto.opset_import):
        raise InvalidModelError(
            f"{name} is truncated, or is not an ONNX model: it names no outputs or no opset"
        )
    try:
        return _read(name, proto, folder)
    except (ValueError, IndexError) as error:
        raise restated(error, f"{name} is invalid") from None


def mentions_convolutions(source: str | bytes) -> bool:
    """A quick test, which reads no external data."""
    proto = ModelProto.FromString(ModelFiles(source).content)
    return any(has_convolutions(owner.node) for owner in (proto.graph, *proto.functions))


def _initializers(graph: Any, folder: DataFolder | None) -> dict[str, Array]:
    """Old exporters repeat some. Of two that differ, ONNX Runtime's choice depends on the size."""
    constants: dict[str, Array] = {}
    for tensor in graph.initializer:
        array = to_array(tensor, folder)
        first = constants.setdefault(tensor.name, array)
        if first is not array and (first.shape, first.tobytes()) != (array.shape, array.tobytes()):
            raise ValueError(f"{tensor.name!r} is defined twice")
    return constants


def take_constants(graph: Any, folder: DataFolder | None) -> dict[str, Array]:
    """Out of a graph's initializers and Constant nodes. Those stay, without their attributes."""
    constants = _initializers(graph, folder)
    constants |= {each.values.name: densified(each, folder) for each in graph.sparse_initializer}
    for node in graph.node:
        if (value := _constant(node, folder)) is not None:
            constants[node.output[0]] = value
            node.ClearField("attribute")
    graph.ClearField("initializer")
    graph.ClearField("sparse_initializer")
    return constants


def _read(name: str, proto: Any, folder: DataFolder | None) -> Model:
    check_expansion(proto)
    constants = take_constants(proto.graph, folder)
    for owner in (proto.graph, *proto.functions):
        for tensor in _tensors_within(owner.node):
            embed(tensor, folder)
    # A message keeps the memory of all that was ever in it, and its copy does not.
    proto = ModelProto.FromString(proto.SerializeToString())
    if proto.functions:
        proto = _inlined(proto)
        constants |= take_constants(proto.graph, None)
    return assembled(name, proto, constants, bool(folder and folder.pieces))


def assembled(name: str, proto: Any, constants: dict[str, Array], has_files: bool) -> Model:
    """From a message whose constants have been taken out."""
    graph = proto.graph
    inputs = {each.name: declared(each.type) for each in graph.input if each.name not in constants}
    outputs = [each.name for each in graph.output]
    nodes = [_node(node) for node in graph.node if node.op_type != "Constant" or node.attribute]
    nodes = _needed(nodes, {*inputs, *constants}, outputs)
    used = frozenset([*outputs, *(value for node in nodes for value in node.reads)])
    versions = [each.version for each in proto.opset_import if each.domain in OWN_DOMAINS]
    opset = versions[-1] if versions else 0
    return Model(name, proto, opset, inputs, outputs, constants, nodes, used, has_files)


def _constant(node: Any, folder: DataFolder | None) -> Array | None:
    if operator_of(node) != "Constant" or not node.attribute:
        return None
    attribute = node.attribute[0]
    if attribute.name == "value":
        return to_array(attribute.t, folder)
    if attribute.name == "sparse_value":
        return densified(attribute.sparse_tensor, folder)
    dtype = _LITERALS.get(attribute.name)
    return None if dtype is None else np.array(attribute_value(attribute), dtype)


def _inlined(proto: Any) -> Any:
    from onnx.inliner import inline_local_functions

    _state_defaults(proto)
    try:
        return inline_local_functions(proto)
    except (RuntimeError, package().checker.ValidationError) as error:
        raise ValueError(f"its functions cannot be expanded: {error}") from None


def _state_defaults(proto: Any) -> None:
    """In each call of a function. ONNX's inliner would take them for absent attributes."""
    functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
    nodes = [node for owner in (proto.graph, *proto.functions) for node in nodes_within(owner.node)]
    omits = passes_on = False
    for node in nodes:
        if function := functions.get((node.domain, node.op_type, node.overload)):
            given, defaults = {each.name: each for each in node.attribute}, function.attribute_proto
            omits |= not given.keys() >= {*function.attribute}
            passes_on |= any(given.get(each.name, each).ref_attr_name for each in defaults)
            node.attribute.extend(each for each in defaults if each.name not in given)
    if omits and passes_on:
        raise ValueError("its functions cannot be expanded: one may pass on an absent attribute")


def operator_of(node: Any) -> str:
    """With its domain, unless that is ONNX's own."""
    return str(node.op_type) if node.domain in OWN_DOMAINS else f"{node.domain}.{node.op_type}"


def _node(proto: Any) -> Node:
    operator = operator_of(proto)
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
