"""Products of computed matrices, softmax and attention, against float64."""

import pickle

import numpy as np
import pytest
from support.graph_harness import (
    Reference,
    assert_matches,
    check,
    compile_graph,
    fused,
    rows,
    run_guarded,
    tensor,
)
from support.harness import normal

import faltung
from faltung.graph.analysis.reach import NotLocalError, Reach

BOTH = "contiguous", "channels_last"


def flipped(g, x):
    return g.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def working(compiled):
    """What was fused into each node that is no view."""
    return [kinds for _, kinds, _, plan in rows(compiled) if plan != "view"]


def varying(*shapes):
    return [(None,) * len(shape) for shape in shapes]


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 3, 37, 21), (2, 3, 21, 70)],
        [(2, 1, 3, 9, 300), (4, 1, 300, 17)],
        [(230, 5), (2, 5, 7)],
        [(3, 1, 40), (3, 40, 19)],
        [(3, 19, 40), (3, 40, 1)],
        [(50, 3, 3), (50, 3, 3)],
        [(7,), (2, 7, 5)],
        [(2, 5, 7), (7,)],
        [(7,), (7,)],
        [(2, 6, 0), (2, 0, 8)],
        [(0, 6, 5), (1, 5, 8)],
    ],
    ids=str,
)
def test_matmul(shapes):
    check(lambda g, a, b: g.matmul(a, b), *shapes, declared=varying(*shapes))


def test_transposed_and_sliced_factors_are_not_copied():
    def build(g, a, b):
        return g.matmul(flipped(g, a), g.slice(b, 3, None, None, -2))

    compiled = check(build, (2, 3, 21, 37), (2, 3, 21, 70), layouts=BOTH, dtype="float64")
    assert working(compiled) == ["matmul"]


def test_a_long_sum_keeps_its_accuracy():
    a = np.full((1, 5, 3_000_000), 0.1, np.float32)
    y = compile_graph(lambda g, a: g.matmul(a, flipped(g, a)), a.shape)(a)
    np.testing.assert_allclose(y, 3e6 * float(a[0, 0, 0]) ** 2, 1e-5)


def test_a_product_is_not_finite_exactly_where_a_factor_makes_it_so():
    a, b = normal((2, 9, 11), 0), normal((2, 11, 21), 1)
    a[0, 8, 10], b[1, 0, 20] = np.nan, np.inf
    y = compile_graph(lambda g, a, b: g.matmul(a, b), a.shape, b.shape)(a, b)
    assert_matches(y, tensor(a) @ tensor(b))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bchw,bnc->bnhw", [(2, 6, 5, 7), (2, 9, 6)]),
        ("...ij, ...jk", [(2, 1, 6, 5), (3, 5, 7)]),
        ("bA,aA", [(6, 5), (7, 5)]),
        ("ij,jk,kl->li", [(6, 5), (5, 7), (7, 8)]),
        ("ijx,jk->ik", [(6, 1, 3), (5, 7)]),
        ("i,j->ij", [(6,), (7,)]),
        ("bi,bi->", [(3, 6), (3, 6)]),
        ("i...j->j...", [(3, 4, 5)]),
    ],
)
def test_einsum(subscripts, shapes):
    check(lambda g, *x: g.einsum(subscripts, *x), *shapes, declared=varying(*shapes))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.matmul(x, x), "columns of the first factor .* got 4 and 3"),
        (lambda g, x: g.matmul(x, g.sum(x)), "must have an axis"),
        (lambda g, x: g.einsum("iij", x), "takes a diagonal"),
        (lambda g, x: g.einsum("ij", x), "does not fit an operand with 3 axes"),
        (lambda g, x: g.einsum("ijk,k", x), "is for 2 operands"),
        (lambda g, x: g.einsum("ijk->l", x), "the result's letters"),
        (lambda g, x: g.attention(x, x, g.sum(x, (0, 1))), "v must have two axes"),
        (lambda g, x: g.attention(x, x, x, normal((2, 3), 0)), "do not broadcast"),
    ],
)
def test_errors_name_their_cause(build, message):
    with pytest.raises(ValueError, match=message):
        compile_graph(build, (3, 3, 4))


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        ([(2, 3, 70, 15), (2, 3, 300, 15), (2, 3, 300, 9)], {}),
        ([(2, 3, 170, 8), (1, 3, 160, 8), (1, 1, 160, 8)], {"causal": True}),
        ([(1, 2, 60, 150), (1, 2, 33, 150), (1, 2, 33, 20), (60, 33)], {"scale": -2.0}),
        ([(1, 6, 60, 8), (1, 2, 33, 8), (1, 2, 33, 8), (2, 1, 1, 33)], {"grouped": True}),
        ([(2, 3, 8), (2, 40, 8), (2, 40, 5), (3, 40)], {"causal": True}),
        ([(1, 6, 1100), (1, 7, 1100), (1, 7, 1000)], {}),
        ([(2, 9, 8), (2, 0, 8), (2, 0, 5)], {}),
        ([(2, 9, 0), (2, 6, 0), (2, 6, 5)], {}),
    ],
    ids=["blocks", "causal", "mask", "grouped", "few queries", "long", "no keys", "no features"],
)
def test_attention(shapes, settings):
    check(lambda g, *x: g.attention(*x, **settings), *shapes, declared=varying(*shapes))


def scaled_and_masked(g, q, k, v, mask):
    scores = g.matmul(q * 0.5, flipped(g, k) * 0.25)
    return g.matmul(g.softmax(g.activation(scores, "tanh") * 3 + mask), v)


