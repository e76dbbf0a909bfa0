"""The gradients as their callers see them: inference, warnings, arrays, plans and errors."""

import re
import warnings
from itertools import product

import numpy as np
import pytest
from support.harness import Case, assert_close, channels_last, normal

import faltung
from faltung import AssumptionWarning, conv_bgrad, conv_dgrad, conv_wgrad
from faltung.api.reference import reference_dgrad, reference_wgrad

pytestmark = pytest.mark.filterwarnings("error::faltung.AssumptionWarning")

X, W, DY = normal((2, 12, 8, 9)), normal((6, 4, 3, 2), 1), normal((2, 6, 6, 8), 2)
DX, DW = reference_dgrad(DY, W, X.shape, groups=3), reference_wgrad(X, DY, W.shape, groups=3)
DB = DY.sum(axis=(0, 2, 3), dtype="float64")


def test_the_shape_gives_the_groups_and_the_groups_the_shape():
    for function, operands, expected in [(conv_dgrad, (DY, W), DX), (conv_wgrad, (X, DY), DW)]:
        assert_close(function(*operands, expected.shape), expected)
        assert_close(function(*operands, list(expected.shape), groups=3), expected)
        assert_close(function(*operands, groups=3), expected)
        assert_close(function(*operands, out=np.empty(expected.shape, "float32")), expected)


@pytest.mark.parametrize(
    ("call", "shape", "message"),
    [
        (lambda: conv_dgrad(DY, W), (2, 4, 8, 9), "groups=1.*x_shape or groups"),
        (lambda: conv_wgrad(X, DY), (6, 12, 3, 2), "groups=1.*w_shape or groups"),
        (lambda: conv_dgrad(DY, W, groups=3, stride=(2, 1)), (2, 12, 13, 9), r"\(13 to 14, 9\)"),
        (lambda: conv_wgrad(X, DY[..., :3], groups=3, stride=(1, 3)), (6, 4, 3, 3), "1 to 3"),
    ],
)
def test_an_assumption_warns_at_each_call_and_at_the_callers_line(call, shape, message):
    for _ in range(2):
        with pytest.warns(AssumptionWarning, match=message) as caught:
            assert call().shape == shape
        (warning,) = caught
        assert (warning.filename, warning.lineno) == (__file__, call.__code__.co_firstlineno)
        assert str(shape) in str(warning.message)


def output_size(size, taps, geometry):
    try:
        return faltung.Problem((1, size), (1, 1, taps), **geometry).y_shape[1]
    except ValueError:
        return None


def assert_infers_one_of(fitting, function, *operands, **geometry):
    """It raises if no size fits, and warns with their range if several do."""
    if not fitting:
        with pytest.raises(ValueError, match=r"no (x|kernel)"):
            function(*operands, groups=1, **geometry)
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert function(*operands, groups=1, **geometry).shape[-1] in fitting
    ranges = [re.search(r"\((\d+) to (\d+)\)", str(w.message)).groups() for w in caught]
    assert ranges == [(str(fitting[0]), str(fitting[-1]))] * (len(fitting) > 1)


@pytest.mark.parametrize("padding", [0, [(3, 2)], "full", "same"], ids=str)
def test_inference_finds_all_sizes_that_fit(padding):
    for outputs, known, stride, dilation in product((1, 2, 4), (1, 3, 6), (1, 2, 3), (1, 2)):
        geometry = {"stride": stride, "dilation": dilation, "padding": padding}
        dy, x, w = normal((1, outputs)), normal((1, known)), normal((1, 1, known))
        sizes = [n for n in range(1, 25) if output_size(n, known, geometry) == outputs]
        assert_infers_one_of(sizes, conv_dgrad, dy, w, **geometry)
        if padding != "same":
            kernels = [n for n in range(1, 25) if output_size(known, n, geometry) == outputs]
            assert_infers_one_of(kernels, conv_wgrad, x, dy, **geometry)


@pytest.mark.parametrize("sample", [slice(None), 1], ids=["batched", "unbatched"])
@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_data_formats_with_and_without_a_batch(data_format, sample):
    last = data_format == "channels_last"
    x, dy, dx = (np.moveaxis(a, 1, -1 if last else 1)[sample].copy() for a in (X, DY, DX))
    dw = reference_wgrad(
        X[sample].reshape(-1, 12, 8, 9), DY[sample].reshape(-1, 6, 6, 8), W.shape, groups=3
    )
    w, dw = (a.transpose(2, 3, 1, 0).copy() if last else a for a in (W, dw))
    known = {"groups": 3, "stride": (1, 1), "data_format": data_format}  # two strides tell the rank
    for actual, expected in [
        (conv_dgrad(dy, w, x.shape, data_format=data_format), dx),
        (conv_dgrad(dy, w, **known), dx),
        (conv_wgrad(x, dy, w.shape, data_format=data_format), dw),
        (conv_wgrad(x, dy, **known), dw),
        (
            conv_bgrad(dy, data_format=data_format, batched=sample != 1),
            DY.sum(axis=(2, 3), dtype="float64")[sample].reshape(-1, 6).sum(axis=0),
        ),
    ]:
        assert actual.flags.c_contiguous
        assert_close(actual, expected)


