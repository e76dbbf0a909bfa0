"""ONNX's own inference, for the types of what the operators that faltung lacks will return.

They are only hints. It rounds some sizes otherwise than runtimes do, and believes what is declared.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from faltung.onnx._messages import package
from faltung.onnx._model import Model
from faltung.onnx._values import Info, declaration, declared, info_of

_MOST_READ = 64  # elements: a larger constant decides no shape


def infer_types(model: Model) -> dict[str, Info]:
    """Sizes that are declared inside are left out: they go stale when the inputs are edited."""
    produced = {output for node in model.nodes for output in node.outputs}
    stated = {
        each.name: declared(each.type).without_sizes()
        for each in (*model.proto.graph.value_info, *model.proto.graph.output)
        if each.name in produced
    }
    known = [declaration(name, info) for name, info in stated.items() if info.dtype is not None]
    return {name: _without_names(declared(kind)) for name, kind in _infer(model, known).items()}


def infer_outputs(model: Model) -> dict[str, Any]:
    """The `TypeProto` of each value that the nodes tell, whatever is declared."""
    return _infer(model, [])


def _infer(model: Model, stated: Sequence[Any]) -> dict[str, Any]:
    onnx = package()
    constants = {name: array for name, array in model.constants.items() if name in model.used}
    small = {name: array for name, array in constants.items() if array.size <= _MOST_READ}
    graph = onnx.helper.make_graph(
        [node.proto for node in model.nodes],
        "types",
        [each for each in model.proto.graph.input if each.name in model.inputs]
        + [declaration(n, info_of(array)) for n, array in constants.items() if n not in small],
        [],
        [onnx.numpy_helper.from_array(array, name) for name, array in small.items()],
        value_info=stated,
    )
    for dim in (dim for each in graph.input for dim in each.type.tensor_type.shape.dim):
        if dim.dim_value < 0:  # as some exporters write a size that varies
            dim.Clear()
    # ONNX Runtime imports a domain that the model forgot to.
    versions = {node.proto.domain: 1 for node in model.nodes}
    versions |= {each.domain: each.version for each in model.proto.opset_import}
    imports = [onnx.helper.make_opsetid(*each) for each in versions.items()]
    try:
        skeleton = onnx.helper.make_model(graph, opset_imports=imports)
        inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return {each.name: each.type for each in (*inferred.input, *inferred.value_info)}


def _without_names(info: Info) -> Info:
    return info._replace(
        shape=info.shape and tuple(n if type(n) is int else None for n in info.shape)
    )
