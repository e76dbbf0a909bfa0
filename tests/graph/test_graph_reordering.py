"""Nodes that change places with a convolution."""

import numpy as np
import pytest
from support.graph_harness import check, compile_graph, rows, unfused, weights
from support.harness import normal

IMAGE, VARYING = (2, 48, 5, 6), [("n", 48, "h", "w")]
SCALES = normal((48, 1, 1), 2)


def working(compiled):
    return [(kinds, shape) for _, kinds, shape, plan in rows(compiled) if plan != "view"]


def test_a_scale_and_a_residual_pass_through_transposes():
    def build(g, x):
        y = g.linear(g.transpose(x, (0, 2, 3, 1)), weights(48, 48))
        return x + g.mul(g.transpose(g.transpose(y, (0, 1, 3, 2)), (0, 2, 1, 3)), SCALES)

    assert working(check(build, IMAGE, declared=VARYING))[0] == ("linear + mul + add", "2x5x6x48")


def test_a_residual_with_fewer_axes_passes_too():
    def build(g, x, other):
        return g.transpose(g.linear(x, weights(5, 6)), (0, 3, 1, 2)) + other

    assert working(check(build, IMAGE, (48, 1)))[0] == ("linear + add", "2x48x5x5")


def test_only_an_activation_passes_through_a_reshape():
    def build(g, x):
        y, z = (g.flatten(g.conv(x, weights(48, 48, 1, 1, seed=seed)), 2) for seed in (1, 2))
        return g.relu(y), g.mul(z, normal(30, 3))

    assert [kinds for kinds, _ in working(check(build, IMAGE))].count("conv + relu") == 1


@pytest.mark.parametrize("declared", [None, VARYING])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("parts", ["s", "ss", "bsb"])
def test_a_pointwise_convolution_comes_before_a_resize(parts, mode, declared):
    def build(g, x):
        def enlarged(image):
            return g.resize(image, scales=(2, 2), mode=mode)

        images = [enlarged(x * n) for n in range(1, len(parts) + 1)]
        images = [y if kind == "s" else abs(y) for kind, y in zip(parts, images, strict=True)]
        w, joined = weights(20, 48 * len(parts), 1, 1), g.concat(images) if parts[1:] else images[0]
        return g.relu(g.conv(joined, w, normal(20, 1)))

    convolved = [
        s for kinds, s in working(check(build, IMAGE, declared=declared)) if "conv" in kinds
    ]
    assert convolved == ["2x20x5x6"] * parts.count("s") + ["2x20x10x12"] * ("b" in parts)


@pytest.mark.parametrize(
    ("sizes", "w", "settings"),
    [
        ((3, 3), weights(20, 48, 1, 1), {}),
        ((10, 12), weights(200, 48, 1, 1), {}),
        ((10, 12), weights(20, 48, 1, 1), {"padding": 1}),
        ((10, 12), weights(20, 48, 1, 1), {"stride": 2}),
        ((10, 12), weights(20, 48, 2, 2), {"stride": 2}),
    ],
    ids=["shrinks", "widens", "pads", "skips", "taps"],
)
def test_other_convolutions_stay_after_it(sizes, w, settings):
    compiled = check(lambda g, x: g.conv(g.resize(x, sizes, mode="linear"), w, **settings), IMAGE)
    assert [kinds for kinds, _ in working(compiled)] == ["resize", "conv"]


@pytest.mark.parametrize(
    ("outputs", "kernel", "shape"),
    [
        (1, (2, 2), "2x4x5x6"),
        (24, (3, 2), "2x48x15x6"),
        (3, (4,), "2x12x5"),
        (6, (2, 1, 3), "2x18x10x6x2"),
        (48, (2, 2), "2x48x10x12"),
    ],
)
def test_the_taps_of_abutting_windows_become_channels(outputs, kernel, shape):
    def build(g, x):
        y = g.conv_transpose(x, weights(8, outputs, *kernel), normal(outputs, 1), stride=kernel)
        return g.activation(y, "sigmoid")

    image = (2, 8, 5, 6, 2)[: 2 + len(kernel)]
    compiled = check(build, image, declared=[(None, 8, *[None] * len(kernel))])
    assert working(compiled)[0] == ("conv_transpose + sigmoid", shape)


def test_values_that_are_not_finite_stay_in_place():
    def build(g, x):
        y = g.conv(g.resize(x, scales=(2, 3), mode="linear"), weights(8, 48, 1, 1))
        return g.conv_transpose(y, weights(8, 3, 2, 2), stride=2)

    x = normal(IMAGE, 0)
    x[0, 3, 2, 2], x[1, 0, 0, 5] = np.nan, np.inf
    with unfused():
        expected = compile_graph(build, IMAGE)(x)
    assert np.array_equal(np.isfinite(compile_graph(build, IMAGE)(x)), np.isfinite(expected))
