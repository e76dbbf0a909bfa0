"""The steps: packing the kernels' spectra, and running jobs on each thread or on all together."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from math import prod
from typing import Any

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import minimum, select, unravel
from faltung.jit.pointers import BYTES, WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.operands import Operand
from faltung.kernels.spectral import phases, sparse
from faltung.kernels.spectral.conductor import conduct
from faltung.kernels.spectral.fourstep import (
    WIDE,
    Fourier,
    Portion,
    SpectralTerm,
    fill_tables,
    multiply_rows,
    rows_to_spectrum,
)
from faltung.kernels.spectral.job import (
    JobPhase,
    KernelSpectrum,
    Number,
    Spectra,
    SpectralJob,
    SpectralJobs,
    Word,
)
from faltung.kernels.spectral.ladder import W, X
from faltung.kernels.spectral.sieves import (
    Note,
    Sieve,
    read_columns,
    sift_columns,
    write_columns,
    write_note,
)
from faltung.kernels.spectral.verdicts import judge
from faltung.kernels.wholeness import are_whole
from faltung.problem.nest import Nest, Slot, dot
from faltung.runtime.records import LINE_WORDS


class SpectralPacking(IntEnum):
    """The steps that pack, in order. Each has the same tasks: pieces of each kernel."""

    CLEAR = 0
    FLATTEN = 1
    COLUMNS = 2
    ROWS = 3


def packing_kernel(
    builder: Builder, worker: Worker, nest: Nest, spectra: Spectra, step: int, pieces: int
) -> None:
    packing = spectra.bind(builder, worker, nest)
    fourier, zero = spectra.fourier(packing), builder.zero(nest.dtype)
    for task in worker.tasks(builder):
        index, piece = task // pieces, Portion(task % pieces, pieces)
        kernel = spectra.kernel(packing, index)
        with builder.when(step == SpectralPacking.CLEAR):
            kernel.line.cast(WORDS)[0] = 0
            with builder.when(index == 0):
                fill_tables(builder, fourier, piece)
            for vector in piece.of(builder, spectra.length // zero.lanes):
                (kernel.plane + vector * zero.lanes).store(-zero)
        with builder.when(step == SpectralPacking.FLATTEN):
            _flatten(builder, worker, nest, spectra, index, kernel.plane, piece)
        with builder.when(step == SpectralPacking.COLUMNS):
            notes = builder.stack(len(Note), WIDE)
            read_columns(builder, fourier, kernel.plane, kernel.spectrum, notes, piece)
            with builder.when(piece.index == 0):
                _summarise(builder, kernel, spectra.reach(nest))
        with builder.when(step == SpectralPacking.ROWS):
            buffer = worker.scratch(builder).cast(nest.dtype)
            rows_to_spectrum(builder, fourier, kernel.spectrum, buffer, kernel.line, piece)


def _flatten(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    spectra: Spectra,
    index: int,
    plane: Pointer,
    piece: Portion,
) -> None:
    """Adding 0.0 leaves -0.0 to the gaps."""
    group, k, c = unravel(index, (nest.groups, nest.outputs, nest.inputs))
    w = Operand.bind(builder, worker, nest.w.moved(group, k, (c, 0, 0, 0)), nest.dtype)
    length, (first, end) = nest.kernel[3], piece.bounds(prod(nest.kernel))
    for row in builder.range((end + length - 1) // length, first // length):
        start, stop = (
            select(n > row * length, minimum(n - row * length, length), 0) for n in (first, end)
        )
        tap = (*unravel(row, nest.kernel[1:3]), start)
        source, target = w.at(pixel=(0, *tap)), plane + dot(tap, spectra.pitches)
        for i, count in builder.vectors(stop - start, plane.lanes):
            (target + i).store((source + i * w.axes[3]).load(count, w.axes[3]) + 0.0, count)


def _summarise(builder: Builder, kernel: KernelSpectrum, reach: int) -> None:
    zero = builder.zero(kernel.plane.dtype)
    energy, peak, best = builder.variable(zero), builder.variable(zero), builder.variable(0)
    for offset in builder.range(reach, step=zero.lanes):
        size = abs((kernel.plane + offset).load())
        energy.value = size.fma(size, energy.value)
        with builder.when((size > peak.value).any()):
            peak.value, best.value = (
                size.where(size.is_nan(), 0).across_lanes(Vector.at_least),
                offset,
            )
    kernel.peak_offset[0] = 0
    for offset in builder.range(minimum(best.value + zero.lanes, reach), best.value):
        with builder.when(abs((kernel.plane + offset).broadcast()).equals(peak.value).any()):
            kernel.peak_offset[0] = offset
    write_note(kernel.notes, Note.PEAK, peak.value)
    write_note(kernel.notes, Note.ENERGY, energy.value)
    whole = are_whole(builder, kernel.plane, reach, 1, 0)
    write_note(kernel.notes, Note.FRACTIONS, 1 - zero.like(whole))


def own_jobs_kernel(builder: Builder, worker: Worker, nest: Nest, jobs: SpectralJobs) -> None:
    """A task is a whole job, in the thread's scratch."""
    job = SpectralJob(builder, worker, nest, jobs, worker.scratch(builder))
    for task in worker.tasks(builder):
        job.words[Word.JOB], job.words[Word.MARK] = task, 0
        with builder.loop() as leave_if:
            leave_if(conduct(builder, worker, nest, jobs, job.memory) != 0)
            _perform(builder, worker, nest, jobs, job.memory, 0)


class _Counter(IntEnum):
    """Pieces are numbered through all phases of all jobs. Those before END may be taken."""

    TAKEN = 0
    DONE = LINE_WORDS
    END = 2 * LINE_WORDS
    FINISHED = 2 * LINE_WORDS + 1


