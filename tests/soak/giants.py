"""Each algorithm and direction on dense arrays of over 2**31 elements, in little real memory."""

import ctypes
import math
import mmap
import os
from itertools import product

import numpy as np
from support.harness import CONTRACT, relative_error

import faltung
from faltung.api.reference import reference_conv, reference_dgrad, reference_wgrad
from faltung.problem.dtypes import numpy_dtype

FAR = 512  # pixels at the end that hold values; the others are zero
_TILE = 4 << 20  # bytes
_NO_RESERVE, _FIXED = getattr(mmap, "MAP_NORESERVE", 0x4000), 0x10
WEIGHTS = {
    "direct": (8, 8, 3),
    "pointwise": (8, 8, 1),
    "depthwise": (16, 1, 3),
    "gemm": (8, 8, 3),
    "winograd": (16, 16, 3),
    "fft": (1, 1, 65),
}
CASES = [
    *product(WEIGHTS, ["forward", "dgrad", "wgrad"], ["float32"]),
    *product(["direct", "depthwise"], ["forward"], ["bfloat16", "int8"]),
]


def sparse(shape, dtype="float32"):
    """Zeros of shape (1, C, size), channels last. Only pages that are written take memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return np.ndarray(shape[::-1], dtype, memory).T


def ending_in(values, size):
    array = sparse((*values.shape[:2], size), values.dtype)
    array[..., -values.shape[2] :] = values
    return array


def _sink(shape, dtype):
    """For a result. Up to its last megabytes, it is one tile of memory, mapped many times."""
    array, tile = sparse(shape, dtype), os.memfd_create("tile")
    os.ftruncate(tile, _TILE)
    flags, access = mmap.MAP_SHARED | mmap.MAP_POPULATE | _FIXED, mmap.PROT_READ | mmap.PROT_WRITE
    for offset in range(0, array.nbytes - 2 * _TILE, _TILE):
        place = ctypes.c_void_p(array.ctypes.data + offset)
        ctypes.CDLL(None).mmap(place, ctypes.c_size_t(_TILE), access, flags, tile, ctypes.c_long(0))
    os.close(tile)
    return array


def check(algorithm, direction, dtype="float32"):
    def integers(shape, seed):
        """So small that every dtype holds their sums."""
        return np.random.default_rng(seed).integers(-2, 3, shape).astype(numpy_dtype(dtype))

    shape = (8, 8, 5) if (algorithm, direction) == ("fft", "wgrad") else WEIGHTS[algorithm]
    w, result_dtype = integers(shape, 0), "int32" if dtype == "int8" else dtype
    channels, size = len(w), (1 << 31) // len(w) + FAR
    geometry = {"padding": w.shape[2] // 2, "groups": channels // w.shape[1]}
    x, dy = (integers((1, channels, FAR), seed) for seed in (1, 2))
    x[..., : w.shape[2]] = dy[..., : w.shape[2]] = 0  # as if the signal began here
    with faltung.options(algorithm=algorithm, workspace_limit=32 << 20):
        if direction == "wgrad":
            dw = faltung.conv_wgrad(ending_in(x, size), ending_in(dy, size), w.shape, **geometry)
            actual, expected = dw, reference_wgrad(x, dy, w.shape, **geometry)
        else:
            out = _sink((1, channels, size), numpy_dtype(result_dtype))
            if direction == "forward":
                faltung.conv(ending_in(x, size), w, out=out, **geometry)
                expected = reference_conv(x, w, **geometry)
            else:
                faltung.conv_dgrad(ending_in(dy, size), w, out=out, **geometry)
                expected = reference_dgrad(dy, w, x.shape, **geometry)
            actual = out[..., -FAR:]
    assert relative_error(actual.astype(np.float64), expected) <= CONTRACT["float32"]


if __name__ == "__main__":
    for case in CASES:
        check(*case)
        print(*case, "is right", flush=True)
