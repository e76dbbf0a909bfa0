"""The types and shapes of a model's values in one call, as ONNX Runtime finds them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from faltung.onnx import _signature
from faltung.onnx._messages import ModelProto, package
from faltung.onnx._model import Model, assembled
from faltung.onnx._runtime import HostSession
from faltung.onnx._setup import Setup
from faltung.onnx._values import Info

_SHAPE_OF = "faltung.shape:"


def observe(
    model: Model, known: Callable[[str], Info], feed: Mapping[str, Any], setup: Setup, threads: int
) -> dict[str, Info]:
    """Of the tensors that something reads. It raises `ValueError` if ONNX Runtime refuses."""
    from faltung.onnx._host_session import whole_session  # which loads all of onnx

    def session(outputs: Iterable[str], nodes: Sequence[Any] = ()) -> HostSession:
        proto = ModelProto()
        proto.CopyFrom(model.proto)
        proto.graph.ClearField("output")
        proto.graph.output.extend(map(package().helper.make_empty_tensor_value_info, outputs))
        proto.graph.node.extend(nodes)
        variant = assembled(model.name, proto, model.constants, model.has_files)
        return whole_session(variant, setup, threads)

    computed = [name for node in model.nodes for name in node.outputs if name in model.used]
    dtypes = {name: known(name).dtype for name in (*model.inputs, *computed) if name in model.used}
    if untyped := [name for name in computed if dtypes[name] is None]:
        found = session(untyped).opened.get_outputs()  # it knows types without running
        dtypes |= {each.name: _signature.info(each).dtype for each in found}
    # It starts from the last node, and can then free each tensor as soon as it has the shape.
    tensors = [name for name, dtype in reversed(dtypes.items()) if dtype is not None]
    nodes = [package().helper.make_node("Shape", [name], [_SHAPE_OF + name]) for name in tensors]
    shapes = session((node.output[0] for node in nodes), nodes).run([], feed, None)
    return {n: Info(dtypes[n], tuple(s.tolist())) for n, s in zip(tensors, shapes, strict=True)}
