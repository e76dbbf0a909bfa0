"""What ONNX Runtime's options hold. They have no getters, so tiny models are run under them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from faltung.onnx._messages import ModelProto, TensorProto
from faltung.onnx._runtime import HostSession
from faltung.ort.library import onnxruntime
from faltung.ort.sessions import open_session

_STUB = 0, 7919  # a shape that holds nothing, and that no real tensor has


def copy_of(options: Any) -> Any:
    """It lacks their custom operators and files in memory. External initializers make it fail."""
    return open_session(_model(), options).get_session_options()


def replaced(options: Any, names: Iterable[str]) -> list[str]:
    """Those of the initializers for which the options have values of their own."""
    stubs = [_stub(name) for name in names]
    if not stubs:
        return []
    values = open_session(_model(stubs), options).run(None, {})
    return [stub.name for stub, value in zip(stubs, values, strict=True) if value.shape != _STUB]


def has_files_in_memory(options: Any, folder: Mapping[str, str]) -> bool:
    """Whether they miss a file in other words than options that have only their `folder` entry."""
    tensor = TensorProto(name="byte", data_type=TensorProto.UINT8, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="faltung.absent")
    plain = onnxruntime().SessionOptions()
    for entry in folder.items():
        plain.add_session_config_entry(*entry)

    def refusal(of: Any) -> str:
        try:
            open_session(_model([tensor]), of)
        except Exception as error:  # its errors have no common base
            return str(error)
        return ""

    return refusal(options) != refusal(plain)


def input_shapes(options: Any, inputs: Iterable[Any]) -> dict[str, list[Any]]:
    """With the free dimensions that the options fix."""
    session = open_session(_model(inputs=inputs), options)
    return {each.name: each.shape for each in session.get_inputs()}


def feeds_inputs(run_options: Any) -> bool:
    """Whether they have active adapters, whose parameters a model without inputs refuses."""
    try:
        _idle().run([], {}, run_options)
    except ValueError:
        return True
    return False


@cache
def channel_block() -> int:
    """The channels in a block of its NCHWc tensors on this CPU. Its files do not record that."""
    domain = "com.microsoft.nchwc"
    model = ModelProto(ir_version=10, opset_import=[{"domain": domain, "version": 1}])
    model.graph.initializer.add(
        name="x", data_type=TensorProto.FLOAT, dims=(1, 4, 1, 1), float_data=[0] * 4
    )
    model.graph.node.add(op_type="ReorderInput", domain=domain, input=["x"], output=["blocks"])
    model.graph.output.add(name="blocks")
    (blocks,) = _on_one_thread(model.SerializeToString()).run([], {}, None)
    return int(blocks.shape[1])


@cache
def _idle() -> HostSession:
    return _on_one_thread(_model())


def _on_one_thread(model: bytes) -> HostSession:
    options = onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1
    return HostSession("a probe", lambda: open_session(model, options))


def _stub(name: str) -> Any:
    return TensorProto(name=name, data_type=TensorProto.FLOAT, dims=_STUB)


def _model(tensors: Iterable[Any] = (), inputs: Iterable[Any] = ()) -> bytes:
    """It has no nodes, and returns its initializers."""
    model = ModelProto(ir_version=10, opset_import=[{"version": 13}])
    graph = model.graph
    graph.input.extend(inputs)
    graph.initializer.extend(tensors or [_stub("faltung.probe")])
    for tensor in graph.initializer:
        graph.output.add(name=tensor.name).type.tensor_type.elem_type = tensor.data_type
    content: bytes = model.SerializeToString()
    return content
