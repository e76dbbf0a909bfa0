"""Models that faltung shares with ONNX Runtime, and the rule that divides them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support.onnx_models import Builder, compare, runtimes
from support.systems import forks

import faltung.onnx
from faltung.graph.analysis.regions import Operation, find_regions
from faltung.onnx import InferenceSession

OURS, HOST = "faltung", "onnxruntime"


@pytest.fixture(autouse=True)
def _any_convolution_pays(monkeypatch, request):
    if "small" not in request.node.name:
        monkeypatch.setattr("faltung.onnx._gains.convolution_gain", lambda *_, **__: 1e10)


def block(b, x):
    return b.Relu(b.Conv(x, b.weights(8, 8, 3, 3), b.normal(8), pads=[1] * 4))


def sandwich(b):
    """A value of each runtime skips a part of the other."""
    first = b.Asinh(b.input("x", ["n", 8, "h", 6]))
    second = block(b, block(b, first))
    third = b.Add(block(b, b.Atan(second)), second)
    return b.model(b.Atan(b.Mul(b.Asinh(third), first)), second)


def test_parts_alternate_and_share_one_host_session():
    b = Builder()
    session = compare(
        sandwich(b), {"x": b.normal(1, 8, 6, 6)}, {"x": b.normal(2, 8, 9, 6)}, native=False
    )
    assert runtimes(session) == [HOST, OURS, HOST, OURS, HOST]
    assert len({id(part.session) for part in session._partitions.latest._parts[::2]}) == 1
    report = session.report()
    assert "Conv + Relu" in str(report.graphs[0])
    assert "2 Asinh, 2 Atan: faltung lacks this operator" in str(report)
    assert len(session.profile({"x": b.normal(1, 8, 6, 6)}, repeats=1)) == 2


def test_small_convolutions_are_not_worth_a_cut():
    b = Builder()
    assert runtimes(compare(sandwich(b), {"x": b.normal(1, 8, 6, 6)}, native=False)) == [HOST]


@pytest.mark.parametrize("ort", [faltung.onnx, onnxruntime])
def test_settings_are_spelled_as_in_onnx_runtime_and_reach_it(ort):
    settings = ort.SessionOptions()
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    settings.enable_cpu_mem_arena = False
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert "CPUExecutionProvider" in ort.get_available_providers()
    assert ort.get_device() == "CPU"

    session = InferenceSession(sandwich(Builder()), settings, ort.get_available_providers())

    theirs = session._partitions.latest._parts[0].session.opened.get_session_options()
    assert theirs.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert not theirs.enable_cpu_mem_arena
    assert theirs.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert theirs.get_session_config_entry("session.force_spinning_stop") == "1"
    assert settings.intra_op_num_threads == 0
    with pytest.raises(RuntimeError, match="does not have"):
        settings.get_session_config_entry("session.force_spinning_stop")


def test_threads_share_a_session():
    b = Builder()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 2
    session = InferenceSession(sandwich(b), settings, providers=["CPUExecutionProvider"])
    feeds = [{"x": b.normal(1, 8, 5 + index % 4, 6)} for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed)[0], feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result, session.run(None, feed)[0])


def test_lengths_may_depend_on_data():
    b = Builder()
    x, keep = b.input("x", [1, 8, 9, 6]), b.input("keep", [9], "float32")
    y = block(b, b.Compress(x, b.Greater(keep, 0.0), axis=2))
    count = b.Cast(b.ReduceSum(b.Floor(b.Abs(keep))), to=7)
    y = block(b, b.Slice(y, [0], b.Add(count, [1]), [3]))
    feeds = [{"x": b.normal(1, 8, 9, 6), "keep": b.normal(9)} for _ in range(4)]
    session = compare(b.model(b.Asinh(b.Reshape(b.Asinh(y), b.Shape(y)))), *feeds, native=False)
    assert runtimes(session) == [HOST, OURS, HOST]


def test_a_subgraph_reads_from_a_region():
    b = Builder()
    y = block(b, b.input("x", [1, 8, 6, 6]))

    def branch(operator):
        output = helper.make_tensor_value_info(operator, 1, None)
        return helper.make_graph([helper.make_node(operator, [y], [operator])], "g", [], [output])

    z = b.If(b.input("flag", [], "bool"), then_branch=branch("Neg"), else_branch=branch("Exp"))
    feeds = [{"x": b.normal(1, 8, 6, 6), "flag": np.array(flag)} for flag in (True, False)]
    session = compare(b.model(b.Asinh(block(b, z))), *feeds, native=False)
    assert runtimes(session) == [OURS, HOST, OURS, HOST]


def test_a_convolution_tells_the_rank_of_its_input():
    b = Builder()
    y = block(b, b.Reshape(b.input("x", [None]), b.input("shape", [None], "int64")))
    feed = {"x": b.normal(288), "shape": np.array([1, 8, 6, 6])}
    assert runtimes(compare(b.model(y), feed, native=False)) == [HOST, OURS]


def test_a_sequence_waits_between_parts():
    b = Builder()
    pieces = b.SplitToSequence(b.input("x", [2, 8, 6, 6]))
    y = b.SequenceInsert(pieces, block(b, b.SequenceAt(pieces, 0)))
    model = b.model(b.ConcatFromSequence(y, axis=0))
    assert runtimes(compare(model, {"x": b.normal(2, 8, 6, 6)}, native=False)) == [HOST, OURS, HOST]


POOL = {"kernel_shape": [2, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
SAME = {"auto_pad": "SAME_UPPER", "strides": [2, 2], "output_padding": [1, 1]}
MISJUDGED = {
    "pool": lambda b, x: b.MaxPool(b.Atan(x), **POOL),
    "resize": lambda b, x: b.Resize(x, "", [1, 1, 1, 0.7], mode="linear", antialias=1),
    "transposed": lambda b, x: b.ConvTranspose(x, b.weights(8, 8, 3, 3), **SAME),
}


@pytest.mark.parametrize("last", ["Relu", "Asinh"])
@pytest.mark.parametrize("first", MISJUDGED)
def test_a_size_that_onnx_infers_wrongly_costs_no_region(first, last):
    b = Builder()
    y = block(b, b.Asinh(MISJUDGED[first](b, b.input("x", [1, 8, 5, 10]))))
    feed = {"x": b.normal(1, 8, 5, 10)}
    session = compare(b.model(getattr(b, last)(y)), feed, feed, native=False)
    assert OURS in runtimes(session)
    assert not session.report().handed_over


def test_a_shape_is_not_folded_from_a_hint():
    b = Builder()
    hidden = b.Asinh(MISJUDGED["resize"](b, b.input("x", [1, 8, 5, 10])))
    session = InferenceSession(b.model(b.Shape(block(b, hidden))))
    assert session.run(None, {"x": b.normal(1, 8, 5, 10)})[0].tolist() == [1, 8, 5, 7]


@pytest.mark.parametrize("declared", [None, [5], [], [1, 8, 2, 2]])
def test_a_domain_that_is_not_imported_may_declare_anything(declared):
    b = Builder()
    hidden = b.Trilu(b.input("x", [1, 8, 6, 6]), domain="com.microsoft")
    model = b.model(block(b, hidden))
    model.graph.output[0].type.tensor_type.elem_type = 1
    model.graph.value_info.append(helper.make_tensor_value_info(hidden, 1, declared))
    session = compare(model, {"x": b.normal(1, 8, 6, 6)}, native=False)
    assert session.get_outputs()[0].shape == [1, 8, 6, 6]


@forks
def test_a_fork_waits_for_onnx_runtime_and_the_child_runs_and_ends(tmp_path):
    script = """
