"""Single-channel float32 filtering: `faltung.signal` beside SciPy and, if installed, OpenCV.

Every engine gives the "same" convolution among zeros, with the same number of threads. Each call
starts from the raw kernel and allocates its result.
"""

import argparse
import sys
from functools import partial

import numpy as np
import scipy.fft
import scipy.signal

import faltung
from faltung.bench.timing import time_interleaved
from faltung.cli.console import milliseconds, new_table, show

try:
    import cv2
except ImportError:
    cv2 = None

CASES = [
    ((160_000,), (255,)),
    ((160_000,), (1023,)),
    ((2048, 2048), (15, 15)),
    ((2048, 2048), (63, 63)),
]
TOLERANCE = 1e-5  # Relative L2 distance from faltung's result.


def engines(x, w):
    """The ways in which each engine can do the job. Its fastest counts."""
    ways = {
        "faltung": [partial(faltung.signal.convolve, x, w, "same")],
        "oaconvolve": [partial(scipy.signal.oaconvolve, x, w, "same")],
        "fftconvolve": [partial(scipy.signal.fftconvolve, x, w, "same")],
    }
    if cv2:
        # filter2D correlates images, so a signal is one row or one column.
        flipped = np.flip(w).copy()
        images = [(x, flipped)]
        if x.ndim == 1:
            images = [(x[None], flipped[None]), (x[:, None], flipped[:, None])]
        ways["filter2D"] = [
            partial(cv2.filter2D, image, -1, kernel, borderType=cv2.BORDER_CONSTANT)
            for image, kernel in images
        ]
    return ways


def check(ways):
    ours = ways["faltung"][0]().ravel().astype(np.float64)
    for name, calls in ways.items():
        for call in calls:
            # Not np.linalg.norm: BLAS would leave its threads spinning.
            distance = np.sqrt(np.sum((call().ravel() - ours) ** 2) / np.sum(ours**2))
            if not distance <= TOLERANCE:
                sys.exit(f"{name} and faltung differ by {distance:.1e}")


def compare(rounds):
    generator, rows = np.random.default_rng(0), []
    for shapes in CASES:
        ways = engines(*(generator.standard_normal(shape, np.float32) for shape in shapes))
        check(ways)
        seconds = time_interleaved(ways, rounds)
        best = min(time for name, time in seconds.items() if name != "faltung")
        sizes = [" x ".join(map(str, shape)) for shape in shapes]
        rows.append(
            [*sizes, *map(milliseconds, seconds.values()), f"{best / seconds['faltung']:.2f}x"]
        )
    table = new_table("data", "kernel", *(f">{name}\nms" for name in ways), ">speed-up\nover best")
    for row in rows:
        table.add_row(*row)
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, help="for every engine; default: the usable cores")
    parser.add_argument("--rounds", type=int, default=4, help="turns for each engine")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or (arguments.threads is not None and arguments.threads < 1):
        parser.error("--threads and --rounds must be at least 1")
    with (
        faltung.options(threads=arguments.threads) as options,
        scipy.fft.set_workers(options.threads),
    ):
        if cv2:
            cv2.setNumThreads(options.threads)
        opencv = f"OpenCV {cv2.__version__}" if cv2 else "no OpenCV"
        print(f"float32, threads: {options.threads}, SciPy {scipy.__version__}, {opencv}")
        show(compare(arguments.rounds))


if __name__ == "__main__":
    main()
