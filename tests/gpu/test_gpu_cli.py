"""`--device cuda` on the command line, and the benchmark behind `make gpu-check`."""

import json
import runpy
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import faltung
from faltung.bench import gpu as on_gpu
from faltung.bench import selection
from faltung.cli import app, cache

LAYER = "mb1ic4ih4oc4kh2"


@pytest.fixture(autouse=True)
def _small_peak(gpu, monkeypatch):
    monkeypatch.setattr(on_gpu, "PEAK_SIDE", 8)


def run(*arguments, status=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_bench_verifies_each_direction_beside_the_library(gpu):
    flags = "--device cuda --dtype float16 --direction all --verify --rounds 1 --json"
    report = json.loads(run("bench", LAYER, *flags.split()).stdout)
    assert report["machine"] == gpu.target.machine
    assert [layer["direction"] for layer in report["layers"]] == ["forward", "dgrad", "wgrad"]
    for layer in report["layers"]:
        assert (layer["problem"]["device"], layer["plan"]["math"]) == ("cuda:0", "half")
        assert 0 < layer["error"] < 1e-3
        assert list(layer["peer_seconds"]) == [gpu.target.library]


@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
def test_the_peer_does_the_same_job(direction):
    fused = {"bias": True, "activation": "relu6"} if direction == "forward" else {}
    shapes = (2, 5, 6, 4), (2, 3, 2, 6)
    keywords = {"stride": 2, "groups": 2, "data_format": "channels_last", "residual": True}
    case = on_gpu.GpuCase(
        faltung.Problem(*shapes, **keywords, **fused, direction=direction, device="cuda")
    )
    (call,) = on_gpu.library_calls(case, 1)
    assert call().cpu().numpy() == pytest.approx(case.reference(), abs=1e-4)


def test_what_tune_finds_is_what_explain_shows(gpu):
    gpu.computes = False
    run("tune", LAYER, "--device", "cuda")
    faltung.cache_clear()
    shown = run("explain", LAYER, "--device", "cuda").stdout
    assert "on cuda:0" in shown
    assert "remembered from the tuning database" in shown
    assert cache.usage_json()["tuning"]["usable"] == 1
    regret = run("bench", LAYER, "--device", "cuda", "--regret", "--json").stdout
    assert json.loads(regret)["layers"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--device gpu", "device must be"),
        ("--device cuda --dtype float64", "on cuda:0, must be float32"),
        ("--device cuda --algorithm fft", "unknown on a GPU"),
        ("--algorithm vendor", "unknown on the CPU"),
        ("--device cuda --peer ncnn", "the only peer is torch"),
    ],
)
def test_mistakes_are_named(flags, cause):
    assert cause in run("bench", LAYER, *flags.split(), status=2).stderr


def test_the_hardware_benchmark_reports_on_each_goal(gpu, monkeypatch, capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))
    suites = script["suites"]()
    assert [len(layers) for layers, _ in suites.values()] == [23, 8, 23, 4]
    (layer,) = selection.select([LAYER], *[None] * 5, False, "float16", "cuda").layers
    small = {name: ([script["fused"](layer)], goal) for name, (_, goal) in suites.items()}
    monkeypatch.setitem(script["main"].__globals__, "suites", lambda: small)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--workers", "0"])
    with faltung.options(algorithm="vendor"):
        script["main"]()
    assert capsys.readouterr().out.count("x in all: the goal of") == len(suites)
