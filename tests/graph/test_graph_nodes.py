"""Each node of a graph, against PyTorch."""

import numpy as np
import pytest
from support.graph_harness import (
    Reference,
    assert_matches,
    check,
    compile_graph,
    tensor,
    vectors_of,
    weights,
)
from support.harness import LAYOUTS, normal

import faltung

IMAGE, VARYING = (2, 12, 9, 11), ("n", 12, "h", "w")
A, B, C, D = (normal(12, seed) for seed in range(4))
BOTH = "contiguous", "channels_last"

NODES = {
    "conv": lambda g, x: g.conv(x, weights(12, 6, 3, 3), A, padding=1, groups=2, residual=x),
    "conv_transpose": lambda g, x: g.conv_transpose(
        x, weights(12, 5, 3, 3), stride=2, padding=1, output_padding=1, groups=3
    ),
    "conv_dgrad": lambda g, x: g.conv_dgrad(x, weights(12, 4, 3, 3), x.shape, padding=1),
    "conv_wgrad": lambda g, x: g.conv_wgrad(x, x * 0.1, (12, 6, 3, 3), padding=1),
    "linear": lambda g, x: g.linear(g.transpose(x, (0, 2, 3, 1)), weights(12, 12), A),
    "arithmetic": lambda g, x: (2 - x) * -x / (abs(x) + 1) + g.sqrt(x**2) + 2**x,
    "extremes": lambda g, x: g.maximum(x, 0.5) + g.minimum(x, -x) + g.prelu(x, A[:, None, None]),
    "functions": lambda g, x: g.erf(x) + g.log(g.exp(x) + 1),
    "size as a number": lambda g, x: x / (x.shape[2] * x.shape[3]),
    "batch_norm": lambda g, x: g.batch_norm(x, A, B * B + 0.1, C, D),
    "group_norm": lambda g, x: g.group_norm(x, 3, A, B),
    "instance_norm": lambda g, x: g.instance_norm(x, A, B),
    "layer_norm": lambda g, x: g.layer_norm(x, 1, A[:, None, None], B[:, None, None]),
    "softmax": lambda g, x: g.softmax(100 * x, 1),
    "max_pool": lambda g, x: g.max_pool(x, 3, stride=2, padding=1, dilation=(1, 2), ceil_mode=True),
    "avg_pool": lambda g, x: [
        g.avg_pool(x, 4, stride=3, padding=1, ceil_mode=True, count_include_pad=counted)
        for counted in (False, True)
    ],
    "adaptive": lambda g, x: [
        pool(x, sizes) for pool in (g.adaptive_avg_pool, g.adaptive_max_pool) for sizes in (1, 4)
    ],
    "resize": lambda g, x: [
        g.resize(x, scales=2),
        g.resize(x, (5, 30)),
        g.resize(x, scales=(1.5, 0.7), mode="linear"),
        g.resize(x, (20, 4), mode="linear", coordinates="align_corners"),
        g.resize(x, (13, 13), mode="cubic"),
    ],
    "few channels": lambda g, x: [
        g.resize(g.slice(x, 1, 0, 3), scales=2, mode="linear"),
        g.max_pool(g.slice(x, 1, 0, 1), 2),
    ],
    "sum": lambda g, x: [g.sum(x), g.sum(x, 1), g.mean(x, (0, 2), True), g.mean(x, ())],
    "other reductions": lambda g, x: [g.max(x, 1), g.min(x, (2, 3)), g.prod(x, 0)],
    "concat": lambda g, x: [g.concat([x, -x, x], axis) for axis in (0, 1, -1)],
    "split": lambda g, x: [*g.split(x, [5, 7]), *g.split(x, 2, 3)],
    "slice": lambda g, x: [g.slice(x, 2, -2, None, -2), g.slice(x, 3, 5, 2)],
    "reshape": lambda g, x: [g.flatten(x), g.reshape(x, (x.shape[0], 3, -1))],
    "expand": lambda g, x: g.expand(g.slice(x, 1, 0, 1), (2, 1, 5, 1, 1)),
    "depth_to_space": lambda g, x: g.depth_to_space(x, 2),
    "varying pad": lambda g, x: g.pad(x, [(0, -x.shape[2] % 4), (x.shape[0], 0)], value=2.0),
    **{
        f"{mode} pad": lambda g, x, mode=mode: g.pad(x, [(1, 0), (2, 3), (25, 40)], mode, 1.5)
        for mode in ("constant", "reflect", "replicate", "circular", "symmetric")
    },
}


