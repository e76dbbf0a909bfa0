"""Winograd on a strided layer of few channels, whose phases are stacked as channels."""

import numpy as np
import pytest
from support.harness import Case


@pytest.mark.parametrize(
    "case",
    [
        Case((2, 3, 37, 41), (20, 3, 7, 7), {"stride": 2, "padding": 3}, layout="contiguous"),
        Case((1, 3, 47, 51), (16, 3, 11, 11), {"stride": 4, "padding": 2}),
        Case((1, 11, 17, 9), (16, 11, 5, 3), {"stride": (2, 1)}, layout="contiguous"),
        Case((1, 2, 99), (6, 1, 10), {"stride": 5, "groups": 2}, bias=True),
        Case((1, 2, 6, 13, 15), (8, 2, 3, 5, 4), {"stride": (1, 2, 3), "padding": 1}),
    ],
    ids=lambda case: str(case.w_shape),
)
def test_stems_with_their_phases_stacked_as_channels(case):
    plans = [p for p in case.plans(algorithms=["winograd"]) if "stacked" in p.configuration]
    case.check(plans)
    with_nan = case.but()
    with_nan.values["x"].flat[::401] = np.nan
    np.testing.assert_allclose(with_nan.run(plans[0]), with_nan.expected(), 1e-3, 1e-3)


def test_stacked_phases_share_no_packing_between_strides():
    def packings(stride):
        case = Case((1, 1, 60), (16, 1, 4), {"stride": stride})
        plans = case.plans([True], ["winograd"], every=True)
        return {plan._call.packing for plan in plans if "stacked" in plan.configuration}

    halved, thirded = packings(2), packings(3)
    assert halved
    assert thirded
    assert not halved & thirded
