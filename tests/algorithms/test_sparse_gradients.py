"""Weight gradients of trained layers, whose channels are sparse, dead, or alive only at an edge."""

import numpy as np
import pytest
from support.hard_data import excess
from support.harness import Case

GEOMETRIES = {
    "image": ((4, 48, 30, 30), (64, 48, 3, 3), {"padding": 1}),
    "ragged outputs": ((2, 32, 17, 23), (88, 32, 3, 3), {"padding": 1, "dilation": 2}),
    "strided": ((2, 64, 29, 29), (64, 64, 3, 3), {"padding": 1, "stride": 2}),
    "volume": ((1, 32, 9, 8, 10), (64, 32, 3, 3, 3), {"padding": 1}),
    "reflected": ((2, 32, 300), (128, 32, 5), {"padding": 2, "padding_mode": "reflect"}),
}


def some_plans(case, algorithm):
    """One with a single share and one with several."""
    plans = case.plans([False], [algorithm], every=True)
    usable = [plan for plan in plans if "frugal" not in plan.configuration]
    by_shares = {"shares=1 " in f"{plan.configuration} ": plan for plan in reversed(usable)}
    return by_shares.values()


def rectify(case, random, densities):
    x = case.values["x"]
    by_channel = np.reshape(densities, (-1, *[1] * (x.ndim - 2)))
    x[...] = abs(random.standard_normal(x.shape)) * (random.random(x.shape) < by_channel)


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("algorithm", ["winograd", "direct"])
@pytest.mark.parametrize("name", GEOMETRIES)
def test_channels_of_any_density(name, algorithm, layout):
    case, random = (
        Case(*GEOMETRIES[name], direction="wgrad", layout=layout),
        np.random.default_rng(0),
    )
    channels = case.x_shape[1]
    for plan in some_plans(case, algorithm):
        for choices in ([0.05], [0.6, 0.6, 0.6, 0.01, 0], [1]):
            rectify(case, random, random.choice(choices, channels))
            assert excess(case, case.run(plan)) <= 1, (plan, choices)


@pytest.mark.parametrize("place", ["x on an edge", "dy on an edge", "apart"])
def test_channels_that_hardly_meet(place):
    """Some taps find only a few faint terms, and those do not cancel."""
    case = Case((8, 32, 56, 56), (64, 32, 3, 3), {"padding": 1}, direction="wgrad")
    plans = case.plans([False], ["winograd"], every=True)
    plan = next(plan for plan in plans if plan.configuration.startswith("F(6x6"))
    x, dy = case.values.values()
    own, other = (dy, x) if place == "dy on an edge" else (x, dy)
    other[:, :, 2:7] = abs(other[:, :, 2:7])
    for faint in (3e-5, 1e-4, 3e-4, 1e-3, 3e-3):
        own[:, 5] = 0
        own[:, 5, 4] = faint
        if place == "apart":
            own[:, 5, 32:], other[:, :, 26:] = 1, 0
        else:
            own[:, 5, 0] = own[:, 5, :, 0] = 1
        assert excess(case, case.run(plan)) <= 1, faint


@pytest.mark.parametrize("algorithm", ["winograd", "direct"])
def test_no_zero_skips_a_nan(algorithm):
    case = Case((2, 32, 12, 12), (64, 32, 3, 3), direction="wgrad")
    rectify(case, np.random.default_rng(0), [0.05] * 32)
    case.values["dy"][1, 9, 4, 4] = case.values["x"][0, 3, 6, 6] = np.nan
    for plan in some_plans(case, algorithm):
        assert np.array_equal(np.isnan(case.run(plan)), np.isnan(case.expected()))


def test_channels_that_are_both_faint_away_from_an_edge():
    """Their faint terms cancel, and their magnitudes fall only a little short."""
    case = Case((4, 64, 20, 20), (128, 64, 3, 3), {"padding": 1}, direction="wgrad")
    plans = case.plans([False], ["winograd"], every=True)
    plan = next(plan for plan in plans if plan.configuration.startswith("F(6x6"))
    random = np.random.default_rng(0)
    for faint in np.geomspace(2e-3, 1e-2, 30):
        for array in case.values.values():
            array[...] = random.standard_normal(array.shape)
            array[:, 0, 1:, 1:] *= faint
        assert excess(case, case.run(plan)) <= 1, faint
