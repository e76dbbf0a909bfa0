"""Integers, booleans and computed places, beside ONNX Runtime or NumPy."""

from itertools import product

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import Builder, compare, reference, runtimes

import faltung
from faltung.onnx import InferenceSession

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]
TYPES = [*INTEGERS, "bool", "float16", "float32", "float64"]


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def whole(dtype):
    """The ends of the range, and the neighbours of each power of two."""
    ends = np.iinfo(dtype)
    near = [
        sign * 2**n + d
        for n in (0, 3, 7, 15, 24, 31, 53, 62)
        for sign in (1, -1)
        for d in (-1, 0, 1)
    ]
    near += [2**60 + 2**36 + 1, -(2**60) - 2**36 - 1]  # which float64 rounds to a tie of float32
    return np.array([ends.min, ends.max, *(n for n in near if ends.min <= n <= ends.max)], dtype)


def native(model, **feed):
    session = InferenceSession(model)
    results = session.run(None, feed)
    assert session.report().is_native
    return results


def assert_same(ours, expected):
    for result, wanted in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
@np.errstate(all="ignore")
def test_integers_are_exact_and_wrap_even_within_a_formula(dtype):
    b, values = Builder(), whole(dtype)
    x, y = values[:, None], values[values != 0]
    p, q = b.input("x", x.shape, dtype), b.input("y", y.shape, dtype)
    quotient = np.where(y == -1, -x, (x - np.fmod(x, y)) // y) if x.min() < 0 else x // y
    cases = {
        b.Max(b.Mul(b.Add(p, q), values[-1:]), q): np.maximum((x + y) * values[-1:], y),
        b.Where(b.Less(p, q), b.Abs(p), b.Sub(p, q)): np.where(x < y, abs(x), x - y),
        b.Div(p, q): quotient,
        b.Mod(p, q): x % y,
        b.Mod(p, q, fmod=1): np.fmod(x, y),
        b.Xor(b.Equal(p, q), b.GreaterOrEqual(p, q)): x > y,
        b.Concat(b.Sign(p), b.Clip(p, "", np.array(9, dtype)), axis=1): np.hstack(
            [np.sign(x), x.clip(None, 9)]
        ),
    }
    assert_same(native(b.model(*cases), x=x, y=y), cases.values())


@pytest.mark.parametrize(
    "source", ["int8", "uint32", "int64", "bool", "float16", "float32", "float64"]
)
@np.errstate(all="ignore")
def test_casts(source):
    b = Builder()
    if source in INTEGERS:
        x = whole(source)
    else:
        x = np.array([0, -0.0, 0.4, 1, 2.5, 99.9, 127, 1e-40, 1 + 2**-11 + 2**-20], source)
    name = b.input("x", [None], source)
    model = b.model(*(b.Cast(b.Cast(name, to=code(t)), to=code("float64")) for t in TYPES))
    assert_same(native(model, x=x), [x.astype(t).astype("float64") for t in TYPES])


def test_floats_that_no_integer_holds_are_cast_as_on_x86():
    b, x = Builder(), np.array([np.nan, np.inf, -1e20, 3e9, -1.7], "float32")
    name = b.input("x", [5])
    short, long = native(b.model(b.Cast(name, to=6), b.Cast(name, to=7)), x=x)
    assert short.tolist() == [-(2**31)] * 4 + [-1]
    assert long.tolist() == [-(2**63)] * 3 + [3_000_000_000, -1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_comparisons_of_floats_know_nan(dtype):
    b = Builder()
    values = np.array([np.nan, -np.inf, -1, -0.0, 0, 1e-45, 2, np.inf], dtype)
    p, q = b.input("x", [8, 1], dtype), b.input("y", [8], dtype)
    tests = [
        getattr(b, n)(p, q) for n in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
    ]
    chosen = b.Where(b.Or(b.IsNaN(p), b.And(b.Not(tests[0]), b.IsInf(q))), q, b.Sign(p))
    compare(b.model(*tests, chosen), {"x": values[:, None], "y": values}, tolerance=0)


def test_a_mask_between_convolutions_is_one_pass():
    b = Builder()
    y = b.Conv(b.input("x", [2, 3, 9, 9]), b.weights(20, 3, 1, 1))
    mask = b.And(b.Greater(y, 0.25), b.input("keep", [2, 20, 9, 9], "bool"))
    y = b.Conv(b.Where(mask, b.Sin(y), b.Floor(y)), b.weights(4, 20, 1, 1))
    feed = {"x": b.normal(2, 3, 9, 9), "keep": b.normal(2, 20, 9, 9) > 0}
    session = compare(b.model(y), feed)
    assert len(session.profile(feed, 1)[0].nodes) == 3


def test_a_cast_to_integers_sees_no_rounding_to_bfloat16():
    b = Builder()
    y = b.Conv(b.input("x", [1, 32, 16, 16]), np.ones((32, 32, 1, 1), "float32"))
    y = b.Conv(b.Cast(b.Mod(b.Cast(y, to=7), 7), to=1), np.ones((1, 32, 1, 1), "float32"))
    with faltung.options(precision="bfloat16"):
        compare(b.model(y), {"x": b.random.integers(0, 256, (1, 32, 16, 16)).astype("float32")})


@pytest.mark.parametrize("operator", ["Div", "Mod"])
def test_a_division_by_zero_is_an_error(operator):
    b = Builder()
    session = InferenceSession(b.model(getattr(b, operator)([4, 5], b.input("x", [2], "int64"))))
    with pytest.raises(ValueError, match=f"{operator}.*divides an integer by zero"):
        session.run(None, {"x": np.array([1, 0])})


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int32"])
def test_positions_of_extremes_with_ties_and_nan(dtype):
    b = Builder()
    name = b.input("x", [None, 19, None], dtype)
    outputs = [
        getattr(b, operator)(name, axis=axis, select_last_index=last, keepdims=last)
        for operator, axis, last in [("ArgMax", 1, 0), ("ArgMin", 1, 1), ("ArgMax", -1, 1)]
    ]
    x = b.random.integers(0, 9, (6, 19, 35)).astype(dtype) + np.array(
        2**30 * (dtype == "int32"), dtype
    )
    if x.dtype.kind == "f":
        x[0, 0], x[1, 3], x[2], x[3], x[4, :, 0] = np.nan, np.nan, np.nan, -np.inf, np.nan
    compare(b.model(*outputs), {"x": x}, {"x": x[:, :, :1]}, tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "bool", "int16", "int64"])
@pytest.mark.parametrize("axis", [0, 2])
def test_gather_by_computed_indices(dtype, axis):
    b = Builder()
    names = b.input("x", [5, 3, 5, 21], dtype), b.input("i", [None, 2], "int32")
    model = b.model(b.Gather(*names, axis=axis), b.Gather(names[0], [4, 0, 3] * 6, axis=axis))
    x = b.random.integers(0, 2 if dtype == "bool" else 2**62, (5, 3, 5, 21)).astype(dtype)
    for array, count in product([x, np.asfortranarray(x)[::-1]], [11, 0]):
        i = b.random.integers(-5, 5, (count, 2), "int32")
        assert_same(native(model, x=array, i=i), [array.take(n, axis) for n in (i, [4, 0, 3] * 6)])


def test_gather_elements_and_slices():
    b = Builder()
    x, i = b.input("x", [2, 6, 7, 20]), b.input("i", [2, 4, 9, 2], "int64")
    outputs = b.GatherElements(x, i, axis=2), b.GatherND(x, i), b.GatherND(x, i, batch_dims=1)
    feed = {"x": b.normal(2, 6, 7, 20), "i": b.random.integers(-2, 2, (2, 4, 9, 2))}
    compare(b.model(*outputs), feed, tolerance=0)


@pytest.mark.parametrize("index", [7, -8, 2**40, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
def test_an_index_out_of_range_is_an_error(operator, index):
    b = Builder()
    model = b.model(getattr(b, operator)(b.input("x", [None, 1]), b.input("i", [2, 1], "int64")))
    for rows in (7, 0):
        with pytest.raises(ValueError, match="out of range"):
            native(model, x=b.normal(rows, 1), i=np.array([[0], [index]]))


def test_indices_that_are_inputs_share_one_plan():
    b = Builder()
    model = b.model(b.Gather(b.normal(50, 8), b.input("speaker", [1], "int64")))
    session = compare(model, *({"speaker": np.array([n])} for n in range(5)))
    assert len(session.report().graphs[0]._instances) == 1


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "corners", "shape"),
    [
        ("linear", 0, (2, 19, 6, 7)),
        ("linear", 1, (1, 3, 4, 1, 5)),
        ("nearest", 0, (2, 1, 5, 8)),
        ("cubic", 1, (1, 2, 6, 7)),
    ],
)
def test_grid_sample(mode, corners, shape, padding):
    b, rank = Builder(), len(shape) - 2
    grid = b.normal(shape[0], *(3, 9, 2)[:rank], rank) * 2
    grid.flat[:6] = np.nan, np.inf, 1, -1e30, -1, 0
    names = b.input("x", shape), b.input("grid", grid.shape)
    y = b.GridSample(*names, mode=mode, padding_mode=padding, align_corners=corners)
    compare(b.model(y), {"x": b.normal(*shape), "grid": grid})


def test_grid_sample_keeps_infinity_in_place():
    b = Builder()
    x, grid = np.full((1, 2, 3, 3), np.inf, "float32"), np.float32([[[[0, 0], [9, 9]]]])
    y = b.GridSample(b.input("x", x.shape), grid, mode="nearest")
    assert native(b.model(y), x=x)[0].ravel().tolist() == [np.inf, 0] * 2


@pytest.mark.parametrize(
    ("dtype", "shape", "window"),
    [
        (
            "float32",
            (2, 5, 8, 9),
            {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 2, 1]},
        ),
        ("float32", (1, 2, 7, 5), {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("uint8", (2, 3, 4, 5, 6), {"kernel_shape": [2, 1, 3], "storage_order": 1}),
        ("float64", (1, 2, 9), {"kernel_shape": [4], "strides": [2], "auto_pad": "SAME_LOWER"}),
    ],
)
def test_a_max_pool_has_its_indices_too(dtype, shape, window):
    b = Builder()
    model = b.model(*b.MaxPool(b.input("x", [None] * len(shape), dtype), results=2, **window))
    compare(model, {"x": b.random.integers(1, 5, shape).astype(dtype)}, tolerance=0)


def test_what_could_not_be_exact_is_left_to_onnx_runtime():
    b = Builder()
    model = b.model(b.ArgMax(b.input("x", [20], "int64")))
    feed = {"x": 2**60 + np.arange(20)}
    assert runtimes(compare(model, feed, native=False)) == ["onnxruntime"]
    assert reference(model).run(None, feed)[0] == 19
