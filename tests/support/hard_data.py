"""Data on which transforms and long sums go wrong, and the contract that each output must hold.

Every generator takes a random source and a shape (first axis, channels, *spatial), and so serves
for images, their gradients and weights alike.
"""

import numpy as np

from faltung.problem.dtypes import numpy_dtype
from support.harness import HALF_ULP

EACH_OUTPUT = {"float32": 1e-4, "float64": 1e-10}


def _spatial(shape):
    return (shape[0], 1, *shape[2:])


def _box(random, shape, axes):
    """True in a random box on these axes, and alike along the others."""
    inside = np.ones(shape, bool)
    for axis in axes:
        start = random.integers(shape[axis])
        along = np.arange(shape[axis]).reshape([-1 if i == axis else 1 for i in range(len(shape))])
        inside &= (along >= start) & (along <= start + random.integers(shape[axis]))
    return inside


def _region(random, shape):
    inside = _box(random, shape, range(2, len(shape)))
    return inside ^ (random.random() < 0.5)


def _decades(random, shape):
    return 10.0 ** (random.uniform(-0.5, 0.5, shape) * random.choice([2, 4, 8, 30]))


def _stripes(random, shape):
    along = np.indices(shape[2:]).sum(axis=0) if random.random() < 0.5 else np.arange(shape[-1])
    return np.where(along % random.integers(2, 5) == 0, 1, random.choice([0, 1e-2, 1e-4]))


def _tails(random, shape):
    centred = (np.indices(shape[2:]).T / np.array(shape[2:]) - 0.5).T
    return np.exp(-random.choice([10, 40, 200]) * np.square(centred).sum(axis=0))


def _outliers(random, shape):
    where = _spatial(shape) if random.random() < 0.5 else shape
    factors = np.ones(where)
    factors.flat[random.integers(factors.size, size=2)] = 10.0 ** random.choice([2, 4, 7, 20])
    return factors


