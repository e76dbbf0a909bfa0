"""The linear layer, matrix products and attention."""

from __future__ import annotations

import operator
from typing import Any

from faltung.graph.graph import Graph
from faltung.torch._compile.converters.table import converts, listed, require


@converts("linear")
def _linear(graph: Graph, input: Any, weight: Any, bias: Any = None) -> Any:
    return graph.linear(input, weight, bias)


@converts("matmul", "mm", "bmm", "mv", operator.matmul)
def _matmul(graph: Graph, input: Any, other: Any) -> Any:
    return graph.matmul(input, other)


@converts("addmm", "baddbmm")
def _add_product(
    graph: Graph, input: Any, first: Any, second: Any, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    """With a `beta` of 0, the input may hold anything."""
    require(isinstance(alpha, int | float) and isinstance(beta, int | float), "a factor varies")
    require(alpha != 0, "alpha is 0")
    y: Any = graph.matmul(first, second)
    y = y if alpha == 1 else y * alpha
    return y if beta == 0 else y + (input if beta == 1 else input * beta)


@converts(getattr, may_alias=True)
def _transposed(graph: Graph, input: Any, name: str) -> Any:
    require(name in ("T", "mT"), f"it reads {name}")
    axes = list(range(input.ndim))
    return graph.transpose(input, axes[::-1] if name == "T" else [*axes[:-2], -1, -2])


@converts("einsum")
def _einsum(graph: Graph, equation: str, *operands: Any) -> Any:
    return graph.einsum(equation, *listed(operands))


@converts("scaled_dot_product_attention")
def _attention(
    graph: Graph,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    require(dropout_p == 0, "it has dropout")
    return graph.attention(
        query, key, value, attn_mask, scale=scale, causal=is_causal, grouped=enable_gqa
    )
