"""Calls whose workspace cannot be allocated."""

import sys

import pytest
from support.harness import FAMILIES, Case, assert_close, run_python

import faltung
from faltung.system.pool import scratch_pool

LAYERS = {
    "winograd": Case((1, 64, 28, 28), (64, 64, 3, 3), {"padding": 1}),
    "direct": Case((1, 64, 28, 28), (32, 64, 3, 3), {"padding": 2, "dilation": 2}),
    "dots": Case((1, 64, 40, 40), (2, 64, 2, 2), {"padding": 2, "dilation": 2}),
    "deep dots": Case((1, 1024, 9, 9), (1, 1024, 2, 2), {"padding": 1}),
    "phases": Case((1, 64, 56, 56), (64, 64, 3, 3), {"padding": 1, "stride": 2}).going("dgrad"),
}


@pytest.fixture
def refusals(monkeypatch):
    """The sizes that were asked of a pool that has nothing to give."""
    sizes = []

    def refuse(size):
        sizes.append(size)
        raise MemoryError

    faltung.cache_clear()
    monkeypatch.setattr(scratch_pool, "take", refuse)
    yield sizes
    faltung.cache_clear()


@pytest.mark.parametrize("name", LAYERS)
def test_a_call_succeeds_and_does_not_ask_again(refusals, name):
    case = LAYERS[name]
    assert_close(case.call(), case.expected())
    asked = len(refusals)
    assert asked
    assert_close(case.call(), case.expected())
    assert len(refusals) == asked


@pytest.mark.parametrize("name", LAYERS)
def test_weights_that_are_packed_already_still_serve(request, name):
    case = LAYERS[name]
    with faltung.options(threads=2):  # the blocks of many would fit the stack
        plan, placed = faltung.plan(case.problem(packed=True)), case.place()
    first, packed = placed[plan.problem.inputs[0]].array, plan.pack(placed["w"].array)
    assert plan.workspace_bytes
    request.getfixturevalue("refusals")
    assert_close(plan(first, packed), case.expected())
    assert (plan.algorithm, plan.workspace_bytes) == ("direct", 0)


@pytest.mark.parametrize("options", [{"deterministic": True}, {"algorithm": "winograd"}], ids=str)
def test_options_that_fix_the_algorithm_raise(refusals, options):
    with faltung.options(**options), pytest.raises(MemoryError, match="bytes of workspace"):
        LAYERS["winograd"].call()


def test_a_weight_gradient_falls_back_too(refusals):
    case = FAMILIES["dense"].but(x_shape=(2, 19, 40, 40)).going("wgrad")
    assert_close(case.call(), case.expected())
    assert refusals


CAPPED = """
import resource
import numpy as np
import faltung
import faltung.jit.llvm  # which would not fit under the cap, if a kernel is not cached
from faltung.api.call import planner_for
from faltung.planner.database import tuning_database
from faltung.planner.tuning import remember
from faltung.problem.options import current_options

random = np.random.default_rng(0)
x = random.standard_normal((1, 1024, 6, 6), np.float32)
w = random.standard_normal((1024, 1024, 3, 3), np.float32)
problem = faltung.Problem(x.shape, w.shape)
with faltung.options(workspace_limit=0):
    expected = faltung.conv(x, w)
(part,) = planner_for(problem, current_options()).parts
remember(part, max(part.ranked, key=lambda choice: choice.workspace_bytes))
y, records = np.empty_like(expected), tuning_database.records()
wanted = faltung.plan(problem).workspace_bytes
assert wanted > 128 << 20

used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + wanted // 2, resource.RLIM_INFINITY))
faltung.conv(x, w, out=y)
assert np.linalg.norm(y - expected) < 1e-5 * np.linalg.norm(expected)
assert faltung.plan(problem).workspace_bytes <= wanted // 2
assert tuning_database.records() == records
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_under_a_real_memory_cap():
    run_python(CAPPED)
