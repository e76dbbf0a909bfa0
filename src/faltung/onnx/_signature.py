"""What a session takes and returns, under ONNX Runtime's names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from faltung.onnx._inference import infer_outputs
from faltung.onnx._messages import TensorProto
from faltung.onnx._model import Model
from faltung.onnx._values import Info, declaration, declared
from faltung.ort.element_types import tensor_dtype
from faltung.ort.interface import ModelMetadata, NodeArg

_Shape = tuple[int | str | None, ...] | None


def metadata(model: Model) -> ModelMetadata:
    proto, graph = model.proto, model.proto.graph
    return ModelMetadata(
        proto.producer_name,
        graph.name,
        graph.doc_string,
        proto.domain,
        proto.doc_string,
        proto.model_version,
        {entry.key: entry.value for entry in proto.metadata_props},
    )


def argument(value: Any) -> NodeArg:
    """From a `ValueInfoProto`."""
    return NodeArg(value.name, _type_name(value.type), list(_shape(value.type) or ()))


def info(described: NodeArg) -> Info:
    """The reverse of `argument`. A shape without axes may be any."""
    dtype = tensor_dtype(described.type)
    return Info() if dtype is None else Info(dtype, tuple(described.shape) or None)


def outputs(model: Model, surveyed: Mapping[str, Info]) -> list[NodeArg]:
    """What is declared, completed by inference unless `surveyed` shows that nothing is missing."""
    stated = model.proto.graph.output
    if states_outputs(model, surveyed):
        return list(map(argument, stated))
    types = infer_outputs(model)
    named = {size for each in model.inputs.values() for size in each.shape or ()}
    results = []
    for each in stated:
        inferred, found = types.get(each.name), surveyed.get(each.name, Info())
        if (inferred is None or found.is_fixed) and found.dtype is not None:
            inferred = declaration(each.name, found).type
        kind = each.type if each.type.WhichOneof("value") or inferred is None else inferred
        shape = None if inferred is None else _shape(inferred)
        shape = shape and tuple(n if type(n) is int or n in named else None for n in shape)
        results.append(NodeArg(each.name, _type_name(kind), _merged(_shape(each.type), shape)))
    return results


def states_outputs(model: Model, surveyed: Mapping[str, Info]) -> bool:
    stated = model.proto.graph.output
    return all(_is_complete(declared(each.type), surveyed.get(each.name)) for each in stated)


def eludes_onnx(model: Model) -> bool:
    """Whether an output declares no shape, and only ONNX Runtime knows some of the operators."""
    is_undeclared = any(
        each.type.tensor_type.elem_type and _shape(each.type) is None
        for each in model.proto.graph.output
    )
    return is_undeclared and any(node.proto.domain == "com.microsoft" for node in model.nodes)


def _is_complete(stated: Info, surveyed: Info | None) -> bool:
    """Whether each size has a number or a name, and the numbers are those that faltung found."""
    if stated.shape is None or None in stated.shape:
        return False
    return (
        stated._replace(shape=tuple(n if type(n) is int else None for n in stated.shape))
        == surveyed
    )


def _merged(stated: _Shape, inferred: _Shape) -> list[int | str | None]:
    """As in ONNX Runtime, a size on which the two disagree is unknown."""
    if stated is None or inferred is None:
        return list(stated or inferred or ())
    if len(stated) != len(inferred):
        return []
    pairs = list(zip(stated, inferred, strict=True))
    if any(type(a) is type(b) is int and a != b for a, b in pairs):
        return [a if a == b else None for a, b in pairs]
    return [b if a is None or type(b) is int else a for a, b in pairs]


def _shape(proto: Any) -> _Shape:
    is_optional = proto.WhichOneof("value") == "optional_type"
    return declared(proto.optional_type.elem_type if is_optional else proto).shape


def _type_name(proto: Any) -> str:
    def element(code: int) -> str:
        return str(TensorProto.DataType.Name(code)).lower()

    match proto.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(proto.optional_type.elem_type)})"
        case "map_type":
            return (
                f"map({element(proto.map_type.key_type)},{_type_name(proto.map_type.value_type)})"
            )
        case "sparse_tensor_type":
            return f"sparse_tensor({element(proto.sparse_tensor_type.elem_type)})"
    return f"tensor({element(proto.tensor_type.elem_type)})"
