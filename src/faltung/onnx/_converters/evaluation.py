"""ONNX's own inference and reference code, for a node that reads only constants and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.sizes import Size
from faltung.onnx._converters.node_view import require
from faltung.onnx._messages import package
from faltung.onnx._model import Node
from faltung.onnx._values import Info, declaration, declared
from faltung.ort.element_types import is_plain
from faltung.problem.errors import UnsupportedError

_MOST_READ = 64  # elements: a larger constant decides no shape
_RANDOM = {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike"}
_RANDOM |= {"RandomUniform", "RandomUniformLike"}
# The reference runs these element by element in Python, and ONNX Runtime departs from it on some.
_WINDOWS = {"AveragePool", "Col2Im", "Conv", "ConvInteger", "ConvTranspose", "DeformConv"}
_WINDOWS |= {"GridSample", "LpPool", "MaxPool", "QLinearConv", "Resize", "RoiAlign", "Upsample"}
# It overlooks the lengths and the clip of a recurrent layer, and Hardmax's meaning before opset 13.
_INCOMPLETE = {"GRU", "Hardmax", "LSTM", "RNN"}


def is_evaluable(node: Node) -> bool:
    """Loops may be long, quantised weights must stay narrow, and a division by zero must fail."""
    has_graphs = any(each.HasField("g") for each in node.proto.attribute)
    excluded = _RANDOM | _WINDOWS | _INCOMPLETE | {"DequantizeLinear", "Div", "Mod"}
    return not ("." in node.operator or node.operator in excluded or has_graphs)


def infer(node: Node, inputs: Sequence[Any], opset: int) -> list[Info]:
    """The type of each result. Its shape has the inputs' sizes, and None for those that are new."""
    onnx, given = package(), {name: x for name, x in zip(node.inputs, inputs, strict=True) if name}
    names = {n: str(id(n)) for x in given.values() for n in x.shape if isinstance(n, Size)}
    sizes: dict[Any, Any] = {name: size for size, name in names.items()}
    constants = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    try:
        types = onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.operator, opset),
            _plain(node),
            {
                name: declaration(name, Info(x.dtype, tuple(names.get(n, n) for n in x.shape))).type
                for name, x in given.items()
            },
            {
                n: onnx.numpy_helper.from_array(x)
                for n, x in constants.items()
                if x.size <= _MOST_READ
            },
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
    except (
        onnx.defs.SchemaError,
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
    ) as error:
        raise UnsupportedError(f"ONNX cannot infer its results: {error}") from None
    results = []
    for name in node.outputs:
        dtype, shape = declared(types[name]) if name in types else Info()
        require(not name or is_plain(dtype), "its result is no tensor of real numbers")
        extents = shape and tuple(n if type(n) is int else sizes.get(n) for n in shape)
        results.append(Info(dtype, extents))
    return results


def evaluate(node: Node, inputs: Sequence[Array | None], opset: int) -> list[Any]:
    """An array for each result that has a name."""
    from onnx.reference import ReferenceEvaluator

    types, helper = infer(node, inputs, opset), package().helper
    feed = {name: x for name, x in zip(node.inputs, inputs, strict=True) if x is not None}
    outputs = list(filter(None, node.outputs))
    ends = ([*map(helper.make_empty_tensor_value_info, names)] for names in (feed, outputs))
    graph = helper.make_graph([_plain(node)], node.name, *ends)
    try:
        with np.errstate(all="ignore"):
            arrays = iter(ReferenceEvaluator(graph, {"": opset}).run(None, feed))
    except (AssertionError, AttributeError, RuntimeError) as error:
        raise UnsupportedError(f"ONNX cannot evaluate it: {error}") from None
    return [
        np.asarray(next(arrays), dtype) if name else None
        for name, (dtype, _) in zip(node.outputs, types, strict=True)
    ]


def _plain(node: Node) -> Any:
    """With the short name of ONNX's own domain."""
    proto = package().NodeProto()
    proto.CopyFrom(node.proto)
    proto.domain = ""
    return proto
