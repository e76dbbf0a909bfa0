"""Native models against ONNX Runtime, where ONNX's own tests are thin."""

import numpy as np
import pytest
from onnx_models import Builder, compare

from faltung.onnx import InferenceSession, _schedule

CONVOLUTIONS = [
    ((6, 4, 3, 3), {"pads": [1, 0, 2, 1]}),
    ((6, 2, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [1, 3]}),
    ((8, 1, 3, 3), {"group": 4, "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
    ((6, 4, 4, 2), {"auto_pad": "SAME_LOWER", "strides": [1, 3]}),
    ((6, 4, 5), {"auto_pad": "VALID", "dilations": [2]}),
    ((6, 2, 3, 1, 3), {"group": 2, "pads": [1, 0, 1, 1, 0, 1]}),
]
TRANSPOSED = [
    ((4, 3, 3, 3), {"strides": [2, 2], "pads": [1, 0, 0, 1], "output_padding": [1, 0]}),
    ((4, 3, 3, 2), {"group": 2, "strides": [2, 1], "dilations": [2, 3]}),
    ((4, 3, 3, 4), {"auto_pad": "SAME_UPPER", "strides": [2, 3]}),
    ((4, 3, 3, 4), {"auto_pad": "SAME_LOWER", "strides": [2, 3]}),
    ((4, 3, 8), {"strides": [4], "pads": [2, 2]}),
]


def images(b, channels, *shapes):
    return [{"x": b.normal(batch, channels, *sizes)} for batch, *sizes in shapes]


@pytest.mark.parametrize(
    ("operator", "w_shape", "attributes"),
    [("Conv", *case) for case in CONVOLUTIONS] + [("ConvTranspose", *case) for case in TRANSPOSED],
)
def test_convolution_on_sizes_that_vary(operator, w_shape, attributes):
    b, rank = Builder(), len(w_shape) - 2
    x = b.input("x", ["n", 4, *[None] * rank])
    outputs = w_shape[0] if operator == "Conv" else w_shape[1] * attributes.get("group", 1)
    y = getattr(b, operator)(x, b.weights(*w_shape), b.normal(outputs), **attributes)
    compare(b.model(y), *images(b, 4, (1, *[11] * rank), (2, *[10, 13, 9][:rank])))


@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("shape", [[10, 11], [12, 8]])
def test_transposed_to_a_shape(auto_pad, shape):
    b = Builder()
    x, w = b.input("x", [1, 4, 5, 5]), b.weights(4, 2, 3, 3)
    y = b.ConvTranspose(x, w, strides=[2, 2], output_shape=shape, auto_pad=auto_pad)
    compare(b.model(y), *images(b, 4, (1, 5, 5)))


def dimension(b, x, axis):
    return b.Unsqueeze(b.Gather(b.Shape(x), axis), [0])


def shuffled(b, x):
    batch, rest = dimension(b, x, 0), b.Shape(x, start=2)
    grouped = b.Reshape(x, b.Concat(batch, [2, -1], rest, axis=0))
    return b.Reshape(b.Transpose(grouped, perm=[0, 2, 1, 3, 4]), b.Shape(x))


def resized_by_arithmetic(b, x):
    sizes = b.Cast(b.Floor(b.Mul(b.Cast(b.Shape(x, start=2), to=1), 1.5)), to=7)
    return b.Resize(x, "", "", b.Concat(b.Shape(x, end=2), sizes, axis=0), mode="linear")


def padded_to_a_multiple(b, x):
    missing = b.Mod(b.Neg(b.Shape(x, start=2)), [4, 4])
    return b.Pad(x, b.Concat([0] * 6, missing, axis=0), mode="edge")


def padded_or_cropped(b, x):
    return b.Pad(x, b.Concat([0] * 7, b.Sub([8], dimension(b, x, 3)), axis=0), 0.5)


def second_half(b, x):
    return b.Slice(x, b.Div(b.Neg(dimension(b, x, -1)), [2]), [2**63 - 1], [3])


def expanded_as_torch_does(b, x):
    shape = b.Concat(dimension(b, x, 0), [-1], b.Shape(x, start=2), axis=0)
    return b.Add(x, b.Expand(b.normal(4, 1, 1), b.Where(b.Equal(shape, [-1]), [1], shape)))


FORMULAS = {
    "shuffle": shuffled,
    "resize to sizes": resized_by_arithmetic,
    "resize by inexact scales": lambda b, x: b.Resize(x, "", [1, 1, 0.7, 1.3], mode="linear"),
    "resize channels": lambda b, x: b.Resize(x, "", [1, 2, 1, 2.0]),
    "pad to a multiple": padded_to_a_multiple,
    "pad or crop": padded_or_cropped,
    "half": second_half,
    "expand": expanded_as_torch_does,
    "reverse from before the start": lambda b, x: b.Slice(x, [-99], [-999], [2], [-1]),
    "gather a slice": lambda b, x: b.Gather(x, [[3, 2], [1, 0]], axis=1),
    "gather the last": lambda b, x: b.Gather(x, -1, axis=2),
    "gather a few": lambda b, x: b.Gather(x, [0, -1, 0], axis=3),
    "divide by a size": lambda b, x: b.Div(x, b.Sqrt(b.Cast(b.Size(x), to=1))),
    "zeros like": lambda b, x: b.Sub(b.ConstantOfShape(b.Shape(x)), x),
    "flatten": lambda b, x: b.Reshape(x, [0, -1]),
    "flatten by product": lambda b, x: b.Reshape(x, b.ReduceProd(b.Shape(x))),
    "shape": lambda b, x: b.Mul(b.Shape(b.MaxPool(x, kernel_shape=[2, 2])), [-3]),
    "tile": lambda b, x: b.Tile(x, [1, 2, 1, 3]),
    "no cast": lambda b, x: b.Dropout(b.Cast(x, to=1)),
    "global norm": lambda b, x: b.GlobalLpPool(x, p=3),
    "ceil pool": lambda b, x: b.AveragePool(
        x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    ),
    "weight norm": lambda b, x: b.Conv(x, b.LpNormalization(b.normal(3, 4, 1, 1), axis=1)),
    "matmul": lambda b, x: b.MatMul(b.Transpose(x, perm=[0, 2, 3, 1]), b.normal(4, 5)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_shape_arithmetic_and_views(name):
    b = Builder()
    y = FORMULAS[name](b, b.input("x", ["n", 4, "h", "w"]))
    compare(b.model(y), *images(b, 4, (1, 10, 7), (3, 5, 10)))


@pytest.mark.parametrize("opset", [11, 13])
def test_meanings_that_changed_in_opset_13(opset):
    b = Builder(opset)
    x = b.input("x", [2, 3, 4])
    outputs = [b.Softmax(x), b.LogSoftmax(x, axis=1), b.ReduceMean(x, axes=[1], keepdims=0)]
    if opset == 11:
        outputs += [*b.Split(x, split=[1, 3], axis=2, results=2), b.Unsqueeze(x, axes=[-1, 0])]
    compare(b.model(*outputs), {"x": b.normal(2, 3, 4)})


def test_softplus_stays_positive():
    b, x = Builder(), np.array([-60, -20, 0, 20, 200], np.float32)
    (y,) = InferenceSession(b.model(b.Softplus(b.input("x", [5])))).run(None, {"x": x})
    np.testing.assert_allclose(y, np.logaddexp(0, x.astype(float)), rtol=1e-5)


def test_lengths_that_are_inputs_share_one_graph():
    b = Builder()
    y = b.Slice(b.input("x", [9]), b.input("start", [1], "int64"), b.input("stop", [1], "int64"))
    x, bounds = b.normal(9), [(1, 4), (-3, 2**63 - 1), (-(2**63), -8), (5, 2)]
    feeds = [{"x": x, "start": np.array([i]), "stop": np.array([j])} for i, j in bounds]
    assert not compare(b.model(y), *feeds)._schedules.parameters


def test_axes_that_are_inputs_get_a_graph_each(monkeypatch):
    monkeypatch.setattr(_schedule, "_MOST_SPECIALISED", 2)
    b = Builder()
    y = b.ReduceSum(b.input("x", [2, 3, 4]), b.input("axes", [1], "int64"))
    feeds = [{"x": b.normal(2, 3, 4), "axes": np.array([axis])} for axis in (0, 1, -1, 0)]
    assert len(compare(b.model(y), *feeds)._schedules._specialised) == 2


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda b, x: b.Resize(x, "", [1, 1, 0.5, 0.5], mode="linear", antialias=1), "antialias"),
        (lambda b, x: b.MaxPool(x, kernel_shape=[2, 2], results=2)[1], "output 1"),
        (lambda b, x: b.Cast(x, to=6), "casts to int32"),
        (lambda b, x: b.Squeeze(x), "depend on the size"),
    ],
)
def test_what_cannot_be_honoured_is_left_to_the_host(formula, reason):
    b = Builder()
    y = formula(b, b.input("x", ["n", 2, 6, 6]))
    session = compare(b.model(y), *images(b, 2, (1, 6, 6)), native=False)
    assert reason in session.report().unsupported[0].reason