def _blocks(random, shape):
    same = np.equal.outer(np.arange(shape[0]) % 2, np.arange(shape[1]) * 2 // shape[1])
    return np.where(same, 1, random.choice([0, 1e-2, 1e-6])).reshape(
        shape[:2] + (1,) * (len(shape) - 2)
    )


def _tone(random, shape):
    """Its period divides a transform's length, so that its errors gather in a few bins."""
    return np.cos(np.arange(shape[-1]) * np.pi / random.choice([1, 2, 4])).round(6) * _region(
        random, shape
    )


def _faint_region(random, shape):
    faint = _box(random, shape, range(1, len(shape)))
    return np.where(faint, 10.0 ** -random.uniform(1, 6), 1)


def _by(axes):
    """Shapes that vary on these axes alone."""
    return lambda shape: [n if axis in axes else 1 for axis, n in enumerate(shape)]


_channels, _kernels, _first = _by([1]), _by([0, 1]), _by([0])

# What the values are multiplied by.
PATTERNS = {
    "plain": lambda random, shape: 1,
    "silence": _region,
    "burst": lambda random, shape: np.where(
        _region(random, shape), 1, 10.0 ** -random.integers(1, 9)
    ),
    "silent channels": lambda random, shape: ~_box(random, shape, range(1, len(shape))),
    "mask": lambda random, shape: random.random(_spatial(shape)) < random.choice([0.02, 0.2, 0.8]),
    "masked taps": lambda random, shape: random.random(shape[2:]) < 0.7,
    "sparse": lambda random, shape: random.random(shape) < random.choice([0.002, 0.02, 0.1, 0.3]),
    "pruned": lambda random, shape: random.random(shape) < random.choice([0.5, 0.85, 0.95]),
    "pruned kernels": lambda random, shape: (
        random.random(_kernels(shape)) < random.choice([0.1, 0.9])
    ),
    "one-hot": lambda random, shape: np.equal(
        random.integers(shape[1], size=_spatial(shape)),
        np.arange(shape[1]).reshape(_channels(shape)),
    ),
    "faint channels": _faint_region,
    "tone": _tone,
    "stripes": _stripes,
    "tails": _tails,
    "outliers": _outliers,
    "blocks": _blocks,
    "range by pixel": lambda random, shape: _decades(random, _spatial(shape)),
    "range by channel": lambda random, shape: _decades(random, _channels(shape)),
    "range by filter": lambda random, shape: _decades(random, _first(shape)),
    "range by kernel": lambda random, shape: _decades(random, _kernels(shape)),
    "range by element": _decades,
    "tiny": lambda random, shape: 10.0 ** -random.choice([12, 20, 30, 40]),
}
VALUES = {
    "normal": lambda random, shape: random.standard_normal(shape),
    "rectified": lambda random, shape: random.standard_normal(shape).clip(0),
    "positive": lambda random, shape: random.random(shape),
    "offset": lambda random, shape: random.standard_normal(shape) + 30,
    "constant": lambda random, shape: np.full(shape, random.uniform(0.1, 2)),
    "ones": lambda random, shape: np.ones(shape),
    "whole": lambda random, shape: random.integers(-(n := random.choice([2, 16, 128])), n, shape),
}


def fill(case, random, patterns=None, values=None):
    """Give a case hard operands. Returns what they are."""
    patterns = patterns or [random.choice(["plain"] * 3 * i + list(PATTERNS)) for i in (1, 5)]
    values = values or random.choice(["normal", *VALUES], 2).tolist()
    if values[0] == "whole":
        values = ["whole", random.choice(["whole", "ones"])]
    largest = 1e4 if case.dtype == "float16" else 1e20
    for name, pattern, kind in zip(case.dense.inputs, patterns, values, strict=True):
        shape = case.values[name].shape
        if 0 not in shape:
            data = VALUES[kind](random, shape) * PATTERNS[pattern](random, shape)
            case.values[name][...] = data.clip(-largest, largest)
            largest = 1e4 if case.dtype == "float16" else 1e12  # no sum may overflow
    return [f"{kind} values, {pattern}" for kind, pattern in zip(values, patterns, strict=True)]


def _magnitudes(case, operands):
    copy = case.but()
    copy.__dict__["values"] = {name: abs(array) for name, array in operands.items()}
    return copy.expected()


def _droppable(case, w):
    """The magnitudes of the weights that a snapshot may drop, and zeros for the others."""
    grouped = abs(w).reshape(case.dense.groups, -1, *w.shape[1:])
    by_second_axis = (case.direction == "dgrad") != case.geometry.get("transposed", False)
    within = (1 if by_second_axis else 2, *range(3, grouped.ndim))
    largest = grouped.max(within, keepdims=True, initial=0)
    tiny = np.finfo("float64" if case.dtype == "float64" else "float32").smallest_normal
    return (grouped * (grouped < np.minimum(tiny, largest * 2.0**-40))).reshape(w.shape)


def excess(case, result, roundings=1, snapshot=False):
    """The worst output's error over what the contract allows it. The case has no epilogue."""
    operands = {name: array.astype(np.float64) for name, array in case.values.items()}
    expected, size = case.expected(), _magnitudes(case, operands)
    info = np.finfo("float64" if case.dtype == "float64" else "float32")
    # A denormal product is rounded to a multiple of the least one, in any engine.
    terms = case.dense.nest().multiplications / max(expected.size, 1) * np.prod(case.dense.stride)
    allowed = EACH_OUTPUT[info.dtype.name] * size + terms * float(info.smallest_subnormal) * (
        size > 0
    )
    if snapshot and (dropped := _droppable(case, operands["w"])).any():
        allowed += _magnitudes(case, operands | {"w": dropped})
    if all((array % 1 == 0).all() for array in operands.values()):
        allowed[size < 2.0 ** (info.nmant + 1)] = 0
    if case.dtype in HALF_ULP:
        stored = np.array([1], "uint16").view(numpy_dtype(case.dtype)).astype(float)
        allowed += roundings * (HALF_ULP[case.dtype] * size + stored * (size > 0))
    error = abs(np.asarray(result, np.float64) - expected)
    fits = size < (6e4 if case.dtype == "float16" else np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where((error == 0) | ~fits, 0, np.nan_to_num(error / allowed, nan=np.inf)).max(
            initial=0
        )
