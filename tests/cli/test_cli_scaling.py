"""`faltung bench` with several counts of threads."""

import json

import pytest
from support.onnx_models import Builder
from typer.testing import CliRunner

from faltung.bench import cases, whole_model
from faltung.cli import app, scaling
from faltung.problem.options import current_options

LAYER = "mb1ic8ih6oc8kh1"


@pytest.fixture(autouse=True)
def _a_clock_that_follows_the_threads(monkeypatch):
    """faltung takes 1 ms and 12 ms shared among its threads. A peer always takes 8 ms."""

    def seconds(engines, *_):
        for ways in engines.values():
            ways[0]()
        ours = 0.001 + 0.012 / current_options().threads
        return dict.fromkeys(engines, 0.008) | {"faltung": ours}

    for module in (cases, whole_model):
        monkeypatch.setattr(module, "time_interleaved", seconds)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *arguments], catch_exceptions=False)


def test_a_table_and_a_chart_of_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(scaling, "allowed_cores", lambda: 2)
    pytest.importorskip("matplotlib"), pytest.importorskip("onnxruntime")
    chart = tmp_path / "scaling.svg"
    result = bench(LAYER, "--threads", "3,1", "--peer", "onnxruntime", "--plot", str(chart))
    rows = [line.split() for line in result.stdout.splitlines() if line.rstrip().endswith("x")]
    assert rows == [
        ["1", "13.000", "1.00x", "100%", "8.000", "1.00x", "0.62x"],
        ["3", "5.000", "2.60x", "87%", "8.000", "1.00x", "1.60x"],
    ]
    assert "1 to 3 threads" in result.stdout
    assert "has 2 cores, which 3 threads have to share" in result.stderr
    assert all(name in chart.read_text() for name in ("faltung", "ONNX Runtime", "ideal"))


def test_a_model_is_timed_as_a_whole(tmp_path):
    builder, path = Builder(), tmp_path / "model.onnx"
    path.write_bytes(builder.model(builder.Neg(builder.input("x", [4]))).SerializeToString())
    result = bench(str(path), "--threads", "2,4", "--no-peers", "--json")
    (model,) = json.loads(result.stdout)["scaling"]
    assert [row["threads"] for row in model["rows"]] == [2, 4]
    assert [row["efficiency"] for row in model["rows"]] == pytest.approx([1, 7 / 8])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LAYER, "--threads", "1,,2"], "expected a count, or several"),
        ([LAYER, "--threads", "0"], "expected a count, or several"),
        ([LAYER, "--threads", "1,2", "--regret"], "--regret takes one count"),
        (["model.onnx", "--threads", "1,2", "--plain"], "no --plain"),
    ],
)
def test_what_does_not_fit(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr
