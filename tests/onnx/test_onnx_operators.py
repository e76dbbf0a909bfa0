"""Native models against ONNX Runtime, where ONNX's own tests are thin."""

from functools import partial

import numpy as np
import pytest
from support.onnx_models import Builder, compare
from support.ulps import arguments, assert_accurate

from faltung.graph.ops.coordinates import COORDINATES, ROUNDINGS
from faltung.onnx import InferenceSession, _partitions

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


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("softplus", lambda b, x: b.Softplus(x)),
        ("mish", lambda b, x: b.Mish(x)),
        ("mish", lambda b, x: b.Mul(x, b.Tanh(b.Softplus(x)))),
        ("gelu_tanh", lambda b, x: b.Gelu(x, approximate="tanh")),
        ("elu", lambda b, x: b.Elu(x)),
        ("elu", lambda b, x: b.Celu(x)),
        ("elu", lambda b, x: b.Selu(x, alpha=1.0, gamma=1.0)),
    ],
)
def test_functions_hold_over_all_exponents(name, formula):
    b, x = Builder(), arguments("float32", 100)
    (y,) = InferenceSession(b.model(formula(b, b.input("x", x.shape)))).run(None, {"x": x})
    assert_accurate(name, x, y)


@pytest.mark.parametrize(("p", "unit"), [(1, [3 / 7, 4 / 7]), (2, [0.6, 0.8])])
def test_normalising_vectors_of_any_size(p, unit):
    b, sizes = Builder(), np.array([[2.0**-149], [1e-24], [1], [8e37], [0]])
    session = InferenceSession(b.model(b.LpNormalization(b.input("x", [5, 2]), p=p)))
    (y,) = session.run(None, {"x": np.float32(sizes * [3, 4])})
    np.testing.assert_allclose(y, (sizes > 0) * unit, 3e-7)


SCALES = [0.1, 0.2, 0.3, 1 / 3, 0.4, 0.7, 0.8, 1.05, 1.2, 1.6, 3, 10 / 3]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("method", [*ROUNDINGS, "linear", "cubic"])
def test_resizing_takes_onnxruntimes_places(coordinates, method):
    """Far along an axis, float32 moves even the weights."""
    b, how = Builder(), {"nearest_mode" if method in ROUNDINGS else "mode": method}
    x, scales = b.input("x", [1, 1, "h", "w"]), b.input("scales", [4])
    resize = partial(b.Resize, x, "", coordinate_transformation_mode=coordinates, **how)
    sizes = b.input("sizes", [2], "int64")
    fitted = resize("", sizes, axes=[2, 3], keep_aspect_ratio_policy="not_smaller")
    feeds = [
        {
            "x": b.normal(1, 1, *shape),
            "scales": np.float32([1, 1, scale, scale]),
            "sizes": b.random.integers(1, 50, 2),
        }
        for scale in SCALES
        for shape in [(10, 15) if scale == 1.05 else (b.random.integers(10, 40), 300)]
    ]
    compare(b.model(resize(scales), resize("", sizes, axes=[2, 3]), fitted), *feeds)


@pytest.mark.parametrize(("opset", "ceil_mode"), [(18, 0), (18, 1), (19, 0)])
def test_windows_larger_than_their_input(opset, ceil_mode):
    b = Builder(opset)
    x = b.input("x", [1, 2, "n"])
    window = {"kernel_shape": [8], "strides": [3], "pads": [1, 0], "ceil_mode": ceil_mode}
    pools = [b.AveragePool(x, count_include_pad=counted, **window) for counted in (0, 1)]
    model = b.model(*pools, b.MaxPool(x, **window), b.LpPool(x, **window))
    compare(model, *({"x": b.normal(1, 2, n)} for n in (2, 4, 5, 6, 7, 9, 60)))


def test_lengths_that_are_inputs_share_one_graph():
    b = Builder()
    y = b.Slice(b.input("x", [9]), b.input("start", [1], "int64"), b.input("stop", [1], "int64"))
    x, bounds = b.normal(9), [(1, 4), (-3, 2**63 - 1), (-(2**63), -8), (5, 2)]
    feeds = [{"x": x, "start": np.array([i]), "stop": np.array([j])} for i, j in bounds]
    assert not compare(b.model(y), *feeds)._partitions.parameters


def test_axes_that_are_inputs_get_a_graph_each(monkeypatch):
    monkeypatch.setattr(_partitions, "_MOST_SPECIALISED", 2)
    b = Builder()
    y = b.ReduceSum(b.input("x", [2, 3, 4]), b.input("axes", [1], "int64"))
    feeds = [{"x": b.normal(2, 3, 4), "axes": np.array([axis])} for axis in (0, 1, -1, 0)]
    assert len(compare(b.model(y), *feeds)._partitions._specialised) == 2


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda b, x: b.Resize(x, "", [1, 1, 0.5, 0.5], mode="linear", antialias=1), "antialias"),
        (
            lambda b, x: b.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 2], results=2)[1],
            "dilation",
        ),
        (lambda b, x: b.Cast(x, to=13), "casts to uint64"),
        (lambda b, x: b.Squeeze(x), "depend on the size"),
    ],
)
def test_what_cannot_be_honoured_is_left_to_the_host(formula, reason):
    b = Builder()
    y = formula(b, b.input("x", ["n", 2, 6, 6]))
    session = compare(b.model(y), *images(b, 2, (1, 6, 6)), native=False)
    assert reason in session.report().unsupported[0].reason
