"""`faltung.ndimage` gives what SciPy gives. `make scipy-check` tries many more calls."""

import inspect
import re

import deconvolve
import numpy as np
import pytest
import scipy.ndimage
from support.harness import run_python
from support.scipy_calls import check_ndimage

from faltung import ndimage, signal

RNG = np.random.default_rng(0)
IMAGE = RNG.standard_normal((20, 70))


def check(name, x, *arguments, **keywords):
    expected = getattr(scipy.ndimage, name)(x, *arguments, **keywords)
    result = getattr(ndimage, name)(x, *arguments, **keywords)
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-12, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("name", ndimage.__all__)
def test_the_signature_is_scipys(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in found if p.kind != p.VAR_KEYWORD]

    theirs = parameters(scipy.ndimage)
    assert parameters(ndimage)[: len(theirs)] == theirs


@pytest.mark.parametrize("name", ndimage.__all__)
def test_random_calls(name):
    for seed in range(2):
        check_ndimage(f"{name} {seed}", [name])


def test_every_grey_level_is_truncated_as_scipy_does():
    flat = np.arange(256, dtype=np.uint8).repeat(64).reshape(256, 64)
    check("gaussian_filter1d", flat, 3)
    check("correlate", flat, np.ones((1, 9)) / 9)
    assert (ndimage.correlate(flat, np.ones((1, 9)) / 9) != flat).any()


@pytest.mark.parametrize("order", range(6))
def test_derivatives_of_the_gaussian(order):
    check("gaussian_filter1d", IMAGE, 1.3, order=order)


def test_only_a_footprints_zeros_hide_a_nan():
    x = IMAGE.copy()
    x[5, 5] = np.nan
    check("correlate", x, [[1, 0, 2]])
    check("correlate1d", x, [1, 0, 2])


def test_a_moving_average_keeps_a_nan_in_place():
    x = IMAGE.copy()
    x[5, 5] = np.nan
    expected = scipy.ndimage.correlate1d(x, np.ones(3) / 3)
    np.testing.assert_allclose(ndimage.uniform_filter1d(x, 3), expected, atol=1e-12)


def test_the_mean_of_the_lowest_float_is_finite():
    no_data = np.full((20, 70), np.finfo(np.float32).min)
    np.testing.assert_allclose(ndimage.uniform_filter(no_data, 3), no_data, rtol=1e-6)


def test_halos_on_many_axes_do_not_multiply():
    x = np.resize(IMAGE, (2,) * 7)
    check("gaussian_laplace", x, 1)


def test_the_output_may_be_the_input():
    x = IMAGE.copy()
    assert ndimage.laplace(x, output=x) is x
    np.testing.assert_allclose(x, scipy.ndimage.laplace(IMAGE), atol=1e-12)
    z = IMAGE + 1j * IMAGE[::-1]
    expected = scipy.ndimage.convolve1d(z, [1, 2j])
    np.testing.assert_allclose(ndimage.convolve1d(z, [1, 2j], output=z), expected, atol=1e-12)


def test_bool_results_are_true_or_false():
    mask = IMAGE > 0
    result = ndimage.correlate(mask, [[1, 1, 1]])
    counts = scipy.ndimage.correlate(mask, [[1, 1, 1]], np.uint8)
    np.testing.assert_array_equal(result.view(np.uint8), counts > 0)


def test_nothing_to_filter():
    check("gaussian_filter", IMAGE, 0, output=np.int16)
    check("gaussian_filter", np.ones((0, 3)), 1)
    check("uniform_filter", IMAGE, 1)
    check("laplace", IMAGE, axes=())
    check("laplace", 2.0)
    check("gaussian_gradient_magnitude", IMAGE, 0)
    check("correlate", 2.0, 3)


def test_a_real_output_dtype_is_promoted_with_a_warning():
    with pytest.warns(UserWarning, match="promoting") as caught:
        assert ndimage.correlate1d(IMAGE, [1j, 1], output=float).dtype == complex
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("correlate", {"weights": [1, 2]}, r"weights.ndim \(1\)"),
        ("correlate", {"weights": [[]]}, "weights must not be empty"),
        ("correlate", {"weights": [[1, 2]], "origin": (0, 1)}, "origin must be from -1 to 0"),
        ("convolve", {"weights": [[1, 2]], "origin": 0.0}, "origin must be an integer"),
        ("convolve", {"weights": [[1]], "mode": ["wrap", "wrap"]}, "mode must be one of"),
        ("convolve1d", {"weights": [[1]]}, "weights must have one axis"),
        ("correlate1d", {"weights": [1], "axis": 2}, "out of bounds"),
        ("sobel", {"mode": "edge"}, "mode must be one of 'constant'"),
        ("sobel", {"mode": ["wrap"]}, "mode has 1 entries for 2 axes"),
        ("sobel", {"output": np.empty(3)}, "output must have the input's shape"),
        ("sobel", {"output": np.float16}, "output must hold"),
        ("sobel", {"output": complex}, "output must be complex if and only if"),
        ("sobel", {"output": np.broadcast_to(IMAGE, IMAGE.shape)}, "read-only"),
        ("sobel", {"input": IMAGE.astype(np.float16)}, "input must hold"),
        ("sobel", {"cval": "a"}, "cval must be a number"),
        ("laplace", {"axes": (0, -2)}, "axes must be unique"),
        ("laplace", {"axes": 2}, "out of range"),
        ("laplace", {"axes": [0.5]}, "axes must be an integer"),
        ("uniform_filter1d", {"size": 0}, "size must be at least 1"),
        ("gaussian_filter", {"sigma": 1, "order": -1}, "order must not be negative"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}, "radius must be an integer"),
        ("gaussian_filter", {"sigma": 1, "truncate": -4}, "truncate must not be negative"),
        ("gaussian_filter1d", {"sigma": -1}, "sigma must be positive"),
    ],
)
def test_errors_have_scipys_types_and_name_the_cause(name, changes, message):
    arguments = {"input": IMAGE} | changes
    with pytest.raises((ValueError, TypeError), match=message) as ours:
        getattr(ndimage, name)(**arguments)
    with pytest.raises((RuntimeError, ValueError, TypeError)) as theirs:
        getattr(scipy.ndimage, name)(**arguments)
    assert isinstance(ours.value, theirs.type)


def test_some_of_scipys_own_tests():
    """Those that compile few kernels."""
    others = "int8 or int16 or int32 or int64 or float32 or complex or TestOA or TestFFT or _method"
    options = ["-m", "not slow", "-k", f"not ({others})"]
    report = run_python(f"from support.scipy_suite import main; raise SystemExit(main({options}))")
    counts = dict(re.findall(r"faltung.(\w+) passes (\d+)", report))
    assert int(counts["ndimage"]) > 300
    assert int(counts["signal"]) > 80


def test_the_example_separates_the_beads():
    rng, shape, psf = np.random.default_rng(0), (32, 32, 48), deconvolve.point_spread(6)
    beads = deconvolve.specimen(shape, rng)
    counts = deconvolve.photograph(beads, shape, psf, rng, signal)
    before = deconvolve.spots(counts, ndimage)
    after = deconvolve.spots(deconvolve.richardson_lucy(counts, psf, 100, signal), ndimage)
    assert len(before) < len(after) == deconvolve.count_found(beads, after) == len(beads)
