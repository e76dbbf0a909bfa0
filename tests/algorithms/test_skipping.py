"""Skipping the zeros of x changes no bit."""

from dataclasses import replace

import numpy as np
import pytest
from support.harness import Case, as_plan, normal

import faltung
from faltung.algorithms.base import Surroundings
from faltung.jit.target import host_target, named_target
from faltung.planner.planner import Planner
from faltung.problem.values import changed

HOST = host_target()
pytestmark = pytest.mark.skipif(not (HOST.x86 and HOST.fma), reason="it takes AVX2")
TARGETS = {"host": HOST, "avx2": named_target("avx2", HOST.triple, l1_bytes=16 << 10)}
CASES = {
    "whole panels": Case((1, 128, 7, 9), (256, 128, 1, 1), residual="out", activation="relu"),
    "ragged": Case((3, 75, 50), (333, 75, 1), bias=True),
    "several pieces": Case((1, 700, 5, 6), (192, 700, 1, 1), {"stride": (1, 2)}, bias=True),
    "taps": Case((2, 40, 7, 7), (160, 40, 3, 3), {"padding": 1}, layouts={"w": "channels_last"}),
    "groups": Case((1, 96, 20), (288, 48, 2), {"groups": 2}, layouts={"w": "channels_last"}),
    "planes": Case((1, 64, 5, 9), (144, 64, 1, 1), layout="contiguous"),
    "gradient": Case((1, 144, 5, 9), (64, 144, 1, 1), direction="dgrad"),
    "weights' gradient": Case((2, 48, 9, 23), (272, 48, 1, 1), {"stride": 2}, direction="wgrad"),
}
RAW = "whole panels", "weights' gradient"


def twins(case, target=HOST, packed=True):
    """Plans that skip, each beside the same plan that does not."""
    problem = case.problem(packed)
    with faltung.options(algorithm="direct") as options:
        planner = Planner(problem.nest(), options, packed, target, Surroundings(True, False, True))
    skipping = [c for c in planner.parts[0].ranked if getattr(c.schedule, "skipping", None)]
    for choice in (skipping[0], skipping[-1]):
        dense = replace(choice, schedule=changed(choice.schedule, skipping=None))
        yield [as_plan(problem, options, planner._executable([c])) for c in (choice, dense)]


def thinned(case, density):
    case = case.but()
    x = case.values[case.dense.inputs[0]]
    x *= np.random.default_rng(0).random(x.shape) < density
    return case


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_the_bits_are_the_dense_tiles(name, target):
    for skipping, dense in twins(CASES[name], TARGETS[target], packed=name not in RAW):
        for density in (0, 0.05, 0.5, 0.66, 1):
            case = thinned(CASES[name], density)
            assert case.run(skipping).tobytes() == case.run(dense, "start").tobytes()
        thinned(CASES[name], 0.4).check([skipping])


@pytest.mark.parametrize("operand", ["x", "w"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e-42])
@np.errstate(invalid="ignore")
def test_no_zero_hides_what_is_not_finite(operand, value):
    for name in ("whole panels", "several pieces"):
        case = thinned(CASES[name], 0.2)
        case.values[operand][-1, -1, 0, 0] = value
        skipping, dense = next(twins(case))
        np.testing.assert_array_equal(case.run(skipping), case.run(dense))
        assert np.array_equal(np.isfinite(case.run(skipping)), np.isfinite(case.expected()))


@np.errstate(invalid="ignore")
def test_no_zero_hides_a_gradient_that_is_not_finite():
    case = thinned(CASES["weights' gradient"], 0.2)
    case.values[case.dense.inputs[1]][-1, 5, 2, 3] = np.inf
    skipping, dense = next(twins(case, packed=False))
    np.testing.assert_array_equal(case.run(skipping), case.run(dense))
    assert not np.isfinite(case.run(skipping)[5]).any()


@pytest.mark.parametrize(
    ("activation", "skips"), [("relu", True), ("relu6", True), ("silu", False)]
)
def test_a_graph_looks_for_zeros_only_after_a_relu(activation, skips):
    graph = faltung.Graph()
    first = graph.conv(
        graph.input("x", (1, 8, 28, 28)), normal((256, 8, 1, 1)), activation=activation
    )
    compiled = graph.compile(graph.conv(graph.max_pool(first, 2), normal((256, 256, 1, 1))))
    nodes = compiled.profile(normal((1, 8, 28, 28)), repeats=1).nodes
    assert ("skipping zeros" in nodes[-1].plan) == (skips and not HOST.has_matrix_unit)


@pytest.mark.parametrize("options", [{"numerics": "strict"}, {"deterministic": True}])
def test_options_that_promise_the_sign_of_zero_rule_it_out(options):
    with faltung.options(**options):
        assert not any("skipping" in repr(plan) for plan in CASES["ragged"].plans(every=True))
