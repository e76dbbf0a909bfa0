"""On an Arm CPU, real or emulated: what is detected, and every family against the reference."""

import os
from dataclasses import replace

import numpy as np
import pytest
from support.family_cases import LAYERS, check_mask, each_family, plan_for
from support.harness import FAMILIES, assert_close, normal
from support.quantized_harness import REQUANTIZED, QuantizedCase

import faltung
from faltung.algorithms.arithmetic import form_of
from faltung.api.reference import reference_conv
from faltung.jit.self_check import surprises
from faltung.jit.target import host_target
from faltung.planner import trials
from faltung.system.features import MACHINE

pytestmark = pytest.mark.skipif(MACHINE != "aarch64", reason="`make test-arm` emulates one")

HOST = host_target()
# The same instructions, under Apple's conventions and with the caches of its silicon.
AS_APPLE = replace(HOST, triple="arm64-apple-darwin", l1_bytes=128 << 10, l2_bytes=3 << 20)
EMULATED = {"cortex-a53": (), "max": ("int8", "int8 squares", "bfloat16", "bfloat16 squares")}


@pytest.mark.skipif("QEMU_CPU" not in os.environ, reason="the CPU is not known beforehand")
def test_the_dot_products_are_detected():
    assert HOST.isa == "neon"
    assert HOST.native_dots == EMULATED[os.environ["QEMU_CPU"].partition(",")[0]]


def test_the_self_check_passes():
    assert surprises(HOST) == surprises(AS_APPLE if HOST.system == "linux" else HOST) == []


@each_family
def test_each_family(name):
    """The plain CPU takes Linux's conventions, and one with dot products takes Apple's."""
    case = LAYERS[name]
    is_apple = HOST.native_dots and HOST.system == "linux"
    plan = plan_for(name, case, target=AS_APPLE if is_apple else HOST)
    case.check([plan])
    check_mask(case, plan, 0)


@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
def test_each_algorithm(family, direction):
    case = family.going(direction)
    if direction == "forward":
        case = case.but(bias=True, residual="full", activation="gelu", layout="contiguous")
    planners = case.planners(False, ["direct", "pointwise", "depthwise", "winograd"])
    case.check([plan(planner.estimate()) for planner, plan in planners])


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_other_floats(dtype):
    case = FAMILIES["dense"].but(dtype=dtype, x_shape=(1, 32, 7, 9), w_shape=(32, 32, 3, 3))
    ((planner, plan),) = case.planners(True, ["direct"])
    ways = {each.math: each for each in reversed(planner.candidates())}
    case.check(list(map(plan, ways.values())))
    assert ("bfloat16" in ways) == (dtype == "bfloat16" and "bfloat16" in HOST.dots)


def test_bytes_are_exact_and_take_the_dot_products(family):
    case = QuantizedCase.of(family, numbers=REQUANTIZED)
    plans = [plan(planner.estimate()) for planner, plan in case.planners(True)]
    case.check(plans)
    if family.w_shape[1] > 1:
        forms = {plan._call.executable.leading.schedule.form for plan in plans}
        assert ("vector int8" in forms) == ("int8" in HOST.dots)


@pytest.mark.parametrize("terms", ["int8", "bfloat16"])
def test_a_trial_finds_the_dot_products_right(terms, monkeypatch):
    if terms not in HOST.dots:
        pytest.skip("this CPU has none")
    monkeypatch.setattr(trials, "race", lambda runs: [run() or 1 for run in runs])
    assert trials.try_form(HOST, form_of(terms, False)).verdict == trials.TRUSTED


def test_threads_keep_denormals():
    x, w = np.ones((1, 32, 60, 60), "float32"), np.full((32, 32, 1, 1), 2.0**-140, "float32")
    with faltung.options(threads=3):
        assert (faltung.conv(x, w) == np.float32(2.0**-135)).all()


def test_a_graph_is_saved_and_loaded(tmp_path):
    graph, x, w = faltung.Graph(), normal((1, 3, 8, 8)), normal((8, 3, 3, 3), 1) / 5
    y = graph.max_pool(graph.conv(graph.input("x", x.shape), w, activation="relu"), 2)
    graph.compile(graph.softmax(graph.mean(y, (2, 3)), 1)).save(tmp_path / "m")
    pooled = reference_conv(x, w, activation="relu").reshape(1, 8, 3, 2, 3, 2).max((3, 5))
    powers = np.exp(pooled.mean((2, 3)))
    model = faltung.load(tmp_path / "m")
    assert_close(model(x), powers / powers.sum())
    assert model._opened is None
