"""A special instruction is checked and timed before its first use on a CPU."""

import warnings
from dataclasses import replace

import pytest
from support.harness import Case

from faltung.algorithms.arithmetic import FORMS
from faltung.algorithms.base import Surroundings
from faltung.jit.target import host_target
from faltung.planner import offers, trials
from faltung.planner.database import tuning_database
from faltung.planner.planner import Planner
from faltung.problem.dtypes import numpy_dtype
from faltung.problem.options import Options

EMULATED = replace(host_target(), emulates_matrix=True, emulated_dots=("bfloat16", "int8"))
ARM = replace(EMULATED, emulates_matrix=False, features="")
HOST = replace(host_target(), emulates_matrix=False)
LAYER = Case((1, 128, 14, 14), (128, 128, 1, 1))


@pytest.fixture
def first_use(monkeypatch):
    """The emulation stands in for hardware, and the test says how long each contestant takes."""
    seconds, try_form = [2.0, 1.0], trials.try_form

    def race(runs):
        for run in runs:
            run()
        return seconds

    monkeypatch.setattr(trials, "verdicts", {})
    monkeypatch.setattr(trials, "race", race)
    monkeypatch.setattr(trials, "try_form", lambda _, form: try_form(EMULATED, form))
    monkeypatch.setattr(offers, "is_trusted", lambda _, form: trials.is_trusted(HOST, form))
    return seconds


def math_of_a_new_plan():
    planner = Planner(
        LAYER.problem().nest(), Options(), True, EMULATED, Surroundings(in_graph=True)
    )
    return planner.estimate().math


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_plain_kernels_results(form):
    assert trials.try_form(EMULATED if "matrix" in form else ARM, form).verdict != trials.WRONG


def test_a_verdict_is_kept_for_later_processes(first_use):
    assert math_of_a_new_plan() == "split bfloat16"
    [record] = tuning_database.records()
    assert record.decision[1:3] == ("trusted", "matrix split")
    first_use.reverse()
    trials.verdicts.clear()
    tuning_database.reload()
    assert math_of_a_new_plan() == "split bfloat16"


def test_a_slower_form_is_left_out_with_one_warning(first_use):
    first_use.reverse()
    with pytest.warns(RuntimeWarning, match="matrix split products.* slower") as caught:
        assert [math_of_a_new_plan() for _ in range(2)] == ["ieee"] * 2
    assert len(caught) == 1


@pytest.mark.usefixtures("first_use")
def test_a_wrong_form_is_left_out(monkeypatch):
    prepare = trials._prepare

    def without_low_parts(schedule, target, x, w):
        rounded = x.astype(numpy_dtype("bfloat16")).astype(x.dtype) if schedule.form else x
        return prepare(schedule, target, rounded, w)

    monkeypatch.setattr(trials, "_prepare", without_low_parts)
    with pytest.warns(RuntimeWarning, match="they were wrong"):
        assert math_of_a_new_plan() == "ieee"
    trials.verdicts.clear()
    with warnings.catch_warnings(action="error"):
        assert math_of_a_new_plan() == "ieee"
