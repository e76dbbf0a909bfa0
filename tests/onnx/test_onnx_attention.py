"""Matrix products and attention, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import Builder, compare

from faltung.graph.ops.attention import Attention
from faltung.graph.ops.matrices import MatMul

LOWEST = np.finfo(np.float32).min
SHAPES = {"q": (2, 4, 40, 8), "k": (2, 2, 50, 8), "v": (2, 2, 50, 8)}


def products(session):
    (graph,) = session.report().graphs
    ops = [type(node.op) for node in graph._network.nodes.values()]
    return [op for op in ops if op in (Attention, MatMul)]


def feeds(b, shapes, spoiled=True):
    feed = {name: b.normal(*shape) for name, shape in shapes.items()}
    if spoiled:
        feed["q"][0, 0, :3, 0] = feed["k"][0, 1, 49, 0] = feed["v"][1, 0, 49, 2] = np.nan
    return feed


def masks(b):
    allowed = b.normal(2, 1, 40, 50) > 0
    allowed[:, :, 1] = False
    hidden = (np.where(allowed, b.normal(40, 50), np.float32(end)) for end in (-np.inf, LOWEST))
    return dict(zip(("boolean", "infinite", "lowest"), (allowed, *hidden), strict=True))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("kind", [None, "boolean", "infinite", "lowest"])
def test_masked_rows_and_nan_are_as_on_onnx_runtime(kind, causal):
    b = Builder(23)
    feed = feeds(b, SHAPES) | ({"mask": masks(b)[kind]} if kind else {})
    inputs = [b.input(name, ["n", x.shape[1], None, None], x.dtype) for name, x in feed.items()]
    session = compare(b.model(b.Attention(*inputs, is_causal=causal, softcap=3.0)), feed)
    assert products(session) == [Attention]


def test_a_cache_and_joined_heads():
    b = Builder(23)
    shapes = {
        "q": (2, 9, 32),
        "k": (2, 9, 16),
        "v": (2, 9, 16),
        "a": (2, 2, 5, 8),
        "b": (2, 2, 5, 8),
    }
    q, k, v, *past = (b.input(name, (*s[:-2], None, s[-1])) for name, s in shapes.items())
    results = b.Attention(q, k, v, "", *past, q_num_heads=4, kv_num_heads=2, is_causal=1, results=3)
    compare(b.model(*results), feeds(b, shapes, spoiled=False))


@pytest.mark.parametrize("zeroed", [False, True])
def test_attention_that_is_spelled_out_with_a_boolean_mask(zeroed):
    b = Builder()
    feed = feeds(b, SHAPES | {"q": (2, 2, 40, 8)}) | {"mask": masks(b)["boolean"]}
    q, k, v, mask = (b.input(name, x.shape, x.dtype) for name, x in feed.items())
    scores = b.MatMul(b.Mul(q, 0.6), b.Mul(b.Transpose(k, perm=[0, 1, 3, 2]), 0.6))
    weights = b.Softmax(b.Where(mask, scores, -np.inf))
    weights = b.Where(b.IsNaN(weights), 0.0, weights) if zeroed else weights
    assert products(compare(b.model(b.MatMul(weights, v)), feed)) == [Attention]


def test_products_beside_onnx_runtime():
    b = Builder()
    x = b.input("x", ("n", 3, None, 8))
    y = b.Einsum(b.MatMul(x, b.normal(3, 8, 5)), x, equation="bhia,bhic->bhac")
    z = b.MatMul(b.Transpose(x, perm=[0, 1, 3, 2]), x)
    compare(b.model(y, b.Det(z)), {"x": b.normal(2, 3, 11, 8) / 3}, native=False, tolerance=1e-3)
