"""`faltung.signal` gives what SciPy gives."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.signal
from scipy import ndimage
from support.scipy_calls import check_signal

import faltung
from faltung import signal
from faltung.api import filter_calls

MODES = ["full", "same", "valid"]
BOUNDARIES = ["constant", "reflect", "mirror", "nearest", "wrap"]
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
SHAPES = [
    *[((9,), (taps,)) for taps in (1, 3, 4, 9, 12, 23)],
    ((4,), (10,)),
    ((1,), (6,)),
    ((6, 7), (2, 3)),
    ((3, 2), (8, 9)),
    ((4, 5, 6), (2, 3, 4)),
    ((4, 3, 5, 6), (2, 1, 3, 4)),
    ((9, 1), (4, 1)),
]


@pytest.fixture(params=["convolve", "correlate"])
def name(request):
    return request.param


def draw(shape, dtype="float64", seed=0):
    """Integers span their whole range."""
    generator, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return generator.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    real, imaginary = generator.standard_normal((2, *shape))
    if dtype.kind == "b":
        return real > 0.5
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real, dtype)


def check(name, a, b, mode="full", method="auto"):
    result = getattr(signal, name)(a, b, mode, method)
    expected = getattr(scipy.signal, name)(a, b, mode, "direct")
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected, strict=True)
    else:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        tolerance = {2: 2e-3, 4: 1e-5, 8: 1e-12}[expected.real.dtype.itemsize] * float(scale)
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, strict=True)


@pytest.fixture
def algorithms(monkeypatch):
    """The one that each call of `conv` runs."""
    seen = []

    def conv(x, w, out, **settings):
        problem = faltung.Problem(x.shape, w.shape, dtype=x.dtype, **settings)
        seen.append(faltung.plan(problem).algorithm)
        return faltung.conv(x, w, out=out, **settings)

    monkeypatch.setattr(filter_calls, "conv", conv)
    return seen


@pytest.mark.parametrize("mode", MODES)
def test_modes_centring_and_swapping(name, mode):
    for first, second in SHAPES:
        check(name, draw(first), draw(second, seed=1), mode)


@pytest.mark.parametrize("mode", ["full", "same"])
def test_neither_input_is_larger_on_every_axis(name, mode):
    check(name, draw((2, 7)), draw((6, 4)), mode)
    check(name, draw((6, 4)), draw((2, 7)), mode)


def test_scalars_lists_and_views(name):
    check(name, 3, 4)
    assert getattr(signal, name)(np.ones((0, 3)), np.ones((2, 2)), "same").shape == (0, 3)
    check(name, 2 + 1j, 1 - 3j)
    check(name, [1, 2, 3], (0, 1, 0.5))
    check(name, draw((20,)).astype(">f8"), np.broadcast_to(2.0, 3))
    check(name, draw((7, 12)).T[::-2], draw((3, 2)).T)


@pytest.mark.parametrize(
    "dtypes",
    [
        "uint8 float64",
        "uint8 float32",
        "int32 float32",
        "uint8 int8",
        "uint64 int64",
        "bool bool",
        "bool int8",
        "float16 float16",
        "complex64 complex64",
        "complex64 float64",
        "int16 complex64",
    ],
)
def test_promotion(name, dtypes):
    first, second = dtypes.split()
    check(name, draw((9,), first), draw((4,), second))
    check(name, draw((4,), first), draw((9,), second), "valid")


def test_bool_does_not_wrap_around():
    assert signal.convolve(np.ones(256, bool), np.ones(256, bool), "valid").all()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_wrap_around_as_scipy_does(name, dtype):
    check(name, draw((6, 7), dtype), draw((2, 3), dtype))
    for extreme in np.iinfo(dtype).min, np.iinfo(dtype).max:
        check(name, np.full(9, extreme, dtype), np.full(4, extreme, dtype))


@pytest.mark.parametrize("bits", [3, 11, 20, 31, 47, 63])
def test_integers_are_exact_through_the_fft(bits, algorithms):
    a, b = (draw((size,), "int64") >> (63 - bits) for size in (9000, 4096))
    check("convolve", a, b, "same", "fft")
    largest = np.full_like(a, 2**bits - 1)
    check("convolve", largest, largest[: b.size], "same", "fft")
    assert set(algorithms) == {"fft"}


def test_methods(algorithms):
    a, b = draw((9000,)), draw((4096,))
    for method in "auto", "fft", "direct":
        check("convolve", a, b, "same", method)
    assert algorithms == ["fft", "fft"]
    check("convolve", draw((9,)), draw((1,)), method="fft")


@pytest.mark.parametrize("boundary", [*BOUNDARIES, "grid-constant", "grid-mirror", "grid-wrap"])
def test_boundaries_are_those_of_ndimage(name, boundary):
    for first, second in SHAPES:
        a, b = draw(first), draw(second, seed=1)
        # ndimage's convolve centres an even kernel one place later than signal's.
        origin = [taps % 2 - 1 if name == "convolve" else 0 for taps in second]
        expected = getattr(ndimage, name)(a, b, mode=boundary, cval=1.5, origin=origin)
        result = getattr(signal, name)(a, b, "same", boundary=boundary, cval=1.5)
        np.testing.assert_allclose(result, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("boundary", "theirs"), [("constant", "fill"), ("reflect", "symm"), ("wrap", "wrap")]
)
def test_boundaries_of_integers_in_each_mode(mode, boundary, theirs):
    a, b = draw((6, 7), "int64"), draw((2, 3), "int64")
    result = signal.convolve(a, b, mode, boundary=boundary, cval=-7)
    np.testing.assert_array_equal(result, scipy.signal.convolve2d(a, b, mode, theirs, -7))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("boundary", ["fill", "symm", "wrap"])
def test_the_functions_for_two_axes(name, mode, boundary):
    for first, second in ((6, 7), (2, 4)), ((3, 2), (8, 9)), ((1, 5), (3, 6)):
        arguments = draw(first, complex), draw(second, complex), mode, boundary, [2 - 1j]
        expected = getattr(scipy.signal, f"{name}2d")(*arguments)
        result = getattr(signal, f"{name}2d")(*arguments)
        np.testing.assert_allclose(result, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ([[1, 2], [3, 4]], [[1, 2]], "full", "fill", 1.7),
        ([[1.0, 2], [3, 4]], [[np.inf, 2]]),
        (np.ones((0, 3)), np.ones((2, 2)), "full", "fill", 2),
        (np.ones((2, 2)), np.ones((0, 1)), "same"),
    ],
)
def test_corners_of_convolve2d(arguments):
    expected = scipy.signal.convolve2d(*arguments)
    np.testing.assert_array_equal(signal.convolve2d(*arguments), expected, strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"in1": [1]}, "must have two axes"),
        ({"boundary": "mirror"}, "boundary must be one of 'fill'"),
        ({"fillvalue": [1, 2]}, "array with one number"),
        ({"fillvalue": 1j}, "could not cast `fillvalue`"),
    ],
)
def test_errors_for_two_axes(changes, message):
    with pytest.raises(ValueError, match=message):
        signal.convolve2d(**{"in1": [[1]], "in2": [[1, 2]]} | changes)


def test_long_doubles_keep_their_digits_and_their_range(name):
    third = np.longdouble(1) / 3
    a, b = draw((40,)) * third * np.finfo(np.longdouble).max ** 0.5, draw((9,)) * third
    a[3] = np.inf
    expected = getattr(scipy.signal, name)(a, b, method="direct")
    tolerance = 20 * np.finfo(np.longdouble).eps * abs(a[4:]).max()
    result = getattr(signal, name)(a, b)
    np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, strict=True)


def test_a_large_kernel_of_four_axes_keeps_a_nan_in_place():
    a, b = draw((7, 8, 7, 20)), draw((6, 6, 6, 5))
    check("convolve", a, b, "valid")
    a[0, 0, 0, 19] = np.nan
    check("convolve", a, b, "valid")
    both = signal.fftconvolve(a[None], np.stack([b, -b]), "valid", axes=(1, 2, 3, 4))
    expected = scipy.signal.convolve(a, b, "valid", "direct")
    np.testing.assert_allclose(both, [expected, -expected], atol=1e-11)


@pytest.mark.parametrize("function", signal.__all__)
def test_random_calls(function):
    for seed in range(3):
        check_signal(f"{function} {seed}", [function])


def test_complex_cval():
    a, b = draw((9,), "complex128"), draw((3,), "complex128")
    expected = ndimage.correlate(a, b, mode="constant", cval=1 - 2j)
    np.testing.assert_allclose(signal.correlate(a, b, "same", cval=1 - 2j), expected)


@pytest.mark.parametrize("mode", MODES)
def test_non_finite_values_stay_in_place(name, mode):
    for values in (np.nan, 1), (1, np.nan), (np.inf, -np.inf):
        a, b = draw((9,)), draw((4,))
        a[5], b[0] = values
        check(name, a, b, mode)


@pytest.mark.parametrize("function", ["fftconvolve", "oaconvolve"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("first", "second", "axes"),
    [
        *((*shapes, None) for shapes in SHAPES),
        ((20, 2), (5, 1), 0),
        ((20, 1), (5, 3), 0),
        ((3, 20), (3, 5), -1),
        ((2, 1, 4, 6, 9), (1, 3, 4, 2, 3), (4, 3)),
        ((2, 3, 1, 6, 5, 4), (1, 3, 4, 2, 2, 3), (3, 4, 5)),
        ((4, 5, 3, 6), (2, 3, 2, 4), None),
        ((5, 1), (1, 4), None),
        ((), (), None),
        ((0,), (3,), None),
    ],
)
def test_the_transforms_own_functions(function, mode, first, second, axes):
    a, b = draw(first), draw(second, seed=1)
    expected = getattr(scipy.signal, function)(a, b, mode, axes)
    result = getattr(signal, function)(a, b, mode, axes)
    np.testing.assert_allclose(result, expected, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("uint8", "uint8"),
        ("bool", "bool"),
        ("int16", "float32"),
        ("float16", "float16"),
        ("float32", "complex64"),
        ("int64", "complex64"),
    ],
)
def test_fftconvolve_gives_floats(dtypes):
    a, b = draw((12, 9), dtypes[0]), draw((3, 3), dtypes[1])
    expected = scipy.signal.fftconvolve(a, b)
    tolerance = 1e-5 * abs(expected).max()
    np.testing.assert_allclose(signal.fftconvolve(a, b), expected, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ((), "cannot be empty"),
        (2, "exceeds dimensionality"),
        ((0, 0), "unique"),
        (0.5, "integer"),
        (0, "equal or 1"),
    ],
)
def test_fftconvolve_refuses_bad_axes(axes, message):
    with pytest.raises(ValueError, match=message):
        signal.fftconvolve(np.ones((4, 5)), np.ones((2, 3)), axes=axes)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("size", "taps"),
    [
        ((10**6,), (22_050,)),
        ((10**6,), (48_000,)),
        ((10**7,), (10**7,)),
        ((2048,) * 2,) * 2,
        ((200,) * 3,) * 2,
    ],
)
def test_a_kernel_of_any_length_takes_the_fft(size, taps, dtype):
    problem = faltung.Problem((1, 1, *size), (1, 1, *taps), padding="same", dtype=dtype)
    plan = faltung.plan(problem)
    assert plan.algorithm == "fft"
    assert plan.workspace_bytes < 600 * np.prod(taps) * np.dtype(dtype).itemsize


def test_nan_stays_in_place_through_the_fft():
    a, b = draw((9000,)), draw((4096,))
    a[100] = np.nan
    check("convolve", a, b, "same", "fft")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mode": "circular"}, ValueError, "acceptable mode flags are"),
        ({"method": "winograd"}, ValueError, "method must be one of 'auto'"),
        ({"boundary": "edge"}, ValueError, "boundary must be one of 'constant'"),
        ({"boundary": "symm"}, ValueError, "is boundary='reflect' here"),
        ({"mode": "wrap"}, ValueError, "is mode='same', boundary='wrap' here"),
        ({"in2": [[1]]}, ValueError, "same dimensionality"),
        ({"in1": []}, ValueError, "in1 must not be empty"),
        ({"in1": [[1], [1, 2]]}, ValueError, "in1 is not an array"),
        ({"in2": ["a"]}, TypeError, "in2 must hold"),
        ({"in1": [2**70]}, TypeError, "got dtype object"),
        ({"in1": [[1, 2]], "in2": [[1], [2]], "mode": "valid"}, ValueError, "at least as large"),
        ({"cval": 0.5}, ValueError, "dtype int64 cannot hold"),
        ({"cval": np.nan}, ValueError, "dtype int64 cannot hold"),
        ({"in1": [1.0], "cval": 1j}, ValueError, "dtype float64 cannot hold"),
        ({"cval": "0"}, TypeError, "cval must be a number"),
    ],
)
def test_errors(name, changes, error, message):
    with pytest.raises(error, match=message):
        getattr(signal, name)(**{"in1": [1, 2, 3], "in2": [1, 1]} | changes)


@pytest.mark.parametrize("module", [signal, faltung.ndimage])
def test_scipys_other_names_lead_to_ours(module):
    with pytest.raises(AttributeError, match=r"'median_filter'; it has.* convolve, "):
        module.median_filter([1])


def test_front_ends_load_on_first_use_and_without_scipy():
    script = """
