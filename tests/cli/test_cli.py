"""`faltung bench`: its arguments, its timing and its reports."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from typer.testing import CliRunner

from faltung import Problem
from faltung.api.plan import untuned_plan
from faltung.bench import cases, peers, timing
from faltung.bench.layers import Layer
from faltung.cli import app
from faltung.cli.reports import regret
from faltung.planner.database import tuning_database

SMALL = """name,count,in_channels,out_channels,size,kernel,stride,padding,dilation,groups,transposed
dense,2,16,32,20x20,3x3,1x1,1x1,1x1,1,0
pointwise,3,16,8,9x9,1x1,1x1,0x0,1x1,1,0
signal,1,4,4,100,5,2,2,3,4,0
up,1,8,4,5x5,2x2,2x2,0x0,1x1,1,1
"""


@pytest.fixture(autouse=True)
def _short_turns(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)


def bench(*arguments, stdin=SMALL):
    return CliRunner().invoke(app, ["bench", *arguments], input=stdin, catch_exceptions=False)


def bench_json(*arguments, **stdin):
    result = bench("--json", "--no-peers", *arguments, **stdin)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def row(result, name):
    (line,) = re.findall(rf"^ *{name} .*", result.stdout, re.MULTILINE)
    return line


def test_regret_is_weighted_and_never_negative():
    problem = Problem((1, 4, 9), (4, 4, 3))
    plan = untuned_plan(problem)
    results = [
        regret.Regret(Layer("misjudged", 2, problem), plan, plan, 3, 2),
        regret.Regret(Layer("lucky search", 4, problem), plan, plan, 1, 2),
    ]
    report = regret.regret_json(results)
    total = report["totals"]["forward"]
    assert [layer["regret"] for layer in report["layers"]] == [0.5, 0]
    assert (total["regret"], total["worst_layer"]) == (0.25, "misjudged")


@pytest.mark.parametrize("options", [[], ["--plain"], ["--batch", "3", "--threads", "1"]])
def test_bench_verifies_every_layer(options):
    result = bench("-", "--no-peers", "--verify", *options)

    assert result.exit_code == 0
    for name in ("dense", "pointwise", "signal", "up", "total"):
        assert 0 < float(row(result, name).split()[-1]) < 1e-5
    assert "PyTorch" not in result.stdout


def test_all_directions():
    report = bench_json("-", "--verify", "--direction", "all")
    assert len(report["layers"]) == 12
    assert all(0 < layer["error"] < 1e-5 for layer in report["layers"])
    counts = {direction: total["count"] for direction, total in report["totals"].items()}
    assert counts == {"forward": 7, "dgrad": 7, "wgrad": 7}


def test_direction_picks_what_is_written_and_derives_the_rest():
    text = "ic4iw9oc4kw1nfirst ic4iw8oc4kw1nsecond --dir=BWD_D ic4iw8oc4kw1nsecond"
    for direction, names in [("dgrad", ["second"]), ("wgrad", ["first", "second"])]:
        layers = bench_json(text, "--direction", direction)["layers"]
        assert [(layer["name"], layer["direction"]) for layer in layers] == [
            (name, direction) for name in names
        ]


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_wrong_result_fails(monkeypatch, factor):
    exact = cases.reference_conv
    monkeypatch.setattr(cases, "reference_conv", lambda *a, **k: factor * exact(*a, **k))
    result = bench("-", "--no-peers", "--verify", "--layer", "dense", "--json")
    assert result.exit_code == 1
    assert "above 1e-05 in dense" in result.stderr
    json.loads(result.stdout, parse_constant=pytest.fail)


def test_forced_algorithm_skips_layers_that_it_cannot_run():
    result = bench("-", "--no-peers", "--algorithm", "winograd")
    assert result.exit_code == 0
    assert re.search(r"winograd F\(\dx\d, ?3x3\)  ", row(result, "dense"))
    assert "not supported" in row(result, "pointwise")
    assert "pointwise (forward): " in result.stderr


def test_nothing_to_run_fails():
    result = bench("-", "--no-peers", "--layer", "pointwise", "--algorithm", "winograd")
    assert result.exit_code == 1
    assert "no layer could run" in result.stderr


def test_layer_filter():
    result = bench("resnet18", "--no-peers", "--layer", "layer[34]_down*", "--layer", "conv1")
    names = re.findall(r"^ *(\w+) +\d+ ", result.stdout, re.MULTILINE)
    assert names == ["conv1", "layer3_downsample", "layer4_downsample", "total"]


@pytest.mark.parametrize(
    "pasted",
    [
        "./benchdnn --conv --dir=BWD_D --mb=3 --stag=abx ic4ih6oc2kh3",
        "--conv --dir=BWD_D --batch={folder}/shapes --batch=3 --plain",
        "./bin/MIOpenDriver conv -n 3 -c 4 -H 6 -W 6 -k 2 -_ 2 -F 2 --verify 0 --time 1",
        "conv -n 3 -c 4 -H 6 --rounds 1 -W 6 -k 2 -F 2",
    ],
)
def test_pasted_without_quotes(pasted, tmp_path):
    (tmp_path / "shapes").write_text("ic4ih6oc2kh3")
    report = bench_json(*pasted.format(folder=tmp_path).split(), "--threads=1")
    (layer,) = report["layers"]
    problem = layer["problem"]
    assert (problem["x_shape"], problem["y_shape"]) == ([3, 4, 6, 6], [3, 2, 4, 4])
    assert (problem["direction"], problem["memory_format"]) == ("dgrad", "contiguous")
    assert (report["options"]["threads"], layer["error"]) == (1, None)


def test_regret_compares_fresh_times_and_stores_nothing(monkeypatch):
    monkeypatch.setattr("faltung.bench.regret.is_same", lambda *_: False)
    monkeypatch.setattr(cases, "time_interleaved", lambda *_: {"model": 3e-3, "measured": 2e-3})
    report = bench_json("-", "--regret", "--layer", "pointwise", "--direction", "all")
    assert list(report["totals"]) == ["forward", "dgrad", "wgrad"]
    assert [layer["regret"] for layer in report["layers"]] == pytest.approx([0.5] * 3)
    assert row(bench("-", "--regret", "--layer", "pointwise"), "total").rstrip().endswith("50.0%")
    assert not tuning_database.records()


@pytest.mark.skipif(find_spec("matplotlib") is None, reason="matplotlib is not installed")
@pytest.mark.parametrize("mode", ["--no-peers", "--regret"])
def test_plot(tmp_path, mode):
    chart = tmp_path / "chart.svg"
    assert bench("ic4iw9oc4kw1n$first_$", mode, "--plot", str(chart)).exit_code == 0
    assert "$first_$" in chart.read_text()


def test_plot_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    result = bench("-", "--plot", "chart.png")
    assert result.exit_code == 2
    assert "pip install matplotlib" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet51"], "neither a file nor a built-in workload (audio1d, "),
        (["vgg16", "--layer", "fc*"], "no layer matches 'fc*'; vgg16 has conv1_1, "),
        (["vgg16", "--algorithm", "magic"], "winograd"),
        (["vgg16", "--batch", "0"], "batch"),
        (["vgg16", "--batch", str(1 << 60)], "too large"),
        (["vgg16", "--threads"], "requires an argument"),
        (["vgg16", "--no-peer"], "no such option: --no-peer"),
        (["ic4iw9oc4kw1", "--no-peer"], "--no-peer is an option neither of faltung"),
        (["vgg16", "--workspace-limit", "lots"], "expected bytes"),
        (["vgg16", "--plot", "chart.doc"], "--plot"),
        (["vgg16", "--regret", "--verify"], "apart"),
    ],
)
def test_usage_errors(arguments, message):
    result = bench("--no-peers", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_name_that_the_terminal_cannot_show():
    command = [sys.executable, "-m", "faltung.cli", "bench", "-", "--no-peers", "--rounds=1"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    source = "ic4iw9oc4kw1ncafé".encode()
    result = subprocess.run(command, input=source, env=environment, capture_output=True, check=True)
    assert b"caf?" in result.stdout


def test_imports_stay_light():
    code = (
        "import sys, faltung\n"
        "assert not {'typer', 'rich'} & set(sys.modules)\n"
        "import faltung.cli\n"
        "heavy = {'torch', 'onnx', 'onnxruntime', 'openvino', 'ncnn', 'matplotlib'}\n"
        "assert not heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
@pytest.mark.parametrize("options", [[], ["--plain"], ["--direction", "wgrad"]])
def test_installed_peers_get_a_column(options):
    result = bench("-", "--rounds", "1", *options)
    installed = [name for name, (package, _) in peers.PEERS.items() if find_spec(package)]
    shown = [name for name in peers.PEERS if name in result.stdout]
    assert shown == (["PyTorch"] if options else installed)
    assert row(result, "total").rstrip().endswith("x")
