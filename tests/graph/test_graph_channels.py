"""Concatenations, splits and shuffles that copy little, and norms that keep the layout."""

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
    vectors_of,
    weights,
)
from support.harness import normal

import faltung

BOTH = "channels_last", "contiguous"


def plans(compiled):
    return [row[3] for row in rows(compiled)]


def pointwise(g, x, outputs, seed=1, **more):
    return g.conv(x, weights(outputs, x.shape[1], 1, 1, seed=seed), normal((outputs,), 9), **more)


@pytest.mark.parametrize("newest_first", [False, True])
def test_a_growing_concatenation_is_never_copied(newest_first):
    def build(g, x):
        features = [pointwise(g, x, 8)]
        for seed in range(4):
            new = pointwise(g, g.relu(g.concat(features)), 5, seed)
            features = [new, *features] if newest_first else [*features, new]
        return pointwise(g, g.concat(features), 3)

    assert "copy" not in plans(check(build, (2, 4, 5, 6), declared=[(None, 4, None, None)]))


def test_concatenations_that_share_a_start_keep_their_own_ends():
    def build(g, x):
        a, b, c, d = (pointwise(g, x, 3, seed) for seed in range(4))
        return [g.concat(parts) for parts in ([a, b], [a, b, c], [a, b, d], [a, b, a, b])]

    check(build, (2, 4, 5, 6))


@pytest.mark.parametrize(
    ("order", "copies"), [((0, 1, 2), False), ((0, 2, 1), True), ((0, 1), True), ((1, 2), True)]
)
def test_all_parts_of_a_split_are_concatenated_as_one(order, copies):
    def build(g, x):
        parts = g.split(g.conv(x, weights(9, 4, 3, 3), padding=1), 3)
        return pointwise(g, g.concat([*(parts[i] for i in order), pointwise(g, parts[1], 4)]), 3)

    assert ("copy" in plans(check(build, (2, 4, 5, 6)))) == copies


def test_a_split_layer_writes_its_half_into_a_concatenation():
    def build(g, x):
        kept, changed = g.split(pointwise(g, x, 16, activation="relu"), 2)
        return pointwise(g, g.concat([kept, pointwise(g, changed, 8)]), 3)

    assert "copy" not in plans(check(build, (2, 8, 5, 6)))


@pytest.mark.parametrize("other", [(2, 12, 5, 6), (2, 1, 5, 6), (6,)])
def test_an_epilogue_after_a_concatenation_goes_into_its_layers(other):
    def build(g, x, r):
        y = g.concat([pointwise(g, x, 8), pointwise(g, x, 4, 2)])
        return g.relu(r + g.batch_norm(y, *np.exp(normal((4, 12)))))

    assert "generated" not in plans(check(build, (2, 4, 5, 6), other))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda g, y, x: g.concat([y, pointwise(g, x, 4, 2)]),
        lambda g, y, x: g.transpose(y, (0, 2, 3, 1)),
    ],
)
def test_an_epilogue_moves_into_a_layer_that_its_residual_broadcasts(arrange):
    def build(g, x):
        return g.relu(arrange(g, pointwise(g, g.mean(x, (2, 3), keepdims=True), 4) + x, x))

    check(build, (2, 4, 5, 6), declared=[(None, 4, None, None)])


@pytest.mark.parametrize(("name", "axes"), [("sum", 1), ("mean", (1, 3)), ("max", 3)])
def test_a_reduction_of_few_terms(name, axes):
    shapes = (3, 2, 19, 2), (3, 2, 19, 1)
    check(lambda g, x, y: getattr(g, name)(x * y, axes), *shapes, layouts=BOTH)


def test_slices_of_everything_and_divisions_by_one_vanish():
    def build(g, x):
        return g.relu(g.slice(g.concat([pointwise(g, x, 6)]), 1, 0, 6) / 1)

    assert fused(check(build, (2, 4, 5, 6))) == ["conv + relu"]
    check(lambda g, x: g.slice(x, 1, step=-1) * 1 + x * (x / 1), (2, 4, 5, 6))


@pytest.mark.parametrize(("middle", "left"), [((24, 5, 2), 1), ((5, 24, 2), 2)])
def test_reshapes_between_transposes_copy_once_if_their_axes_nest(middle, left):
    def build(g, x):
        patches = g.transpose(g.reshape(x, (12, 2, 5, 2)), (1, 0, 2, 3))
        return g.relu(g.reshape(g.transpose(g.reshape(patches, middle), (2, 1, 0)), (1, 10, 24)))

    assert fused(check(build, (1, 6, 4, 10))).count("transpose") == left


