"""The command line in float16, bfloat16 and int8."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_models import Builder
from typer.testing import CliRunner

from faltung.bench import cases, peers, timing
from faltung.bench.layers import usual_problem
from faltung.bench.measure import case_for
from faltung.bench.precision import Types, in_types
from faltung.bench.quantizing import quantize
from faltung.bench.workloads import load_workload
from faltung.cli import app

LAYER = "mb1ic16ih9oc16kh1"
ALONE = "--no-peers --rounds 1"
LOG = "faltung_verbose call x_shape=1x4x5 w_shape=4x4x1"
ONEDNN = (
    "onednn_verbose,v1,primitive,exec,cpu,convolution,jit,forward_inference,"
    "src:u8:a:blocked:acdb::f0 wei:s8:a:blocked:Acdb8a::f0 bia:f32:a:blocked:a::f0 "
    "dst:s8:a:blocked:acdb::f0,,alg:convolution_direct,mb1_ic8oc8_ih9oh9kh1,0.1"
)


@pytest.fixture(autouse=True)
def _short_turns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "TURN_SECONDS", 1e-4)
    monkeypatch.setattr("faltung.bench.measure.measure_peak_flops", lambda threads: 1e11)


def command(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def document(line):
    result = command(f"{line} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def peer_calls(name, problem, dtype):
    if find_spec(peers.PEERS[name][0]) is None:
        pytest.skip(f"{name} is not installed")
    case = case_for(in_types(problem, Types.named(dtype)))
    if dtype == "int8":
        case.w[...] //= 2  # No pair of products saturates then.
    return case, peers.adapter(name).calls(case, 1)


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        (f"--dt=bf16 {LAYER}", None, "bfloat16 bfloat16 bfloat16"),
        (f"--dt=f16:f16:f32 {LAYER}", None, "float16 float16 float16"),
        (f"--cfg=u8s8f32 {LAYER}", None, "uint8 int8 float32"),
        (f"--dt=s8 {LAYER}", None, "int8 int8 int8"),
        (f"--dt=s8 {LAYER}", "float16", "float16 float16 float16"),
        (ONEDNN, None, "uint8 int8 int8"),
        ("MIOpenDriver convbfp16 -F 2", None, "bfloat16 bfloat16 bfloat16"),
        ("MIOpenDriver convint8", None, "int8 int8 int32"),
        ("size,kernel,in_channels,out_channels,dtype\n8,1,2,2,int8", None, "uint8 int8 uint8"),
        (f"{LOG} dtype=float16 ms=1", None, "float16 float16 float16"),
        (f"{LOG} dtype=float16 ms=1", "int8", "uint8 int8 uint8"),
        (f"{LOG} dtype=int8 quantization=3:0:0:0:int32:0:None ms=1", "int8", "int8 int8 int32"),
        (f"{LOG} dtype=int8 quantization=3:0:0:0:int32:0:None ms=1", "float32", "float32 " * 3),
        ("random:0:1", "int8", "uint8 int8 uint8"),
    ],
)
def test_notations_keep_their_types(text, dtype, expected):
    (layer,) = load_workload([text], dtype).layers
    assert list(map(layer.problem.dtype_of, "xwy")) == expected.split()


@pytest.mark.parametrize(
    ("words", "least", "most"),
    [
        ("--dtype bfloat16 --direction wgrad", 1e-3, 3e-3),
        ("--dtype float16", 1e-4, 4e-4),
        ("--dtype int8 --attr-post-ops=sum+relu", 0.4, 0.501),
        ("--dt=s8:u8:s32 --deconv", 0, 0),
    ],
)
def test_bench_verifies_and_times_float32_too(words, least, most):
    for row in document(f"bench {words} {LAYER} {ALONE} --verify")["layers"]:
        assert least <= row["error"] <= most
        assert row["float32_seconds"] > 0


def test_a_result_that_is_one_step_off_fails(monkeypatch):
    call = cases.QuantizedCase.call
    monkeypatch.setattr(cases.QuantizedCase, "call", lambda *a: lambda: call(*a)() ^ 1)
    result = command(f"bench {LAYER} --dtype int8 {ALONE} --verify")
    assert result.exit_code == 1
    assert "over float32" in result.stdout
    assert "error in steps above" in result.stderr


def test_int8_has_no_gradients():
    result = command(f"explain {LAYER} --dtype int8 --direction wgrad")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "int8 has no gradients" in result.stderr
    for words in ("--dtype int8 --direction all", "--dt=s8 --dir=FWD_D,BWD_D"):
        result = command(f"explain {words} {LAYER}")
        assert result.stdout.count("forward, int8") == result.stderr.count("no gradients") == 1


def test_tune_remembers_by_type():
    assert document(f"tune {LAYER} --dtype int8")["stored"]
    plans = [document(f"explain {LAYER} --dtype {t}")["layers"][0] for t in ("int8", "float16")]
    assert [row["plan"]["origin"] for row in plans] == ["remembered", "model"]


@pytest.mark.parametrize("name", peers.WHOLE_MODEL_PEERS)
@pytest.mark.parametrize("settings", [{"groups": 2, "dilation": 2}, {"transposed": True}])
def test_peers_compute_the_same_bytes(name, settings):
    problem = usual_problem(2, (16, 32), (9, 8), (3, 2), stride=2, padding=1, **settings)
    case, calls = peer_calls(name, problem, "int8")
    assert len(calls) == (not problem.transposed or name == "OpenVINO")
    assert all(case.peer_error_of(call()) < 0.51 for call in calls)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pytorch_runs_in_the_same_half(dtype):
    case, calls = peer_calls("PyTorch", usual_problem(1, (4, 6), (7, 7), (3, 3)), dtype)
    assert {str(call().dtype) for call in calls} == {f"torch.{dtype}"}
    assert all(case.error_of(call().float().numpy()) < 1e-2 for call in calls)


def test_a_peer_that_saturates_is_marked(monkeypatch):
    def calls(case, threads):
        return [lambda: case.reference().clip(0, 128)]

    monkeypatch.setattr(peers, "_load", lambda name: calls)
    result = command(f"bench {LAYER} --dtype int8 --rounds 1 --peer onnxruntime --peer torch")
    assert "* ONNX Runtime is inexact on 1 of 1 layer" in result.stdout
    assert result.stderr == "PyTorch is left out: it is not timed in int8\n"


def test_a_model_with_a_constant_shape_is_quantised():
    b = Builder()
    y = b.Conv(b.input("x", [1, 32, 9, 9]), b.weights(32, 32, 3, 3))
    onnx.save(b.model(b.Reshape(y, np.array([1, -1]))), "m.onnx")
    quantized = onnx.load_from_string(quantize("m.onnx", {"x": b.normal(1, 32, 9, 9)}))
    assert "DequantizeLinear" in {node.op_type for node in quantized.graph.node}


def test_a_model_is_quantised_or_taken_as_it_is():
    b = Builder()
    x = b.input("x", ["n", 16, 9, 9])
    onnx.save(b.model(b.Relu(b.Add(b.Conv(x, b.weights(16, 16, 1, 1)), x))), "m.onnx")
    ours = document("bench m.onnx --dtype int8 --rounds 1 --verify")
    assert {"faltung", "float32", "ONNX Runtime"} <= ours["model_seconds"].keys()
    assert 1e-4 < ours["model_errors"]["faltung"] < 0.03
    (layer,) = ours["layers"]
    assert (layer["problem"]["dtype"], layer["problem"]["residual"]) == ("uint8", True)

    Path("q.onnx").write_bytes(quantize("m.onnx", {"x": b.normal(1, 16, 9, 9)}))
    assert "The whole model in int8" in command(f"bench q.onnx {ALONE}").stdout
    assert "no --dtype but int8" in command("explain m.onnx --dtype float16").stderr