def test_memory_order_follows_the_first_operand():
    assert conv_dgrad(channels_last(DY), W, X.shape).strides == channels_last(X).strides
    assert conv_wgrad(channels_last(X), DY, W.shape).strides == channels_last(W).strides
    assert conv_wgrad(X, channels_last(DY), W.shape).flags.c_contiguous


def test_tensors(torch):
    x, w, dy = map(torch.from_numpy, (X, W, DY))
    results = conv_dgrad(dy, w, x.shape), conv_wgrad(x, dy, w.shape), conv_bgrad(dy)
    for actual, expected in zip(results, (DX, DW, DB), strict=True):
        assert isinstance(actual, torch.Tensor)
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("function", "operands", "expected"),
    [
        (conv_dgrad, (DY, W, X.shape), DX),
        (conv_wgrad, (X, DY, W.shape), DW),
        (conv_bgrad, (DY,), DB),
    ],
    ids=["dgrad", "wgrad", "bgrad"],
)
def test_accumulation(function, operands, expected):
    total = np.zeros((*expected.shape, 2), "float32")[::-1, ..., 0]
    for _ in range(3):
        assert function(*operands, residual=total, out=total) is total
    assert_close(total, 3 * expected)
    assert_close(function(*operands, residual=np.ones((), "float32")), expected + 1)
    function(*operands, residual=total[::-1], out=total)  # overlapping, so it is computed aside
    assert_close(total, expected + 3 * expected[::-1])


def test_out_may_be_an_input():
    dy, w = normal((2, 6, 9, 9)), normal((6, 6, 3, 3), 1)
    expected = reference_dgrad(dy, w, dy.shape, padding=1)
    assert_close(conv_dgrad(dy, w, padding=1, out=dy), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(3, 1, 50), (2, 35, 7, 9), (2, 9, 3, 4, 5), (7, 300, 1, 1)])
def test_the_bias_gradient(shape, dtype):
    dy = normal(shape, dtype=dtype) + 1
    for array in (dy, channels_last(dy), dy[:, ::-1, ::2], np.broadcast_to(dy[:1], shape)):
        assert_close(conv_bgrad(array), array.sum((0, *range(2, dy.ndim)), "float64"))
    assert conv_bgrad(dy[:0]).tolist() == [0] * shape[1]


def test_a_forced_algorithm_leaves_the_bias_gradient_alone(algorithm):
    with faltung.options(algorithm=algorithm):
        assert_close(conv_bgrad(DY), DB)


def test_plans_take_operands_in_the_order_of_the_functions():
    dgrad, wgrad = (
        faltung.plan(faltung.Problem(X.shape, W.shape, groups=3, direction=direction))
        for direction in ("dgrad", "wgrad")
    )
    assert np.array_equal(dgrad(DY, W), conv_dgrad(DY, W, X.shape))
    assert np.array_equal(dgrad(DY, dgrad.pack(W)), dgrad(DY, W))
    assert np.array_equal(wgrad(X, DY), conv_wgrad(X, DY, W.shape))
    with pytest.raises(ValueError, match="dy must have shape"):
        dgrad(X, W)
    with pytest.raises(ValueError, match="reads no weights"):
        wgrad.pack(W)
    with pytest.raises(TypeError, match="dy must be a NumPy array"):
        wgrad(X, dgrad.pack(W))


@pytest.mark.parametrize(
    "other",
    [
        {"direction": "forward"},
        {"padding": 1, "stride": 3},
        {"dilation": 2},
        {"padding_mode": "reflect"},
    ],
    ids=str,
)
def test_weights_packed_for_other_phases_are_refused(other):
    case = Case((1, 8, 12, 12), (8, 8, 4, 4), {"stride": 2, "padding": 1}, direction="dgrad")
    keywords = case.geometry | {"direction": "dgrad"} | other
    packed = faltung.plan(faltung.Problem(case.x_shape, case.w_shape, **keywords)).pack(
        case.values["w"]
    )
    with pytest.raises(ValueError, match="packed for another"):
        faltung.plan(case.dense)(case.values["dy"], packed)


