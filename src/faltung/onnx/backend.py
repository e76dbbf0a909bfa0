"""The interface of `onnx.backend`, as a module: `prepare`, `run_model` and `run_node`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from faltung.onnx._session import InferenceSession
from faltung.onnx._values import declaration, info_of

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(BackendRep):  # type: ignore[misc]
    """A model that is ready to run."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [each.name for each in session.get_inputs()]
        self._result = namedtupledict("Outputs", [each.name for each in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        """From arrays of the model's shapes, in order or by name. The outputs read either way."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(self._inputs):
                raise ValueError(f"the model takes the inputs {self._inputs}, got {len(arrays)}")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        return self._result(*self._session.run(None, inputs))


def supports_device(device: str) -> bool:
    """Whether it is "CPU"."""
    return device.partition(":")[0] == "CPU"


def is_compatible(model: Any, device: str = "CPU", **kwargs: Any) -> bool:
    """Any model is, on the CPU: what faltung lacks goes to ONNX Runtime."""
    return supports_device(device)


def prepare(model: Any, device: str = "CPU", **kwargs: Any) -> Prepared:
    """Load a `ModelProto`, a path or bytes, to `run` it any number of times."""
    if not supports_device(device):
        raise ValueError(f"device must be 'CPU', got {device!r}")
    return Prepared(InferenceSession(model))


def run_model(model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> Any:
    """`prepare`, and one `run` on inputs of the shapes that the model declares."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
) -> Any:
    """Run one `NodeProto` on a list of arrays, of any shapes that its operator takes.

    The opset is `opset_version`, or else the one that last changed the operator.
    """
    arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [declaration(name, info_of(array)) for name, array in arrays.items()],
        [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    version = (
        kwargs.get("opset_version") or onnx.defs.get_schema(node.op_type, node.domain).since_version
    )
    opset = onnx.helper.make_opsetid(node.domain, version)
    return run_model(
        onnx.helper.make_model_gen_version(graph, opset_imports=[opset]), arrays, device
    )
