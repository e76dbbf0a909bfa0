"""ONNX's own inference, for the types of what the operators that faltung lacks will return."""

from __future__ import annotations

from faltung.onnx._errors import InvalidModelError
from faltung.onnx._messages import package
from faltung.onnx._model import Model
from faltung.onnx._values import Info, declaration, declared, info_of

_MOST_READ = 64  # elements: a larger constant decides no shape


def infer_types(model: Model) -> dict[str, Info]:
    """Sizes that are declared inside are left out: they go stale when the inputs are edited."""
    onnx = package()
    constants = {name: array for name, array in model.constants.items() if name in model.used}
    small = {name: array for name, array in constants.items() if array.size <= _MOST_READ}
    inputs = model.inputs | {n: info_of(a) for n, a in constants.items() if n not in small}
    produced = {output for node in model.nodes for output in node.outputs}
    stated = {
        each.name: _without_sizes(declared(each.type))
        for each in (*model.proto.graph.value_info, *model.proto.graph.output)
        if each.name in produced
    }
    graph = onnx.helper.make_graph(
        [node.proto for node in model.nodes],
        "types",
        [declaration(name, info) for name, info in inputs.items() if info.dtype is not None]
        + [each for each in model.proto.graph.input if inputs.get(each.name) == Info()],
        [],
        [onnx.numpy_helper.from_array(array, name) for name, array in small.items()],
        value_info=[declaration(name, i) for name, i in stated.items() if i.dtype is not None],
    )
    skeleton = onnx.helper.make_model(graph, opset_imports=model.proto.opset_import)
    try:
        inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph.value_info
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise InvalidModelError(f"{model.name} is invalid: {error}") from None
    return {each.name: _without_names(declared(each.type)) for each in inferred}


def _without_sizes(info: Info) -> Info:
    return info._replace(shape=info.shape and (None,) * len(info.shape))


def _without_names(info: Info) -> Info:
    return info._replace(
        shape=info.shape and tuple(n if type(n) is int else None for n in info.shape)
    )
