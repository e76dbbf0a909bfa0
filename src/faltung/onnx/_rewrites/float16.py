"""A model of float16 or bfloat16 as one that computes in float32, between casts at its edges."""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.onnx._converters.node_view import require
from faltung.onnx._expansion import nodes_within, subgraphs
from faltung.onnx._inference import infer_outputs
from faltung.onnx._messages import TensorProto, package
from faltung.onnx._model import OWN_DOMAINS, Model
from faltung.onnx._rewrites.editor import Editor, Original, rename
from faltung.ort.element_types import numpy_dtype

_NARROW = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_WIDE = TensorProto.FLOAT
_TYPE_ATTRIBUTES = "to", "dtype", "output_dtype"


def widened(model: Model) -> Model:
    """Every operator that takes the narrow type takes float32 too, so the types still agree."""
    if not _has_narrow_tensors(model):
        return model
    for node in nodes_within(each.proto for each in model.nodes):
        is_known = node.domain in OWN_DOMAINS or node.domain.startswith("com.microsoft")
        require(is_known and node.op_type != "BitCast", f"{node.op_type} may need its own types")
    editor = Editor(model)
    graph, (given, returned) = editor.proto.graph, _edges(model)
    inner = {name: editor.fresh(name) for name in given | returned}
    rename(graph.node, inner)
    for name, array in model.constants.items():
        if array.dtype.name in _NARROW.values() and name not in given:
            editor.constants[name] = array.astype(np.float32)
    _widen(editor, graph, rounded=_cast_again(graph) | {inner[name] for name in returned})
    make_node = package().helper.make_node
    first = [make_node("Cast", [name], [inner[name]], to=_WIDE) for name in given]
    last = [make_node("Cast", [inner[name]], [name], to=code) for name, code in returned.items()]
    editor.set_nodes(graph, [*first, *graph.node, *last])
    return editor.finished()


def _has_narrow_tensors(model: Model) -> bool:
    """Most models have none, and must not pay for inference."""
    dtypes = {info.dtype for info in model.inputs.values()}
    dtypes.update(array.dtype for array in model.constants.values())
    casts = (a for node in model.nodes if node.operator == "Cast" for a in node.proto.attribute)
    return any(dtype is not None and dtype.name in _NARROW.values() for dtype in dtypes) or any(
        attribute.name == "to" and attribute.i in _NARROW for attribute in casts
    )


def _edges(model: Model) -> tuple[dict[str, int], dict[str, int]]:
    """The types of the narrow tensors that a caller sees: those given, and those computed."""
    graph, inferred = model.proto.graph, infer_outputs(model)
    seen = [each for each in graph.input if each.name in model.inputs]
    given, returned = dict[str, int](), dict[str, int]()
    for each in (*seen, *model.overridable, *graph.output):
        kind = each.type if each.type.WhichOneof("value") else inferred[each.name]
        tensor = _tensor_type(kind)
        require(tensor.elem_type, f"the type of {each.name!r} is unknown")
        if tensor.elem_type in _NARROW:
            require(kind.HasField("tensor_type"), f"{each.name!r} cannot be cast")
            is_given = each.name in model.inputs or each.name in model.constants
            (given if is_given else returned)[each.name] = tensor.elem_type
    return given, returned


def _cast_again(graph: Any) -> set[str]:
    return {node.input[0] for node in nodes_within(graph.node) if node.op_type == "Cast"}


def _widen(editor: Editor, graph: Any, rounded: set[str]) -> None:
    """A cast to one of the `rounded` values is there for its rounding, which it keeps."""

    def keep_rounding(editor: Editor, node: Original) -> str | None:
        if node.operator != "Cast" or (code := node.take("to")) not in _NARROW:
            return None
        x = editor.add("Cast", *node.inputs, to=code) if node.outputs[0] in rounded else None
        return editor.add("Cast", x or node.inputs[0], to=_WIDE)

    values = list(graph.value_info)
    for node in nodes_within(graph.node):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW:
                attribute.i = attribute.i if node.op_type == "Cast" else _WIDE
            _widen_tensor(attribute.t)
        for inner in subgraphs(node):
            values += [*inner.input, *inner.output, *inner.value_info]
            for tensor in inner.initializer:
                _widen_tensor(tensor)
    edges = {each.name for each in (*graph.input, *graph.output)}
    for value in values:
        if (tensor := _tensor_type(value.type)).elem_type in _NARROW and value.name not in edges:
            tensor.elem_type = _WIDE
    editor.apply(keep_rounding, nested=True)


def _widen_tensor(tensor: Any) -> None:
    if tensor.data_type in _NARROW:
        convert = package().numpy_helper
        wide = convert.to_array(tensor).astype(numpy_dtype(_WIDE))
        tensor.CopyFrom(convert.from_array(wide, tensor.name))


def _tensor_type(kind: Any) -> Any:
    """Its own, or that of the elements of a sequence, a map or an optional."""
    match kind.WhichOneof("value"):
        case "sequence_type" | "optional_type" as field:
            return _tensor_type(getattr(kind, field).elem_type)
        case "map_type":
            return _tensor_type(kind.map_type.value_type)
    return kind.tensor_type
