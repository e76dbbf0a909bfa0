"""Pooling, resizing and padding."""

from __future__ import annotations

from math import floor, prod
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
from faltung.graph.sizes import are_known, derive
from faltung.jit.tracing import unbranched
from faltung.onnx._converters.convolutions import SAME, require_agreement, require_centred, sliding
from faltung.onnx._converters.lookups import pooled_indices
from faltung.onnx._converters.node_view import NodeView, converts, require
from faltung.onnx._values import BYTES, FLOATS
from faltung.pickles import stored

_PADDING_MODES = {
    "constant": "constant",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}


def _pool(graph: Graph, node: NodeView, kind: str, x: Any, counts_padding: bool = False) -> Any:
    window, ceil_mode = sliding(node, x.ndim - 2), node.attribute("ceil_mode", 0)
    kernel, padding = node.attribute("kernel_shape"), window["padding"]
    require(not ceil_mode or padding != "valid", "runtimes differ on VALID with ceil_mode")
    is_dilated = max(window["dilation"]) > 1
    require_agreement(not is_dilated or padding not in SAME, "SAME with dilation")
    if kind != "max":  # which ONNX Runtime refuses to shift
        require_centred(window, x.shape[2:], kernel)
    ceil_mode = ceil_mode and not isinstance(padding, str)
    # What ONNX Runtime's average makes of the part of a window that an input is too small for.
    overhang = "padding" if node.opset < 19 and not ceil_mode else "nothing"
    steps = window["stride"], padding, window["dilation"]
    y = graph._pool(kind, x, kernel, steps, ceil_mode, counts_padding, overhang)
    if kind == "max" and is_dilated and x.dtype in FLOATS:  # its taps may all miss the input
        return graph.maximum(y, float(np.finfo(x.dtype).min))
    return y


@converts("MaxPool")
def max_pool(graph: Graph, node: NodeView) -> Any:
    x, is_by_column = node.tensor(0, FLOATS + BYTES), node.attribute("storage_order")
    y = _pool(graph, node, "max", x)
    return [y, pooled_indices(graph, x, y, bool(is_by_column))] if any(node.wanted[1:]) else y


@converts("AveragePool")
def average_pool(graph: Graph, node: NodeView) -> Any:
    return _pool(graph, node, "mean", node.tensor(0), node.attribute("count_include_pad", 0))


@converts("LpPool")
def lp_pool(graph: Graph, node: NodeView) -> Any:
    x, p = node.tensor(0), node.attribute("p", 2)
    return _pool(graph, node, "sum", abs(x) ** p) ** (1 / p)


@converts("GlobalAveragePool")
def global_average_pool(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0)
    return graph.mean(x, range(2, x.ndim), keepdims=True)


@converts("GlobalMaxPool")
def global_max_pool(graph: Graph, node: NodeView) -> Any:
    x = node.tensor(0)
    return graph.max(x, range(2, x.ndim), keepdims=True)


@converts("GlobalLpPool")
def global_lp_pool(graph: Graph, node: NodeView) -> Any:
    x, p = node.tensor(0), node.attribute("p", 2)
    return graph.sum(abs(x) ** p, range(2, x.ndim), keepdims=True) ** (1 / p)


