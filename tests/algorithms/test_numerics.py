"""The contracts on accuracy, on NaN and Inf, and on repeatability."""

import numpy as np
import pytest
from support.family_cases import plan_for
from support.harness import (
    CONTRACT,
    Case,
    assert_close,
    assert_same_places,
    normal,
    relative_error,
)

import faltung
from faltung.api.reference import reference_conv

HARD = {
    "64 channels": Case((1, 64, 24, 24), (32, 64, 3, 3), {"padding": 1}),
    "512 channels": Case((1, 512, 12, 12), (32, 512, 3, 3)),
    "2048 channels": Case((1, 2048, 14, 14), (16, 2048, 3, 3)),
    "3-D, 16 channels": Case((1, 16, 14, 14, 14), (16, 16, 3, 3, 3)),
    "3-D, 256 channels": Case((1, 256, 8, 8, 8), (16, 256, 3, 3, 3)),
    "long 1 x 1": Case((1, 200_000, 2, 3), (16, 200_000, 1, 1)),
    "long kernel": Case((1, 16, 135, 135), (4, 16, 127, 127)),
    "long depthwise": Case((1, 8, 304, 304), (8, 1, 300, 300), {"groups": 8}),
    "float64": Case((1, 512, 14, 14), (16, 512, 3, 3), dtype="float64"),
}


@pytest.mark.parametrize("name", HARD)
def test_accuracy(name):
    case = HARD[name].but(bias=True)
    case.values["bias"][:] = 0
    expected = case.expected()
    for plan in case.plans():
        assert relative_error(case.run(plan), expected) <= CONTRACT[case.dtype], plan


def test_where_terms_cancel_the_error_is_relative_to_their_size(family):
    x, w = family.values["x"], family.values["w"]
    x += 1000
    w -= w.mean(axis=(1, 2, 3), keepdims=True)
    expected, size = family.expected(), reference_conv(abs(x), abs(w), **family.geometry)
    for plan in family.plans():
        assert np.linalg.norm(family.run(plan) - expected) <= 1e-5 * np.linalg.norm(size), plan


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((1, 1, 10), (1, 1, 3)),
        ((1, 1, 5, 5), (1, 1, 3, 3)),
        ((2, 3, 8, 8), (4, 3, 3, 3)),
        ((1, 2, 5, 5, 5), (2, 2, 3, 3, 3)),
    ],
)
def test_a_first_try_on_arange_is_exact(x_shape, w_shape):
    x, w = (np.arange(np.prod(s), dtype="float32").reshape(s) for s in (x_shape, w_shape))
    expected = reference_conv(x, w, padding=1)
    assert np.array_equal(faltung.conv(x, w, padding=1), expected)
    assert np.array_equal(faltung.Conv(w, padding=1)(x), expected)


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_input_stays_in_its_receptive_field(family, value, layout):
    case = family.but(bias=True, residual="out", activation="relu", layout=layout)
    case.values["x"][0, 3, 5, 6] = case.values["x"][-1, -1, -1, -1] = value
    assert_same_places(case)


@pytest.mark.parametrize("operand", ["w", "bias", "residual"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_other_non_finite_operands_stay_in_place(family, operand, value):
    unpadded = family.geometry | {"padding": 0}  # zero padding times Inf is unspecified
    case = family.but(geometry=unpadded, bias=True, residual="full", activation="relu")
    case.values[operand].flat[11] = value
    assert_same_places(case)


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 16, 40), (16, 16, 3)),
        Case((1, 16, 7, 8, 9), (16, 16, 3, 3, 3), {"padding": 1}),
        Case(
            (1, 32, 9, 9), (32, 16, 3, 3), {"groups": 2, "padding": 1, "padding_mode": "circular"}
        ),
        Case((1, 16, 9, 9), (16, 16, 1, 2)),
        Case((1, 5, 12, 12), (7, 5, 2, 2), {"stride": 3}),
        Case((1, 9, 12, 12), (9, 1, 2, 2), {"dilation": 3, "groups": 9}),
    ],
    ids=["1-D", "3-D", "grouped", "2 taps", "strided", "dilated"],
)
def test_nan_stays_in_place_in_other_geometry(case):
    case = case.but(bias=True)
    case.values["x"][0, -1].flat[[0, 14]] = np.nan
    assert_same_places(case)


def test_large_values_do_not_overflow_in_a_transform(family):
    case = family.but(bias=True)
    case.values["x"][0, 0, 4:6, 4:6] = 1e38
    case.values["w"] *= 1e-3
    for plan in case.plans():
        assert np.isfinite(case.run(plan)).all(), plan


def test_strict_keeps_each_output_to_its_own_receptive_field(family):
    x, w = family.values["x"], family.values["w"]
    random = np.random.default_rng(0)
    x[...] = 10 ** random.uniform(-15, 15, x.shape) * (random.random(x.shape) < 0.02)
    w[...] = abs(w)
    with faltung.options(numerics="strict"):
        plans = family.plans()
    for plan in plans:
        np.testing.assert_allclose(family.run(plan), family.expected(), 1e-5, err_msg=repr(plan))


def test_the_callers_floating_point_state_is_restored():
    faltung.conv(normal((1, 16, 40, 40)), normal((16, 16, 3, 3)) * np.float32(1e-42))
    tiny = np.array([1], "uint32").view("float32")
    assert (tiny * np.float32(2)).view("uint32") == 2


def test_one_plan_always_gives_the_same_bits(family):
    for plan in family.plans():
        assert np.array_equal(family.run(plan, "start"), family.run(plan, "end")), plan


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("taps", [5, 7])
def test_accuracy_holds_where_most_taps_lie_in_the_padding(size, taps):
    x, w = normal((16, 128, size, size)), normal((64, 128, taps, taps), 1)
    assert_close(faltung.conv(x, w, padding="same"), reference_conv(x, w, padding="same"))


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("fft", Case((1, 768, 14, 14), (8, 768, 7, 7), {"padding": 3})),
        ("fft", Case((8, 64, 2, 2), (8, 64, 7, 7), {"padding": 3})),
        ("interleaved", Case((1, 1024, 7, 7), (8, 1024, 3, 3), {"padding": 3, "dilation": 3})),
        ("spectral", Case((1, 512, 8, 8), (3, 512, 27, 27), {"padding": 13})),
        ("clipped", Case((1, 288, 8, 8), (10, 288, 27, 27), {"padding": 13})),
    ],
)
def test_accuracy_on_long_sums_that_lie_much_in_the_padding(name, case):
    assert_close(case.run(plan_for(name, case)), case.expected())
