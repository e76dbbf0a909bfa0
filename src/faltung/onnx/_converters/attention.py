"""The Attention operator, spelled out in nodes that `compile` puts together again."""

from __future__ import annotations

from functools import reduce
from math import inf
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
from faltung.graph.sizes import agreed, are_known, derive
from faltung.onnx._converters.node_view import NodeView, converts, require
from faltung.onnx._values import BOOL, FLOATS
from faltung.ort.element_types import numpy_dtype
from faltung.pickles import stored

_MASK, _PAST_KEY, _PAST_VALUE, _LENGTHS = range(3, 7)
_SWAP_HEADS = 0, 2, 1, 3


@converts("Attention")
def attention(graph: Graph, node: NodeView) -> Any:
    heads, shared = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    given = [node.tensor(position) for position in range(3)]
    q, k, v = (_by_head(graph, x, n) for x, n in zip(given, (heads, shared, shared), strict=True))
    if precision := node.attribute("softmax_precision"):
        require(numpy_dtype(precision).itemsize <= q.dtype.itemsize, "its softmax is more precise")
    past = 0
    if node.has(_PAST_KEY) or node.has(_PAST_VALUE):
        require(not node.has(_LENGTHS), "it has two kinds of cache")
        past = node.tensor(_PAST_KEY).shape[2]
        k, v = (graph.concat([node.tensor(i), x], 2) for i, x in ((_PAST_KEY, k), (_PAST_VALUE, v)))
    batch, heads, queries, _ = q.shape
    groups = agreed("the heads of K and V", (k.shape[1], v.shape[1]))

    def grouped(x: Any) -> Any:
        return graph._in_groups(graph.expand(x, (heads, 1, 1)), groups)

    def joined(x: Any) -> Any:
        return graph.reshape(x, (batch, heads, queries, x.shape[-1]))

    stages = [graph._scores(grouped(q), graph._in_groups(k, groups), node.attribute("scale"))]
    cap = node.attribute("softcap", 0.0)
    stages.append(graph.activation(stages[0] * (1 / cap), "tanh") * cap if cap > 0 else stages[0])
    bias = _bias(graph, node, q, k, past)
    stages.append(stages[1] if bias is None else stages[1] + grouped(bias))
    if bias is None:
        stages.append(graph._weights(stages[2]))
    else:  # To ONNX Runtime the lowest number masks too, and a masked row hides even a NaN.
        lowest = float(np.finfo(q.dtype).min)
        is_masked = graph._test("less_equal", grouped(graph.max(bias, -1, keepdims=True)), lowest)
        stages.append(graph._weights(graph._where(is_masked, -inf, stages[2]), "masked"))
    y = joined(graph.matmul(stages[3], graph._in_groups(v, groups)))
    if given[0].ndim == 3:
        y = graph.reshape(graph.transpose(y, _SWAP_HEADS), (batch, queries, heads * y.shape[-1]))
    mode = node.attribute("qk_matmul_output_mode", 0)
    require(mode in range(len(stages)), f"qk_matmul_output_mode is {mode}")
    return [y, k, v, joined(stages[mode])]


def _by_head(graph: Graph, x: Any, heads: int | None) -> Any:
    """As (batch, heads, length, features)."""
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads, "its inputs lack heads")
    return graph.transpose(
        graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), _SWAP_HEADS
    )


def _bias(graph: Graph, node: NodeView, q: Any, k: Any, past: Any) -> Any:
    """What its mask, its causality, its window and its lengths add to the scores, or None."""
    queries, keys, dtype = q.shape[2], k.shape[2], q.dtype
    columns, conditions, terms = _count(graph, keys, dtype), [], []
    if node.has(_LENGTHS):
        lengths = graph._cast(node.tensor(_LENGTHS, [np.dtype(np.int64)]), dtype)
        lengths = graph.reshape(lengths, (*lengths.shape, 1, 1, 1))
        conditions.append(graph._test("less", columns, lengths))
        past = lengths - queries
    places = graph.reshape(_count(graph, queries, dtype), (queries, 1)) + past
    before, after = (node.attribute(f"{side}_window_size", -1) for side in ("left", "right"))
    require(min(before, after) >= -1, "a window's size is below -1")
    if (after := 0 if node.attribute("is_causal") else after) >= 0:
        conditions.append(graph._test("less_equal", columns, places + after))
    if before >= 0:
        conditions.append(graph._test("less_equal", places - before, columns))
    if node.has(_MASK):
        mask = node.tensor(_MASK, [*FLOATS, BOOL])
        require(1 <= mask.ndim <= 4, f"its mask has {mask.ndim} axes")
        mask = graph._additive(mask, dtype) if mask.dtype == BOOL else mask
        is_whole = mask.shape[-1] == keys
        terms.append(
            mask if is_whole else graph.pad(mask, [(0, keys - mask.shape[-1])], value=-inf)
        )
    terms += [graph._additive(condition, dtype) for condition in conditions]
    return reduce(graph.add, terms) if terms else None


def _count(graph: Graph, length: Any, dtype: np.dtype[Any]) -> Any:
    numbers = derive(_numbers_below, length, dtype)
    return graph._borrow(numbers) if are_known(length) else graph._table(numbers, (length,), dtype)


@stored("onnx.numbers_below")
def _numbers_below(length: int, dtype: np.dtype[Any]) -> Any:
    return np.arange(length, dtype=dtype)