GOOD = {
    conv_dgrad: {"dy": DY, "w": W, "x_shape": X.shape},
    conv_wgrad: {"x": X, "dy": DY, "w_shape": W.shape},
    conv_bgrad: {"dy": DY},
}


@pytest.mark.parametrize(
    ("function", "bad", "error", "message"),
    [
        (conv_dgrad, {"dy": DY[:, :5]}, ValueError, r"dy must have shape \(2, 6, 6, 8\)"),
        (conv_dgrad, {"dy": DY[0]}, ValueError, "dy must have shape"),
        (conv_dgrad, {"dy": DY.astype("int32")}, TypeError, "dy must.*int32"),
        (conv_dgrad, {"dy": None}, TypeError, "dy must be a NumPy array"),
        (conv_dgrad, {"w": W.astype("float64")}, TypeError, "w has dtype float64"),
        (conv_dgrad, {"w": W[:, :0]}, ValueError, "w must not be empty"),
        (conv_dgrad, {"x_shape": (2, 12, 9, 9)}, ValueError, "dy must have shape"),
        (conv_dgrad, {"x_shape": (2, 13, 8, 9)}, ValueError, "no number of groups"),
        (conv_dgrad, {"x_shape": (2, 16, 8, 9)}, ValueError, "groups=4 must divide"),
        (conv_dgrad, {"x_shape": (8, 9)}, ValueError, "x must have 4 axes"),
        (conv_dgrad, {"x_shape": (2, 12, 8.0, 9)}, TypeError, "x_shape must be an integer"),
        (conv_dgrad, {"x_shape": 5}, TypeError, "x_shape must be a sequence"),
        (conv_dgrad, {"groups": 2}, ValueError, "x has 12 channels"),
        (conv_dgrad, {"groups": 3.0}, TypeError, "groups must be an integer"),
        (conv_dgrad, {"residual": DY}, ValueError, "residual must broadcast"),
        (conv_dgrad, {"out": DY.copy()}, ValueError, "out must have shape"),
        (conv_dgrad, {"x_shape": None, "dy": DY[0, 0]}, ValueError, "dy must have 4 axes"),
        (conv_dgrad, {"x_shape": None, "dy": DY[:, :, :0]}, ValueError, "no x gives dy"),
        (conv_dgrad, {"x_shape": None, "stride": 0}, ValueError, "stride must be at least 1"),
        (conv_dgrad, {"x_shape": None, "stride": 1 << 40}, ValueError, "64-bit"),
        (conv_dgrad, {"x_shape": None, "data_format": []}, TypeError, "data_format"),
        (conv_wgrad, {"dy": DY[:1]}, ValueError, "dy must have shape"),
        (conv_wgrad, {"dy": DY.astype("float64")}, TypeError, "dy has dtype float64"),
        (conv_wgrad, {"w_shape": (6, 5, 3, 2)}, ValueError, "no number of groups"),
        (conv_wgrad, {"w_shape": (6, 4, -3, 2)}, ValueError, "w_shape must be at least 0"),
        (conv_wgrad, {"w_shape": (3, 2)}, ValueError, "w must have"),
        (conv_wgrad, {"residual": X}, ValueError, "residual must broadcast"),
        (conv_wgrad, {"w_shape": None, "groups": 4}, ValueError, "groups=4 must divide"),
        (conv_wgrad, {"w_shape": None, "groups": 0}, ValueError, "groups must be at least 1"),
        (conv_wgrad, {"w_shape": None, "padding": "same"}, ValueError, "w_shape is needed"),
        (conv_wgrad, {"w_shape": None, "dy": DY[0]}, ValueError, "both or neither a batch"),
        (conv_wgrad, {"w_shape": None, "x": X[:, :0]}, ValueError, "empty"),
        (conv_bgrad, {"dy": DY[0, 0]}, ValueError, "dy must have a batch"),
        (conv_bgrad, {"dy": DY[:, :0]}, ValueError, "only N may be zero"),
        (conv_bgrad, {"dy": DY.astype("int32")}, TypeError, "dy must.*int32"),
        (conv_bgrad, {"out": normal((6, 1))}, ValueError, r"out must have shape \(6,\)"),
        (conv_bgrad, {"out": np.empty(6)}, TypeError, "out has dtype float64"),
        (conv_bgrad, {"residual": normal(5)}, ValueError, "residual must broadcast"),
        (conv_bgrad, {"batched": 1}, TypeError, "batched must be True or False"),
    ],
)
def test_bad_arguments(function, bad, error, message):
    function(**GOOD[function])  # a remembered call must not let a look-alike pass
    with pytest.raises(error, match=message):
        function(**GOOD[function] | bad)
