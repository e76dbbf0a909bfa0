"""Norms and scales that a convolution applies as it reads."""

import pickle

import numpy as np
import pytest
from support.graph_harness import check, compile_graph, fused, run_guarded, weights
from support.harness import normal

import faltung
from faltung.planner.planner import Planner

VARYING = [(None, 13, None, None)]


def gated(g, x):
    """Other numbers for each sample, and a shift that the padding must not get."""
    shift = g.constant(normal((2 * x.shape[1], 1, 1), 5) + 2)
    return g.relu(g.concat([x, x]) * g.concat([g.max(x, (2, 3), keepdims=True)] * 2) + shift)


def has_prologue(compiled):
    return fused(compiled)[-1].startswith("mul + add + relu + conv")


@pytest.mark.parametrize(
    ("algorithm", "w_shape", "sliding"),
    [
        ("pointwise", (20, 26, 1, 1), {}),
        ("direct", (20, 26, 3, 3), {"padding": 1, "stride": 2}),
        ("direct", (20, 26, 3, 3), {"padding": 8, "dilation": 8}),
        ("direct", (1, 26, 3, 3), {"padding": 1, "padding_mode": "reflect"}),
        ("gemm", (20, 26, 3, 3), {"padding": 1}),
        ("winograd", (20, 26, 3, 3), {"padding": 1}),
        ("fft", (1, 26, 9, 9), {"padding": 4}),
    ],
)
def test_each_algorithm_reads_through_the_formula(algorithm, w_shape, sliding):
    def build(g, x):
        return g.conv(gated(g, x), weights(*w_shape), **sliding)

    with faltung.options(algorithm=algorithm):
        assert has_prologue(check(build, (3, 13, 11, 9), declared=VARYING))


def test_a_bias_and_a_residual_stand_around_the_table():
    def build(g, x):
        return g.conv(gated(g, x), weights(13, 26, 1, 1), normal((13,), 1)) + x

    compiled = check(build, (2, 13, 5, 7), layouts=("contiguous", "channels_last"))
    assert has_prologue(compiled)
    x = normal((2, 13, 5, 7), 2)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(compiled))(x), compiled(x), atol=1e-5)


def test_an_image_that_is_broadcast_to_its_scales_is_left_alone():
    def build(g, x, scales):
        return g.conv(x * scales, weights(4, 8, 2, 2))

    declared = [(None, 8, 3, 3), (None, 8, 1, 1)]
    assert fused(check(build, (1, 8, 3, 3), (2, 8, 1, 1), declared=declared)) == ["mul", "conv"]


def test_a_flat_image_is_exactly_zero_after_its_norm():
    compiled = compile_graph(
        lambda g, x: g.conv(g.group_norm(x, 3), weights(20, 27, 2, 2)), (2, 27, 13, 11)
    )
    assert not compiled(np.full((2, 27, 13, 11), 1234.567, np.float32)).any()


def test_a_nan_stays_in_its_pixel():
    def build(g, x):
        scale, shift = (normal((27, 1, 1), seed) for seed in range(2))
        return g.conv(g.relu(x * scale + shift), weights(20, 27, 1, 1)), x

    x = normal((2, 27, 5, 7), 0)
    x[1, 26, 2, 3] = np.nan
    y, _ = run_guarded(compile_graph(build, x.shape), [x], "channels_last")
    assert np.array_equal(np.isnan(y), np.isnan(x).any(1, keepdims=True).repeat(20, 1))


def test_deterministic_bits_ignore_the_layout_and_the_batch():
    x = normal((3, 13, 11, 9), 0)
    with faltung.options(deterministic=True):
        compiled = compile_graph(lambda g, x: g.conv(gated(g, x), weights(20, 26, 1, 1)), *VARYING)
    assert np.array_equal(run_guarded(compiled, [x], "channels_last")[0][1:2], compiled(x[1:2]))


@pytest.mark.parametrize(
    ("kind", "w_shape", "sliding"),
    [
        ("forward", (26, 1, 3, 3), {"padding": 1}),
        ("forward", (26, 1, 3, 3), {"padding": 2, "dilation": 2}),
        ("wgrad", (32, 1, 3, 3), {"padding": 1, "stride": 2}),
        ("wgrad", (70, 26, 1, 1), {}),
        ("wgrad", (20, 26, 1, 1), {"stride": 2}),
        ("wgrad", (64, 32, 3, 3), {"padding": 1}),
    ],
)
def test_every_family_of_a_training_step(monkeypatch, kind, w_shape, sliding):
    """Only weights that are not constant, and gradients, get these prologues."""
    groups = w_shape[0] if w_shape[1] == 1 else 1
    x_shape = 2, w_shape[1] * groups // 2, 11, 9
    y_shape = faltung.Problem((2, 2 * x_shape[1], 11, 9), w_shape, groups=groups, **sliding).y_shape

    def build(g, x, other):
        if kind == "forward":
            return g.conv(gated(g, x), other, groups=groups, **sliding)
        return g.conv_wgrad(gated(g, x), other, w_shape, **sliding)

    def nth_family(planner):
        plans = planner.candidates()
        families.update(((plan.algorithm, plan.leading.family), plan) for plan in reversed(plans))
        return [*families.values()][turn]

    monkeypatch.setattr(Planner, "choose", nth_family)
    families, turn = {}, 0
    while turn < max(len(families), 1):
        assert has_prologue(check(build, x_shape, w_shape if kind == "forward" else y_shape))
        turn += 1
    assert families