def values_first(g, q, k, v, mask):
    weights = g.softmax(mask + g.matmul(q, flipped(g, k)) / 3)
    return g.matmul(flipped(g, v), flipped(g, weights))


def down_the_columns(g, q, k, v, mask):
    scores = g.einsum("bhjd,bhid->bhji", k, q) - flipped(g, mask)
    powers = g.exp(scores - g.max(scores, 2, keepdims=True))
    return g.einsum("bhji,bhjd->bhid", powers / g.sum(powers, 2, keepdims=True), v)


SHAPES = (1, 2, 60, 8), (1, 2, 200, 8), (1, 2, 200, 12), (60, 200)


@pytest.mark.parametrize("build", [scaled_and_masked, values_first, down_the_columns])
def test_attention_that_is_spelled_out_stores_no_scores(build):
    compiled = check(build, *SHAPES)
    assert len(working(compiled)) == 1, compiled
    assert compiled._latest.arena_bytes < 4 * 60 * 200
    arrays = [normal(shape, 0) for shape in SHAPES]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(compiled))(*arrays), compiled(*arrays))


def test_weights_that_are_read_elsewhere_are_stored():
    def build(g, q, k, v, mask):
        weights = g.softmax(g.matmul(q, flipped(g, k)) + mask)
        return weights, g.matmul(weights, v)

    assert working(check(build, *SHAPES)) == ["matmul", "add + softmax", "matmul"]


def test_heads_are_split_and_joined_without_a_copy():
    def build(g, x):
        heads = g.transpose(g.reshape(x, (2, 60, 3, 4, 8)), (2, 0, 3, 1, 4))
        y = g.attention(*(g.reshape(each, (2, 4, 60, 8)) for each in g.split(heads, 3, 0)))
        return g.relu(g.reshape(g.transpose(y, (0, 2, 1, 3)), (2, 60, 32)))

    assert working(check(build, (2, 60, 96), layouts=["contiguous"])) == ["attention", "relu"]


@pytest.mark.parametrize("queries", [4, 60])
@pytest.mark.parametrize(
    "build", [values_first, lambda g, *x: g.attention(*x)], ids=["spelled out", "attention"]
)
def test_masks_and_values_that_are_not_finite(build, queries):
    shapes = (4, queries, 8), (4, 200, 8), (4, 200, 12), (queries, 200)
    q, k, v, mask = (normal(shape, seed) for seed, shape in enumerate(shapes))
    mask[0], mask[1, :150], mask[2, 50:] = -np.inf, -np.inf, np.finfo(np.float32).min
    q[0, 3, 0], k[1, 199, 0], v[2, 7, 3], v[3] = np.nan, np.inf, np.nan, v[3] * 5e37
    (y,) = run_guarded(compile_graph(build, *shapes), [q, k, v, mask])
    expected = build(Reference(), *map(tensor, (q, k, v, mask)))
    for ours, theirs in zip(y, expected, strict=True):
        assert_matches(ours, theirs)


def test_a_samples_attention_does_not_depend_on_strides_batch_or_threads():
    x, results = normal((3, 2, 200, 8), 0), []
    for threads, samples in (1, x[:1]), (2, np.asfortranarray(x)):
        with faltung.options(deterministic=True, threads=threads):
            compiled = compile_graph(
                lambda g, x: (g.attention(x, x, x), g.softmax(g.matmul(x, flipped(g, x)))),
                samples.shape,
            )
        results.append([y[0] for y in compiled(samples)])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("length", [5, 45, 3000, 140_000])
def test_softmax_keeps_the_accuracy_of_its_small_weights(length):
    x = normal((4, length), 0) * 15
    x[1, 1:], x[2], x[3, 2] = -np.inf, -np.inf, np.nan
    compiled = compile_graph(lambda g, x: g.softmax(x * 0.5), (None, None))
    np.testing.assert_allclose(*run_guarded(compiled, [x]), tensor(x / 2).softmax(-1), 5e-6, 1e-44)
    assert fused(compiled) == ["mul + softmax"]


def test_tiles_are_exact_only_along_axes_that_nothing_mixes():
    shape = 6, 7, 40

    def network(build):
        return compile_graph(build, (None, None, 40))._network

    attention = network(lambda g, x: g.attention(x, x, x))
    by_rows = network(lambda g, x: g.layer_norm(g.matmul(x, normal((1, 40, 20), 0))))
    assert Reach(attention, shape, 0).outputs[0].axis == 0
    assert Reach(by_rows, shape, 1).outputs[0].axis == 1
    for each, axis in (attention, 1), (by_rows, 2), (network(lambda g, x: g.softmax(x)), 2):
        with pytest.raises(NotLocalError, match="the whole axis"):
            Reach(each, shape, axis)


def test_a_boolean_mask_hides_where_it_is_false():
    allowed = normal((60, 200), 0) > 0
    allowed[3] = False
    compiled = compile_graph(lambda g, *x: g.attention(*x, allowed), *SHAPES[:3])
    arrays = [normal(shape, 1) for shape in SHAPES[:3]]
    expected = Reference().attention(*map(tensor, arrays), np.where(allowed, 0, -np.inf))
    assert_matches(compiled(*arrays), expected)


def test_their_formulas_may_hold_sizes_that_vary():
    def build(g, x):
        scores = g.matmul(x, flipped(g, x)) / x.shape[1]
        return g.layer_norm(g.matmul(g.softmax(scores), x)) * x.shape[0], g.softmax(x / x.shape[1])

    check(build, (2, 9, 40), declared=[(None, None, 40)])
