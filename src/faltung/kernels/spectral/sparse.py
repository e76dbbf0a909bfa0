"""A window that is nearly all zeros, such as point sources: each adds a copy of the kernel.

The transforms would need many repairs there, since most outputs are zero or tiny.
"""

from __future__ import annotations

from math import inf, prod

from faltung.jit.integers import ceil_div, lowest_bit, maximum, minimum, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.vectors import Mask, Vector
from faltung.kernels.copies import fill_with_zeros
from faltung.kernels.spectral.fourstep import WIDE, Portion
from faltung.kernels.spectral.job import RUN, SpectralJob
from faltung.kernels.spectral.sieves import Note, write_note
from faltung.problem.nest import dot

_MOST_SOURCES = 2048  # one running sum of more would lose accuracy
_POINTS_A_SOURCE = 64  # at least, in each piece
_ENTRY = 4  # words: an offset in the plane, and the coordinates
_TEST_CYCLES, _ROW_CYCLES, _TAP_CYCLES = 3.0, 15.0, 0.4


def _list(job: SpectralJob, piece: int) -> tuple[Pointer, int]:
    """A piece's count and then its entries, where a repair keeps a spectrum, and the most."""
    share = job.jobs.spectra.length // job.jobs.pieces
    return job.place(job.jobs.layout.spectrum, WORDS) + piece * share, share // _POINTS_A_SOURCE


def find_sources(job: SpectralJob, piece: Portion) -> None:
    """List a piece's inputs that are not zero. It notes their number, or Inf for too many."""
    builder, window, x = job.builder, job.jobs.spectra.window, job.place(job.jobs.layout.inputs)
    (found, most), count = _list(job, piece.index), builder.variable(0)
    first, end = piece.bounds(ceil_div(prod(window), x.lanes))
    vector = builder.variable(first)
    with builder.loop() as leave_if:
        leave_if((vector.value == end) | (count.value > most))
        bits = builder.variable((~(x + vector.value * x.lanes).load().equals(0)).bits())
        with builder.loop() as done_if:
            done_if(bits.value == 0)
            found[_ENTRY * (count.value + 1)] = vector.value * x.lanes + lowest_bit(bits.value)
            bits.value &= bits.value - 1
            count.value += 1
        vector.value += 1
    found[0], number = count.value, builder.zero(WIDE).like(count.value)
    with builder.when(count.value <= most):
        for i in builder.range(_ENTRY * (count.value + 1), _ENTRY, _ENTRY):
            found[i + 1], found[i + 2], found[i + 3] = unravel(found[i], window)
    write_note(
        job.notes(piece.index), Note.PRODUCTS, number.where(number > most, inf) / number.lanes
    )


def spreading_cycles(job: SpectralJob, sources: Vector) -> Vector:
    """For each point of the transform, or Inf where this is no way."""
    (*rows, columns), spectra, kernel = job.jobs.tile, job.jobs.spectra, job.nest.kernel
    reached = sources.like(prod(kernel[:3])) * prod(job.jobs.tile) / prod(spectra.window)
    each = reached * (sources.like(kernel[3]) * _TAP_CYCLES + _ROW_CYCLES)
    each += sources.like(prod(rows) * ceil_div(columns, RUN)) * _TEST_CYCLES
    finite = (job.kernel.notes + Note.ENERGY).broadcast() < inf  # so that zeros add nothing
    return (sources * each / spectra.length).where((sources > _MOST_SOURCES) | ~finite, inf)


def spread(job: SpectralJob, piece: Portion) -> None:
    builder, kernel, x = job.builder, job.nest.kernel[1:], job.place(job.jobs.layout.inputs)
    w, lanes, corner = job.kernel.plane, x.lanes, job.corner
    sums = builder.stack(RUN, x.dtype)
    for run in job.runs(piece):
        fill_with_zeros(builder, sums, run.length)
        place = [at - first for at, first in zip(run.pixel[1:], corner[1:], strict=True)]
        for owner in builder.range(job.jobs.pieces):
            found, _ = _list(job, owner)
            for entry in builder.range(_ENTRY * (found[0] + 1), _ENTRY, _ENTRY):
                *row, tap = (found[entry + 1 + axis] - at for axis, at in enumerate(place))
                inside = (row[0] >= 0) & (row[0] < kernel[0]) & (row[1] >= 0) & (row[1] < kernel[1])
                with builder.when(inside):
                    first, end = maximum(tap - kernel[2] + 1, 0), minimum(tap + 1, run.length)
                    source = (x + found[entry]).broadcast()
                    line = w + (dot(row, job.jobs.spectra.pitches[:2]) + tap - (lanes - 1))
                    for i in builder.range(end, first & -lanes, lanes):
                        weights, total = (line + -i).load(), (sums + i).load()
                        reversed_weights = weights.shuffle(weights, range(lanes)[::-1])
                        real = Mask.first(builder.code, end - i, lanes)
                        real &= ~Mask.first(builder.code, first - i, lanes)
                        (sums + i).store(total.where(real, source.fma(reversed_weights, total)))
        results = job.place(job.jobs.layout.results) + run.offset
        for i, count in builder.vectors(run.length, lanes):
            (results + i).store((sums + i).load(), count)
