"""Convolutions that the tests of every direction draw on."""

from itertools import product

import numpy as np

from support.harness import FAMILIES, Case

ODD_GEOMETRY = {
    "all axes differ": Case(
        (2, 6, 7, 9, 11),
        (10, 3, 2, 3, 4),
        {
            "stride": (1, 2, 3),
            "padding": ((0, 1), (2, 0), (3, 4)),
            "dilation": (3, 1, 2),
            "groups": 2,
        },
    ),
    "empty batch": Case((0, 16, 8, 8), (16, 16, 3, 3)),
    "one output": Case((1, 16, 3, 3), (16, 16, 3, 3)),
    "one pixel": Case((3, 16, 1, 1), (16, 16, 3, 3), {"padding": 1}),
    "one column": Case((1, 16, 20, 1), (16, 16, 3, 3), {"padding": 1}),
    "padding past the kernel": Case((1, 16, 4, 5), (16, 16, 3, 3), {"padding": (9, 14)}),
    "only padding is read": Case((1, 3, 1, 1), (5, 3, 1, 1), {"padding": 1, "stride": 2}),
    "stride past the kernel": Case((1, 5, 17, 19), (7, 5, 2, 3), {"stride": (4, 5)}),
    "stride past the image": Case((1, 5, 6, 6), (7, 5, 3, 3), {"stride": 10**30}),
    "unused dilation": Case((1, 5, 6, 6), (7, 5, 1, 3), {"dilation": (10**30, 1)}),
    "wide dilation": Case((1, 5, 9, 9), (7, 5, 3, 3), {"dilation": 400, "padding": 400}),
    "padded 1 x 1": Case((1, 9, 5, 6), (17, 9, 1, 1), {"padding": (1, 2)}),
    "strided 1 x 1": Case((2, 9, 11, 12), (17, 9, 1, 1), {"stride": 2}),
    "grouped 1 x 1": Case((2, 9, 5, 6), (15, 3, 1, 1), {"groups": 3}),
    "1 x 3": Case((1, 16, 9, 14), (16, 16, 1, 3), {"padding": "same"}),
    "3 x 1": Case((1, 16, 14, 9), (16, 16, 3, 1), {"padding": "same"}),
    "3 x 3 x 3": Case((1, 16, 7, 8, 9), (17, 16, 3, 3, 3), {"padding": 1}),
    "3 taps": Case((2, 17, 50), (16, 17, 3), {"padding": 1}),
    "grouped 3 x 3": Case((1, 34, 9, 9), (38, 17, 3, 3), {"padding": 1, "groups": 2}),
    "stem": Case((1, 3, 33, 35), (32, 3, 7, 7), {"stride": 2, "padding": 3}),
    "multiplier": Case((1, 9, 8, 8), (27, 1, 3, 3), {"groups": 9}),
    "strided depthwise": Case((2, 20, 15, 14), (20, 1, 5, 5), {"groups": 20, "stride": 2}),
    "dilated depthwise": Case((1, 20, 15, 14), (20, 1, 3, 3), {"groups": 20, "dilation": (2, 3)}),
    "3-D depthwise": Case((1, 9, 5, 6, 7), (9, 1, 3, 3, 3), {"groups": 9, "padding": 1}),
    "large depthwise": Case((1, 9, 33, 33), (9, 1, 31, 31), {"groups": 9, "padding": "same"}),
    "long filter": Case((1, 1, 9000), (3, 1, 1024), {"stride": 256, "padding": 512}),
    "many blocks": Case((2, 40, 27, 40), (72, 40, 3, 3), {"padding": 1}),
    "many panels": Case((1, 20, 8, 8), (144, 20, 3, 3)),
    "deep": Case((1, 530, 6, 7), (40, 530, 3, 3), {"padding": 1}),
    "deep 1 x 1": Case((1, 1100, 6, 7), (150, 1100, 1, 1)),
}

# Every count up to two of the widest vectors and one, then both sides of wider tiles.
COUNTS = [*range(1, 34), 47, 48, 49, 63, 64, 65, 97]


def random_case(seed):
    random = np.random.default_rng(seed)
    rank, kind = int(random.integers(1, 4)), random.choice(list(FAMILIES))

    def draw(low, high):
        return tuple(random.integers(low, high + 1, rank).tolist())

    groups, inputs, outputs = random.integers(1, (3, 20, 20), endpoint=True).tolist()
    if kind == "depthwise":
        groups, inputs, outputs = inputs, 1, 1
    kernel = draw(1, 1) if kind == "pointwise" else draw(1, 4)
    stride, dilation = draw(1, 3), draw(1, 2)
    if kind == "dense" and seed % 2:
        kernel, stride, dilation = draw(3, 3), 1, 1
    geometry = {
        "stride": stride,
        "padding": tuple(zip(draw(0, 3), draw(0, 3), strict=True)),
        "dilation": dilation,
        "groups": groups,
    }
    x_shape = (int(random.integers(1, 4)), groups * inputs, *draw(7, (90, 24, 11)[rank - 1]))
    layout = str(random.choice(["channels_last", "contiguous"]))
    return Case(x_shape, (groups * outputs, inputs, *kernel), geometry, layout=layout)


def with_every_channel_count(kind):
    # The counts of inputs and outputs run against each other, so that one sweep covers both.
    for inputs, outputs in zip(COUNTS, reversed(COUNTS), strict=True):
        w_shape, geometry = {
            "dense": ((outputs, inputs, 3, 3), {"padding": 1}),
            "pointwise": ((outputs, inputs, 1, 1), {}),
            "depthwise": ((inputs, 1, 3, 3), {"padding": 1, "groups": inputs}),
        }[kind]
        yield Case((1, inputs, 5, 7), w_shape, geometry)


def small_signals():
    for size, taps, stride, dilation, begin, end in product(
        (1, 2, 3, 5), (1, 2, 3), (1, 2, 3), (1, 2), (0, 1, 3), (0, 2)
    ):
        if size + begin + end > (taps - 1) * dilation:
            geometry = {"stride": stride, "dilation": dilation, "padding": [(begin, end)]}
            yield Case((1, 2, size), (3, 2, taps), geometry)


def in_integers(case):
    """Small ones, whose sums are exact in any order."""
    case = case.but()
    for seed, array in enumerate(case.values.values()):
        array[...] = np.random.default_rng(seed).integers(-4, 5, array.shape)
    return case
