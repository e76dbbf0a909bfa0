"""If nodes, whose branches are models of their own."""

import pickle

import numpy as np
import onnx
import pytest
from support.onnx_models import Builder, compare, runtimes

from faltung.onnx import InferenceSession, _runtime

NORMAL = Builder().normal
W, V = NORMAL(8, 8, 3) / 5, NORMAL(8, 8, 3) / 5


def parsed(text, opset=21, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> g {text}')
    tensors = (onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items())
    model.graph.initializer.extend(tensors)
    return model


def feeds(*lengths, **others):
    return [
        {"x": NORMAL(1, 8, length), "c": np.array(taken), **others}
        for length in lengths
        for taken in (True, False)
    ]


def either(first, second, condition="c"):
    """Both bodies name their result y."""
    return f"""If({condition}) <then_branch = a () => (float[] y) {{ {first} }},
        else_branch = b () => (float[] y) {{ {second} }}>"""


SCALED = "k = Constant<value_float = 3.0>() t = Conv(r, w) y = Mul(t, k)"
NETWORK = f"""(float[1,8,N] x, bool c) => (float[] z, float[] r) {{
    r = Relu(x)  doubled = Add(v, v)
    m = {either(SCALED, "y = Conv(x, doubled)")}
    z = Conv(m, w) }}"""


def test_branches_run_natively_on_any_size(monkeypatch):
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    session = compare(parsed(NETWORK, w=W, v=V), *feeds(9, 12, 9))
    assert session.report().convolution_share == 1
    assert len(session.report().graphs) == 4
    assert len(session.profile(feeds(9)[0], repeats=1)) == 3
    copy, feed = pickle.loads(pickle.dumps(session)), feeds(7)[1]
    np.testing.assert_equal(copy.run(None, feed), session.run(None, feed))


def test_the_report_is_there_before_a_call():
    choice = either("y = Conv(x, w)", "y = Neg(x)")
    text = f"(float[1,8,N] x, bool c) => (float[] z) {{ z = {choice} }}"
    report = InferenceSession(parsed(text, w=W)).report()
    assert [dict(part.operators) for part in report.parts] == [{"Neg": 1}, {"Conv": 1}]


def test_branches_may_differ_in_rank_and_nest_and_follow_each_other():
    inner = either("y = Conv(x, w)", "y = Conv(x, v)", "long").replace(" y", " u")
    text = f"""(float[1,8,N] x, bool c) => (float[] z) {{
        size = Size(x)  long = Greater(size, limit)
        m = {either(f"y = {inner}", "y = Flatten(x)")}
        n = {either("y = Exp(m)", "y = Abs(m)", "long")}
        z = Sqrt(n) }}"""
    compare(parsed(text, w=W, v=V, limit=80), *feeds(9, 12, 14, 9))


def test_a_condition_that_is_known_leaves_one_graph():
    text = f"""(float[1,8,N] x) => (float[] z) {{
        channels = Shape<start = 1, end = 2>(x)  c = Equal(channels, eight)
        m = {either("t = Conv(x, w) y = Relu(t)", "y = Det(x)")}
        z = {either("t = Neg(m) y = Conv(t, w)", "y = Det(x)")} }}"""
    session = compare(parsed(text, w=W, eight=8), {"x": NORMAL(1, 8, 9)})
    assert runtimes(session) == ["faltung"]


def test_a_condition_that_may_be_fed_is_not_taken_for_known():
    model = parsed(NETWORK, w=W, v=V, c=True)
    compare(model, {"x": NORMAL(1, 8, 9)}, *feeds(9))


def test_inputs_and_constants_may_be_results():
    text = """(float[2] x, bool c) => (float[] p, float[] q, float[] x, float[] k) {
        p, q = If(c) <
            then_branch = a () => (float[] s, float[] t) { s = Identity(x) t = Identity(k) },
            else_branch = b () => (float[] s, float[] s) { s = Neg(x) }> }"""
    session, x = InferenceSession(parsed(text, k=np.float32([5, 6]))), np.float32([1, 2])
    for taken, wanted in [(True, [[1, 2], [5, 6]]), (False, [[-1, -2], [-1, -2]])] * 2:
        results = session.run(None, {"x": x, "c": np.array(taken)})
        assert [each.tolist() for each in results] == [*wanted, [1, 2], [5, 6]]
        for each in results:
            each[...] = 0
    assert session.report().is_native


def test_a_branch_has_its_own_tail_on_onnx_runtime(monkeypatch):
    monkeypatch.setattr("faltung.onnx._gains.convolution_gain", lambda *_, **__: 1e10)
    first = "t = Conv(x, w) y = Det(t)"
    text = f"(float[1,8,10] x, bool c) => (float[] z) {{ z = {either(first, 'y = Conv(x, v)')} }}"
    session = compare(parsed(text, w=W, v=V), *feeds(10), native=False, tolerance=1e-3)
    assert runtimes(session) == ["faltung", "faltung", "onnxruntime"]
    assert session.report().convolution_share == 1


@pytest.mark.filterwarnings("ignore:the model leaves")
def test_a_sequence_that_passes_an_if_goes_to_onnx_runtime():
    text = f"""(float[1,8,N] x, bool c) => (float[] z) {{
        s = SequenceConstruct(x)  m = {either("y = Conv(x, w)", "y = Conv(x, v)")}
        t = SequenceInsert(s, m)  z = ConcatFromSequence<axis = 2>(t) }}"""
    compare(parsed(text, w=W, v=V), *feeds(9), native=False)


def test_a_condition_must_be_one_value():
    session = InferenceSession(parsed(NETWORK.replace("bool c", "bool[K] c"), w=W, v=V))
    with pytest.raises(ValueError, match="more than one element"):
        session.run(None, {"x": NORMAL(1, 8, 9), "c": np.array([True, False])})


def test_a_switch_follows_its_integers():
    choice = either("y = Conv(x, w)", "y = Conv(x, v)")
    text = f"(float[1,8,9] x, int64 rate) => (float[] z) {{ c = Equal(rate, high) z = {choice} }}"
    calls = ({"x": NORMAL(1, 8, 9), "rate": np.array(rate)} for rate in (16, 16, 8, 8, 16))
    compare(parsed(text, w=W, v=V, high=16), *calls)


def test_a_streaming_model_is_built_for_its_sizes(monkeypatch):
    """As PyTorch exports a squeeze of a size that varies, before one step of an LSTM."""
    squeezed = either("y = Squeeze(f, last)", "y = ReduceMax<keepdims = 0>(f, last)")
    text = f"""(float[B,8,N] x, float[1,B,5] h, float[1,B,5] k) => (float[] s, float[] p, float[] q)
    {{  f = Conv(x, w)  length = Shape<start = 2>(f)  c = Equal(length, one)  m = {squeezed}
        step = Unsqueeze(m, first)  s, p, q = LSTM<hidden_size = 5>(step, a, r, b, "", h, k) }}"""
    weights = {"w": W, "a": NORMAL(1, 20, 8), "r": NORMAL(1, 20, 5), "b": NORMAL(1, 40)}
    model = parsed(text, last=[2], first=[0], one=1, **weights)
    calls = [
        {"x": NORMAL(batch, 8, length), "h": NORMAL(1, batch, 5), "k": NORMAL(1, batch, 5)}
        for batch, length in [(1, 3), (2, 3), (3, 5), (1, 3)]
    ]
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    assert runtimes(compare(model, *calls[:2])) == ["faltung"]
    compare(model, *calls)
