"""The values that decide shapes, axes or modes, which a graph must know before it plans."""

from __future__ import annotations

from faltung.onnx._converters.node_view import ON_ARRAYS
from faltung.onnx._model import Model

# The position of each operator's first parameter. All later inputs are parameters too.
_FIRST_PARAMETER = {
    **dict.fromkeys(["ConstantOfShape", "Range"], 0),
    **dict.fromkeys(["Dropout", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split"], 1),
    **dict.fromkeys(["Squeeze", "Tile", "Unsqueeze"], 1),
}


def parameters(model: Model) -> set[str]:
    """Also those from which arithmetic on shapes computes them."""
    names = set[str]()
    for node in reversed(model.nodes):
        first = 1 if node.operator.startswith("Reduce") else _FIRST_PARAMETER.get(node.operator)
        passes_on = node.operator in ON_ARRAYS and node.operator not in ("Shape", "Size")
        if passes_on and not names.isdisjoint(node.outputs):
            first = 0
        names.update(() if first is None else filter(None, node.inputs[first:]))
    return names
