"""Convolutions and matrix products."""

from __future__ import annotations

from typing import Any

from faltung.graph.graph import Graph
from faltung.graph.sizes import are_known
from faltung.onnx import _runtime
from faltung.onnx._converters.node_view import NodeView, converts, require

SAME = "same", "same_lower"
_NAMED_PADDINGS = {"VALID": "valid", "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}


def sliding(node: NodeView, rank: int) -> dict[str, Any]:
    """Stride, dilation and padding on so many spatial axes, as convolutions and pools have them."""
    pads, auto_pad = (
        node.attribute("pads") or [0] * 2 * rank,
        node.attribute("auto_pad") or "NOTSET",
    )
    stride, dilation = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    require(len(pads) == 2 * len(stride) == 2 * len(dilation) == 2 * rank, "ranks disagree")
    require(auto_pad == "NOTSET" or not any(pads), "it has both pads and auto_pad")
    pairs = list(zip(pads[:rank], pads[rank:], strict=True))
    padding = pairs if auto_pad == "NOTSET" else _NAMED_PADDINGS[auto_pad]
    return {"stride": stride, "dilation": dilation, "padding": padding}


def require_agreement(agrees: bool, subject: str) -> None:
    """Where ONNX Runtime departs from the specification it answers, if it is there to be asked."""
    require(agrees or not _runtime.is_installed(), f"runtimes differ on {subject}")


def require_centred(window: dict[str, Any], sizes: Any, kernel: Any) -> None:
    """Where SAME leaves the end of an axis unread, ONNX Runtime pads by a negative amount."""
    if window["padding"] in SAME:
        for size, step, taps in zip(sizes, window["stride"], kernel, strict=True):
            last = (size - 1) % step + 1 if are_known(size) else step
            is_centred = are_known(taps) and last - taps < 2
            require_agreement(is_centred or step < 3, "SAME with so long a stride")


def forward_geometry(node: NodeView, x: Any, w: Any) -> dict[str, Any]:
    geometry = _geometry(node, w)
    if max(geometry["dilation"]) == 1:  # ONNX Runtime has no dilated SAME to differ from
        require_centred(geometry, x.shape[2:], w.shape[2:])
    return geometry


def _geometry(node: NodeView, w: Any) -> dict[str, Any]:
    kernel = tuple(node.attribute("kernel_shape") or w.shape[2:])
    require(kernel == w.shape[2:], f"kernel_shape is {kernel}, but the weights are {w.shape}")
    return sliding(node, w.ndim - 2) | {"groups": node.attribute("group", 1)}


@converts("Conv")
def conv(graph: Graph, node: NodeView) -> Any:
    x, w = node.tensor(0), node.tensor(1)
    return graph.conv(x, w, node.optional(2), **forward_geometry(node, x, w))


@converts("ConvTranspose")
def conv_transpose(graph: Graph, node: NodeView) -> Any:
    x, w = node.tensor(0), node.tensor(1)
    geometry, rank = _geometry(node, w), w.ndim - 2
    extra = list(node.attribute("output_padding") or [0] * rank)
    wanted = (node.attribute("output_shape") or [])[-rank:]
    if wanted or geometry["padding"] in SAME:
        require(are_known(w.shape, x.shape[2:] if wanted else ()), "output_shape needs fixed sizes")
        pairs = []
        for axis, step in enumerate(geometry["stride"]):
            total = (w.shape[2 + axis] - 1) * geometry["dilation"][axis] + 1 + extra[axis] - step
            if wanted:
                total += x.shape[2 + axis] * step - wanted[axis]
                extra[axis], total = extra[axis] + max(-total, 0), max(total, 0)
            less, more = total // 2, total - total // 2
            pairs.append((less, more) if geometry["padding"] == "same" else (more, less))
        geometry["padding"] = pairs
    return graph.conv_transpose(x, w, node.optional(2), output_padding=extra, **geometry)


@converts("Gemm")
def gemm(graph: Graph, node: NodeView) -> Any:
    a, b, c = node.tensor(0), node.tensor(1), node.optional(2)
    require(b.ndim == 2, "the second factor is not one matrix")
    if node.attribute("transA") and a.ndim > 1:
        a = graph.transpose(a, (*range(a.ndim - 2), -1, -2))
    b = b if node.attribute("transB") else graph.transpose(b, (1, 0))
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    if c is not None and c.shape == b.shape[:1] and alpha == beta == 1:
        return graph.linear(a, b, c)
    y = graph.linear(a, b) if alpha == 1 else graph.linear(a, b) * alpha
    return y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)


@converts("MatMul")
def matmul(graph: Graph, node: NodeView) -> Any:
    return graph.matmul(node.tensor(0), node.tensor(1))


@converts("Einsum")
def einsum(graph: Graph, node: NodeView) -> Any:
    return graph.einsum(node.attribute("equation"), *node.tensors())
