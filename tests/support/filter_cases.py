"""Seeded filters on arrays between protected pages, and what ndimage makes of them."""

from math import prod

import numpy as np
from scipy import ndimage

from faltung.api.filters import Filter, Pass
from support.harness import guarded_bytes

MODES = {
    "zeros": "constant",
    "symmetric": "reflect",
    "reflect": "mirror",
    "replicate": "nearest",
    "circular": "wrap",
}


def guarded(values, generator, dense=False):
    """A copy in a random memory order, unless `dense` with reversed and stepped axes."""
    order = generator.permutation(values.ndim) if generator.random() < 0.4 else range(values.ndim)
    steps = [1 if dense else int(generator.choice([1, 1, 1, 1, -1, 2])) for _ in order]
    shape = [(values.shape[a] - 1) * abs(step) + 1 for a, step in zip(order, steps, strict=True)]
    memory = guarded_bytes(prod(shape) * values.itemsize, generator.choice(["start", "end"]))
    array = memory.view(values.dtype).reshape(shape)[tuple(slice(None, None, s) for s in steps)]
    array = array.transpose(np.argsort(order))
    array[...] = values
    return array


def image(shape, dtype, generator):
    """With flat regions, where truncation shows the last bit of a sum."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return generator.standard_normal(shape).astype(dtype)
    low, high = max(np.iinfo(dtype).min, -(2**15)), min(np.iinfo(dtype).max, 2**16 - 1)
    values = generator.integers(low, high, shape, endpoint=True).astype(dtype)
    values[: len(values) // 2] = values.flat[0]
    return values


def random_pass(axes, kind, whole, generator, longest=9):
    taps = [int(generator.integers(1, longest + 1)) for _ in axes]
    draw = (lambda n: generator.integers(-2, 3, n).astype(float)) if whole else generator.random
    weights, form = draw(taps), generator.integers(4)
    if kind == "mean":
        weights = np.ones(taps)
    elif form == 0:
        weights = weights + generator.choice([1, -1]) * np.flip(weights)
    elif form == 1:
        weights = np.prod(np.broadcast_arrays(*np.ix_(*map(draw, taps))), axis=0)
    elif form == 2:
        weights[generator.random(taps) < 0.3] = 0
    if not whole and kind != "mean":
        weights /= np.abs(weights).sum() or 1
    before = tuple(int(generator.integers(n)) for n in taps)
    return Pass(weights, tuple(axes), before, str(generator.choice(list(MODES))), kind)


def random_chain(rank, whole, generator, longest=9):
    axes = [int(a) for a in generator.permutation(rank)[: generator.integers(1, rank + 1)]]
    kind = generator.choice(["line", "mean", "footprint"])
    if kind == "footprint":
        return [random_pass(sorted(axes), "footprint", whole, generator, min(longest, 6))]
    return [random_pass([axis], str(kind), whole, generator, longest) for axis in axes]


def by_ndimage(chains, x, dtype, cval=0.0, magnitude=False):
    total = np.zeros(x.shape, dtype)
    for chain in chains:
        y = x
        for weights, axes, before, mode, kind in chain:
            origins = [at - n // 2 for at, n in zip(before, weights.shape, strict=True)]
            rest = dtype, MODES[mode], cval
            if kind == "mean":
                y = ndimage.uniform_filter1d(y, weights.size, axes[0], *rest, origins[0])
            elif kind == "line":
                y = ndimage.correlate1d(y, weights, axes[0], *rest, origins[0])
            else:
                y = ndimage.correlate(y, weights, *rest, origins, axes=axes)
        total += y * y if magnitude else y
    with np.errstate(invalid="ignore"):
        return np.sqrt(total, total, casting="unsafe") if magnitude else total


def check(chains, x, dtype, generator, cval=0.0, magnitude=False, dense=False):
    expected = by_ndimage(chains, x, dtype, cval, magnitude)
    out = guarded(np.full(x.shape, 77, dtype), generator, dense)
    Filter(chains, cval, magnitude)(guarded(x, generator, dense), out)
    if out.dtype.kind == "f":
        finite = np.isfinite(expected)
        scale = max(np.abs(a[np.isfinite(a)], dtype=float).max(initial=1) for a in (x, expected))
        tolerance = scale * (2e-5 if out.dtype == np.float32 else 1e-12)
        np.testing.assert_allclose(out[finite], expected[finite], rtol=0, atol=tolerance)
        np.testing.assert_array_equal(out[~finite], expected[~finite])
    else:
        np.testing.assert_array_equal(out, expected)
