"""Bias, residual and activation: once, after the last partial sum, on every algorithm."""

import numpy as np
import pytest
from support.harness import Case
from support.ulps import EXACT, arguments, assert_accurate

import faltung
from faltung.api.reference import reference_conv
from faltung.problem.activation import NAMED_ACTIVATIONS

ACTIVATIONS = [
    *NAMED_ACTIVATIONS,
    faltung.LeakyReLU(-2.5),
    faltung.Clip(-0.5, 0.25),
    faltung.Clip(-np.inf, 1),
]


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("residual", ["full", "out"])
def test_whole_epilogue(family, residual, layout):
    case = family.but(bias=True, residual=residual, activation="relu", layout=layout)
    case.check(case.plans([layout == "channels_last"]))


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 600, 6, 7), (20, 600, 3, 3), {"padding": 1}),
        Case((1, 2100, 6, 7), (20, 2100, 1, 1)),
        Case((1, 9, 30, 30), (9, 1, 27, 27), {"groups": 9}),
        Case((1, 34, 8, 8), (38, 17, 3, 3), {"groups": 2}),
        Case((1, 16, 2, 2), (16, 16, 3, 3), {"padding": 8}),
    ],
    ids=["deep", "deep 1 x 1", "long depthwise", "grouped", "beyond all taps"],
)
def test_the_epilogue_runs_once_for_each_output(case):
    case.but(bias=True, residual="out", activation="relu").check()


@pytest.mark.parametrize("kept", [(), (1,), (2, 3), (0, 2)], ids=str)
def test_broadcast_residual(family, kept):
    shape = tuple(size if axis in kept else 1 for axis, size in enumerate(family.y_shape))
    family.but(bias=True, residual=shape).check()


def test_a_transcendental_activation_on_every_algorithm(family):
    family.but(bias=True, activation="gelu").check(
        family.but(bias=True, activation="gelu").plans([True])
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activations_over_the_whole_range(activation, dtype):
    x, w = arguments(dtype, 100).reshape(1, -1), np.ones((1, 1, 1), dtype)
    x = x[:, (x != 0).all(0)]  # a sum has no -0
    y = faltung.conv(x, w, activation=activation)
    if activation in EXACT:
        assert_accurate(activation, x[0], y[0])
    else:
        expected, info = reference_conv(x, w, activation=activation), np.finfo(dtype)
        expected[abs(expected) > info.max] *= np.inf
        np.testing.assert_allclose(y, expected, info.eps, float(info.smallest_subnormal))


def test_activation_parameters_compile_nothing():
    case = Case((1, 4, 5, 5), (4, 4, 3, 3))
    faltung.conv(**case.values, activation=faltung.Clip(-3, 3))
    compiled = faltung.cache_info().kernels_compiled
    for bound in (0, 0.5, 1):
        y = faltung.conv(**case.values, activation=faltung.Clip(-bound, bound))
        assert abs(y).max() == bound
    assert faltung.cache_info().kernels_compiled == compiled