import sys, faltung
assert not {"faltung.signal", "faltung.onnx", "faltung.torch", "llvmlite"} & set(sys.modules)
assert faltung.signal.convolve([1, 2], [1, 1]).tolist() == [1, 3, 2]
assert faltung.ndimage.convolve([1, 2], [1, 1]).tolist() == [3, 4]
assert not {"scipy", "onnx", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("module", ["onnx", "torch"])
def test_other_front_ends_are_attributes(module):
    pytest.importorskip(module)
    assert faltung.__getattr__(module) is sys.modules[f"faltung.{module}"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["float64", "int16"])
@pytest.mark.parametrize("shapes", [((400, 2), (170, 1)), ((20, 23, 3), (13, 14, 2))])
def test_long_kernels_with_a_thin_last_axis(name, shapes, dtype, mode):
    a, b = (draw(shape, dtype) for shape in shapes)
    check(name, a, b, mode)
    assert getattr(signal, name)(a, b, mode).flags.c_contiguous


@pytest.mark.parametrize(
    ("pixel", "weight", "power"),
    [(1e-43, 1e20, 1), (1e-30, 1e30, 10), (1e-10, 3e38, 1), (1.0, 1e38, 0)],
)
def test_the_factors_of_a_kernel_stay_in_range(pixel, weight, power):
    line = np.exp(-(np.linspace(-2, 2, 7) ** 2))
    down = line**power if power else np.array([1e-50, 1e-44, 0.5, 1, 0.5, 1e-44, 1e-50])
    w, x = (weight * np.outer(down, line**power)).astype(np.float32), np.zeros((20, 40), np.float32)
    x[0, 0] = pixel
    expected = w.astype(float) * float(x[0, 0])
    np.testing.assert_allclose(signal.convolve(x, w)[:7, :7], expected, rtol=1e-5, atol=1e-42)
