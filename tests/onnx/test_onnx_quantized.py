"""Models as ONNX Runtime's quantisers write them."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from support.graph_harness import rows
from support.onnx_models import Builder, compare, quantized, reference
from support.quantized_harness import random_bytes

import faltung
from faltung.onnx import InferenceSession

pytestmark = pytest.mark.filterwarnings("ignore")  # the quantiser's
QDQ, OPERATORS, U8, S8 = QuantFormat.QDQ, QuantFormat.QOperator, QuantType.QUInt8, QuantType.QInt8
FEED = {"x": Builder().normal(2, 12, 8, 8)}


def conv(b, x, inputs=12):
    return b.Conv(x, b.weights(12, inputs, 1, 1), b.normal(12))


def saved(path, build):
    b = Builder()
    model = b.model(*build(b, b.input("x", ["n", 12, 8, 8])))
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


def network(b, x):
    x = b.MaxPool(b.Relu(conv(b, x)), kernel_shape=[2, 2], strides=[2, 2])
    y = b.Add(conv(b, x), x)
    gated = b.Mul(y, b.Sigmoid(y))
    window = {"kernel_shape": [3, 3], "pads": [1] * 4, "count_include_pad": 1}  # ninths do not tie
    pooled = b.AveragePool(b.LeakyRelu(x), **window)
    y = conv(b, b.Concat(gated, pooled, axis=1), 24)
    features = b.Flatten(b.GlobalAveragePool(y))
    logits = b.Gemm(features, b.weights(12, 12), b.normal(12), transB=1)
    return y, b.Softmax(b.MatMul(logits, b.weights(12, 12)))


def assert_all_but_ties_agree(path, form=QDQ):
    """A result that is next to a tie may round the other way, and later ones follow it."""
    session = InferenceSession(path)
    oracle = ReferenceEvaluator(path) if form == QDQ else reference(path, widened=True)
    for ours, theirs in zip(session.run(None, FEED), oracle.run(None, FEED), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.mean(abs(ours - theirs) > 1e-5) <= 0.01
        assert abs(ours - theirs).max() <= 2 * np.ptp(theirs) / 255
    return session


@pytest.mark.parametrize(
    ("form", "activations", "weights", "per_channel"),
    [
        (QDQ, U8, S8, True),
        (QDQ, S8, S8, False),
        (OPERATORS, U8, U8, True),
        (OPERATORS, S8, S8, False),
    ],
)
def test_static_quantization_is_native_and_in_bytes(
    tmp_path, form, activations, weights, per_channel
):
    types = {"activation_type": activations, "weight_type": weights}
    types["reduce_range"] = (form, activations) == (OPERATORS, S8)  # ONNX Runtime cannot widen it
    source, target = saved(tmp_path / "float.onnx", network), tmp_path / "int8.onnx"
    path = quantized(source, target, FEED, quant_format=form, per_channel=per_channel, **types)
    report = assert_all_but_ties_agree(path, form).report()
    assert report.is_native, report
    table = rows(report.graphs[0], ("dtype", "plan"))
    products = [dtype for dtype, plan in table if plan not in ("generated", "view", "in place")]
    assert products == ["uint8"] * 5


@pytest.mark.parametrize("form", [QDQ, OPERATORS])
def test_both_runtimes_keep_their_bytes(tmp_path, monkeypatch, form):
    def build(b, x):
        first = conv(b, x)
        return [b.Add(conv(b, b.Asinh(first)), first)]

    monkeypatch.setattr("faltung.onnx._gains.convolution_gain", lambda *_, **__: 1e10)
    source, target = saved(tmp_path / "float.onnx", build), tmp_path / "int8.onnx"
    path = quantized(source, target, FEED, quant_format=form, activation_type=U8, weight_type=U8)
    first, second = assert_all_but_ties_agree(path, form).report().graphs
    for graph in (first, second):
        assert [d for fused, d in rows(graph, ("fused", "dtype")) if "Conv" in fused] == ["uint8"]
    assert rows(first, ["dtype"])[-1] == ["uint8"]


@pytest.mark.parametrize("weights", [U8, S8])
def test_dynamic_quantization_runs_on_bytes(tmp_path, weights):
    def build(b, x):
        y = b.Conv(x, b.weights(12, 12, 3, 3), b.normal(12), pads=[1, 0, 2, 1])
        y = b.Flatten(b.GlobalMaxPool(conv(b, b.Relu(y))))
        return [b.MatMul(y, b.weights(12, 12))]

    source = saved(tmp_path / "float.onnx", build)
    quantize_dynamic(source, path := str(tmp_path / "int8.onnx"), weight_type=weights)
    session = assert_all_but_ties_agree(path)
    assert session.report().is_native
    assert [row[0] for row in rows(session.report().graphs[0], ["dtype"])].count(
        "uint8 to int32"
    ) >= 3


@pytest.mark.parametrize(
    "values", [[0, 0], [1, 3.5], [-1, -3.5], [1, np.nan, -2], [1, np.inf, -2], [], range(-99, 900)]
)
def test_a_dynamic_range_is_onnx_runtimes(values):
    b = Builder()
    model = b.model(*b.DynamicQuantizeLinear(b.input("x", [None]), results=3))
    compare(model, {"x": np.float32(values)}, tolerance=0)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("computed", ["x_zero", "x_zero w", "x_zero w_zero"])
def test_zero_points_at_run_time_are_exact(dtype, computed):
    b, x = Builder(), random_bytes((2, 4, 7, 6), dtype)
    given = {"w": random_bytes((6, 2, 3, 3), "int8"), "w_zero": random_bytes(6, "int8")}
    given["x_zero"] = np.array(77, dtype)
    feed = {name: given[name] for name in computed.split()}
    names = {n: b.input(n, a.shape, a.dtype) if n in feed else a for n, a in given.items()}
    operands = b.input("x", [None, 4, None, 6], dtype), names["w"], names["x_zero"], names["w_zero"]
    sums = b.ConvInteger(*operands, group=2, strides=[2, 1], auto_pad="SAME_LOWER")
    sums = b.Add(np.arange(6, dtype="int32").reshape(6, 1, 1) << 25, sums)
    matrix = random_bytes((6, 6), "int8")
    session = InferenceSession(b.model(sums, b.MatMulInteger("x", matrix, *operands[2:])))

    for part in (x, x[:1, :, :4]):
        centred, w_zero = part - np.float64(77), given["w_zero"].astype(float)
        w = given["w"] - w_zero.reshape(6, 1, 1, 1)
        expected = faltung.conv(centred, w, groups=2, stride=(2, 1), padding="same_lower")
        sums, products = session.run(None, feed | {"x": part})
        np.testing.assert_array_equal(sums, expected + (np.arange(6).reshape(6, 1, 1) << 25))
        np.testing.assert_array_equal(products, centred @ (matrix - w_zero))
    assert session.report().is_native


def test_conv_integer_is_exact_on_the_full_range():
    b, x = Builder(), random_bytes((2, 12, 8, 8), "uint8")
    w, zeros = random_bytes((12, 12, 3, 3), "int8"), random_bytes(12, "int8")
    sums = b.ConvInteger(b.input("x", x.shape, "uint8"), w, np.uint8(9), zeros, pads=[1] * 4)
    model = b.model(sums, b.Cast(sums, to=onnx.TensorProto.FLOAT))
    session = InferenceSession(model)
    expected = ReferenceEvaluator(model).run(None, {"x": x})
    for ours, theirs in zip(session.run(None, {"x": x}), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    assert session.report().is_native