import os, signal, sys, threading, numpy as np, faltung.onnx
session = faltung.onnx.InferenceSession(sys.argv[1], faltung.onnx.SessionOptions(2))
feed = {"x": np.ones((1, 8, 64, 6), "float32")}
wanted = session.run(None, feed)[0]
theirs, inside, ended = session._partitions.latest._parts[0].session.opened, threading.Event(), []

def slowly(*arguments):
    inside.set()
    threading.Event().wait(0.2)
    ended.append(type(theirs).run(theirs, *arguments))
    return ended[0]

theirs.run = slowly
threading.Thread(target=session.run, args=(None, feed)).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(20)
    del theirs
    sys.exit(not (ended and np.array_equal(session.run(None, feed)[0], wanted)))
sys.exit(os.waitpid(child, 0)[1] != 0)
"""
    (path := tmp_path / "m.onnx").write_bytes(sandwich(Builder()).SerializeToString())
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=60)


def test_a_stale_declared_size_is_not_trusted():
    b = Builder()
    hidden = b.Asinh(b.input("x", ["n", 8, 6, 6]))
    model = b.model(block(b, hidden))
    model.graph.value_info.append(helper.make_tensor_value_info(hidden, 1, [1, 8, 6, 6]))
    compare(model, {"x": b.normal(3, 8, 6, 6)}, native=False)


@pytest.mark.parametrize("seed", range(10))
def test_regions_can_run_in_their_order(seed):
    random = np.random.default_rng(seed)
    operations = [
        Operation(
            tuple(random.integers(max(position - 6, 0), position, 2).tolist()) if position else (),
            random.random() < 0.85,
            random.choice([0, 0, 5e7, -1e7]),
            random.random() * 5e5,
        )
        for position in range(300)
    ]
    regions = find_regions(operations)
    turn = {position: 2 * k + 1 for k, region in enumerate(regions) for position in region}
    assert len(turn) == sum(map(len, regions)) > 0
    for position, operation in enumerate(operations):
        earliest = max((turn[source] for source in operation.inputs), default=0)
        assert operation.supported or position not in turn
        assert turn.setdefault(position, earliest + earliest % 2) >= earliest


def test_a_region_ends_where_the_host_is_better():
    gains = [None, 0, 5e7, 0, -5e6, 0, None]
    chain = [
        Operation((index - 1,) * bool(index), gain is not None, gain or 0, 5e4)
        for index, gain in enumerate(gains)
    ]
    assert find_regions(chain) == [[1, 2, 3]]
    assert find_regions([each._replace(supported=True) for each in chain]) == [list(range(7))]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    ("operator", "stride", "dilation", "size", "runtime"),
    [
        *[(name, 6, 1, 12, HOST) for name in ("Conv", "AveragePool", "LpPool")],
        *[(name, 1, 2, 12, HOST) for name in ("MaxPool", "AveragePool", "LpPool")],
        *[(name, 6, 1, 9, OURS) for name in ("Conv", "AveragePool", "LpPool")],
    ],
)
def test_same_padding_is_onnx_runtimes(auto_pad, operator, stride, dilation, size, runtime):
    b = Builder()
    inputs = [b.input("x", [1, 2, size]), *([b.weights(2, 2, 2)] if operator == "Conv" else [])]
    window = {"kernel_shape": [2], "strides": [stride], "dilations": [dilation]}
    model = b.model(getattr(b, operator)(*inputs, auto_pad=auto_pad, **window))
    session = compare(model, {"x": b.normal(1, 2, size)}, native=runtime == OURS)
    assert runtimes(session) == [runtime]


def test_a_maximum_of_padding_alone_is_the_lowest_number():
    b = Builder()
    y = b.MaxPool(b.input("x", [1, 2, 2]), kernel_shape=[2], dilations=[3], pads=[1, 1])
    model, feed = b.model(y), {"x": b.normal(1, 2, 2)}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert np.array_equal(InferenceSession(model).run(None, feed)[0], expected)


@pytest.mark.parametrize(("filters", "factor"), [(1, 2), (64, 2), (64, 1)])
def test_a_repeated_initializer_has_onnx_runtimes_value(filters, factor):
    b = Builder()
    model = b.model(b.Conv(b.input("x", [1, 2, 4]), b.weights(filters, 2, 3)))
    (first,) = model.graph.initializer
    again = numpy_helper.from_array(factor * numpy_helper.to_array(first), first.name)
    model.graph.initializer.append(again)
    compare(model, {"x": b.normal(1, 2, 4)}, native=factor == 1)
