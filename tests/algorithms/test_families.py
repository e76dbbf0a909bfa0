"""The families for unusual shapes: transforms of any kernel, narrow channels, clipped taps."""

from dataclasses import replace

import numpy as np
import pytest
from support.family_cases import CORNERS, LAYERS, check_mask, each_family, frugal, plan_for
from support.graph_harness import (
    Reference,
    assert_matches,
    compile_graph,
    fused,
    run_guarded,
    tensor,
)
from support.harness import Case

import faltung
from faltung.jit.target import host_target
from faltung.planner.planner import Planner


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


@pytest.mark.parametrize("padding", [0, (1, 40), ((0, 2), (3, 0))], ids=str)
def test_rows_read_the_middle_of_wide_planes_in_place(padding):
    case = Case((2, 4, 40, 600), (4, 2, 2, 4), {"padding": padding, "groups": 2})
    case = case.but(layout="contiguous", bias=True, activation="relu")
    case.check([plan_for("rows", case, seed=seed) for seed in range(3)])


@pytest.mark.parametrize("name", ["fft", "interleaved", "sliding"])
def test_weight_gradients(name):
    case = LAYERS[name].going("wgrad")
    plan = plan_for(name, case)
    case.check([plan])
    check_mask(case, plan, 0)


@pytest.mark.parametrize("vector_bytes", [16, 64])
@pytest.mark.parametrize("name", ["spectral", "planar", "bundles", "rows"])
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


@each_family
def test_strict_plans_sum_directly(name):
    with faltung.options(numerics="strict"):
        algorithms = {plan.algorithm for plan in LAYERS[name].plans([True], ["fft", "winograd"])}
    assert not algorithms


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
