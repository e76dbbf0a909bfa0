"""Models that are restated as they load: old opsets, float16, and what ONNX Runtime has fused."""

import pickle
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from support.onnx_models import Builder, compare, quantized, reference

from faltung.onnx import InferenceSession

LEVELS = onnxruntime.GraphOptimizationLevel
MICROSOFT = {"domain": "com.microsoft"}
FEED = {"x": Builder().normal(2, 4, 6, 10)}


def scales(*spatial):
    return np.float32([1, 1, *spatial])


def statistics(b):
    return b.normal(4), b.normal(4), b.normal(4), abs(b.normal(4))


OLD = {
    "clip": (7, lambda b, x: b.Clip(b.Clip(x, min=-0.5), max=0.7)),
    "pad": (7, lambda b, x: b.Pad(x, pads=[0, 0, 1, 2, 0, 0, 0, 3], value=1.5)),
    "reflect": (10, lambda b, x: b.Pad(x, pads=[0, 0, 1, 2, 0, 0, 0, 3], mode="reflect")),
    "slice": (9, lambda b, x: b.Slice(x, starts=[1, -4], ends=[3, 99], axes=[1, 3])),
    "slice by inputs": (10, lambda b, x: b.Slice(x, [1], [5], [3], [2])),
    "norm": (8, lambda b, x: b.BatchNormalization(x, *statistics(b), spatial=1)),
    "dropout": (7, lambda b, x: b.Dropout(x, ratio=0.3, results=2)[0]),
    "softmax": (7, lambda b, x: b.Softmax(x, axis=2)),
    "scaler": (8, lambda b, x: b.ImageScaler(x, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0])),
    "affine": (8, lambda b, x: b.Affine(x, alpha=0.5, beta=3.0)),
    "upsample": (7, lambda b, x: b.Upsample(x, scales=[1.0, 1.0, 2.0, 1.7])),
    "linear": (9, lambda b, x: b.Upsample(x, scales(2, 3), mode="linear")),
    "shrink": (10, lambda b, x: b.Resize(x, scales(0.7, 0.4))),
    "shrink and grow": (10, lambda b, x: b.Resize(x, scales(0.7, 2.5))),
    "shrink linearly": (10, lambda b, x: b.Resize(x, scales(0.5, 1.5), mode="linear")),
}


@pytest.mark.parametrize("case", OLD)
def test_an_old_opset_runs_natively(case):
    opset, build = OLD[case]
    b = Builder(opset)
    compare(b.model(build(b, b.input("x", ["n", 4, 6, "w"]))), FEED)


def test_old_attributes_take_the_type_of_their_tensor():
    b = Builder(9)
    y = b.Pad(b.Clip(b.Neg(b.input("x", [3], "float64")), min=0.0), pads=[1, 1], value=2.0)
    assert InferenceSession(b.model(y)).run(None, {"x": np.array([-3.0, 0, 1])})[0].tolist() == [
        *(2, 3, 0, 0, 2)
    ]


def test_old_nodes_stay_valid_for_onnx_runtime_even_in_a_subgraph():
    b = Builder(9)
    x, declared = b.input("x", FEED["x"].shape), [helper.make_tensor_value_info("c", 1, None)]
    body = helper.make_graph([helper.make_node("Clip", [x], ["c"], min=0.25)], "g", [], declared)
    clipped = b.If(b.input("flag", [], "bool"), then_branch=body, else_branch=body)
    values, indices = b.TopK(clipped, k=1, results=2)
    model = b.model(values, b.Scatter(x, indices, b.Neg(values), axis=3))
    assert not compare(model, FEED | {"flag": np.array(True)}, native=False).report().handed_over


def test_a_model_with_a_withdrawn_operator_is_left_to_onnx_runtime():
    b = Builder(8)
    y = b.ScaledTanh(b.Clip(b.input("x", FEED["x"].shape), min=0.0), alpha=2.0, beta=3.0)
    assert "opset 8" in str(compare(b.model(y), FEED, native=False).report())


def halves(b, *shape):
    return b.weights(*shape).astype(np.float16)


@pytest.mark.parametrize("opset", [9, 21])
@pytest.mark.parametrize("edges", ["float16", "float32"])
def test_float16_is_computed_in_float32(edges, opset):
    b = Builder(opset)
    x = b.input("x", ["n", 4, 6, 10], edges)
    w, large = halves(b, 8, 4, 3, 3), np.float16(60_000)
    y = b.Relu(b.Conv(x if edges == "float16" else b.Cast(x, to=10), w))
    y = b.Div(b.Mul(b.Add(y, b.Mul(y, y)), large), large)  # which overflows float16
    feed = {"x": FEED["x"].astype(edges)}
    model = b.model(y if edges == "float16" else b.Cast(y, to=1))
    session = compare(model, feed, tolerance=2e-3)
    assert [each.type for each in session.get_outputs()] == [session.get_inputs()[0].type]
    results = pickle.loads(pickle.dumps(session)).run(None, feed)
    np.testing.assert_array_equal(results[0], session.run(None, feed)[0], strict=True)


