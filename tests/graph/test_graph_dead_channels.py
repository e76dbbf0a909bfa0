"""Channels with weights of zero cost nothing, and leave NaN and Inf where they were."""

import numpy as np
import pytest
from support.graph_harness import (
    Reference,
    assert_matches,
    check,
    compile_graph,
    rows,
    tensor,
    weights,
)
from support.harness import normal

DEAD = np.arange(48) % 3 != 1


def pruned(w, axis):
    np.moveaxis(w, axis, 0)[DEAD] = 0
    w[(0,) * w.ndim] = 1  # and 17 channels with it
    return w


def widths(build):
    """Of each node, after a check on an image with an Inf of each sign and a NaN."""
    x = normal((2, 5, 12, 13), 0)
    x[1, 0, 0, 0], x[1, 1, 11, 5], x[1, 2, 0, 12] = np.inf, -np.inf, np.nan
    compiled = compile_graph(build, (None, 5, None, None))
    ours, expected = compiled(x), build(Reference(), tensor(x)).numpy()
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(ours), finite)
    assert 0.5 < finite.mean() < 1
    assert_matches(ours[finite], expected[finite], steps=3)
    return [int(row[2].split("x")[1]) for row in rows(compiled)]


def expanded(g, x, activation, w=None):
    w = pruned(weights(48, 5, 1, 1), 0) if w is None else w
    return g.conv(x, w, normal((48,), 2) - 0.7, activation=activation)


@pytest.mark.parametrize("activation", ["relu6", "silu"])
def test_one_channel_stands_in_for_the_constants_even_beside_padding(activation):
    def build(g, x):
        y = g.avg_pool(expanded(g, x, activation), 2, stride=1, padding=1)
        return g.conv(y, weights(16, 48, 2, 2), padding=1)

    assert widths(build) == [32, 32, 16]


def test_negative_constants_keep_their_maxima_beside_padding():
    def build(g, x):
        y = g.avg_pool(expanded(g, x, None), 2, stride=1, padding=1)
        return g.conv(g.max_pool(y, 2), weights(16, 48, 1, 1))

    check(build, (2, 5, 12, 13))


def test_only_zeros_stay_constant_through_a_depthwise_layer():
    def build(g, x):
        y = expanded(g, x, "relu6")
        y = g.conv(y, weights(48, 1, 3, 3), normal((48,), 3), padding=1, groups=48)
        return g.conv(y, weights(16, 48, 1, 1))

    assert widths(build) == [32, 32, 16]


@pytest.mark.parametrize(
    ("activation", "sign", "width"), [("relu", None, 32), ("relu", -1, 48), ("relu6", None, 48)]
)
def test_unread_channels_go_if_the_rest_carry_their_infinities(activation, sign, width):
    w = weights(48, 5, 1, 1)
    if sign:
        w[~DEAD, 0], w[0, 0] = sign, sign

    def build(g, x):
        return g.conv(expanded(g, x, activation, w), pruned(weights(16, 48, 1, 1), 1))

    assert widths(build) == [width, 16]


def test_channels_that_are_also_a_residual_stay():
    def build(g, x):
        y = expanded(g, x, "relu")
        return g.conv(y, weights(48, 48, 1, 1)) + y

    assert widths(build) == [48, 48]


def test_whole_numbers_stay_exact_in_linear_layers():
    x, first, bias, second = (np.rint(9 * normal(s)) for s in ((3, 5), (48, 5), (48,), (16, 48)))
    first[DEAD] = 0
    compiled = compile_graph(
        lambda g, x: g.linear(g.relu(g.linear(x, first, bias)), second), x.shape
    )
    assert np.array_equal(compiled(x), np.maximum(x @ first.T + bias, 0) @ second.T)
    assert rows(compiled)[0][2] == "3x32"


def test_a_layer_of_nothing_but_zeros_gives_its_bias():
    def build(g, x):
        y = expanded(g, x, "relu", np.zeros((48, 5, 1, 1), np.float32))
        return g.conv(y, np.zeros((16, 48, 1, 1), np.float32), normal((16,), 4))

    assert widths(build) == [16, 16]
