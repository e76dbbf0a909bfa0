"""A sweep of sizes and dtypes beside SciPy's `fftconvolve`, to find where the time jumps.

Every case should reach 0.8x. Both engines start from the raw operands and allocate their result.
"""

import argparse
import sys
from functools import partial
from itertools import product

import numpy as np
import scipy.fft
import scipy.signal

import faltung
from faltung.bench.timing import time_interleaved
from faltung.cli.console import milliseconds, new_table, show

TARGET = 0.8
SIZES = [  # the axes, and the side of each operand
    *[(1, 10_000, taps) for taps in (30, 1_000, 10_000)],
    *[(1, 300_000, taps) for taps in (100, 3_000, 33_000, 300_000)],
    *[(1, 1_000_000, taps) for taps in (22_050, 48_000, 140_000, 1_000_000)],
    (1, 5_000_000, 1_100_000),
    *[(2, 260, side) for side in (12, 65, 260)],
    *[(2, 1030, side) for side in (130, 520, 1030)],
    *[(2, 2048, side) for side in (260, 2048)],
    *[(3, 66, side) for side in (7, 33, 66)],
    *[(3, 160, side) for side in (31, 81)],
]


def operand(shape, dtype, random):
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    real, imaginary = random.standard_normal((2, *shape), np.float32)
    return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", type=np.dtype, default=["float32", "float64"])
    parser.add_argument("--modes", nargs="+", default=["full", "same"])
    parser.add_argument("--threads", type=int, default=2, help="for both engines")
    parser.add_argument("--rounds", type=int, default=2, help="turns for each engine")
    arguments = parser.parse_args()
    faltung.configure(threads=arguments.threads)
    columns = list(product(map(np.dtype, arguments.dtypes), arguments.modes))
    table = new_table(
        "data", "kernel", *(f">{dtype} {mode}\nms, speed-up" for dtype, mode in columns)
    )
    random, worst = np.random.default_rng(0), np.inf
    for rank, *sides in SIZES:
        cells = [" x ".join([str(side)] * rank) for side in sides]
        for dtype, mode in columns:
            x, w = (operand((side,) * rank, dtype, random) for side in sides)
            ways = {
                "faltung": [partial(faltung.signal.fftconvolve, x, w, mode)],
                "scipy": [partial(scipy.signal.fftconvolve, x, w, mode)],
            }
            with scipy.fft.set_workers(arguments.threads):
                ours, theirs = time_interleaved(ways, arguments.rounds).values()
            cells.append(f"{milliseconds(ours)} {theirs / ours:5.2f}x")
            worst = min(worst, theirs / ours)
        table.add_row(*cells)
    show(table)
    print(f"The worst is {worst:.2f}x, and the target {TARGET}x.")
    sys.exit(int(worst < TARGET))


if __name__ == "__main__":
    main()