def shuffled(g, x, groups):
    batch, channels, *sizes = x.shape
    split = g.reshape(x, (batch, groups, channels // groups, *sizes))
    return g.reshape(g.transpose(split, (0, 2, 1, 3, 4)), x.shape)


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
@pytest.mark.parametrize(("groups", "size"), [(2, 29), (3, 16), (4, 3), (8, 17)])
def test_a_channel_shuffle_moves_every_value(groups, size, vector_bytes):
    x = normal((2, groups * size, 3, 5), 0)
    with vectors_of(vector_bytes):
        compiled = compile_graph(lambda g, x: shuffled(g, x, groups), (None, x.shape[1], None, 5))
        for layout in BOTH:
            (y,) = run_guarded(compiled, [x], layout, channels_last=layout == "channels_last")
            assert np.array_equal(y, shuffled(Reference(), tensor(x), groups))


def test_a_shuffle_reads_the_parts_of_a_concatenation_where_they_are():
    def build(g, x):
        for seed in range(2):
            kept, changed = g.split(x, 2)
            x = shuffled(g, g.concat([kept, pointwise(g, changed, 18, seed)]), 2)
        return x

    assert fused(check(build, (2, 36, 5, 6))).count("concat + reshape + transpose + reshape") == 2


@pytest.mark.parametrize("algorithm", [None, "winograd", "gemm"])
def test_a_residual_after_the_activation_is_fused(algorithm):
    def build(g, x):
        return g.relu(g.conv(x, weights(20, 20, 3, 3), padding=1)) + x

    with faltung.options(algorithm=algorithm):
        assert fused(check(build, (2, 20, 9, 8), layouts=BOTH)) == ["conv + relu + add"]


@pytest.mark.parametrize("other", [(1, 6, 1, 1), (3, 6, 4, 5), (5,)])
def test_a_late_residual_may_broadcast_either_way(other):
    def build(g, x, r):
        return g.activation(r + g.relu(g.conv(x, weights(6, 1, 3, 3), padding=1, groups=6)), "tanh")

    check(build, (1, 6, 4, 5), other)


@pytest.mark.parametrize(
    ("bias", "window", "moves"),
    [
        (True, {}, True),
        (True, {"ceil_mode": True}, True),
        (True, {"padding": 1}, False),
        (False, {"padding": 1}, True),
    ],
)
def test_an_average_pool_goes_before_a_pointwise_layer(bias, window, moves):
    def build(g, x):
        y = g.conv(x, weights(32, 6, 1, 1), normal((32,), 2) if bias else None)
        return g.avg_pool(y, 2, **window)

    assert (fused(check(build, (2, 6, 7, 8)))[0] == "avg_pool") == moves


def exported_group_norm(g, x, groups, own_affine):
    each = [
        normal((groups,), seed) if own_affine else np.float32([seed] * groups) for seed in (1, 0)
    ]
    y = g.instance_norm(g.reshape(x, (x.shape[0], groups, -1)), *each)
    weight, bias = (g.constant(normal((x.shape[1], 1, 1), seed)) for seed in (3, 4))
    return g.relu(g.reshape(y, x.shape) * weight + bias)


@pytest.mark.parametrize("own_affine", [False, True])
@pytest.mark.parametrize("declared", [None, [(None, 4, None, None)]])
def test_an_exported_group_norm_is_applied_by_the_next_layer(own_affine, declared):
    def build(g, x):
        y = exported_group_norm(g, pointwise(g, x, 24), 4, own_affine)
        return g.conv(y, weights(3, 24, 3, 3), padding=1)

    compiled = check(build, (2, 4, 15, 11), declared=declared)
    images = [row for row in rows(compiled) if row[2].endswith("15x11")]
    assert len(images) == 2 + own_affine  # a second weight and bias make the formula too long


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((2, 40, 19, 23), 20), ((1, 6, 70, 71), 1), ((3, 35, 1, 3), 35), ((2, 4, 3, 4, 5), 2)],
)
def test_group_norm_in_either_layout(shape, groups, dtype):
    check(lambda g, x: g.group_norm(x, groups), shape, layouts=BOTH, dtype=dtype)


def normalised(x, groups):
    compiled = compile_graph(lambda g, x: g.group_norm(x, groups), x.shape)
    return run_guarded(compiled, [x], "channels_last")[0]


@pytest.mark.parametrize("value", [0.1, -1234.567, 3e30, 1e-42])
def test_group_norm_of_a_constant_is_exactly_zero(value):
    assert not normalised(np.full((1, 18, 37, 29), value, np.float32), 3).any()


@pytest.mark.parametrize("outlier", [0, 1e5])
def test_group_norm_does_not_cancel_far_from_zero(outlier):
    x = normal((1, 16, 64, 64), 0) + np.float32(1e4)
    x[..., 0, 0] += outlier
    expected = Reference().group_norm(tensor(x), 4).numpy()
    last_place = np.spacing(np.float32(1e4)) / x.std()
    np.testing.assert_allclose(normalised(x, 4), expected, rtol=2e-6, atol=0.6 * last_place)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_spoils_only_its_group(value):
    x = normal((2, 12, 20, 20), 0)
    x[1, 4, 7, 9] = value
    assert_matches(normalised(x, 4), Reference().group_norm(tensor(x), 4))


def test_a_deterministic_group_norm_ignores_the_layout_and_the_batch():
    x = normal((3, 12, 20, 20), 0)
    with faltung.options(deterministic=True):
        compiled = compile_graph(lambda g, x: g.group_norm(x, 4), (None, *x.shape[1:]))
    assert np.array_equal(run_guarded(compiled, [x], "channels_last")[0][1:2], compiled(x[1:2]))
