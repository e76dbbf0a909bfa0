"""`faltung compile`, and its files as the source of the other commands."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import saved
from support.saved import X, expected
from typer.testing import CliRunner

import faltung
from faltung.bench import timing
from faltung.cli import app


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)
    onnx.save(saved.onnx_model(), "m.onnx")
    np.save("x.npy", X.astype(float))


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_compile_then_run_and_explain():
    assert "x float32[2x8x5x7]" in command("compile m.onnx x.npy --also 2x8x5x7").stdout
    Path("m.faltung").rename("any.name")
    report = command("run any.name x.npy -o y.npy --report").stdout
    np.testing.assert_allclose(np.load("y.npy"), expected(X), atol=1e-5)
    for text in report, command("explain any.name").stdout:
        assert "It starts at once" in text
        assert "Graph 2, for 2x8x5x7" in text
    assert "Compiled for these inputs" in command("explain any.name 1x8x3x3").stdout
    calls = json.loads(command("explain any.name --json").stdout)["saved"]["calls"]
    assert calls == ["x float32[1x8x6x6]", "x float32[2x8x5x7]"]
    command("compile any.name --also 1x8x3x3 -o any.name")
    assert faltung.load("any.name")._summary.calls == [*calls, "x float32[1x8x3x3]"]


@pytest.mark.parametrize("make", [saved.graph, saved.session])
def test_bench_takes_the_saved_size(make):
    make().save("m.faltung", {"x": X})
    document = json.loads(command("bench m.faltung --peer onnxruntime --rounds 1 --json").stdout)
    peers = ["ONNX Runtime"] * (make is saved.session)
    assert list(document["model_seconds"]) == ["faltung", *peers]
    assert "float32" in command("run m.faltung x.npy --profile").stdout.splitlines()[-2]


def test_measured_plans_are_shipped(monkeypatch):
    def the_last_wins(offers, race, every_algorithm=False):
        winners.append(offers.ranked[-1].schedule.description)
        return [replace(offers.ranked[-1], seconds=1.0)]

    winners, plans = [], []
    monkeypatch.setattr("faltung.planner.planner.search", the_last_wins)
    for search in "heuristic", "measure":
        command(f"compile m.onnx 1x8x20x20 --search {search}")
        plans.append(command("explain m.faltung").stdout)
    assert [winners[0] in each for each in plans] == [False, True]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile m.onnx", "input 'x' has shape ('n', 8, 'h', 'w'); give it"),
        ("compile m.onnx x.npy -o m.onnx", "m.onnx exists and is not a saved model"),
        ("compile m.onnx x.npy -o x.npy", "x.npy exists and is not a saved model"),
        ("compile m.onnx x.npy -o absent/m", f"{Path('absent/m')}: No such file"),
        ("compile m.onnx x.npy --isa avx", "isa must name some of"),
        ("compile m.onnx 1x3x6x6", "must have shape"),
        ("run cut.faltung x.npy", "cut.faltung is truncated"),
        ("explain cut.faltung", "cut.faltung is truncated"),
        ("tune cut.faltung", "use compile --search measure"),
    ],
)
def test_mistakes(line, message):
    Path("cut.faltung").write_bytes(b"\x89faltung\1")
    result = command(line)
    assert (result.exit_code, Path("m.faltung").exists()) == (2, False)
    assert message in result.stderr
