"""Under `deterministic=True`, bits depend on one sample alone, and any workspace limit is met."""

import numpy as np
import pytest
from support.family_cases import CORNERS, LAYERS, each_family
from support.harness import Case, channels_last, normal

import faltung


@pytest.mark.parametrize("name", ["fft", "interleaved", "spectral"])
def test_deterministic_bits_depend_on_the_sample_alone(name):
    case = LAYERS[name]
    x = normal((5, *case.x_shape[1:]))
    x[0, 0, 0, 0] = x[3, 0, -1, -1] = np.nan
    with faltung.options(deterministic=True, algorithm=CORNERS[name].algorithm):
        together = case.call(x=x)
        with faltung.options(threads=1):
            for sample in (1, 3):
                alone = case.call(x=np.asfortranarray(x[sample : sample + 1]))
                np.testing.assert_array_equal(alone[0], together[sample])


@each_family
@pytest.mark.parametrize("direction", ["forward", "dgrad", "wgrad"])
def test_a_deterministic_plan_needs_no_workspace(name, direction):
    with faltung.options(deterministic=True, workspace_limit=0):
        assert faltung.plan(LAYERS[name].going(direction).problem()).workspace_bytes == 0


def test_deterministic_unfolding_fits_the_limit_at_any_batch():
    geometry = {"dilation": (7, 3), "padding": ((10, 7), (2, 1)), "padding_mode": "replicate"}
    case = Case((32, 24, 13, 9), (2, 24, 5, 3), geometry)
    with faltung.options(deterministic=True, workspace_limit=0):
        np.testing.assert_array_equal(case.call()[:1], case.call(x=case.values["x"][:1]))


def test_a_deterministic_weight_gradient_fits_any_workspace_limit():
    problem = faltung.Problem((1, 64, 32, 32), (8, 64, 5, 5), direction="wgrad")
    with faltung.options(deterministic=True, workspace_limit=0):
        assert faltung.plan(problem).workspace_bytes == 0


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [
        ((9, 64, 14, 14), (64, 64, 3, 3), 1),
        ((9, 300, 7, 7), (40, 300, 3, 3), 1),
        ((33, 4, 6, 6), (8, 4, 3, 3), 1),
        ((5, 1200, 7, 7), (70, 1200, 1, 1), 1),
        ((5, 24, 19, 19), (24, 1, 5, 5), 24),
    ],
)
@pytest.mark.parametrize("arrange", [channels_last, np.ascontiguousarray])
def test_deterministic_bits_ignore_batch_and_threads(x_shape, w_shape, groups, arrange):
    x, w = arrange(normal(x_shape)), normal(w_shape, 1)
    x[0, 0, 0, 0] = np.nan  # whatever repairs it must leave the other samples alone
    layer = faltung.Conv(w, padding="same", groups=groups)
    for convolve in (layer, lambda x: faltung.conv(x, w, padding="same", groups=groups)):
        with faltung.options(deterministic=True, threads=1):
            alone = np.concatenate([convolve(x[n : n + 1]) for n in range(len(x))])
        for threads in (1, 2, 5):
            with faltung.options(deterministic=True, threads=threads):
                assert np.array_equal(convolve(x), alone, equal_nan=True)
                assert np.array_equal(convolve(x[1:3]), alone[1:3])
