"""The other engines of `faltung bench` do the job that faltung does."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from faltung import Problem
from faltung.bench import peers
from faltung.bench.cases import Case
from faltung.bench.layers import Layer, usual_problem

PROBLEMS = {
    "signal": usual_problem(2, (4, 6), (21,), (3,), stride=2, padding=1, dilation=2),
    "image": usual_problem(
        2, (16, 24), (13, 18), (3, 5), stride=(2, 1), padding=(1, 3), dilation=(1, 2)
    ),
    "grouped": usual_problem(
        2, (8, 12), (9, 11), (2, 3), stride=(1, 2), padding=(2, 0), dilation=(2, 1), groups=4
    ),
    "volume": usual_problem(2, (3, 5), (5, 6, 7), (1, 2, 3), stride=(1, 2, 1), padding=(0, 1, 2)),
    "unread end": usual_problem(2, (3, 4), (12, 12), (7, 7), stride=2, padding=[(3, 2)]),
    "transposed": usual_problem(
        2, (8, 6), (5, 6), (3, 4), stride=2, padding=[(1, 0), 1], groups=2, transposed=True
    ),
    "output padding": usual_problem(
        2, (4, 6), (5, 6), (3, 3), stride=(3, 2), output_padding=(2, 0), transposed=True
    ),
    "upsampled signal": usual_problem(2, (4, 6), (9,), (4,), stride=2, padding=1, transposed=True),
}
UNEVEN = usual_problem(2, (4, 4), (6, 7), (2, 4), padding="same")


def checked_calls(name, problem):
    if find_spec(peers.PEERS[name][0]) is None:
        pytest.skip(f"{name} is not installed")
    case = Case(problem)
    calls = peers.installed_peers([PROBLEMS["image"]])[name](case, 2)
    for call in calls:
        result = np.asarray(call()).squeeze()
        np.testing.assert_allclose(result, case.reference().squeeze(), atol=1e-4)
    return calls


@pytest.mark.parametrize("name", peers.PEERS)
@pytest.mark.parametrize("kind", PROBLEMS)
def test_peers_compute_the_same_convolution(name, kind):
    assert checked_calls(name, PROBLEMS[kind]) or (name == "ncnn" and PROBLEMS[kind].rank != 2)


@pytest.mark.parametrize("name", peers.PEERS)
def test_uneven_padding(name):
    assert bool(checked_calls(name, UNEVEN)) == (name != "PyTorch")


@pytest.mark.parametrize("kind", PROBLEMS)
def test_pytorch_computes_the_same_gradient(kind, gradient):
    assert checked_calls("PyTorch", Layer(kind, 1, PROBLEMS[kind]).towards(gradient).problem)


@pytest.mark.parametrize("name", peers.PEERS)
def test_no_peer_has_other_padding_modes(name):
    problem = Problem((1, 2, 5, 5), (2, 2, 3, 3), padding=1, padding_mode="reflect", packed=True)
    assert not checked_calls(name, problem)


def test_missing_and_broken_peers_are_left_out(monkeypatch):
    table = {"Missing": ("no_such_engine", "with_torch"), "Broken": ("numpy", "no_such_adapter")}
    monkeypatch.setattr(peers, "PEERS", table)
    with pytest.warns(UserWarning, match="Broken is installed, but left out"):
        assert peers.installed_peers([UNEVEN]) == {}


@pytest.mark.skipif(find_spec("openvino") is None, reason="OpenVINO is not installed")
def test_openvino_telemetry_never_loads(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("import os; os._exit(1)")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})"
    code += "; import faltung.bench.peers.with_openvino"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
