"""The fused operators in files that ONNX Runtime has optimised, spelled out.

Each runtime fuses them again in its own way.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import pi, sqrt

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._converters import OPERATORS
from faltung.onnx._expansion import has_convolutions
from faltung.onnx._model import Model
from faltung.onnx._rewrites.editor import Editor, Original, Rule
from faltung.onnx._rewrites.old_opsets import TARGET

# The attributes for which a convolution lists its `activation_params`. Clip takes them as inputs.
_ACTIVATIONS = dict.fromkeys(("Relu", "Sigmoid", "Tanh"), ()) | {
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}
_AFTER_GEMM = *_ACTIVATIONS, "Elu", "Selu", "Softplus", "Softsign", "ThresholdedRelu"


def unfused(model: Model) -> Model:
    """A model without convolutions that ONNX Runtime must run anyway stays as it tuned it."""
    operators = {node.operator for node in model.nodes}
    if operators.isdisjoint(_RULES) or model.opset < TARGET:
        return model
    theirs = any(name.startswith("com.microsoft.") for name in operators - {*_RULES, *OPERATORS})
    if theirs and not has_convolutions(model.proto.graph.node):
        return model
    editor = Editor(model)
    editor.apply(_spell_out)
    return editor.finished()


def convolution(editor: Editor, node: Original, w: str | Array, **attributes: int) -> str:
    """With the bias, the addend and the activation that the node has."""
    activation, parameters = node.take("activation"), node.take("activation_params", [])
    y = editor.add("Conv", node.inputs[0], w, node.input(2), **node.rest(), **attributes)
    y = editor.add("Add", y, node.input(3)) if node.input(3) else y
    match activation:
        case None:
            return y
        case "Clip":
            return editor.add(
                "Clip", y, *(editor.number(bound, node.inputs[1]) for bound in parameters)
            )
        case "HardSwish" if editor.model.opset >= 14:
            return editor.add("HardSwish", y)
        case "HardSwish":
            return editor.add("Mul", y, editor.add("HardSigmoid", y, alpha=1 / 6, beta=0.5))
    return editor.add(activation, y, **dict(zip(_ACTIVATIONS[activation], parameters, strict=True)))


def _spell_out(editor: Editor, node: Original) -> str | Sequence[str] | None:
    return _RULES[node.operator](editor, node) if node.operator in _RULES else None


def _gemm(editor: Editor, node: Original) -> str | None:
    if (activation := node.take("activation")) not in _AFTER_GEMM:
        return None
    parameters = {name: node.take(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return editor.add(activation, editor.add("Gemm", *node.inputs, **node.rest()), **parameters)


def _quick_gelu(editor: Editor, node: Original) -> str:
    (x,), alpha = node.inputs, node.take("alpha", 1.702)
    scaled = x if alpha == 1 else editor.add("Mul", x, editor.number(alpha, x))
    return editor.add("Mul", x, editor.add("Sigmoid", scaled, **node.rest()))


def _gelu(editor: Editor, node: Original) -> str:
    """FastGelu is the form with tanh. It and BiasGelu add their second input first."""

    def by(operator: str, x: str, number: float) -> str:
        return editor.add(operator, x, editor.number(number, node.inputs[0]))

    x = editor.add("Add", *node.inputs) if node.input(1) else node.inputs[0]
    if node.operator.endswith("FastGelu"):
        cubic = editor.add("Add", x, by("Mul", by("Pow", x, 3), 0.044715))
        step = editor.add("Tanh", by("Mul", cubic, sqrt(2 / pi)), **node.rest())
    else:
        step = editor.add("Erf", by("Div", x, sqrt(2)), **node.rest())
    return by("Mul", editor.add("Mul", x, by("Add", step, 1)), 0.5)


def _skip_layer_norm(editor: Editor, node: Original) -> list[str] | None:
    """Its last output is the sum. The two before it are statistics."""
    if not editor.model.used.isdisjoint(node.outputs[1:3]):
        return None
    total = editor.add("Add", *node.inputs[:2])
    total = editor.add("Add", total, node.input(4)) if node.input(4) else total
    epsilon, affine = node.take("epsilon", 1e-12), node.inputs[2:4]
    y = editor.add("LayerNormalization", total, *affine, epsilon=epsilon, **node.rest())
    return [y, "", "", total]


def _rms_norm(editor: Editor, node: Original) -> str | None:
    if node.take("axis", -1) != -1 or not editor.model.used.isdisjoint(node.outputs[1:]):
        return None
    (x, scale), epsilon = node.inputs, node.take("epsilon", 1e-5)
    squares = editor.add("Mul", x, x)
    if editor.model.opset < 18:
        mean = editor.add("ReduceMean", squares, axes=[-1])
    else:
        mean = editor.add("ReduceMean", squares, np.array([-1]))
    root = editor.add("Sqrt", editor.add("Add", mean, editor.number(epsilon, x)))
    return editor.add("Mul", editor.add("Div", x, root), scale)


def _channels_first(operator: str, editor: Editor, node: Original) -> str | None:
    """A quantised operator on channels-last tensors. Its transposes cancel those around it."""
    is_last, attributes = node.take("channels_last", "Nhwc" in node.operator), node.rest()
    if not is_last or (operator == "MaxPool" and editor.model.opset < 12):  # which took no bytes
        return None
    convolutions = (each for each in editor.model.nodes if each.operator.endswith("QLinearConv"))
    shapes = [editor.info(each.inputs[3]).shape for each in convolutions]
    if len(ranks := {len(shape) - 2 for shape in shapes if shape}) != 1:
        return None  # ONNX infers nothing after these operators, and only weights tell the rank
    (rank,) = ranks
    x = editor.add("Transpose", node.inputs[0], perm=[0, rank + 1, *range(1, rank + 1)])
    y = editor.add(operator, x, *node.inputs[1:], **attributes)
    return editor.add("Transpose", y, perm=[0, *range(2, rank + 2), 1])


_AVERAGE = "com.microsoft.QLinearAveragePool"
_GLOBAL_AVERAGE = "com.microsoft.QLinearGlobalAveragePool"
_RULES: dict[str, Rule] = {
    "SimplifiedLayerNormalization": _rms_norm,
    "com.microsoft.BiasGelu": _gelu,
    "com.microsoft.FastGelu": _gelu,
    "com.microsoft.FusedConv": lambda editor, node: convolution(editor, node, node.inputs[1]),
    "com.microsoft.FusedGemm": _gemm,
    "com.microsoft.Gelu": _gelu,
    "com.microsoft.NhwcMaxPool": partial(_channels_first, "MaxPool"),
    _AVERAGE: partial(_channels_first, _AVERAGE),
    _GLOBAL_AVERAGE: partial(_channels_first, _GLOBAL_AVERAGE),
    "com.microsoft.QLinearConv": partial(_channels_first, "QLinearConv"),
    "com.microsoft.QuickGelu": _quick_gelu,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
}
