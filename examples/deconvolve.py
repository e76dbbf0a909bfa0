"""Sharpen a microscope's volume by Richardson-Lucy deconvolution, and find the beads in it.

    python examples/deconvolve.py            # with faltung
    python examples/deconvolve.py --scipy    # the same lines with SciPy

The volume is simulated, so that the truth is known: pairs of fluorescent beads, too close for the
lens to separate, as a 16-bit camera would count their photons.
"""

import argparse
from importlib import import_module
from time import perf_counter

import numpy as np

BACKGROUND = 20  # photons in each voxel
PHOTONS = 100_000  # from each bead
PITCH, GAP = 16, 4  # voxels between pairs, and within one


def point_spread(radius):
    """A confocal spot. It widens away from the focus, so it is no product of three lines."""
    z, y, x = np.ogrid[(slice(-radius, radius + 1),) * 3]
    variance = 3.5 * (1 + (z / 4) ** 2)
    psf = np.exp(-(x**2 + y**2) / (2 * variance)) / variance**2
    return psf / psf.sum()


def specimen(shape, rng):
    """The beads' positions, a row for each."""
    grid = np.mgrid[tuple(slice(PITCH, size - PITCH + 1, PITCH) for size in shape)]
    sites = grid.reshape(3, -1).T
    sites = rng.permutation(sites)[: max(len(sites) // 3, 1)]
    return np.concatenate(
        [sites, sites + GAP * np.eye(3, dtype=int)[rng.choice([1, 2], len(sites))]]
    )


def photograph(beads, shape, psf, rng, signal):
    light = np.zeros(shape)
    light[*beads.T] = PHOTONS
    return rng.poisson(signal.fftconvolve(light, psf, "same") + BACKGROUND).astype(np.uint16)


def richardson_lucy(counts, psf, steps, signal):
    estimate = np.full(counts.shape, counts.mean(), psf.dtype)
    seen = signal.correlate(np.ones_like(estimate), psf, "same")  # Less of the light, near an edge.
    for _ in range(steps):
        expected = signal.convolve(estimate, psf, "same") + BACKGROUND
        estimate *= signal.correlate(counts / expected, psf, "same") / seen
    return estimate


def spots(volume, ndimage):
    """The positions of the strong local maxima, once the noise is smoothed."""
    response = ndimage.gaussian_filter(volume, 1.0, output=np.float32)
    is_peak = response > response.max() / 4
    for axis in range(3):
        for shift in -1, 1:
            is_peak &= response > np.roll(response, shift, axis)
    return np.argwhere(is_peak)


def count_found(beads, found):
    """The beads that have a spot within one voxel."""
    return int((np.abs(beads[:, None] - found).max(axis=2) <= 1).any(axis=1).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=3, default=(64, 128, 128))
    parser.add_argument("--radius", type=int, default=15, help="of the point-spread function")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--scipy", action="store_true", help="use SciPy in the place of faltung")
    args = parser.parse_args()
    library = "scipy" if args.scipy else "faltung"
    signal, ndimage = (import_module(f"{library}.{name}") for name in ("signal", "ndimage"))

    rng, psf = np.random.default_rng(0), point_spread(args.radius)
    beads = specimen(args.shape, rng)
    counts = photograph(beads, args.shape, psf, rng, signal)
    began = perf_counter()
    sharp = richardson_lucy(counts, psf.astype(args.dtype), args.steps, signal)
    print(f"{args.steps} steps with {library} took {perf_counter() - began:.1f} s")
    for name, volume in ("as recorded", counts), ("deconvolved", sharp):
        found = spots(volume, ndimage)
        print(f"{name}: {len(found)} spots, on {count_found(beads, found)} of {len(beads)} beads")


if __name__ == "__main__":
    main()
