"""A user's file is read, never obeyed: its names stay plain text, and its reach is bounded."""

import json

import onnx
import pytest
from support.onnx_models import Builder
from typer.testing import CliRunner

from faltung.bench.notations import benchdnn
from faltung.bench.notations.reading import WorkloadError
from faltung.bench.workloads import load_workload
from faltung.cli import app

NAME = "[red]=A1:smile:\x1b]0;title\x07\x9b2J\u202e\nError:"
SHOWN = r"[red]=A1:smile:\x1b]0;title\x07\x9b2J\u202e\nError:"
TABLE = f'name,in_channels,out_channels,size,kernel\n"{NAME}",4,4,8,3\n'


def printed(*arguments, stdin=None):
    result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False, color=True)
    text = result.stdout + result.stderr
    assert not {"\x07", "\x9b", "\u202e"} & set(text)
    return text


@pytest.mark.parametrize(
    "command",
    [
        "explain",
        "bench --no-peers --rounds=1",
        "bench --no-peers --algorithm=pointwise",
        "bench --layer=absent",
    ],
)
def test_a_layers_name(command):
    assert SHOWN in printed(*command.split(), "-", stdin=TABLE)


def test_the_names_of_a_model(tmp_path):
    builder = Builder()
    model = builder.model(builder.Neg(builder.input(NAME, [2])))
    model.graph.node[0].name = NAME
    model.graph.node[0].output[0] = model.graph.output[0].name = f"{NAME}2"
    onnx.save(model, path := str(tmp_path / "model.onnx"))
    assert printed("run", path, "2", "--profile").count(SHOWN) == 2
    assert printed("explain", path).count(SHOWN) == 2
    assert list(json.loads(printed("run", path, "2", "--json"))["inputs"]) == [NAME]


def test_errors_quote_a_file_plainly():
    assert r"--\x07 is an option" in printed("explain", "-", stdin="--\x07 ic4iw9oc4kw1")


def test_other_scripts_are_left_alone():
    name = "\u0645\u06cc\u200c\u0634\u0648\u062f\xa0\u5c42"
    assert load_workload([TABLE.replace(NAME, name)]).layers[0].name == name


@pytest.mark.parametrize(("files", "repeats"), [(60, 1), (2, 11)])
def test_batch_files_cannot_multiply_without_end(tmp_path, monkeypatch, files, repeats):
    monkeypatch.setattr(benchdnn, "_MOST_FILES", 100)
    for number in range(files):
        (tmp_path / str(number)).write_text(f"--batch={number + 1}\n" * repeats)
    (tmp_path / str(files)).write_text("")
    with pytest.raises(WorkloadError, match="at most 100 files, 50 deep"):
        load_workload([str(tmp_path / "0")])