COUNTER_BYTES = 8 * 3 * LINE_WORDS


def _shared(
    builder: Builder, worker: Worker, nest: Nest, jobs: SpectralJobs, start: int
) -> tuple[SpectralJob, Pointer]:
    counters = worker.operand(builder, Slot.WORKSPACE, BYTES) + start
    return SpectralJob(builder, worker, nest, jobs, counters + COUNTER_BYTES), counters.cast(WORDS)


def opening_kernel(
    builder: Builder, worker: Worker, nest: Nest, jobs: SpectralJobs, start: int
) -> None:
    job, counters = _shared(builder, worker, nest, jobs, start)
    for _ in worker.tasks(builder):
        for counter in _Counter:
            counters[counter] = 0
        job.words[Word.JOB] = job.words[Word.MARK] = 0
        _advance(job, counters)


def shared_jobs_kernel(
    builder: Builder, worker: Worker, nest: Nest, jobs: SpectralJobs, start: int
) -> None:
    """One job after another, `start` bytes into the workspace. Who ends a phase opens the next."""
    job, counters = _shared(builder, worker, nest, jobs, start)
    taken, done, end, finished = (counters + counter for counter in _Counter)
    for _ in worker.turns(builder, lambda: finished.atomic_load() != 0):
        number, limit = taken.atomic_load(), end.atomic_load()
        builder.relax()
        with builder.when(number < limit), builder.when(taken.atomic_replace(number, number + 1)):
            piece = number - (limit - job.words[Word.PIECES])
            _perform(builder, worker, nest, jobs, job.memory, piece)
            with builder.when(done.atomic_add(1) == limit):
                _advance(job, counters)


def _advance(job: SpectralJob, counters: Pointer) -> None:
    builder, words, count = job.builder, job.words, prod(job.jobs.grid(job.nest))
    with builder.loop() as leave_if:
        leave_if(conduct(builder, job.worker, job.nest, job.jobs, job.memory) == 0)
        words[Word.JOB] += 1
        leave_if(words[Word.JOB] == count)
    for finished in builder.branch(words[Word.JOB] == count):
        if finished:
            (counters + _Counter.FINISHED).atomic_store(1)
        else:
            (counters + _Counter.END).atomic_add(words[Word.PIECES])


@routine
def _perform(
    builder: Builder, worker: Worker, nest: Nest, jobs: SpectralJobs, memory: Pointer, index: int
) -> None:
    """One piece of the phase that the job's state names."""
    job, layout, spectra = (
        SpectralJob(builder, worker, nest, jobs, memory),
        jobs.layout,
        jobs.spectra,
    )
    phase, piece, notes = (
        job.words[Word.PHASE],
        Portion(index, job.words[Word.PIECES]),
        job.notes(index),
    )
    own = spectra.fourier(spectra.bind(builder, worker, nest))
    wide = spectra.fourier(job.place(layout.tables, WIDE))
    matrix, wide_matrix = job.place(layout.matrix), job.place(layout.matrix, WIDE)
    spectrum = job.place(layout.spectrum, WIDE)

    def multiply(fourier: Fourier, spectrum: Pointer) -> None:
        dtype = spectrum.dtype
        sums, line = job.place(layout.sums, dtype), job.number(Number.LINES + X)
        term = SpectralTerm(spectrum, sums, line, job.words[Word.CHANNEL], nest.inputs)
        multiply_rows(builder, fourier, matrix.cast(dtype), term, job.buffer.cast(dtype), piece)

    def sift(operand: int, plane: Pointer, target: Pointer) -> None:
        limit: Any = job[Number.LIMITS + operand].first()
        sieve = Sieve(job.words[Word.ASPECTS + operand], limit, operand)
        sift_columns(builder, wide, job.widened(plane), sieve, target, notes, piece)

    inputs, results = job.place(layout.inputs), job.place(layout.results)
    actions: dict[JobPhase, Callable[[], None]] = {
        JobPhase.GATHER: lambda: phases.gather(job, piece),
        JobPhase.COLUMNS: lambda: read_columns(builder, own, inputs, matrix, notes, piece),
        JobPhase.ROWS: lambda: multiply(own, job.kernel.spectrum),
        JobPhase.BACK: lambda: write_columns(builder, own, matrix, results, notes, piece),
        JobPhase.TEST: lambda: phases.test(job, piece),
        JobPhase.STORE: lambda: phases.store(job, piece),
        JobPhase.COUNT: lambda: phases.count(job, piece),
        JobPhase.TABLES: lambda: fill_tables(builder, wide, piece),
        JobPhase.KERNEL_COLUMNS: lambda: sift(W, job.kernel.plane, spectrum),
        JobPhase.KERNEL_ROWS: lambda: rows_to_spectrum(
            builder, wide, spectrum, job.buffer.cast(WIDE), job.number(Number.LINES + W), piece
        ),
        JobPhase.WIDE_COLUMNS: lambda: sift(X, inputs, wide_matrix),
        JobPhase.WIDE_ROWS: lambda: multiply(wide, spectrum),
        JobPhase.WIDE_BACK: lambda: write_columns(
            builder, wide, wide_matrix, spectrum, notes, piece
        ),
        JobPhase.JUDGE: lambda: judge(job, piece),
        JobPhase.DIRECT: lambda: phases.sum_directly(job, piece),
        JobPhase.SOURCES: lambda: sparse.find_sources(job, piece),
        JobPhase.SPREAD: lambda: sparse.spread(job, piece),
    }
    for name, action in actions.items():
        with builder.when(phase == name):
            action()
