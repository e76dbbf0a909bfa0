"""The measured search, and what later plans make of its results."""

import json
import re
from itertools import cycle

import numpy as np
import pytest
from support.harness import ALGORITHM_NAMES, FAMILIES, assert_close, normal, run_python

import faltung
from faltung.api.explain import explain
from faltung.api.plan import timed_plans, untuned_plan
from faltung.api.reference import reference_conv
from faltung.planner import timing
from faltung.planner.database import tuning_database


def layer(batch=1, size=24, **more):
    settings = {"padding": 1, "memory_format": "channels_last", "packed": True} | more
    return faltung.Problem((batch, 32, size, size), (32, 32, 3, 3), **settings)


def rewrite(**decision):
    """Change the one stored decision, as another search or version might have."""
    (record,) = tuning_database.records()
    tuning_database.save(record._replace(decision=record.decision._replace(**decision)))
    faltung.cache_clear()


@pytest.fixture
def races(monkeypatch):
    """The number of runners in each race. Every runner is as fast as its place in the field."""
    fields = []

    def race(runners):
        fields.append(len(runners))
        return [1e-3 * (1 + place) for place in range(len(runners))]

    monkeypatch.setattr(timing, "race", race)
    faltung.cache_clear()
    return fields


@pytest.mark.parametrize("direction", ["forward", "transposed", "dgrad", "wgrad"])
def test_every_plan_that_is_found_is_timed_and_right(family, direction):
    case = family.but(geometry=family.geometry | {"stride": (1, 2)}).going(direction)
    plans = faltung.find(case.problem())
    seconds = [plan.seconds for plan in plans]
    assert seconds == sorted(seconds)
    assert seconds[0] > 0
    assert {plan.math for plan in plans} == {"ieee"}
    case.check([plans[0], plans[len(plans) // 2], plans[-1]])
    assert faltung.plan(case.problem()).configuration == plans[0].configuration


def test_find_has_every_algorithm_that_applies_and_describes_it(races):
    plans = faltung.find(layer())
    assert {plan.algorithm for plan in plans} == {"direct", "winograd"}
    for plan in plans:
        assert any("rounding" in note for note in plan.notes) == (plan.algorithm == "winograd")
    assert faltung.plan(layer()).seconds is None


def test_a_deterministic_plan_has_the_bits_of_the_option(races):
    seen = set()
    for case in (FAMILIES["dense"].but(x_shape=(1, 19, 40, 40)), FAMILIES["pointwise"]):
        with faltung.options(deterministic=True):
            expected = case.call()
            assert all(plan.deterministic for plan in faltung.find(case.problem()))
        for plan in faltung.find(case.problem()):
            seen.add(plan.deterministic)
            if plan.deterministic:
                np.testing.assert_array_equal(case.run(plan), expected)
    assert seen == {False, True}


@pytest.mark.parametrize(
    ("options", "holds"),
    [
        ({"numerics": "strict"}, lambda plan: plan.algorithm == "direct" and not plan.notes),
        ({"algorithm": "winograd"}, lambda plan: plan.algorithm == "winograd"),
        ({"workspace_limit": 0}, lambda plan: plan.workspace_bytes == 0),
        ({"workspace_limit": 200_000}, lambda plan: plan.workspace_bytes <= 200_000),
    ],
)
def test_options_filter_the_candidates_and_what_is_remembered(races, options, holds):
    faltung.find(layer())
    with faltung.options(**options):
        assert holds(faltung.plan(layer()))
        assert all(map(holds, faltung.find(layer())))


def test_measuring_leaves_the_callers_arrays_alone():
    x, w, start = normal((1, 16, 12, 12)), normal((16, 16, 3, 3), 1), normal((1, 16, 10, 10), 2)
    total = start.copy()
    with faltung.options(search="measure"):
        faltung.conv(x, w, residual=total, out=total)
    assert_close(total, reference_conv(x, w) + start)
    assert len(tuning_database.records()) == 1


@pytest.mark.parametrize("layout", ["reversed", "sliced"])
def test_measuring_at_odd_strides(layout):
    x, w = normal((2, 8, 20, 22)), normal((8, 8, 3, 3), 1)
    x = x[::-1, ::-1, ::-1] if layout == "reversed" else x[:, :, ::2, 1::3]
    with faltung.options(search="measure"):
        assert_close(faltung.conv(x, w, residual=np.zeros((), "f")), reference_conv(x, w))


def test_nearby_sizes_are_not_measured_again(races):
    with faltung.options(search="measure"):
        first = faltung.plan(layer(batch=2))
        searches = len(races)
        nearby = [faltung.plan(layer(*size)) for size in [(2, 25), (3, 24), (1, 26), (2, 19)]]
        assert len(races) == searches
        assert {(p.origin, p.configuration) for p in nearby} == {
            ("remembered", first.configuration)
        }
        assert first.origin == faltung.plan(layer(batch=2, size=96)).origin == "measured"


def test_the_heuristic_uses_a_decision_whole(races):
    faltung.find(layer())
    rewrite(algorithm="direct", configuration="frugal", threads=1)
    plan = faltung.plan(layer())
    assert (plan.algorithm, plan.configuration, plan.origin) == ("direct", "frugal", "remembered")
    assert explain(layer()).parts[0].chosen.threads == 1
    assert untuned_plan(layer()).origin == "model"
    with faltung.options(threads=faltung.problem.options.current_options().threads + 1):
        assert faltung.plan(layer()).origin == "model"


@pytest.mark.parametrize(
    "stale",
    [
        {"algorithm": "unheard_of"},
        {"algorithm": "pointwise"},
        {"math": "tf32"},
        {"configuration": ""},
        {"configuration": "F(8x8,3x3) tiles=6 across=batch panels=1 slices=1 packing=ahead"},
        {"configuration": "F(4x4,3x3) tiles=0 across=batch panels=1 slices=1 packing=ahead"},
        {"configuration": "F(4x4,3x3) tiles=6"},
    ],
    ids=str,
)
def test_a_decision_that_is_not_on_offer_is_ignored(races, stale):
    faltung.configure(threads=2)  # on many, so few tiles are better summed directly
    assert faltung.find(layer())[0].algorithm == "winograd"
    rewrite(**stale)
    assert faltung.plan(layer()).origin == "model"


def test_a_tight_limit_does_not_displace_the_unrestricted_result(races):
    faltung.configure(threads=2)
    with faltung.options(search="measure"):
        with faltung.options(workspace_limit=0):
            assert faltung.plan(layer()).origin == "measured"
        free = faltung.plan(layer())
        assert (free.origin, free.algorithm) == ("measured", "winograd")
        with faltung.options(workspace_limit=0):
            faltung.find(layer())
            assert faltung.plan(layer()).origin == "remembered"
    assert faltung.plan(layer()).configuration == free.configuration


def test_tuning_never_changes_deterministic_bits(races):
    x, w = normal((1, 32, 24, 24)), normal((32, 32, 3, 3), 1)
    with faltung.options(deterministic=True):
        expected = faltung.conv(x, w)
        faltung.find(faltung.Problem(x.shape, w.shape))
        rewrite(algorithm="direct", configuration="frugal")
        np.testing.assert_array_equal(faltung.conv(x, w), expected)


def test_a_later_process_uses_what_was_measured():
    problem = "faltung.Problem((1, 16, 12, 12), (16, 16, 3, 3))"
    script = f"import faltung, json; p = faltung.plan({problem})"
    script += "; print(json.dumps([p.origin, p.configuration]))"
    first = json.loads(run_python(script, FALTUNG_SEARCH="measure"))
    assert first[0] == "measured"
    for search in ("heuristic", "measure"):
        assert json.loads(run_python(script, FALTUNG_SEARCH=search)) == ["remembered", first[1]]


def test_timing_alone_stores_nothing(races):
    assert timed_plans(layer())
    assert not tuning_database.records()


def test_an_empty_batch_has_one_plan():
    assert [plan.seconds for plan in faltung.find(layer(batch=0))] == [0]


def test_a_race_sees_through_drift_and_drops_the_hopeless(monkeypatch):
    now, calls = [0.0], [0, 0, 0]
    # The machine's speed changes by more than the gap between the first two runners.
    slowness = cycle([1.0] * 8 + [1.3] * 8)

    def runner(index, seconds):
        def run():
            calls[index] += 1
            now[0] += seconds * next(slowness)

        return run

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    seconds = timing.race([runner(0, 1.04e-3), runner(1, 1e-3), runner(2, 3e-3)])
    assert list(np.argsort(seconds)) == [1, 0, 2]
    assert calls[2] < calls[1] / 3


def test_an_explanation_accounts_for_every_algorithm():
    explanation = explain(layer(direction="dgrad", stride=2))
    assert len(explanation.parts) == 4
    for part in explanation.parts:
        offering = {candidate.algorithm for candidate in (part.chosen, *part.others)}
        assert sorted([*offering, *part.refusals]) == sorted(ALGORITHM_NAMES)
        assert re.fullmatch(r"\w+: \d+ tasks", part.chosen.steps[-1])
