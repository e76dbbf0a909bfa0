"""Filters: `faltung.signal` and `faltung.ndimage` beside SciPy and, if installed, OpenCV.

Every engine does the same job with the same number of threads, in the fastest of its ways. Each
call starts from the raw kernel and allocates its result.
"""

import argparse
import sys
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from time import perf_counter
from typing import NamedTuple

import chart
import numpy as np
import scipy.fft
import scipy.ndimage
import scipy.signal

import faltung
import faltung.ndimage
import faltung.signal
from faltung.bench.timing import time_interleaved
from faltung.cli.console import byte_size, milliseconds, new_table, show

try:
    import cv2
except ImportError:
    cv2 = None

SIGNAL, IMAGE, VOLUME = (1 << 20,), (1024, 1024), (128, 128, 128)
GREY, COLOUR = (1080, 1920), (1080, 1920, 3)
MOST_DIRECT_PRODUCTS = 3e8  # beyond them, a peer's direct sums would only keep us waiting
TOLERANCE = 1e-5  # The relative L2 distance between two engines' floats.
LEVELS = 4  # Between their integers: OpenCV rounds, where ndimage truncates after each pass.


class Case(NamedTuple):
    name: str
    ways: Callable[[], dict]  # of each engine


def values(shape, dtype="float32"):
    generator = np.random.default_rng(shape)
    if dtype == "uint8":
        return generator.integers(0, 256, shape, np.uint8)
    return generator.standard_normal(shape, np.float32)


def kernel(shape):
    weights = np.random.default_rng(0).random(shape, np.float32)
    return weights / weights.sum()


def beads(shape):
    return np.where(values(shape) > 3.7, np.float32(1000), np.float32(0))


