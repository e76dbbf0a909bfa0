"""Prices are a value: fitted from timings, stored, and kept away from deterministic plans."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import faltung
from faltung.algorithms.costs import Work
from faltung.algorithms.prices import ZEN_3, ZEN_5, shipped_prices
from faltung.api.explain import explain
from faltung.cli import app, calibrate
from faltung.jit.target import host_target
from faltung.planner.calibration import Sample, Timing, fit, regret
from faltung.planner.database import tuning_database
from faltung.planner.pricing import prices_for, store_prices
from faltung.problem.options import Options

HOST = host_target()
LAYER = faltung.Problem((1, 64, 56, 56), (64, 64, 3, 3), padding=1, memory_format="channels_last")


def test_every_set_prices_the_same_work():
    assert list(ZEN_3) == list(ZEN_5)


def test_a_fit_finds_the_prices_behind_the_timings():
    random, true = np.random.default_rng(0), {**ZEN_3, "transform": 3.9, "copy": 1.0}

    def timing(clock):
        work = Work(
            8, {name: random.uniform(0, 1e5) for name in ("fma_cycle", "transform", "copy")}
        )
        return Timing([work], 1, False, work.cycles(1, true) / clock)

    layers = [[timing(clock) for _ in range(8)] for clock in random.uniform(2.9e9, 3.1e9, 16)]
    fitted = fit(layers, ZEN_3)
    assert fitted == pytest.approx(true, rel=0.1)
    assert regret(layers, fitted) < 1.01 < regret(layers, ZEN_3)


def test_stored_prices_steer_all_plans_but_deterministic_ones():
    def algorithms():
        with faltung.options(deterministic=True):
            fixed = faltung.plan(LAYER).algorithm
        return faltung.plan(LAYER).algorithm, fixed

    store_prices(HOST, {**ZEN_3, "transform": 1e3}, 1.0)
    tuning_database.reload()
    assert algorithms() == ("direct", "winograd")


def test_prices_that_make_no_sense_stay_as_shipped():
    store_prices(HOST, {"tile": -1, "row": np.nan, "unknown": 2, "copy": 7}, 1.0)
    assert prices_for(HOST, Options()) == {**shipped_prices(HOST), "copy": 7}


def test_the_command(monkeypatch):
    samples = [Sample(32, 32 * n, 9, 1, weights) for n, weights in ((1, "packed"), (2, "cold"))]
    monkeypatch.setattr(calibrate, "SAMPLES", samples)
    printed = json.loads(CliRunner().invoke(app, ["tune", "--calibrate", "--json"]).stdout)
    assert (printed["layers"], printed["stored"]) == (2, True)
    assert 1 <= printed["regret_after"] <= printed["regret_before"]
    assert prices_for(HOST, Options()) == printed["prices"]
    refused = CliRunner().invoke(app, ["tune", "--calibrate", "resnet18"])
    assert "either a PROBLEM or --calibrate" in refused.stderr


def test_the_tiles_width_is_a_knob_that_older_records_leave_alone():
    problem = faltung.Problem((1, 96, 9, 9), (96, 96, 1, 1), memory_format="channels_last")
    assert "vectors" not in faltung.plan(problem).configuration
    [part] = explain(problem).parts
    assert any(" vectors=" in each.configuration for each in part.others)
