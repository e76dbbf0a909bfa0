"""Plans for more threads than this machine may have, and the tool that predicts their speed."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support.harness import assert_close, channels_last, normal

import faltung
from faltung.algorithms.costs import Work
from faltung.api.reference import reference_wgrad
from faltung.jit.target import named_target
from faltung.planner.offers import Offers


def choice_for(threads, x_shape, w_shape, direction="forward", **options):
    settings = {"memory_format": "channels_last", "packed": direction == "forward"}
    problem = faltung.Problem(x_shape, w_shape, padding="same", direction=direction, **settings)
    with faltung.options(threads=threads, **options):
        (choice,) = faltung.plan(problem)._call.executable.choices
    return choice


def test_a_layer_takes_the_threads_that_pay():
    tiny, small, large = (
        choice_for(128, (1, 64, side, side), (64, 64, 1, 1)).threads for side in (2, 28, 1024)
    )
    assert tiny == 1
    assert 4 <= small <= 32
    assert large >= 64


def test_threads_share_the_bandwidth_of_memory():
    computing, streaming = (Work(10_000, {unit: 1e9}) for unit in ("fma_cycle", "memory_byte"))
    assert computing.cycles(16) / computing.cycles(64) == pytest.approx(4, 0.02)
    assert streaming.cycles(16) / streaming.cycles(64) == pytest.approx(2, 0.02)


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
@pytest.mark.parametrize(
    ("channels", "side", "taps"), [(512, 28, 1), (128, 28, 3), (384, 10, 3), (512, 7, 3)]
)
def test_many_threads_get_enough_tasks(isa, channels, side, taps):
    nest = choice_for(1, (1, channels, side, side), (channels, channels, taps, taps)).schedule.nest
    with faltung.options(threads=32) as options:
        offers = Offers(nest, options, True, named_target(isa, "x86_64-unknown-linux-gnu"))
    assert offers.best().threads >= 28
    assert offers.best().cycles <= 1.15 * offers.ranked[0].cycles


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_large_weight_gradient_of_few_weights_keeps_64_threads_busy(deterministic):
    choice = choice_for(
        64, (64, 16, 112, 112), (16, 16, 3, 3), "wgrad", deterministic=deterministic
    )
    assert choice.schedule.shares >= 64


def test_a_weight_gradient_in_many_shares_has_the_same_bits_on_any_threads():
    x, dy, shape = *(channels_last(normal((8, 16, 128, 128), n)) for n in (0, 1)), (16, 16, 3, 3)
    fixed = {"deterministic": True, "algorithm": "direct"}
    assert choice_for(1, x.shape, shape, "wgrad", **fixed).schedule.shares > 32
    results = []
    for threads in (1, 2, 48):
        with faltung.options(threads=threads, **fixed):
            results.append(faltung.conv_wgrad(x, dy, shape, padding=1))
    assert_close(results[0], reference_wgrad(x, dy, shape, padding=1))
    np.testing.assert_array_equal(results[1:], results[:-1])


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "many_cores.py"))


def test_the_simulation_steals_and_pays_for_it(tool):
    simulate, delays = tool["simulate"], tool["Delays"](barrier=0.5, steal=0.25, launch=0)
    assert simulate([1] * 8, [8], delays) == 8
    assert simulate([1] * 8, [2] * 4, delays) == 2.5
    assert simulate([9, 1, 1, 1], [10, 2], delays) == 9.5
    assert simulate([3, 3, 1, 1], [4, 2], delays) == 2 + 0.25 + 3 + 0.5  # a thief shares nothing


def test_the_replay_runs_each_task_once(tool):
    x, w = channels_last(normal((1, 64, 56, 56))), normal((64, 64, 1, 1), 1)
    stopwatch, out = tool["Stopwatch"](), np.zeros_like(x)
    with faltung.options(threads=8), stopwatch.installed():
        expected = faltung.conv(x, w, residual=out)
        steps, launches, _ = stopwatch.record(
            lambda: faltung.conv(x, w, residual=out, out=out), tool["shares_of"]
        )
    np.testing.assert_array_equal(out, expected)
    assert (len(steps[-1]), launches) == (8, 1)