def beam(taps):
    """A microscope's point-spread function, which widens away from its focus."""
    z, y, x = np.ogrid[(slice(-(taps // 2), taps // 2 + 1),) * 3]
    area = 1.5 * (1 + (z / 3) ** 2)
    return (np.exp(-(x * x + y * y) / 2 / area) / area / 100).astype(np.float32)


def convolution(x, w):
    """Among zeros, with as many outputs as inputs."""
    methods = [scipy.signal.fftconvolve, scipy.signal.oaconvolve]
    scipys = [partial(method, x, w, "same") for method in methods]
    if x.size * w.size <= MOST_DIRECT_PRODUCTS:
        scipys.append(partial(scipy.ndimage.convolve, x, w, mode="constant"))
        scipys += [partial(scipy.signal.convolve, x, w, "same", "direct")] * (x.ndim == 1)
    ways = {"faltung": [partial(faltung.signal.convolve, x, w, "same")], "SciPy": scipys}
    if cv2 and x.ndim < 3:
        # filter2D correlates images, so a signal is one row or one column.
        flipped = np.flip(w).copy()
        views = [()] if x.ndim == 2 else [None, (slice(None), None)]
        ways["OpenCV"] = [
            partial(cv2.filter2D, x[view], -1, flipped[view], borderType=cv2.BORDER_CONSTANT)
            for view in views
        ]
    return ways


def named(function, x, *arguments, opencv=None, **keywords):
    """One of ndimage's functions, and OpenCV's by its name and its further arguments."""
    libraries = {"faltung": faltung.ndimage, "SciPy": scipy.ndimage}
    ways = {
        name: [partial(getattr(library, function), x, *arguments, **keywords)]
        for name, library in libraries.items()
    }
    if cv2 and opencv:
        name, *rest = opencv
        ways["OpenCV"] = [partial(getattr(cv2, name), x, *rest, borderType=cv2.BORDER_REFLECT)]
    return ways


def weighted(shape, taps, dtype):
    w = kernel((taps, taps))
    return named("correlate", values(shape, dtype), w, axes=(0, 1), opencv=("filter2D", -1, w))


def gaussian(x, sigma):
    side = 2 * int(4 * sigma + 0.5) + 1
    opencv = ("GaussianBlur", (side, side), sigma) if x.ndim == 2 else None
    return named("gaussian_filter", x, sigma, opencv=opencv)


def mean(dtype, size):
    return named("uniform_filter", values(GREY, dtype), size, opencv=("blur", (size, size)))


def derivative(function, dtype):
    result, depth = (np.int16, cv2 and cv2.CV_16S) if dtype == "uint8" else (np.float32, -1)
    opencv = ("Sobel", depth, 1, 0) if function == "sobel" else ("Laplacian", depth)
    return named(function, values(GREY, dtype), output=result, opencv=opencv)


def sweep(name, shape, sizes):
    def ways(taps):
        return convolution(values(shape), kernel((taps,) * len(shape)))

    sides = (" x ".join([str(taps)] * len(shape)) for taps in sizes)
    return [Case(f"{name}, {s}", partial(ways, n)) for s, n in zip(sides, sizes, strict=True)]


def image_filters(dtype):
    cases = [Case(f"Grey, {n} x {n}", partial(weighted, GREY, n, dtype)) for n in (3, 5, 9)]
    cases += [Case(f"Colour, {n} x {n}", partial(weighted, COLOUR, n, dtype)) for n in (3, 5)]
    cases += [Case(name.title(), partial(derivative, name, dtype)) for name in ("sobel", "laplace")]
    cases += [Case(f"Mean of {n} x {n}", partial(mean, dtype, n)) for n in (3, 15)]
    return cases + [
        Case(f"Gaussian, sigma {s}", lambda s=s: gaussian(values(GREY, dtype), s))
        for s in (0.5, 1, 2, 5)
    ]


GROUPS = {
    ("Any kernel, float32", "On 2²⁰ samples, 1024² pixels and 128³ voxels"): [
        *sweep("Signal", SIGNAL, (3, 15, 63, 255, 4095, 65_535, 1 << 20)),
        *sweep("Image", IMAGE, (3, 7, 15, 31, 127, 511, 1024)),
        *sweep("Volume", VOLUME, (3, 7, 15, 31, 63, 128)),
    ],
    ("Filters, float32", "On 1080 x 1920 pixels and 128³ voxels"): [
        *image_filters("float32"),
        *(Case(f"Volume, sigma {s}", lambda s=s: gaussian(values(VOLUME), s)) for s in (1, 2, 8)),
        Case("PSF of 31³, noise", lambda: convolution(abs(values(VOLUME)), beam(31))),
        Case("PSF of 31³, beads", lambda: convolution(beads(VOLUME), beam(31))),
    ],
    ("Filters, uint8", "On 1080 x 1920 pixels"): [
        *image_filters("uint8"),
        Case("Flat, sigma 2", lambda: gaussian(np.full(GREY, 200, np.uint8), 2)),
    ],
}


def fastest_ways(name, ways):
    """Check each way against ours, and keep those that come near their engine's best."""
    ours, kept = ways["faltung"][0]().ravel(), {}
    for engine, calls in ways.items():
        seconds = []
        for call in calls:
            start = perf_counter()
            result = call()
            seconds.append(perf_counter() - start)
            if not agree(ours, result.ravel(), exactly=engine != "OpenCV"):
                sys.exit(f"{name}: {engine} and faltung differ")
        kept[engine] = [c for c, s in zip(calls, seconds, strict=True) if s <= 3 * min(seconds)]
    return kept


def agree(ours, theirs, exactly):
    difference = theirs.astype(np.float64) - ours
    if ours.dtype.kind != "f":
        return abs(difference).max() <= (0 if exactly else LEVELS)
    # Not np.linalg.norm: BLAS would leave its threads spinning.
    return np.sum(difference**2) <= TOLERANCE**2 * np.sum(np.square(ours, dtype=np.float64))


def compare(title, cases, rounds):
    engines, rows = ("faltung", "SciPy", "OpenCV"), []
    table = new_table(title, *(f">{name}\nms" for name in engines), ">speed-up\nover best")
    for name, ways in cases:
        seconds = time_interleaved(fastest_ways(name, ways()), rounds)
        best = min(time for engine, time in seconds.items() if engine != "faltung")
        rows.append(chart.Row(name, best / seconds["faltung"]))
        times = (milliseconds(seconds[engine]) if engine in seconds else "" for engine in engines)
        table.add_row(name, *times, f"{rows[-1].ratio:.2f}x")
    table.add_row("Geometric mean", "", "", "", f"{geometric_mean(r.ratio for r in rows):.2f}x")
    show(table)
    return rows


def further_memory(call, shape, dtype):
    """All that it allocates at its peak, given its input and its output."""
    x, out = np.resize(values((1 << 20,), dtype), shape), np.empty(shape, dtype)
    call(x, out)  # which compiles
    faltung.cache_clear()
    tracemalloc.start()
    call(x, out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def show_memory():
    ndimage, psf = faltung.ndimage, beam(31)
    jobs = {
        "Sobel": (COLOUR, "uint8", lambda x, y: ndimage.sobel(x, 0, y)),
        "Gaussian, sigma 2": (VOLUME, "float32", lambda x, y: ndimage.gaussian_filter(x, 2, 0, y)),
        "Gaussian, sigma 8": (VOLUME, "float32", lambda x, y: ndimage.gaussian_filter(x, 8, 0, y)),
        "PSF of 31³": (VOLUME, "float32", lambda x, y: ndimage.convolve(x, psf, y)),
    }
    table = new_table("Filter", "Input", ">Further memory")
    for name, (shape, dtype, call) in jobs.items():
        for times in (1, 10):
            size = (times * shape[0], *shape[1:])
            extra = byte_size(further_memory(call, size, dtype))
            table.add_row(name, f"{' x '.join(map(str, size))}, {dtype}", extra)
    show(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, help="for every engine; default: the usable cores")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each engine")
    parser.add_argument("--only", default="", help="the cases with this in their names")
    parser.add_argument("--chart", type=Path, help="draw the speed-ups in this SVG file")
    parser.add_argument("--memory", action="store_true", help="measure that instead, at two sizes")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or (arguments.threads is not None and arguments.threads < 1):
        parser.error("--threads and --rounds must be at least 1")
    groups = {
        headings: chosen
        for headings, cases in GROUPS.items()
        if (chosen := [case for case in cases if arguments.only.lower() in case.name.lower()])
    }
    if not groups:
        parser.error(f"no case has {arguments.only!r} in its name")
    with (
        faltung.options(threads=arguments.threads) as options,
        scipy.fft.set_workers(options.threads),
    ):
        if cv2:
            cv2.setNumThreads(options.threads)
        opencv = f"OpenCV {cv2.__version__}" if cv2 else "no OpenCV"
        print(f"threads: {options.threads}, SciPy {scipy.__version__}, {opencv}")
        if arguments.memory:
            return show_memory()
        panels = {key: compare(key[0], cases, arguments.rounds) for key, cases in groups.items()}
    if arguments.chart:
        arguments.chart.write_text(chart.side_by_side(panels), "utf-8")
    return None


if __name__ == "__main__":
    main()