@converts("LRN")
def local_response_norm(graph: Graph, node: NodeView) -> Any:
    """A pool along the channels."""
    x, size = node.tensor(0), node.attribute("size")
    batch, channels, *sizes = x.shape
    rows = graph.transpose(graph.reshape(x * x, (batch, channels, prod(sizes))), (0, 2, 1))
    mean = graph.avg_pool(rows, size, stride=1, padding=[((size - 1) // 2, size // 2)])
    mean = graph.reshape(graph.transpose(mean, (0, 2, 1)), x.shape)
    base = mean * node.attribute("alpha", 1e-4) + node.attribute("bias", 1.0)
    return x * base ** -node.attribute("beta", 0.75)


@converts("Resize")
def resize(graph: Graph, node: NodeView) -> Any:
    x, mode = node.tensor(0, FLOATS + BYTES), node.attribute("mode", "nearest")
    method = {
        "mode": mode,
        "coordinates": node.attribute("coordinate_transformation_mode", "half_pixel"),
        "rounding": node.attribute("nearest_mode", "round_prefer_floor"),
        "cubic_coefficient": node.attribute("cubic_coeff_a", -0.75),
    }
    node.attribute("extrapolation_value")  # of tf_crop_and_resize, which the graph refuses
    require(not node.attribute("antialias"), "antialias is not supported")
    require(
        not node.attribute("exclude_outside") or mode != "cubic", "exclude_outside is not supported"
    )
    require(method["coordinates"] != "tf_crop_and_resize", "tf_crop_and_resize is not supported")
    targets = _resize_targets(node, x.shape)
    spatial = range(2, x.ndim) if x.ndim <= 5 else range(0)
    if targets.keys() & set(spatial):
        x = _resized(graph, x, [targets.pop(a, (x.shape[a], 1.0)) for a in spatial], method)
    for axis, target in targets.items():  # each other axis becomes the length of a signal
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        rows = graph.transpose(
            graph.reshape(x, (prod(before), x.shape[axis], prod(after))), (0, 2, 1)
        )
        rows = graph.transpose(_resized(graph, rows, [target], method), (0, 2, 1))
        x = graph.reshape(rows, (*before, target[0], *after))
    return x


def _resize_targets(node: NodeView, shape: Any) -> dict[int, tuple[Any, Any]]:
    """The new size and the scale of each axis that may change. The scale may be None."""
    axes = node.axes(len(node.inputs), len(shape)) or range(len(shape))  # never an input
    scales, sizes = node.sizes(2), node.sizes(3)
    policy, old = node.attribute("keep_aspect_ratio_policy", "stretch"), [shape[a] for a in axes]
    require(bool(scales) != bool(sizes), "it must have either scales or sizes")
    if scales:
        sizes = [n if s == 1 else derive(_scaled, n, s) for n, s in zip(old, scales, strict=True)]
    elif policy == "stretch":
        scales = [None] * len(axes)
    else:
        pick = {"not_larger": min, "not_smaller": max}[policy]
        scale = derive(pick, tuple(map(derive, [_ratio] * len(old), sizes, old)))
        scales, sizes = [scale] * len(axes), [derive(_scaled, n, scale, 0.5) for n in old]
    if None not in scales and not (are_known(*scales) and max(scales) >= 2):  # which is no copy
        scales = [derive(_unless_copied, s, (*sizes,), (*old,)) if s != 1 else s for s in scales]
    return {
        axis: (size, scale)
        for axis, size, scale in zip(axes, sizes, scales, strict=True)
        if size != shape[axis] or scale not in (None, 1)
    }


@stored("onnx.scaled")
def _scaled(size: int, scale: float, added: float = 0.0) -> int:
    """In float32, as other runtimes have it: 10 times 0.7 must not become 6."""
    return floor(unbranched(_product_in_float32, size, scale) + added)


def _product_in_float32(size: int, scale: float) -> float:
    return float(np.float32(size) * np.float32(scale))


@stored("onnx.ratio")
def _ratio(new: int, old: int) -> float:
    return float(np.float32(new) / np.float32(old))


@stored("onnx.unless_copied")
def _unless_copied(scale: float, sizes: Any, old: Any) -> float:
    """ONNX Runtime copies an input whose shape stays, whatever the scales."""
    return 1.0 if sizes == old else scale


def _resized(graph: Graph, x: Any, targets: list[tuple[Any, Any]], method: dict[str, Any]) -> Any:
    sizes, scales = zip(*targets, strict=True)
    arithmetic = "float64" if x.dtype == np.float64 else "onnxruntime"  # which has no such resize
    return graph._resize(
        x, sizes, None if None in scales else scales, **method, arithmetic=arithmetic
    )


@converts("Pad")
def pad(graph: Graph, node: NodeView) -> Any:
    x, pads, mode = (
        node.tensor(0, FLOATS + BYTES),
        node.sizes(1),
        _PADDING_MODES[node.attribute("mode", "constant")],
    )
    axes = node.axes(3, x.ndim) or list(range(x.ndim))
    pairs: list[Any] = [(0, 0)] * x.ndim
    for axis, begin, end in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if not are_known(begin, end) or min(begin, end) < 0:
            stop = derive(_cropped_end, x.shape[axis], begin, end)
            x = graph.slice(x, axis, derive(max, -begin, 0), stop)
        pairs[axis] = derive(max, begin, 0), derive(max, end, 0)
    (value,) = (node.numbers(2) if mode == "constant" else None) or [0.0]
    return graph.pad(x, pairs, mode, value) if any(pair != (0, 0) for pair in pairs) else x


@stored("onnx.cropped_end")
def _cropped_end(size: int, begin: int, end: int) -> int:
    require(size + min(begin, 0) + min(end, 0) >= 0, f"pads {begin, end} crop more than {size}")
    return size + min(end, 0)
