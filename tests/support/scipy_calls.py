"""Random calls of `faltung.ndimage` and `faltung.signal`, checked against SciPy's.

PYTHONPATH=tests python -m support.scipy_calls COUNT [FIRST SEED]
"""

import sys
import warnings
from inspect import signature
from random import Random

import numpy as np
import scipy.ndimage
import scipy.signal

from faltung import ndimage, signal

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
REALS = [*INTEGERS, "bool", *["float32", "float64", "uint8"] * 3]
DTYPES = [*REALS, "complex64", "complex128"]
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]
SIZES = [1, 2, 3, 4, 5, 7, 12, 17, 33, 70, 131, 300]


def values(rng, shape, dtype, hard=False):
    """Partly flat, since there the last bit of a sum decides an integer."""
    generator, dtype = np.random.default_rng(rng.getrandbits(32)), np.dtype(dtype)
    real, imaginary = generator.standard_normal((2, *shape))
    if dtype.kind in "iu":
        array = np.asarray(generator.integers(-1000, 1000, shape))
        array = abs(array) if dtype.kind == "u" else array
    else:
        array = {"b": real > 0, "f": 50 * real, "c": 50 * (real + 1j * imaginary)}[dtype.kind]
    array = np.asarray(array).astype(dtype)
    if array.size and rng.random() < 0.5:
        array.flat[: array.size // 2] = array.flat[0]
    if array.size and hard and dtype.kind == "f":
        array.flat[rng.randrange(array.size)] = rng.choice([np.nan, np.inf, -np.inf])
    return array


def laid_out(rng, array):
    """A copy, perhaps with its axes in another order, with gaps, backward or in odd bytes."""
    order = rng.sample(range(array.ndim), array.ndim) if rng.random() < 0.3 else range(array.ndim)
    steps = [rng.choice([1] * 8 + [2, -1]) for _ in order]
    dtype = array.dtype.newbyteorder(rng.choice("=========S"))
    shape = [array.shape[axis] * abs(step) for axis, step in zip(order, steps, strict=True)]
    memory = np.zeros(int(np.prod(shape)) * dtype.itemsize + 1, np.uint8)
    copy = np.ndarray(shape, dtype, memory, offset=int(rng.random() < 0.1))
    copy = copy[*(slice(None, None, step) for step in steps), ...].transpose(np.argsort(order))
    copy[...] = array
    return copy


def shape_of(rng, ndim, most):
    while np.prod(shape := [rng.choice(SIZES) for _ in range(ndim)]) > most:
        pass
    return shape


def ndimage_arguments(rng, name, x):
    """All but `output`."""
    takes, given = signature(getattr(ndimage, name)).parameters, {}
    axes = [rng.randrange(x.ndim)] if "1d" in name else list(range(x.ndim))
    if "axis" in takes:
        given["axis"] = axes[-1] - rng.choice([0, x.ndim])
    elif rng.random() < 0.4:
        given["axes"] = axes = rng.sample(axes, rng.randint(1, x.ndim))

    def each(choices, count=None):
        if "1d" in name or rng.random() < 0.5:
            return rng.choice(choices)
        return [rng.choice(choices) for _ in range(count or len(axes))]

    given["mode"] = rng.choice(MODES) if "weights" in takes else each(MODES)
    given["cval"] = rng.choice([0, 0.0, 7, -1.25, 2 - 1j if x.dtype.kind == "c" else 300])
    if "weights" in takes:
        # SciPy's `correlate` reads outside an array that it has to reflect four times.
        longest = int(rng.choice([16, 16, 16, 600]) ** (1 / len(axes))) + 2
        taps = [rng.randint(1, longest) for _ in axes]
        if "1d" not in name:
            taps = [min(n, 4 * x.shape[axis]) for n, axis in zip(taps, sorted(axes), strict=True)]
        w = values(rng, taps, rng.choice(["int8", "bool", "float64", "float32", "complex128"]))
        if rng.random() < 0.3:
            w = w + rng.choice([1.0, -1.0]) * np.flip(w)
        given["weights"] = w / w.size if rng.random() < 0.5 else w
        given["origin"] = each(range(-(min(taps) // 2), (min(taps) + 1) // 2))
    elif "size" in takes:
        given["size"] = each([1, 3, 4, 5, 15, 50])
        given["origin"] = each([0] if np.min(given["size"]) == 1 else [-1, 0, 1])
    elif "sigma" in takes:
        count = x.ndim if "magnitude" in name else None
        given["sigma"] = each([0.4, 1, np.float32(1.7), 3.0, 0.9 * ("1d" in name)], count)
        given |= {"order": each([0, 0, 0, 1, 2, 3])} if "order" in takes else {}
        given |= rng.choice([{}, {}, {"truncate": 2.5}, {"radius": rng.randint(0, 4)}])
    return given


def check_ndimage(seed, names=tuple(ndimage.__all__), dtypes=DTYPES):
    rng = Random(seed)
    name, dtype = rng.choice(names), np.dtype(rng.choice(dtypes))
    shape = shape_of(rng, rng.choice([1, 2, 2, 2, 3, 3, 4, 5]), 50_000)
    given = ndimage_arguments(rng, name, np.empty(shape, dtype))
    if dtype.kind == "c" or np.iscomplexobj(given.get("weights")):
        result = np.promote_types(dtype, rng.choice(["complex64", "complex128"]))
    else:
        result = rng.choice([dtype, dtype, np.dtype(rng.choice([d for d in dtypes if d in REALS]))])
    if "weights" not in given and result in (
        "uint64",
        "uint32" if "magnitude" in name else "uint64",
    ):
        result = np.dtype(
            "int64"
        )  # A value that wrapped midway would exceed what C's casts define.
    # SciPy's running sum would carry a NaN along its line, and its roundings into integers.
    is_running, is_whole = "uniform" in name, result.kind in "biu"
    x = values(rng, shape, dtype, rng.random() < 0.3 and not (is_running or is_whole))
    x = np.round(x) if is_running and is_whole and dtype.kind == "f" else x
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(scipy.ndimage, name)(x, output=result, **given)

    scale = max(1, abs(given["cval"]), np.nan_to_num(abs(x * 1.0), posinf=0).max())
    x = laid_out(rng, x)
    outputs = [result, laid_out(rng, np.zeros_like(expected)), *[x, None] * (result == dtype)]
    is_mixed = np.iscomplexobj(given.get("weights")) and dtype.kind != "c"
    output = rng.choice(outputs[: 2 if is_mixed else 4])
    actual = getattr(ndimage, name)(x, output=output, **given)
    call = f"seed {seed}: {name} of {x.dtype} {x.shape} {x.strides} to {result}, with {given}"
    assert actual is output or actual.flags.c_contiguous, call
    if dtype == "complex64":  # SciPy rounds some terms to the input's dtype.
        actual, expected = actual.astype(dtype), expected.astype(dtype)
    if "magnitude" in name and not is_whole:  # A root would magnify the error of a small sum.
        actual, expected, scale = actual * actual, expected * expected, scale * scale
    gain = 2 * 4 ** (x.ndim - 1) if name in ("sobel", "prewitt") else given.get("weights", 1)
    compare(actual, expected, scale * max(1, np.abs(gain * 1.0).sum()), call)


def check_signal(seed, names=tuple(signal.__all__), dtypes=DTYPES):
    rng = Random(seed)
    name, given = rng.choice(names), {"mode": rng.choice(["full", "same", "valid"])}
    ndim = 2 if "2d" in name else rng.choice([1, 1, 2, 2, 3, 4, 5])
    first, second = shape_of(rng, ndim, 3000), shape_of(rng, ndim, 300)
    if given["mode"] == "valid":
        second = list(map(min, first, second))
    by_fft, theirs = name in ("fftconvolve", "oaconvolve"), {}
    if by_fft and rng.random() < 0.6:
        given["axes"] = rng.sample(range(ndim), rng.randint(1, ndim))
        for axis in set(range(ndim)) - set(given["axes"]):
            rng.choice([first, second])[axis] = 1
            if rng.random() < 0.5:
                first[axis] = second[axis] = 3
    elif "2d" in name:
        given |= {"boundary": rng.choice(["fill", "wrap", "symm"]), "fillvalue": rng.choice([0, 3])}
    elif not by_fft:
        given["method"], theirs = (
            rng.choice(["auto", "auto", "direct", "fft"]),
            {"method": "direct"},
        )
    shapes = rng.choice([(first, second)] * 3 + [(second, first)])
    kinds = [rng.choice([d for d in dtypes if d != "bool"]), rng.choice(dtypes)]
    kinds[1] = rng.choice(kinds)
    a, b = (values(rng, *each) for each in zip(shapes, kinds, strict=True))
    if not by_fft and np.result_type(a, b).kind == "f" and rng.random() < 0.3:
        a = values(rng, a.shape, a.dtype, hard=True)
    wide = [each.astype(np.result_type(a, b)) if theirs else each for each in (a, b)]
    with warnings.catch_warnings(action="ignore"):
        expected = getattr(scipy.signal, name)(*wide, **given | theirs)

    sizes = [np.nan_to_num(abs(each * 1.0), posinf=0) for each in (a, b)]
    scale = max(3, sizes[0].max()) * sizes[1].sum()
    a, b = laid_out(rng, a), laid_out(rng, b)
    actual = getattr(signal, name)(a, b, **given)
    call = f"seed {seed}: {name} of {a.dtype} {a.shape} and {b.dtype} {b.shape}, with {given}"
    assert actual.flags.c_contiguous, call
    if theirs and ndim + (a.size < b.size) > 1:  # SciPy may multiply a NaN by the padding.
        expected = np.where(np.isnan(expected), actual, expected)
    is_narrow = by_fft and {"float32", "complex64"} & {*kinds}  # SciPy transforms it in float32.
    compare(
        actual, expected, scale * (1e7 if is_narrow and expected.real.itemsize > 4 else 1), call
    )


def compare(actual, expected, scale, call):
    actual = actual.astype(actual.dtype.newbyteorder("="))
    if expected.dtype.kind in "biu":  # SciPy leaves any byte in a bool.
        expected = expected.view(np.uint8) != 0 if expected.dtype == bool else expected
        np.testing.assert_array_equal(actual, expected, call, strict=True)
    else:
        tolerance = scale * {4: 1e-5, 8: 1e-12}[expected.real.itemsize]
        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=call, strict=True)


def main(count, first=0):
    failures = 0
    for seed in range(first, first + count):
        try:
            (check_signal if seed % 3 == 0 else check_ndimage)(seed)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{count - failures} of {count} random calls agree with SciPy")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
