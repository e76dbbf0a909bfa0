"""What the first call teaches of a model, and what is said of the work that faltung leaves."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support.onnx_models import Builder, compare, runtimes

import faltung.onnx
from faltung.onnx import InferenceSession, _partitions

OURS, HOST = "faltung", "onnxruntime"


@pytest.fixture
def observations(monkeypatch):
    """Any convolution pays for a part, too."""
    seen, observe = [], _partitions.observe
    monkeypatch.setattr("faltung.onnx._gains.convolution_gain", lambda *_, **__: 1e10)
    monkeypatch.setattr(_partitions, "observe", lambda *a: seen.append(a) or observe(*a))
    return seen


def conv(b, x, outputs=8, **attributes):
    return b.Conv(x, b.weights(outputs, 8, 1, 1), **attributes)


def opaque(b, x):
    """ONNX knows neither the type nor the rank of its result."""
    return b.Trilu(x, domain="com.microsoft")


def hidden(b):
    y = b.Transpose(b.Relu(opaque(b, conv(b, b.input("x", ["n", 8, "h", 6])))), perm=[0, 1, 3, 2])
    return b.model(conv(b, y))


def images(b, *sizes):
    return [{"x": b.normal(batch, 8, height, 6)} for batch, height in sizes]


@pytest.mark.filterwarnings("error")
def test_one_unknown_node_costs_only_itself(observations):
    b = Builder()
    session = compare(hidden(b), *images(b, (1, 4), (2, 7), (1, 1)), native=False)
    report = session.report()
    assert runtimes(session) == [OURS, HOST, OURS]
    assert [each.operator for each in report.unsupported] == ["com.microsoft.Trilu"]
    assert (report.convolution_share, report.handed_over, len(observations)) == (1, (), 1)
    assert "100% of convolution FLOPs run on faltung" in str(report)


def test_threads_share_one_lesson_and_a_wrong_call_teaches_none(observations):
    b = Builder()
    y = b.Gather(opaque(b, b.input("x", ["n", 8, "h", 6])), b.input("i", [2], "int64"))
    session, (feed,) = InferenceSession(b.model(conv(b, y))), images(b, (3, 4))
    with pytest.raises(ValueError, match="out of"):
        session.run(None, feed | {"i": np.array([0, 3])})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(session.run, [None] * 4, [feed | {"i": np.array([0, 2])}] * 4))
    assert all(np.array_equal(result, results[0]) for result in results)
    assert (runtimes(session), len(observations)) == ([HOST, OURS], 2)


def test_a_size_is_assumed_where_a_node_needs_it_and_until_it_changes(observations):
    b = Builder()
    y = b.Squeeze(b.Unsqueeze(opaque(b, b.input("x", ["n", 8, "h", 6])), [0]))
    model, feeds = b.model(conv(b, y)), images(b, (2, 4), (2, 4), (3, 5), (2, 4))
    for count, refused in ((2, 1), (4, 2)):
        report = compare(model, *feeds[:count], native=False).report()
        assert (len(report.unsupported), report.convolution_share) == (refused, 1)
        assert not report.handed_over


def test_the_rank_of_an_input_is_learnt_and_may_still_change(observations):
    b = Builder()
    x = b.input("x", None)
    model = b.model(conv(b, b.Reshape(b.Relu(x), [1, 8, -1, 6])), b.Shape(x))
    compare(model, *images(b, (1, 4), (1, 5)))
    with pytest.warns(RuntimeWarning, match="some calls.*another rank"):
        compare(model, *images(b, (1, 4)), {"x": b.normal(8, 6)}, native=False)


def test_the_patch_waits_for_the_first_call(observations):
    b = Builder()
    model = b.model(conv(b, b.Relu(opaque(b, b.input("x", ["n", 8, "h", 6])))))
    faltung.onnx.patch()
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString())
    finally:
        faltung.onnx.unpatch()
    session.run(None, *images(b, (1, 4)))
    assert session._faltung.report().convolution_share == 1


@pytest.mark.parametrize(("outputs", "share"), [(8, 0.9), (72, 0.5)])
def test_more_than_a_tenth_on_the_host_is_said_once(observations, outputs, share):
    b = Builder()
    x = b.input("x", ["n", 8, "h", 6])
    model = b.model(conv(b, x, 12), conv(b, x, outputs, strides=[1, 6], auto_pad="SAME_UPPER"))
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = compare(model, *images(b, (2, 4), (1, 9)), native=False).report()
    assert report.convolution_share == share
    assert report.cause == "Conv: runtimes differ on SAME with so long a stride"
    assert len(caught) == (share < 0.9)
    assert all("50% of its convolution work" in str(each.message) for each in caught)


def test_the_cause_may_be_a_subgraph_or_the_cost_of_switching():
    b = Builder()
    x = b.input("x", [1, 8, 4, 6])
    with pytest.warns(RuntimeWarning, match="100%.*would not pay.*Atan: faltung lacks"):
        compare(b.model(b.Atan(conv(b, x))), *images(b, (1, 4)), native=False)

    ends = ([helper.make_tensor_value_info(n, 1, None)] for n in (b.nodes[0].output[0], "row"))
    b.nodes[0].input[0], (result, row) = "row", ends
    body, b.nodes = helper.make_graph(b.nodes[:1], "body", row, result), []
    model = b.model(b.Scan(b.Unsqueeze(x, [0]), body=body, num_scan_inputs=1))
    with pytest.warns(RuntimeWarning, match="100%.*: Scan: faltung lacks"):
        compare(model, *images(b, (1, 4)), native=False)


def test_fusion_counts_as_a_gain_and_no_tail_is_cut_off():
    b = Builder()
    y = b.Atan(b.input("x", [1, 8, 128, 128]))
    for _ in range(12):
        y = conv(b, y)
        y = b.Transpose(b.Add(b.Mul(y, b.Sigmoid(y)), y), perm=[0, 1, 3, 2])
    y = b.Expand(b.GlobalAveragePool(y), [1, 8, 64, 64])
    assert runtimes(InferenceSession(b.model(y))) == [HOST, OURS]


@pytest.mark.parametrize(("length", "last"), [(256, OURS), ("length", HOST)])
def test_a_length_that_varies_must_repay_its_planning(length, last):
    b = Builder()
    y = b.Conv(b.Atan(b.input("x", [1, 256, length])), b.weights(256, 256, 15))
    for _ in range(200):
        y = b.Relu(y)
    assert runtimes(InferenceSession(b.model(b.Conv(y, b.weights(256, 256, 3)))))[-1] == last
