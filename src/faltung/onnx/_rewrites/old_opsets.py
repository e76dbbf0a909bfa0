"""Opsets 7 to 10 as opset 11, which turned several attributes into inputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from faltung.onnx._converters.node_view import require
from faltung.onnx._model import OWN_DOMAINS, Model
from faltung.onnx._rewrites.editor import Editor, Original, Rule

OLDEST, TARGET = 7, 11
# By the opset that withdrew them, or gave them another meaning. They have no counterpart.
_OBSOLETE = {"MeanVarianceNormalization": 9, "Scan": 9} | dict.fromkeys(
    ("Crop", "GRUUnit", "GivenTensorFill", "ParametricSoftplus", "ScaledTanh"), 10
)


def upgraded(model: Model) -> Model:
    if not OLDEST <= model.opset < TARGET:
        return model
    editor = Editor(model)
    editor.apply(_upgrade, nested=True)
    for each in editor.proto.opset_import:
        if each.domain in OWN_DOMAINS:
            each.version = TARGET
    return editor.finished()


def _upgrade(editor: Editor, node: Original) -> str | Sequence[str] | None:
    require(editor.model.opset >= _OBSOLETE.get(node.operator, 0), f"{node.operator} is obsolete")
    changed_in, rule = _RULES.get(node.operator, (0, None))
    return rule(editor, node) if rule and editor.model.opset < changed_in else None


def _clip(editor: Editor, node: Original) -> str:
    (x,), bounds = node.inputs, (node.take("min"), node.take("max"))
    limits = ("" if bound is None else editor.number(bound, x) for bound in bounds)
    return editor.add("Clip", x, *limits, **node.rest())


def _pad(editor: Editor, node: Original) -> str:
    (x,), pads, value = node.inputs, np.array(node.take("pads"), np.int64), node.take("value")
    filling = "" if value is None else editor.number(value, x)
    return editor.add("Pad", x, pads, filling, **node.rest())


def _slice(editor: Editor, node: Original) -> str:
    """DynamicSlice has its bounds as inputs already."""
    bounds = (node.take(name) for name in ("starts", "ends", "axes"))
    arrays = [np.array(each, np.int64) for each in bounds if each is not None]
    return editor.add("Slice", *node.inputs, *arrays, **node.rest())


def _top_k(editor: Editor, node: Original) -> list[str]:
    values = editor.add("TopK", *node.inputs, np.array([node.take("k")], np.int64), **node.rest())
    editor.nodes[-1].output.append(indices := editor.fresh(values))
    return [values, indices]


def _resize(editor: Editor, node: Original) -> str:
    """Also Upsample. The nearest input is rounded down on an axis that grows, and else up."""
    x, mode, listed = node.inputs[0], node.take("mode", "nearest"), node.take("scales")
    scales = node.inputs[1] if listed is None else np.array(listed, np.float32)
    known = editor.constants.get(scales) if isinstance(scales, str) else scales
    method = node.rest() | {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    no_region, one = np.empty(0, np.float32), np.ones(1, np.float32)
    grows = node.operator == "Upsample" or (known is not None and known.min() >= 1)
    if mode == "nearest" and not grows:
        shrinking, scales = editor.add("Min", scales, one), editor.add("Max", scales, one)
        x = editor.add("Resize", x, no_region, shrinking, nearest_mode="ceil", **method)
    return editor.add("Resize", x, no_region, scales, nearest_mode="floor", **method)


def _batch_norm(editor: Editor, node: Original) -> str:
    require(node.take("spatial", 1) == len(node.outputs) == 1, "it has statistics for each pixel")
    return editor.add("BatchNormalization", *node.inputs, **node.rest())


def _dropout(editor: Editor, node: Original) -> str:
    require(editor.model.used.isdisjoint(node.outputs[1:]), "its mask is of floats")
    return str(node.inputs[0])


def _scatter(editor: Editor, node: Original) -> str:
    return editor.add("ScatterElements", *node.inputs, **node.rest())


def _affine(editor: Editor, node: Original) -> str:
    """Also ImageScaler, which has a bias for each channel, and Scale."""
    (x,), biases = node.inputs, node.take("bias")
    scale, offset = node.take("scale", node.take("alpha", 1.0)), node.take("beta", 0.0)
    bias = np.array(offset if biases is None else [[[each]] for each in biases], np.float32)
    return editor.add("Add", editor.add("Mul", x, np.array(scale, np.float32)), bias)


# With the opset from which each is written as in the target.
_RULES: dict[str, tuple[int, Rule]] = {
    "Affine": (10, _affine),
    "BatchNormalization": (9, _batch_norm),
    "Clip": (11, _clip),
    "Dropout": (10, _dropout),
    "DynamicSlice": (10, _slice),
    "ImageScaler": (10, _affine),
    "Pad": (11, _pad),
    "Resize": (11, _resize),
    "Scale": (10, _affine),
    "Scatter": (11, _scatter),
    "Slice": (10, _slice),
    "TopK": (10, _top_k),
    "Upsample": (10, _resize),
}
