"""The families for unusual shapes: transforms of any kernel, narrow channels, clipped taps."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from support.corner_cases import CORNERS, check_mask, frugal
from support.graph_harness import (
    Reference,
    assert_matches,
    compile_graph,
    fused,
    run_guarded,
    tensor,
)
from support.harness import Case, assert_close, normal

import faltung
from faltung.jit.target import host_target
from faltung.planner.planner import Planner

# For each family, a layer whose kernels most tests share, and so compile once.
LAYERS = {
    "fft": Case((2, 9, 14, 19), (10, 9, 7, 7), {"padding": 3}),
    "interleaved": Case((2, 9, 13, 16), (10, 9, 3, 3), {"padding": 3, "dilation": 3}),
    "split": Case((2, 9, 41), (10, 9, 13), {"padding": 6}),
    "spectral": Case((2, 2, 40, 70), (3, 2, 9, 11), {"padding": 4}),
    "clipped": Case((2, 9, 5, 6), (10, 9, 7, 7), {"padding": 3}),
    "planar": Case((2, 3, 17, 21), (2, 3, 3, 5), {"padding": 2, "stride": 2}),
    "bundles": Case((2, 10, 9, 11), (10, 2, 3, 3), {"padding": 1, "groups": 5}),
    "sliding": Case((2, 16, 6, 29), (16, 1, 3, 17), {"padding": (1, 8), "groups": 16}),
    "dots": Case((2, 16, 9, 11), (1, 16, 3, 3), {"padding": 1}),
    "gemm": Case((2, 3, 19, 23), (10, 3, 4, 4), {"padding": 1, "stride": 5}),
}
each_family = pytest.mark.parametrize("name", CORNERS)


def plan_for(name, case, packed=True, target=None, seed=0):
    corner = CORNERS[name]
    plan = corner.plan(case, np.random.default_rng(seed), packed, target)
    assert plan.algorithm == corner.algorithm
    assert plan.configuration.startswith(corner.family)
    return plan


@each_family
def test_drawn_layers(name):
    for seed in range(3):
        case, plan = CORNERS[name].sample(seed, form=list(CORNERS).index(name))
        assert plan.configuration.startswith(CORNERS[name].family)
        case.check([plan])
        check_mask(case, plan, seed)


@each_family
def test_repairs_and_the_fallback_on_the_same_packing(name):
    case = LAYERS[name]
    plan = plan_for(name, case)
    case.check([plan, frugal(plan)])
    for seed in range(3):
        check_mask(case, plan, seed)


def test_a_kernel_that_is_longer_than_any_transform():
    x, w = normal((1, 1, 150_000)), normal((1, 1, 70_000), 1)
    spectra = (np.fft.rfft(a.astype(float), 1 << 18) for a in (x, w[..., ::-1]))
    expected = np.fft.irfft(np.multiply(*spectra))[..., 69_999:150_000]
    with faltung.options(algorithm="fft"):
        assert_close(faltung.conv(x, w), expected)


@pytest.mark.parametrize("name", ["fft", "interleaved", "sliding"])
def test_weight_gradients(name):
    case = LAYERS[name].going("wgrad")
    plan = plan_for(name, case)
    case.check([plan])
    check_mask(case, plan, 0)


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("name", ["spectral", "planar", "bundles"])
def test_other_widths_where_the_lanes_are_not_plain_channels(name, vector_bytes):
    target = replace(host_target(), vector_bytes=vector_bytes, registers=32)
    LAYERS[name].check([plan_for(name, LAYERS[name], target=target)])


@pytest.mark.parametrize("name", ["interleaved", "spectral", "clipped", "planar", "bundles"])
def test_an_activation_of_the_input(name, monkeypatch):
    """Sigmoid tells padding from activated zeros, and a NaN sends a block to the repair."""
    case, random = LAYERS[name], np.random.default_rng(0)
    x, w = case.values["x"].copy(), case.values["w"]
    x[0, 0, 2, 3] = np.nan

    def build(g, x):
        return g.conv(g.activation(x, "sigmoid"), w, **case.geometry)

    monkeypatch.setattr(Planner, "choose", lambda self: CORNERS[name].executable(self, random))
    compiled, expected = compile_graph(build, x.shape), build(Reference(), tensor(x))
    assert_matches(run_guarded(compiled, [x], "channels_last", channels_last=True), expected)
    assert fused(compiled)[0].startswith("sigmoid + conv")


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("fft", Case((1, 1024, 14, 14), (8, 1024, 7, 7), {"padding": 3})),
        ("fft", Case((8, 64, 2, 2), (8, 64, 7, 7), {"padding": 3})),
        ("interleaved", Case((1, 1024, 7, 7), (8, 1024, 3, 3), {"padding": 3, "dilation": 3})),
        ("spectral", Case((1, 512, 8, 8), (3, 512, 27, 27), {"padding": 13})),
        ("clipped", Case((1, 512, 8, 8), (10, 512, 27, 27), {"padding": 13})),
    ],
)
def test_accuracy_on_long_sums_that_lie_much_in_the_padding(name, case):
    assert_close(case.run(plan_for(name, case)), case.expected())


@each_family
def test_strict_plans_sum_directly(name):
    with faltung.options(numerics="strict"):
        algorithms = {plan.algorithm for plan in LAYERS[name].plans([True], ["fft", "winograd"])}
    assert not algorithms


@pytest.mark.parametrize("name", ["fft", "interleaved", "spectral"])
def test_deterministic_bits_depend_on_the_sample_alone(name):
    case = LAYERS[name]
    x = normal((5, *case.x_shape[1:]))
    x[0, 0, 0, 0] = x[3, 0, -1, -1] = np.nan
    with faltung.options(deterministic=True, algorithm=CORNERS[name].algorithm):
        together = case.call(x=x)
        with faltung.options(threads=1):
            for sample in (1, 3):
                alone = case.call(x=np.asfortranarray(x[sample : sample + 1]))
                np.testing.assert_array_equal(alone[0], together[sample])


@each_family
@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
def test_a_deterministic_plan_needs_no_workspace(name, direction):
    with faltung.options(deterministic=True, workspace_limit=0):
        assert faltung.plan(LAYERS[name].going(direction).problem()).workspace_bytes == 0


def test_deterministic_unfolding_fits_the_limit_at_any_batch():
    geometry = {"dilation": (7, 3), "padding": ((10, 7), (2, 1)), "padding_mode": "replicate"}
    case = Case((32, 24, 13, 9), (2, 24, 5, 3), geometry)
    with faltung.options(deterministic=True, workspace_limit=0):
        np.testing.assert_array_equal(case.call()[:1], case.call(x=case.values["x"][:1]))


@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry"),
    [
        ((1, 8, 2 * 10**6), (8, 8, 10**6), {"padding": "same"}),
        ((1, 8, 4, 4), (8, 8, 10**6, 3), {"padding": (10**6 // 2, 1)}),
        ((1, 8, 40, 20), (8, 8, 9, 9), {"stride": (1, 10**9)}),
        ((1, 8, 20, 20), (8, 8, 5, 5), {"dilation": (1, 10**9), "padding": "same"}),
    ],
)
def test_planning_takes_no_step_for_each_tap(x_shape, w_shape, geometry, direction):
    problem, calls = faltung.Problem(x_shape, w_shape, **geometry, direction=direction), [0]

    def count(*_):
        calls[0] += 1
        assert calls[0] < 10**6

    sys.setprofile(count)
    try:
        faltung.plan(problem)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("algorithm", ["winograd", "fft"])
def test_transforms_refuse_a_dilation_that_leaves_their_lines_empty(algorithm):
    problem = faltung.Problem((1, 8, 20), (8, 8, 5), dilation=10**9, padding="same")
    with faltung.options(algorithm=algorithm), pytest.raises(ValueError, match="dilation"):
        faltung.plan(problem)


@pytest.mark.parametrize("channels", [5, 16, 19])
@pytest.mark.parametrize(("dilation", "padding"), [(1, 1), (2, 2), (3, (0, 7)), (9, 9)])
def test_strips_serve_any_channel_count_and_dilation(channels, dilation, padding):
    geometry = {"dilation": dilation, "padding": [padding] * 2, "groups": channels}
    case = Case((2, channels, 8, 23), (channels, 1, 3, 3), geometry, bias=True, residual="out")
    plans = case.plans([True], ["depthwise"])
    case.check([plan for plan in plans if plan.configuration.startswith("sliding")])


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 3, 37, 41), (20, 3, 7, 7), {"stride": 2, "padding": 3}, layout="contiguous"),
        Case((1, 3, 47, 51), (16, 3, 11, 11), {"stride": 4, "padding": 2}),
        Case((1, 11, 17, 9), (16, 11, 5, 3), {"stride": (2, 1)}, layout="contiguous"),
        Case((1, 2, 99), (6, 1, 10), {"stride": 5, "groups": 2}, bias=True),
        Case((1, 2, 6, 13, 15), (8, 2, 3, 5, 4), {"stride": (1, 2, 3), "padding": 1}),
    ],
    ids=lambda case: str(case.w_shape),
)
def test_stems_with_their_phases_stacked_as_channels(case):
    plans = [p for p in case.plans(algorithms=["winograd"]) if "stacked" in p.configuration]
    case.check(plans)
    spoilt = case.but()
    spoilt.values["x"].flat[::401] = np.nan
    np.testing.assert_allclose(spoilt.run(plans[0]), spoilt.expected(), 1e-3, 1e-3)


def test_stacked_phases_share_no_packing_between_strides():
    def packings(stride):
        case = Case((1, 1, 60), (16, 1, 4), {"stride": stride})
        plans = case.plans([True], ["winograd"], every=True)
        return {plan._call.packing for plan in plans if "stacked" in plan.configuration}

    halved, thirded = packings(2), packings(3)
    assert halved
    assert thirded
    assert not halved & thirded