def test_a_cast_to_float16_and_back_rounds():
    b = Builder()
    y = b.Cast(b.Cast(b.input("x", [3]), to=10), to=1)
    (rounded,) = InferenceSession(b.model(y)).run(None, {"x": np.float32([1.0001, 1e6, 2049])})
    assert rounded.tolist() == [1, np.inf, 2048]


def test_float16_reaches_subgraphs_initializers_and_outputs():
    b = Builder()
    x, w = b.input("x", [3], "float16"), b.input("w", [3], "float16")
    b.constants.append(onnx.numpy_helper.from_array(np.float16([1, 2, 3]), w))
    body = onnx.parser.parse_graph(
        """g (int64 i, bool go, float16[3] a) => (bool on, float16[3] z)
        { on = Identity(go) s = Cast<to=10>(i) t = Add(a, s) z = Mul(t, x) }"""
    )
    model = b.model(b.Loop(3, True, w, body=body), x, w)
    feeds = {"x": np.float16([1, 2, 3])}, {"x": np.float16([1, 2, 3]), "w": np.float16([0, 1, 0])}
    compare(model, *feeds, native=False)


def test_a_sequence_of_float16_keeps_its_type():
    b = Builder()
    model, x = b.model(b.SplitToSequence(b.Neg(b.input("x", [2], "float16")))), np.float16([1, 2])
    ((first, second),) = InferenceSession(model).run(None, {"x": x})
    assert (first.dtype, first.tolist(), second.tolist()) == (np.float16, [-1], [-2])


def fused_convolution(activation, *parameters):
    attributes = {"activation": activation, "activation_params": parameters or None, **MICROSOFT}
    return lambda b, x: b.FusedConv(x, b.weights(4, 4, 1, 1), b.normal(4), x, **attributes)


FUSED = {
    "relu": fused_convolution("Relu"),
    "clip": fused_convolution("Clip", -0.5, 1.0),
    "leaky": fused_convolution("LeakyRelu", 0.3),
    "hard": fused_convolution("HardSigmoid", 0.3, 0.4),
    "gemm": lambda b, x: b.FusedGemm(
        b.Flatten(x),
        b.weights(5, 240),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
        **MICROSOFT,
    ),
    "matmul": lambda b, x: b.FusedMatMul(
        x, b.weights(5, 6), transA=1, transB=1, alpha=0.5, **MICROSOFT
    ),
    "batches": lambda b, x: b.FusedMatMul(
        x, b.Abs(x), transBatchA=1, transBatchB=1, transB=1, **MICROSOFT
    ),
    "quick": lambda b, x: b.QuickGelu(b.QuickGelu(x, **MICROSOFT), alpha=1.0, **MICROSOFT),
    "gelu": lambda b, x: b.BiasGelu(b.Gelu(x, **MICROSOFT), b.normal(10), **MICROSOFT),
    "fast": lambda b, x: b.FastGelu(x, b.normal(10), **MICROSOFT),
    "skip": lambda b, x: b.Add(
        *b.SkipLayerNormalization(
            *(b.Reshape(each, [8, 6, 10]) for each in (x, b.Abs(x))),
            *b.normal(3, 10),
            results=4,
            **MICROSOFT,
        )[::3]
    ),
    "rms": lambda b, x: b.SimplifiedLayerNormalization(x, b.normal(10), epsilon=0.1),
}


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("case", FUSED)
def test_a_fused_operator_runs_natively(case, opset):
    b = Builder(opset)
    model = b.model(FUSED[case](b, b.input("x", FEED["x"].shape)))
    model.graph.output[0].type.tensor_type.elem_type = 1
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    compare(model, FEED)


