"""The phases of a job that meet the images: gathering, testing, storing and direct summation.

An output is open while its result is NaN, or Inf if an outlier reaches it.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf, nan, prod
from operator import sub

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, maximum, minimum, select, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Mask, Vector
from faltung.kernels.copies import fill_with_zeros
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand
from faltung.kernels.spectral.fourstep import Portion
from faltung.kernels.spectral.job import Number, OutputRun, SpectralJob, Word
from faltung.kernels.spectral.sieves import Note, write_note
from faltung.kernels.wholeness import are_whole, nearest_whole
from faltung.kernels.window import ONE_CHANNEL, InputRules, Span, gather_window
from faltung.problem.nest import Box, Nest, Shape, dot

GATHERED_AT_ONCE = 4096
BLOCK = 4  # vectors of outputs that are summed directly at once
_WITNESSES_AT_ONCE, _FEWEST_WITNESSES = 16, 48
_PATIENCE = 12  # terms that witnesses may take for each output, or 1 where they fail
_LONGEST_SUM = 256


def gather(job: SpectralJob, piece: Portion) -> None:
    """One channel's window, and the zeros after it. It notes fractions if they matter."""
    builder, nest, jobs, (group, *_) = job.builder, job.nest, job.jobs, job.position
    view = nest.x.moved(group, job.words[Word.CHANNEL])
    x, window = Operand.bind(builder, job.worker, view, nest.dtype), jobs.spectra.window
    columns = minimum(window[2], GATHERED_AT_ONCE)
    block, pitches = (1, GATHERED_AT_ONCE // columns, columns), jobs.spectra.pitches
    grid, whole = tuple(map(ceil_div, window, block)), builder.variable(job.words[Word.WHOLE])
    (sample, *corner), plane = job.corner, job.place(jobs.layout.inputs)
    for unit in piece.of(builder, prod(grid)):
        start = [index * size for index, size in zip(unravel(unit, grid), block, strict=True)]
        counts = [minimum(*ends) for ends in zip(block, map(sub, window, start), strict=True)]
        spans = [
            Span(at + first - axis.before, count, Const(1), axis.size)
            for axis, at, first, count in zip(nest.axes[1:], corner, start, counts, strict=True)
        ]
        spans.insert(0, Span(sample, 1, Const(1), nest.axes[0].size))
        # A gather overruns, into what may be another thread's.
        place, buffer = plane + dot(start, pitches), job.buffer.cast(nest.dtype)
        target = builder.pointer(select(piece.count > 1, buffer.address, place.address), nest.dtype)
        strides = (0, 0, pitches[1], 1)
        gather_window(builder, x, tuple(spans), ONE_CHANNEL, InputRules.of(nest), target, strides)
        for i, count in builder.vectors(select(piece.count > 1, prod(counts), 0), place.lanes):
            (place + i).store((buffer + i).load(), count)
        with builder.when(whole.value != 0):
            whole.value = are_whole(builder, target, prod(counts), 1, 0)
    used = prod(window)
    first, end = (used + n for n in piece.bounds(jobs.filled - used))
    for i, count in builder.vectors(end - first, plane.lanes):
        (plane + (first + i)).store(builder.zero(nest.dtype), count)
    write_note(
        job.notes(piece.index), Note.FRACTIONS, 1 - builder.zero(nest.dtype).like(whole.value)
    )


def test(job: SpectralJob, piece: Portion) -> None:
    """Open the outputs whose sum of magnitudes is not seen to reach what is needed.

    The result itself is a witness of that sum, and so are the terms around the largest tap.
    """
    builder, layout, zero = job.builder, job.jobs.layout, job.builder.zero(job.nest.dtype)
    kernel, reach, lanes = job.kernel, job.jobs.spectra.reach(job.nest), zero.lanes
    peak, needed = kernel.peak_offset[0], zero.like(job[Number.NEEDED].first())
    second = minimum(peak + 1, reach - 1)
    taps = [abs((kernel.plane + offset).broadcast()) for offset in (peak, second)]
    taps[1], failures = taps[1] * (second - peak), builder.variable(0)
    witnesses = _Witnesses(job, piece)
    for run in job.runs(piece):
        x, y, kept = (
            job.place(place) + run.offset for place in (layout.inputs, layout.results, layout.kept)
        )
        for rounds in builder.branch(job.words[Word.ROUNDS] != 0):
            for i, count in builder.vectors(run.length, lanes):
                result = (y + i).load()
                if rounds:
                    (y + i).store(nearest_whole(result) + 0.0, count)
                    continue
                terms = (abs((x + peak + i).load()), abs((x + second + i).load()))
                size = terms[0].fma(taps[0], terms[1] * taps[1]).at_least(abs(result))
                doubtful = ~(size > needed) & Mask.first(builder.code, count, lanes)
                with builder.when(doubtful.any()):
                    pixel = (*run.pixel[:3], run.pixel[3] + i)
                    failed = witnesses.fail(x + i, pixel, needed, doubtful)
                    with builder.when(failed.any()):
                        failures.value += 1
                        (kept + i).store(result, count)
                        (y + i).store(result.where(failed, nan), count)
    write_note(job.notes(piece.index), Note.PRODUCTS, zero.like(failures.value))


class _Witnesses:
    """The terms that meet the image, from the largest tap on."""

    def __init__(self, job: SpectralJob, piece: Portion) -> None:
        self._job, spectra, kernel = job, job.jobs.spectra, job.kernel
        self._w, self._peak = kernel.plane, unravel(kernel.peak_offset[0], spectra.window)
        self._most = _FEWEST_WITNESSES + spectra.reach(job.nest) // 256
        self._patience = job.builder.variable(_PATIENCE * spectra.length // piece.count)

    def fail(self, x: Pointer, pixel: Shape, needed: Vector, doubtful: Mask) -> Mask:
        """Which of a vector of outputs they do not bring to what is needed."""
        builder, pitches = self._job.builder, self._job.jobs.spectra.pitches
        real = _real_taps(self._job.nest, pixel, (1, 1, x.lanes))
        axes = zip(self._peak, real.start, real.extents, strict=True)
        tap = [builder.variable(maximum(minimum(at - first, n - 1), 0)) for at, first, n in axes]
        most = minimum(prod(real.extents), minimum(self._patience.value, self._most))
        size, heard = builder.variable(builder.zero(x.dtype)), builder.variable(0)
        with builder.loop() as leave_if:
            leave_if((heard.value >= most) | ((doubtful & ~(size.value > needed)).bits() == 0))
            count = minimum(real.extents[2] - tap[2].value, most - heard.value)
            count = minimum(count, _WITNESSES_AT_ONCE)
            first = dot(real.start, pitches) + dot([index.value for index in tap], pitches)
            for offset in builder.range(first + count, first):
                size.value += abs((x + offset).load() * (self._w + offset).broadcast())
            heard.value += count
            for index, extent in reversed(list(zip(tap, real.extents, strict=True))):
                ended = index.value + count == extent
                index.value, count = select(ended, 0, index.value + count), select(ended, 1, 0)
        failed = doubtful & ~(size.value > needed)
        self._patience.value -= heard.value * select(failed.any(), _PATIENCE, 1)
        return failed


def store(job: SpectralJob, piece: Portion) -> None:
    builder, (group, *_, k) = job.builder, job.position
    channel = job.nest.crop(group, k, 1, Box((0, 0, 0, 0), job.nest.pixels))
    output = Output.bind(builder, job.worker, channel)
    for run in job.runs(piece):
        y, row = job.place(job.jobs.layout.results) + run.offset, output.moved(run.pixel)
        for i, count in builder.vectors(run.length, y.lanes):
            row.store_row((y + i).load(), 0, (0, 0, 0, i), count)


def count(job: SpectralJob, piece: Portion) -> None:
    """Note the products that the open outputs would take."""
    builder, zero = job.builder, job.builder.zero(job.nest.dtype)
    products, reached = builder.variable(0), builder.variable(0)
    for block, taps, untouched in _open_blocks(job, piece):
        work = prod(taps.extents) * BLOCK * zero.lanes + block.length
        products.value += work
        reached.value += select(untouched, 0, work)
    for which, total in ((Note.PRODUCTS, products), (Note.REACHED, reached)):
        write_note(job.notes(piece.index), which, zero.like(total.value) / zero.lanes)


def sum_directly(job: SpectralJob, piece: Portion) -> None:
    """Add one channel to the open outputs' sums. They wait in the matrix until the last."""
    builder, layout, pitches = job.builder, job.jobs.layout, job.jobs.spectra.pitches
    channel, w = job.words[Word.CHANNEL], job.kernel.plane
    totals = builder.stack(BLOCK * w.lanes, w.dtype)
    for block, taps, _ in _open_blocks(job, piece):
        x, y, sums = (
            job.place(place) + block.offset
            for place in (layout.inputs, layout.results, layout.matrix)
        )
        first = dot(taps.start, pitches)
        _sum_block(builder, x + first, w + first, taps.extents, pitches, totals)
        for i, count in builder.vectors(block.length, w.lanes):
            total = (totals + i).load()
            total = total.where(total.like(channel) > 0, total + (sums + i).load())
            (sums + i).store(total, count)
            with builder.when(channel == job.nest.inputs - 1):
                result = (y + i).load()
                (y + i).store(total.where(abs(result) < inf, result), count)


def _open_blocks(job: SpectralJob, piece: Portion) -> Iterator[tuple[OutputRun, Box, object]]:
    """Loop over those with an open output: the block, the taps that meet the image, and whether
    one of its open outputs is out of every outlier's reach."""
    builder, nest, lanes = job.builder, job.nest, job.builder.target.lanes(job.nest.dtype)
    for run in job.runs(piece):
        y = job.place(job.jobs.layout.results) + run.offset
        for first in builder.range(run.length, step=BLOCK * lanes):
            length = minimum(BLOCK * lanes, run.length - first)
            is_open, untouched = builder.variable(0), builder.variable(0)
            for i in builder.range(length, step=lanes):
                real = Mask.first(builder.code, minimum(length - i, lanes), lanes)
                result = (y + (first + i)).load()
                is_open.value |= (real & ~(abs(result) < inf)).bits()
                untouched.value |= (real & result.is_nan()).bits()
            with builder.when(is_open.value != 0):
                pixel = (*run.pixel[:3], run.pixel[3] + first)
                block = OutputRun(run.offset + first, pixel, length)
                yield block, _real_taps(nest, pixel, (1, 1, length)), untouched.value != 0


def _real_taps(nest: Nest, pixel: Shape, outputs: Shape) -> Box:
    if nest.padding_mode != "zeros":
        return Box((0, 0, 0), nest.kernel[1:])
    starts, counts = [], []
    for axis, first, count in zip(nest.axes[1:], pixel[1:], outputs, strict=True):
        starts.append(maximum(axis.before - (first + count - 1), 0))
        counts.append(maximum(minimum(axis.before + axis.size - first, axis.taps) - starts[-1], 0))
    return Box(tuple(starts), tuple(counts))


@routine
def _sum_block(
    builder: Builder, x: Pointer, w: Pointer, taps: Shape, pitches: Shape, totals: Pointer
) -> None:
    """What an addition to a total loses goes into the next one, so a long sum stays accurate."""
    zero, lanes = builder.zero(x.dtype), x.lanes
    fill_with_zeros(builder, totals, BLOCK * lanes)
    sums = [builder.variable(zero) for _ in range(BLOCK)]
    for row in builder.grid(taps[:2]):
        start = dot(row, pitches[:2])
        for first in builder.range(start + taps[2], start, _LONGEST_SUM):
            for tap in builder.range(minimum(first + _LONGEST_SUM, start + taps[2]), first):
                weight = (w + tap).broadcast()
                for j, each in enumerate(sums):
                    each.value = (x + (tap + j * lanes)).load().fma(weight, each.value)
            for j, each in enumerate(sums):
                earlier = (totals + j * lanes).load()
                (totals + j * lanes).store(total := earlier + each.value)
                each.value = zero.where(abs(total) < inf, each.value - (total - earlier))
