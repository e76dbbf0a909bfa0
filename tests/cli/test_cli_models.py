"""`faltung run`, and a model as the source of the other commands."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import Builder, reference
from support.systems import NO_FILE
from typer.testing import CliRunner

from faltung.bench import timing
from faltung.cli import app
from faltung.planner.database import tuning_database

X = Builder().normal(1, 8, 12, 12)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)
    b = Builder()
    y = b.input("x", ["n", 8, "h", "w"])
    for _ in range(2):
        y = b.Relu(b.Conv(y, b.weights(8, 8, 3, 3), pads=[1] * 4))
    onnx.save(b.model(y), "m.onnx")
    np.save("x.npy", X)
    np.savez("x.npz", x=X)
    np.save("whole.npy", X.astype(int))
    Path("junk.onnx").write_text("junk")


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("source", ["x.npy", "x=x.npy", "x.npz"])
def test_run_saves_the_output(source):
    assert command(f"run m.onnx {source} -o y.npy").stdout == "Relu3_0: float32[1x8x12x12]\n"
    (expected,) = reference("m.onnx").run(None, {"x": X})
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-5)


def test_run_reports_and_profiles():
    text = command("run m.onnx x.npy --report --profile").stdout
    assert "4 of 4 nodes run on faltung" in text
    assert "Conv + Relu" in text
    document = json.loads(command("run m.onnx 2x8x5x5 --profile --json -o y.npz").stdout)
    assert document["outputs"] == {"Relu3_0": "float32[2x8x5x5]"}
    assert len(document["profiles"][0]) == 2
    assert list(np.load("y.npz")) == ["Relu3_0"]


def test_bench_times_the_layers_and_the_whole():
    document = json.loads(command("bench m.onnx x.npy --json --no-peers --verify").stdout)
    (layer,) = document["layers"]
    assert (layer["count"], layer["problem"]["activation"]["kind"]) == (2, "relu")
    assert list(document["model_seconds"]) == ["faltung"]


def test_bench_sets_each_node_beside_its_floor():
    document = json.loads(command("bench m.onnx x.npy --profile --json --rounds 1").stdout)
    assert [node["flops"] for node in document["nodes"]] == [2 * X.size * 8 * 9] * 2
    for node in document["nodes"]:
        assert node["bytes"] >= 2 * X.nbytes + 4 * 8 * 8 * 9
        rates = document["peak_flops"], document["bytes_per_second"]
        assert node["floor_seconds"] == max(node["flops"] / rates[0], node["bytes"] / rates[1])
    text = command("bench m.onnx x.npy --profile --worst 1 --rounds 1").stdout
    assert text.count("Conv + Relu") == 1
    assert text.split()[-2:] == ["100.0%", "total"]


@pytest.mark.parametrize(
    ("words", "cause"), [("resnet18", "needs an ONNX model"), ("m.onnx x.npy --verify", "--verify")]
)
def test_a_profile_refuses_what_is_for_layers(words, cause):
    result = command(f"bench {words} --profile")
    assert result.exit_code == 2
    assert cause in result.stderr


def test_bench_races_onnxruntime(monkeypatch):
    monkeypatch.setattr("faltung.bench.measure.installed_peers", lambda *_: {})
    assert "x ONNX Runtime" in command("bench m.onnx x.npy --rounds 1").stdout


def test_explain_prints_the_graph():
    text = command("explain m.onnx x=1x8x20x20").stdout
    assert "1x8x20x20" in text
    assert "Peak memory" in text


def test_tune_stores_what_the_model_runs():
    assert json.loads(command("tune m.onnx 1x8x32x32 --json").stdout)["stored"]
    assert tuning_database.records()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx", "input 'x' is missing"),
        ("run m.onnx y=x.npy", "takes the inputs ['x']"),
        ("run m.onnx x.npy x.npy", "takes the inputs ['x']"),
        ("run m.onnx whole.npy", "must have dtype float32"),
        ("run m.onnx absent.npy", f"absent.npy: {NO_FILE}"),
        ("run m.onnx junk.onnx", "not a whole .npy"),
        ("run m.onnx x.npy -o y.txt", "ends in .npy or .npz"),
        ("run junk.onnx x.npy", "not an ONNX model"),
        ("explain absent.onnx", f"absent.onnx: {NO_FILE}"),
        ("explain m.onnx", "by a shape such as"),
        ("tune m.onnx x.npy --direction all", "no --direction"),
    ],
)
def test_a_bad_argument(line, message):
    result = command(line)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_run_takes_the_precision():
    document = json.loads(command("run m.onnx x.npy --precision bfloat16 --json").stdout)
    assert document["options"]["precision"] == "bfloat16"


def test_bench_compares_rounded_products_with_float32():
    result = command("bench m.onnx x.npy --precision bfloat16 --json --no-peers --verify")
    document = json.loads(result.stdout)
    assert (result.exit_code, list(document["model_seconds"])) == (0, ["faltung", "float32"])
    assert document["model_errors"]["faltung"] < 0.02
    assert "bfloat16 allowed" in command("explain mb1ic8ih8oc8kh1 --precision bfloat16").stdout