def network(b):
    """Channels that fill blocks and that do not, in each kind of layer that has a blocked form."""

    def layer(x, outputs, inputs, size, group=1):
        w = b.weights(outputs, inputs // group, size, size)
        return b.Conv(x, w, b.normal(outputs), pads=[size // 2] * 4, group=group)

    x = b.Transpose(b.input("x", ["n", "h", "w", 3]), perm=[0, 3, 1, 2])
    stem = b.Relu(layer(x, 32, 3, 3))
    narrow = layer(b.Clip(layer(stem, 32, 32, 3, group=32), 0.0, 6.0), 20, 32, 1)
    wide = b.Relu(b.Add(layer(b.Mul(narrow, b.Sigmoid(narrow)), 32, 20, 1), stem))
    gate = b.HardSigmoid(layer(b.GlobalAveragePool(wide), 32, 32, 1))
    pooled = b.MaxPool(b.Add(wide, gate), kernel_shape=[2, 2], strides=[2, 2])
    grown = b.Resize(
        b.HardSwish(layer(pooled, 32, 32, 3, group=2)), "", scales(2, 2), mode="linear"
    )
    y = layer(b.AveragePool(b.Concat(grown, stem, axis=1), kernel_shape=[3, 3]), 5, 64, 3)
    return b.model(y, b.Transpose(stem, perm=[0, 2, 3, 1]))


def optimised(source, level, path):
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level, settings.optimized_model_filepath = level, str(path)
    settings.log_severity_level = 3
    onnxruntime.InferenceSession(source, settings)
    assert any(node.domain.startswith("com.microsoft") for node in onnx.load(path).graph.node)
    return str(path)


@pytest.mark.parametrize("level", [LEVELS.ORT_ENABLE_EXTENDED, LEVELS.ORT_ENABLE_ALL])
def test_a_file_that_onnx_runtime_saved_runs_natively(level, tmp_path):
    b = Builder()
    path = optimised(network(b).SerializeToString(), level, tmp_path / "m.onnx")
    compare(path, {"x": b.normal(2, 8, 6, 3)}, {"x": b.normal(1, 4, 10, 3)}, tolerance=1e-4)


def test_a_quantised_file_that_onnx_runtime_saved_runs_natively(tmp_path):
    from onnxruntime.quantization import QuantType

    b = Builder()
    y = b.Conv(b.input("x", FEED["x"].shape), b.weights(8, 4, 3, 3), pads=[1] * 4)
    y = b.Conv(b.MaxPool(y, kernel_shape=[2, 2]), b.weights(8, 8, 1, 1))
    model = b.model(b.GlobalAveragePool(y))
    model.graph.output[0].type.tensor_type.elem_type = 1
    types = {"activation_type": QuantType.QUInt8, "reduce_range": True}
    source = quantized(model, tmp_path / "q.onnx", FEED, **types)
    compare(optimised(source, LEVELS.ORT_ENABLE_ALL, tmp_path / "m.onnx"), FEED, tolerance=0.02)


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_blocks_that_are_read_in_their_own_order_stay_with_onnx_runtime(last):
    b = Builder()
    blocks = b.ReorderInput(b.input("x", FEED["x"].shape), domain="com.microsoft.nchwc")
    model = b.model(getattr(b, last)(blocks))
    model.opset_import.append(helper.make_opsetid("com.microsoft.nchwc", 1))
    wanted = reference(model).run(None, FEED)[0]
    np.testing.assert_allclose(InferenceSession(model).run(None, FEED)[0], wanted, 1e-5)


def test_the_constants_of_a_function_are_read():
    model = onnx.parser.parse_model(
        """<ir_version: 9, opset_import: ["" : 21, "local" : 1]>
        g (float[2,4,6,10] x) => (float[] y) { y = local.Halve<axis = 1>(x) }
        <domain: "local", opset_import: ["" : 21]> Halve<axis>(a) => (b) {
            k = Constant<value_ints = [1, 3]>()  s, t = Split<axis: int = @axis>(a, k)
            b = Mul(s, t)
        }"""
    )
    compare(model, FEED)


def _function(name, operator, attribute, domain="", **declared):
    """One node, which is given the function's attribute "slope"."""
    node = helper.make_node(operator, ["x"], ["y"], domain=domain)
    node.attribute.add(name=attribute, ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, ["x"], ["y"], [node], opsets, **declared)


@pytest.mark.parametrize(("operator", "native"), [("Inner", True), ("Outer", False)])
def test_a_function_takes_the_defaults_of_its_attributes(operator, native):
    b = Builder()
    call = partial(getattr(b, operator), b.input("x", [4]), domain="own")
    model = b.model(call(), call(slope=0.25))
    model.opset_import.append(helper.make_opsetid("own", 1))
    half = [helper.make_attribute("slope", 0.5)]
    model.functions.append(_function("Inner", "LeakyRelu", "alpha", attribute_protos=half))
    if operator == "Outer":
        model.functions.append(_function("Outer", "Inner", "slope", "own", attributes=["slope"]))
    compare(model, {"x": np.arange(-3, 1, dtype=np.float32)}, native=native)
