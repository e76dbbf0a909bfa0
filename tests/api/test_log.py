"""FALTUNG_VERBOSE writes lines from which `faltung bench` poses the same problems."""

import json
import logging
import os
import re
import subprocess
import sys
from dataclasses import fields
from math import inf

import pytest
from typer.testing import CliRunner

from faltung import Clip, LeakyReLU, Problem, Quantization
from faltung.api.log import log_call, log_plan, spell
from faltung.bench.notations.reading import WorkloadError
from faltung.bench.workloads import load_workload
from faltung.cli import app

PROBLEMS = [
    Problem((1, 3, 8, 9), (4, 3, 3, 2), padding=[(1, 2), 0], activation=Clip(-inf, 0.1), bias=True),
    Problem((4, 20), (6, 2, 3), groups=2, dilation=2, padding=2, padding_mode="reflect"),
    Problem((2, 4, 5), (4, 3, 3), stride=2, output_padding=1, transposed=True, packed=True),
    Problem((2, 5, 6, 3), (2, 2, 3, 4), data_format="channels_last", direction="wgrad"),
    Problem((0, 2, 5), (2, 2, 1), activation=LeakyReLU(1e-7), memory_format="channels_last"),
    Problem((1, 2, 3, 4, 5), (2, 2, 1, 2, 3), direction="dgrad", dtype="float64", residual=True),
    Problem((1, 2, 5), (2, 2, 1), device="cuda:1"),
    Problem(
        (2, 3, 6),
        (2, 3, 3),
        bias=True,
        residual=True,
        x_strides=(0, -12, 2),
        w_strides=(1, 2, 6),
        y_strides=(16, 1, 4),
        residual_strides=(0, 1, 0),
        bias_stride=-2,
    ),
    Problem(
        (2, 3, 6),
        (2, 3, 3),
        dtype="int8",
        residual=True,
        quantization=Quantization(x_scale=1, x_zero_point=-5, w_scale=1, w_zero_point=[1, 2]),
    ),
]
SCRIPT = """
import numpy as np, faltung
x, w = np.ones((2, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3), np.float32)
layer = faltung.Conv(w, stride=2, activation="relu")
layer(x), layer(x)
import logging
logging.basicConfig(format="%(asctime)s [%(name)s] %(message)s")
faltung.conv_wgrad(x, layer(x), w.shape, stride=2)
"""


def test_every_keyword_is_exercised():
    spelt = {word.partition("=")[0] for problem in PROBLEMS for word in spell(problem).split()}
    assert spelt == {field.name for field in fields(Problem) if field.init}


@pytest.mark.parametrize("problem", PROBLEMS, ids=spell)
def test_replay_is_faithful(problem, caplog):
    with caplog.at_level(logging.INFO, "faltung"):
        log_plan(problem, "direct 6x16 tile, x=1", "model")
        log_call(problem, "direct 6x16 tile, x=1", 1e-3)
        log_call(problem, "direct 6x16 tile, x=1", 2e-3)

    (layer,) = load_workload([caplog.text]).layers
    assert (layer.problem, layer.count) == (problem, 2)
    (layer,) = load_workload(json.dumps({"message": caplog.messages[0]}).split()).layers
    assert (layer.problem, layer.count) == (problem, 1)
    arguments = ["bench", "-", "--verify", "--no-peers", "--rounds", "1"]
    if problem.device == "cpu":
        result = CliRunner().invoke(app, arguments, caplog.text, catch_exceptions=False)
        assert result.exit_code == 0


def logged(value):
    environment = os.environ | {"FALTUNG_VERBOSE": value}
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert not result.stdout
    return result.stderr


def test_each_plan_and_call_is_logged_once_with_or_without_a_handler():
    log = logged("1")
    assert re.findall(r"(\] )?faltung_verbose (\w+)", log) == [
        *[("", event) for event in ("plan", "call", "call")],
        *[("] ", event) for event in ("call", "plan", "call")],
    ]
    layers = load_workload([log]).layers
    assert [(layer.direction, layer.count) for layer in layers] == [("forward", 3), ("wgrad", 1)]


def test_silent_unless_asked():
    assert not logged("0")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("x_shape=1x1x4 w_shape=1x1x1 stri", "cut short"),
        ("x_shape=1x1x4 ms=1", "lacks w_shape"),
        ("x_shape=1x1x4 w_shape=1x1x1 colour=red ms=1", "unknown key 'colour'"),
        ("x_shape=print(1) w_shape=1x1x1 ms=1", "x_shape is 'print(1)'"),
        ("x_shape=1x1x4 w_shape=1x1x1 activation=clip ms=1", "activation must be one of"),
    ],
)
def test_bad_line(words, cause):
    with pytest.raises(WorkloadError, match=f"line 2: .*{re.escape(cause)}"):
        load_workload([f"starting\nfaltung_verbose call {words}"])
