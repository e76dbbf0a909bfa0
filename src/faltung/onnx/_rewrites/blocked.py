"""ONNX Runtime's NCHWc operators, which it saves at its highest level, as plain ones.

Their tensors have channels in blocks, which are innermost in memory and padded with zeros. Here
such a tensor has the same padded channels in the plain order, and the weights are put back in it.
"""

from __future__ import annotations

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx import _probes
from faltung.onnx._converters.node_view import require
from faltung.onnx._model import Model
from faltung.onnx._rewrites.editor import Editor, Original
from faltung.onnx._rewrites.fused import convolution
from faltung.onnx._rewrites.old_opsets import TARGET

_DOMAIN = "com.microsoft.nchwc."
_POOLS = "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"
# The other operators that it applies to blocks, since they mean the same in either order.
_ELEMENTWISE = {
    *("Add", "Sum", "Mul", "Identity", "Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "Gelu"),
    *("HardSigmoid", "HardSwish", "com.microsoft.Gelu", "com.microsoft.QuickGelu"),
}


def without_blocks(model: Model) -> Model:
    if model.opset < TARGET or not any(node.operator.startswith(_DOMAIN) for node in model.nodes):
        return model
    editor, rule = Editor(model), _Unblocking(_probes.channel_block())
    editor.apply(rule)
    hidden = (name for node in model.nodes for name in node.reads if name not in node.inputs)
    require(rule.blocked.isdisjoint([*model.outputs, *hidden]), "blocks leave the graph")
    graph = editor.proto.graph
    stated = [each for each in graph.value_info if each.name not in rule.blocked]
    graph.ClearField("value_info")
    graph.value_info.extend(stated)
    return editor.finished()


class _Unblocking:
    """The rule. It follows the `blocked` tensors, and refuses a use that depends on their order."""

    def __init__(self, block: int) -> None:
        self.block, self.blocked = block, set[str]()

    def __call__(self, editor: Editor, node: Original) -> str | None:
        if not node.operator.startswith(_DOMAIN):
            return None if self.blocked.isdisjoint(node.inputs) else self._plain(editor, node)
        kind, x = node.operator.removeprefix(_DOMAIN), node.inputs[0]
        if kind != "ReorderOutput":
            self.blocked.add(node.outputs[0])
        if kind == "Conv":
            return self._convolution(editor, node)
        require((x in self.blocked) != (kind == "ReorderInput"), f"{x!r} has the other order")
        if kind in _POOLS:
            return editor.add(kind, x, **node.rest())
        rules = {"ReorderInput": self._padded, "ReorderOutput": _cropped, "Upsample": _upsampled}
        return rules[kind](editor, node)

    def _plain(self, editor: Editor, node: Original) -> str | None:
        self.blocked.update(node.outputs)
        if node.operator == "Reshape":  # which gives the blocks an axis, so that they broadcast
            batch, _, *rest = editor.constants[node.inputs[1]].tolist()
            require([batch, *rest] in ([0, 0, 0], [0, 0, 0, self.block]), "blocks are reshaped")
            return str(node.inputs[0])
        others = [name for name in node.inputs if name and name not in self.blocked]
        joins_channels = node.operator == "Concat" and node.take("axis") == 1
        require(node.operator in _ELEMENTWISE or joins_channels, f"{node.operator} reads blocks")
        require(all(editor.constants[name].size == 1 for name in others), "orders are mixed")
        return None

    def _convolution(self, editor: Editor, node: Original) -> str:
        """Fewer inputs than a block are read in the plain order, unless it is depthwise."""
        w, groups, block = editor.constants[node.inputs[1]], node.take("group", 1), self.block
        outputs, inputs, *kernel = w.shape
        inner = block if inputs >= block else 1
        reads_blocks = inputs >= block or groups > 1
        require(reads_blocks == (node.inputs[0] in self.blocked), "its input has the other order")
        require(not node.input(3) or node.input(3) in self.blocked, "its addend is plain")
        require(groups == 1 or inputs >= block or (inputs, outputs) == (1, groups), "odd groups")
        blocks = w.reshape(outputs // block, inputs // inner, *kernel, inner, block)
        plain = np.ascontiguousarray(blocks.transpose(0, 5, 1, 4, 2, 3)).reshape(w.shape)
        return convolution(editor, node, plain, group=groups)

    def _padded(self, editor: Editor, node: Original) -> str:
        (x,), is_last = node.inputs, node.take("channels_last")
        x = editor.add("Transpose", x, perm=[0, 3, 1, 2]) if is_last else x
        channels = editor.add("Gather", editor.add("Shape", x), _integers(1))
        missing = editor.add("Mod", editor.add("Neg", channels), _integers(self.block))
        pads = editor.add("Concat", _integers(0, 0, 0, 0, 0), missing, _integers(0, 0), axis=0)
        return editor.add("Pad", x, pads)


def _cropped(editor: Editor, node: Original) -> str:
    bounds = _integers(0), _integers(node.take("channels")), _integers(1)
    y = editor.add("Slice", *node.inputs, *bounds)
    return editor.add("Transpose", y, perm=[0, 2, 3, 1]) if node.take("channels_last") else y


def _upsampled(editor: Editor, node: Original) -> str:
    scales = np.array(node.take("scales"), np.float32)
    method = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"} | node.rest()
    return editor.add("Resize", *node.inputs, np.empty(0, np.float32), scales, **method)


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)
