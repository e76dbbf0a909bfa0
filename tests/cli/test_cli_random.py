"""The `random` workload, and the options of `faltung bench` that find slow layers in it."""

import json
from importlib.util import find_spec

import pytest
from typer.testing import CliRunner

import faltung
from faltung.bench import peers, timing
from faltung.bench.layers import image_shape
from faltung.bench.measure import Measured
from faltung.bench.random_layers import KINDS, MOST_FLOP
from faltung.bench.workloads import load_workload
from faltung.cli import app, bench

SPEED_UPS = [2.0, 0.5, None, 0.95, 3.0]


def run(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments], catch_exceptions=False)


def layers(word):
    return load_workload([word]).layers


@pytest.fixture
def _fixed_times(monkeypatch):
    speed_ups = iter(SPEED_UPS)

    def measure(layer, settings):
        ratio = next(speed_ups)
        plan = faltung.plan(layer.problem)
        return Measured(layer, plan, 1.0, {"PyTorch": ratio} if ratio else {}, None)

    monkeypatch.setattr(bench, "measure", measure)
    monkeypatch.setattr("faltung.bench.measure.measure_peak_flops", lambda threads: 1e11)
    monkeypatch.setattr("faltung.bench.measure.installed_peers", lambda *_: {"PyTorch": None})


def test_a_seed_gives_one_list_of_which_the_count_takes_the_start():
    assert layers("random") == layers("random:0") == layers("random:0:300")
    assert layers("random:7:20") == layers("random:7:40")[:20] != layers("random:8:20")


def test_the_layers_are_distinct_small_and_varied():
    drawn = layers("random")
    problems = [layer.problem for layer in drawn]
    assert len(set(problems)) == len({layer.name for layer in drawn}) == 300
    assert max(layer.flop for layer in drawn) <= MOST_FLOP
    assert {layer.name.partition("_")[0] for layer in drawn} == set(KINDS)
    assert {problem.rank for problem in problems} == {1, 2, 3}
    assert {problem.x_shape[0] for problem in problems} >= {1, 2, 8, 32}
    assert {image_shape(problem, "y")[1] for problem in problems} >= {1, 2, 3, 12, 17}
    assert any(problem.transposed and problem.groups > 1 for problem in problems)
    assert any(max(problem.stride) >= 32 for problem in problems)


def test_the_layers_have_gradients_and_take_a_dtype(gradient):
    for layer in load_workload(["random:1:100"], "float64").layers:
        assert layer.towards(gradient).problem.dtype == "float64"


@pytest.mark.usefixtures("_fixed_times")
def test_worst_lists_the_lowest_speed_ups_with_shapes_that_replay():
    result, drawn = run("random:0:5", "--worst", "2"), layers("random:0:5")
    rows = [line for line in result.stdout.splitlines() if "x_shape=" in line]
    assert [row.split()[0] for row in rows] == [drawn[1].name, drawn[3].name]
    shape = rows[0][rows[0].index("x_shape=") :].strip()
    assert layers(f"faltung_verbose call {shape} ms=0")[0].problem == drawn[1].problem
    assert "4 layers with a peer: 2 below 1x, 1 below 0.9x" in result.stdout


@pytest.mark.usefixtures("_fixed_times")
def test_worst_in_json_keeps_the_totals_of_all():
    document = json.loads(run("random:0:5", "--worst", "3", "--json").stdout)
    assert [layer["speed_up"] for layer in document["layers"]] == [0.5, 0.95, 2.0]
    assert document["totals"]["forward"]["count"] == 5


@pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
def test_only_the_chosen_peers_run(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)
    result = run("random:0:2", "--peer", "torch", "--rounds", "1", "--verify", "--json")
    assert result.exit_code == 0
    assert list(json.loads(result.stdout)["totals"]["forward"]["peer_seconds"]) == ["PyTorch"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("random:x", "SEED is 'x'"),
        ("random:1:0", "COUNT is '0'"),
        ("random:1:99999", "COUNT is 99999"),
        ("random:1:2:3", "expected random:SEED:COUNT"),
        ("random:0:1 --peer caffe", "expected one of torch, onnxruntime, openvino, ncnn"),
        ("random:0:1 --peer ncnn", "ncnn is not installed"),
        ("random:0:1 --peer torch --no-peers", "--no-peers"),
        ("random:0:1 --worst 3 --regret", "--regret"),
        ("random:0:1 --worst 3", "--worst needs a peer"),
    ],
)
def test_bad_arguments(arguments, message, monkeypatch):
    monkeypatch.setattr(peers, "find_spec", lambda package: None)
    result = run(*arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr
