"""`faltung explain`, `tune`, `cache` and `info`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support.systems import NO_FILE, posix_only
from typer.testing import CliRunner

import faltung
from faltung.algorithms import ALGORITHMS
from faltung.bench.cases import channels_last
from faltung.cli import app
from faltung.planner.database import tuning_database
from faltung.runtime.code_cache import code_cache

DENSE, POINTWISE = "mb1ic32ih20oc32kh3ph1", "mb1ic16ih9oc8kh1"


def run(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(app, arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def run_json(*arguments, **settings):
    return json.loads(run(*arguments, "--json", **settings).stdout)


def test_explain_accounts_for_every_algorithm():
    (layer,) = run_json("explain", DENSE)["layers"]
    (part,) = layer["parts"]
    offered = {candidate["algorithm"] for candidate in (part["chosen"], *part["others"])}
    assert sorted([*offered, *part["refusals"]]) == sorted(each.name for each in ALGORITHMS)
    assert len(part["others"]) <= 3 * len(offered) < part["candidates"]
    (everything,) = run_json("explain", DENSE, "--all")["layers"][0]["parts"]
    assert len(everything["others"]) == part["candidates"] - 1

    text = run("explain", DENSE).stdout
    assert layer["plan"]["description"] in text
    assert all(f"{name}: {reason}" in text for name, reason in part["refusals"].items())
    assert not tuning_database.records()


def test_explain_shows_each_part_of_a_strided_gradient():
    assert "part 4 of 4" in run("explain", "--dir=BWD_D", "ic8ih12oc8kh3sh2ph1").stdout


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--numerics", "strict"], {"numerics": "strict"}),
        (["--workspace-limit", "0"], {"workspace_limit": 0}),
        (["--workspace-limit=1.5KiB", "--deterministic"], {"workspace_limit": 1536}),
    ],
)
def test_flags_reach_the_planner(flags, options):
    report = run_json("explain", DENSE, *flags)
    assert report["options"].items() >= options.items()
    assert report["options"]["deterministic"] == ("--deterministic" in flags)
    assert report["layers"][0]["plan"]["algorithm"] == "direct"


def test_explain_says_why_a_forced_algorithm_refuses():
    assert "one tap" in run("explain", DENSE, "--algorithm", "pointwise", status=1).stderr


def test_explain_measures():
    seconds = [
        p["seconds"] for p in run_json("explain", POINTWISE, "--measure")["layers"][0]["measured"]
    ]
    assert 0 < seconds[0] == min(seconds)
    assert " ms  pointwise" in run("explain", POINTWISE, "--measure").stdout


def test_tuning_serves_the_calls_that_users_make(monkeypatch):
    report = run_json("tune", POINTWISE, "--direction", "all")
    assert report["stored"]
    assert len(report["layers"]) == len(tuning_database.records()) == 3

    origins = []
    monkeypatch.setattr("faltung.api.dispatch.is_verbose", lambda: True)
    monkeypatch.setattr("faltung.api.dispatch.log_plan", lambda *line: origins.append(line[-1]))
    faltung.cache_clear()
    x, w = channels_last(np.ones((1, 16, 9, 9), np.float32)), np.ones((8, 16, 1, 1), np.float32)
    dy = faltung.Conv(w, w[:, 0, 0, 0], activation="relu")(x)
    faltung.conv_dgrad(dy, w, x.shape)
    faltung.conv_wgrad(x, dy, w.shape)
    faltung.conv(np.ascontiguousarray(x), w)
    run("tune", POINTWISE, "--plain")
    faltung.conv(np.ascontiguousarray(x), w)
    faltung.cache_clear()

    assert [*origins[:4], origins[-1]] == ["remembered"] * 3 + ["model", "remembered"]


def test_tuning_that_cannot_be_stored_fails(tmp_path):
    (tmp_path / "file").touch()
    command = [sys.executable, "-m", "faltung.cli", "tune", POINTWISE]
    environment = os.environ | {"FALTUNG_CACHE_DIR": str(tmp_path / "file" / "cache")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "could not be stored" in result.stderr


def test_export_clear_and_import(tmp_path):
    assert "Tuned 1 layer in" in run("tune", POINTWISE).stdout
    records, file = tuning_database.records(), str(tmp_path / "tuning.json")
    assert records[0].key.layer in run("cache", "show").stdout
    assert run_json("cache", "export", file)["exported"] == 1
    exported = run("cache", "export").stdout

    assert run_json("cache", "clear", "tuning") == {"removed": {"tuning_records": 1}}
    assert run_json("cache", "show")["records"] == []
    assert run_json("cache", "import", file) == {"imported": 1, "usable": 1}
    assert tuning_database.records() == records

    foreign = exported.replace(records[0].key.machine, "another machine").encode("utf-8-sig")
    assert "not used here" in run("cache", "import", "-", stdin=foreign).stderr
    usable = [record["usable"] for record in run_json("cache", "show")["records"]]
    assert sorted(usable) == [False, True]


def test_clear_takes_only_what_it_is_told(monkeypatch):
    cleared = []
    monkeypatch.setattr(tuning_database, "clear", lambda: cleared.append("tuning"))
    monkeypatch.setattr(code_cache, "clear", lambda: cleared.append("code"))
    for contents in ("code", "tuning", "all"):
        run("cache", "clear", contents)
    run("cache", "clear", "--json", status=2)
    assert cleared == ["code", "tuning", "tuning", "code"]


def test_cache_errors(tmp_path):
    assert (
        "standard input: not valid JSON" in run("cache", "import", "-", stdin="{", status=2).stderr
    )
    assert f"none: {NO_FILE}" in run("cache", "import", str(tmp_path / "none"), status=2).stderr
    assert "No such file" in run("cache", "export", str(tmp_path / "a" / "b"), status=1).stderr


@posix_only
def test_info_says_why_the_cache_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("FALTUNG_CACHE_DIR", str(tmp_path / "cache"))
    assert run_json("info")["cache_refusal"] is None
    with monkeypatch.context() as patch:
        patch.setattr("os.access", lambda *_: False)
        assert f"this user cannot write to {tmp_path}" in run_json("info")["cache_refusal"]
    (tmp_path / "cache/code").mkdir(parents=True)
    (tmp_path / "cache/code").chmod(0o777)
    assert "other users can write to the folder, so every start compiles" in run("info").stdout
    monkeypatch.setattr("os.geteuid", lambda: -1)
    assert "belongs to another user" in run_json("info")["cache_refusal"]


def test_info():
    with faltung.options(threads=3):
        facts, text = run_json("info"), run("info").stdout
    assert facts["options"]["threads"] == 3
    assert facts["versions"]["numpy"] == np.__version__
    assert facts["cache_folder"] == str(tuning_database.path.parent)
    assert all(word in text for word in ("threads=3", facts["cpu"]["isa"], facts["machine"]))
