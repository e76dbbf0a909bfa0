"""The session in which ONNX Runtime runs its parts. The only module that loads it.

Each of its sessions has a pool of threads, so all parts share one session: each is the branch of
an `If`, and a call enables one and feeds the others with placeholders.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from faltung._arrays import Array
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._host import HostPart
from faltung.onnx._model import Model
from faltung.onnx._values import Info, declaration

_PASSED_ON = "graph_optimization_level", "log_severity_level", "enable_cpu_mem_arena"
_SWITCH = Info(np.dtype(bool), ())


def connect(
    parts: Sequence[HostPart],
    model: Model,
    constants: Mapping[str, Array],
    info: Callable[[str], Info],
    settings: Any,
    threads: int,
) -> None:
    """Give the parts their session. `settings` are the user's session options, or None."""
    graphs = [_graph(part, model, constants, info) for part in parts]
    whole = graphs[0] if len(parts) == 1 else _branches(parts, graphs, info)
    proto = helper.make_model(
        whole,
        opset_imports=model.proto.opset_import,
        ir_version=max(model.proto.ir_version, 4),  # before it, constants had to be inputs
        functions=model.proto.functions,
    )
    session = _session(model.name, proto.SerializeToString(), settings, threads)
    for part in parts:
        part.session = session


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


def _session(name: str, content: bytes, settings: Any, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    for setting in _PASSED_ON:
        if (value := getattr(settings, setting, None)) is not None:
            its_type = type(getattr(options, setting))  # it refuses our enumerations
            setattr(options, setting, its_type(int(value)))
    options.intra_op_num_threads = threads
    # Its workers wait actively between its own nodes, and must not while ours run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise InvalidModelError(f"{name} is refused by ONNX Runtime: {error}") from error
