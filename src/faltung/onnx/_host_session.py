"""The models that ONNX Runtime is given: its parts, or the whole.

Each of its sessions has a pool of threads, so all parts share one session: each is the branch of
an `If`, and a call enables one and feeds the others with placeholders.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from faltung.api.arrays import Array
from faltung.onnx._host import HostPart
from faltung.onnx._model import Model
from faltung.onnx._runtime import HostSession
from faltung.onnx._setup import Setup
from faltung.onnx._values import Info, declaration
from faltung.ort.element_types import is_plain
from faltung.ort.sessions import Content

_SWITCH = Info(np.dtype(bool), ())
_LARGEST_EMBEDDED = 1 << 20  # bytes. The rest is lent, since a message ends at 2 GB


def connect(
    parts: Sequence[HostPart],
    model: Model,
    constants: Mapping[str, Array],
    info: Callable[[str], Info],
    setup: Setup,
    threads: int,
) -> None:
    """Give the parts their session."""
    graphs = [_graph(part, model, constants, info) for part in parts]
    graph = graphs[0] if len(parts) == 1 else _branches(parts, graphs, info)
    session = _session(model, graph, {}, setup, threads)
    for part in parts:
        part.session = session


def whole_session(model: Model, setup: Setup, threads: int) -> HostSession:
    """From what was read, since the model's files may have changed or gone."""
    lent = {
        name: np.ascontiguousarray(array)
        for name, array in _needed_constants(model).items()
        if array.nbytes > _LARGEST_EMBEDDED and is_plain(array.dtype)
    }
    return _session(model, _whole_graph(model, lent), lent, setup, threads)


def whole_model(model: Model) -> bytes:
    """As an ONNX file, with all its weights."""
    return _serialised(model, _whole_graph(model, {}))


def _needed_constants(model: Model) -> dict[str, Array]:
    names = model.used.union(each.name for each in model.overridable)
    return {name: array for name, array in model.constants.items() if name in names}


def _whole_graph(model: Model, lent: Mapping[str, Array]) -> Any:
    own, fed, constants = model.proto.graph, model.overridable, _needed_constants(model)
    return helper.make_graph(
        [node.proto for node in model.nodes],
        "whole",
        [*(each for each in own.input if each.name in model.inputs), *fed],
        own.output,
        [_tensor(name, array, is_lent=name in lent) for name, array in constants.items()],
        value_info=own.value_info,
    )


def _tensor(name: str, array: Array, is_lent: bool) -> Any:
    if not is_lent:
        return onnx.numpy_helper.from_array(array, name)
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, data_type=code, dims=array.shape, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="memory")
    return tensor


def _graph(
    part: HostPart, model: Model, constants: Mapping[str, Array], info: Callable[[str], Info]
) -> Any:
    stated = {each.name: each for each in model.proto.graph.input}
    read = dict.fromkeys(name for node in part.nodes for name in node.reads if name in constants)
    return helper.make_graph(
        [node.proto for node in part.nodes],
        "part",
        [stated.get(name) or declaration(name, info(name)) for name in part.inputs],
        [helper.make_empty_tensor_value_info(name) for name in part.outputs],
        [onnx.numpy_helper.from_array(constants[name], name) for name in read],
    )


def _branches(parts: Sequence[HostPart], graphs: Sequence[Any], info: Callable[[str], Info]) -> Any:
    nodes, inputs, outputs, placeholders = [], [], list[Any](), dict[str, Array]()
    for number, (part, graph) in enumerate(zip(parts, graphs, strict=True)):
        part.prefix = switch = f"faltung.{number}:"
        fed = {switch: _SWITCH} | {switch + name: info(name) for name in part.inputs}
        inputs += [declaration(name, each) for name, each in fed.items()]
        placeholders |= {name: _placeholder(each) for name, each in fed.items()}
        reading = [helper.make_node("Identity", [switch + name], [name]) for name in part.inputs]
        working = helper.make_graph(
            [*reading, *graph.node], switch, [], graph.output, graph.initializer
        )
        empty = [onnx.numpy_helper.from_array(np.empty(0, info(n).dtype)) for n in part.outputs]
        resting = helper.make_graph(
            [
                helper.make_node("Constant", [], [name], value=value)
                for name, value in zip(part.outputs, empty, strict=True)
            ],
            "idle",
            [],
            graph.output,
        )
        results = [switch + name for name in part.outputs]
        nodes.append(
            helper.make_node("If", [switch], results, then_branch=working, else_branch=resting)
        )
        outputs += map(helper.make_empty_tensor_value_info, results)
    for part in parts:
        part.placeholders = placeholders | {part.prefix: np.array(True)}
    return helper.make_graph(nodes, "parts", inputs, outputs)


def _placeholder(info: Info) -> Array:
    """Its pages are never touched."""
    return np.zeros([n if type(n) is int else 0 for n in info.shape or ()], info.dtype)


def _serialised(model: Model, graph: Any) -> bytes:
    serialised: bytes = helper.make_model(
        graph,
        opset_imports=model.proto.opset_import,
        ir_version=max(model.proto.ir_version, 4),  # before it, constants had to be inputs
        functions=model.proto.functions,
    ).SerializeToString()
    return serialised


def _session(
    model: Model, graph: Any, lent: Mapping[str, Array], setup: Setup, threads: int
) -> HostSession:
    content = Content(_serialised(model, graph), lent)
    opening = content.opener(partial(setup.options, threads), setup.keywords)
    session = HostSession(model.name, opening)
    session.content = content
    return session