@pytest.mark.parametrize("node", NODES)
def test_node_at_two_sizes(node):
    compiled = check(NODES[node], IMAGE, declared=[VARYING])
    x = normal((1, 12, 14, 6))
    assert_matches(compiled(x), NODES[node](Reference(), tensor(x)))


@pytest.mark.parametrize("node", ["conv", "linear", "group_norm", "resize", "reflect pad"])
def test_empty_batch(node):
    compiled = compile_graph(NODES[node], VARYING)
    empty, full = (compiled(normal((batch, *IMAGE[1:]))) for batch in (0, 1))
    empty, full = (y[0] if node == "resize" else y for y in (empty, full))
    assert empty.shape == (0, *full.shape[1:])


def test_linear_without_rows():
    compiled = compile_graph(lambda g, x: g.linear(x, weights(3, 5)), (2, None, 5))
    assert compiled(normal((2, 0, 5))).shape == (2, 0, 3)


def mixed(g, x):
    return g.max_pool(g.softmax(x, 1), 2), g.sum(x, (2, 3)), g.transpose(x, (0, 3, 2, 1))


def test_any_strides():
    check(mixed, (2, 19, 5, 35), layouts=LAYOUTS)
    x = np.broadcast_to(normal((1, 19, 1, 35)), (2, 19, 5, 35))
    assert_matches(compile_graph(mixed, x.shape)(x), mixed(Reference(), tensor(x.copy())))


@pytest.mark.parametrize(("size", "dtype"), [(16, "float32"), (64, "float32"), (16, "float64")])
def test_other_vector_widths(size, dtype):
    with vectors_of(size):
        check(mixed, (2, 37, 4, 35), layouts=BOTH, dtype=dtype)


def test_every_tail():
    for channels in range(1, 35):
        check(mixed, (2, channels, 4, 5))


def test_more_transposed_operands_than_the_stack_holds():
    def build(g, *inputs):
        return sum(g.transpose(x, (1, 0)) for x in inputs)

    check(build, *[(45, 70)] * 5, layouts=["contiguous"], dtype="float64")


def test_without_axes():
    check(lambda g, x, y: [x * y, g.sum(y) + x, g.reshape(x, (1, 1))], (), (3,))


@pytest.mark.parametrize("shape", [(2, 6, 30), (1, 6, 5, 6, 7)])
def test_one_and_three_spatial_axes(shape):
    def build(g, x):
        y = g.conv(x, weights(2, 6, *[3] * (x.ndim - 2)))
        return g.avg_pool(x, 2), g.resize(y, scales=2, mode="linear")

    check(build, shape)


@pytest.mark.parametrize("padding", ["same", "same_lower", "full", [(0, 2), (1, 0)]])
def test_geometry_is_that_of_the_functions(padding):
    x, w, sliding = normal((1, 4, 7, 8)), weights(4, 4, 2, 3), {"stride": 3, "padding": padding}
    for name in ("conv", "conv_transpose"):
        graph = faltung.Graph()
        y = getattr(graph, name)(graph.input("x", x.shape), w, **sliding)
        expected = getattr(faltung, name)(x, w, **sliding)
        assert y.shape == expected.shape
        assert_matches(graph.compile(y)(x), expected)


def test_a_gradient_warns_of_what_it_assumes():
    graph = faltung.Graph()
    dy, w = graph.input("dy", (1, 4, 5, 5)), weights(4, 3, 3, 3)
    with pytest.warns(faltung.AssumptionWarning, match=r"'back'.*groups=1"):
        assert graph.conv_dgrad(dy, w, name="back").shape == (1, 3, 7, 7)
    assert graph.conv_dgrad(dy, w, groups=2).shape == (1, 6, 7, 7)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1 << 21,), 0), ((3, 70_001, 2), (1, 2)), ((2, 8, 4, 40, 40), (2, 3, 4))],
)
def test_long_reductions(shape, axes, deterministic):
    with faltung.options(deterministic=deterministic):
        check(lambda g, x: [g.mean(x + 3, axes), g.max(x, axes)], shape)


def test_a_nan_stays_in_its_window():
    x = normal((1, 8, 6, 6))
    x[0, 3, 2, 2] = np.nan

    def build(g, x):
        return g.max_pool(x, 2), g.avg_pool(x, 3), g.resize(x, scales=2), g.max(x, 1), g.min(x, 3)

    assert_matches(compile_graph(build, x.shape)(x), build(Reference(), tensor(x)))
