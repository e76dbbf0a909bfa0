"""The order of a job's phases, and the estimate of a transform's noise that decides it.

The noise follows the largest values in a job's window. An output is settled if its own sum of
magnitudes stands far enough above that, as on most data all do. The ladder repairs the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf, nan, prod
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import ceil_div, select
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.spectral.fourstep import WIDE
from faltung.kernels.spectral.job import (
    NOTE_PITCH,
    RUN,
    JobPhase,
    Number,
    SpectralJob,
    SpectralJobs,
    Word,
    flag,
)
from faltung.kernels.spectral.ladder import DIRECT, W, X, next_rung
from faltung.kernels.spectral.sieves import Aspect, Note
from faltung.kernels.spectral.sparse import spreading_cycles
from faltung.kernels.spectral.verdicts import JobVerdict
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest

# No error is taken to exceed so many units of roundoff of a typical value, or of a peak.
_TYPICAL_NOISE, _PEAK_NOISE = 32.0, 6.0
_ROUNDABLE = 0.4
_TRANSFORM_CYCLES, _REPAIR_CYCLES = 6.0, 50.0  # for each point


@routine
def conduct(
    builder: Builder, worker: Worker, nest: Nest, jobs: SpectralJobs, memory: Pointer
) -> int:
    """Name a job's next phase in its state and return 0, or return 1 if it has ended."""
    job = SpectralJob(builder, worker, nest, jobs, memory)
    with builder.resumable(job.words + Word.MARK) as suspend:
        _Conductor(job, suspend).convolve()
    job.words[Word.MARK] = 0
    return 1


@routine
def _next_rung(
    builder: Builder, worker: Worker, nest: Nest, jobs: SpectralJobs, memory: Pointer
) -> int:
    return next_rung(SpectralJob(builder, worker, nest, jobs, memory))


@dataclass(frozen=True)
class _Conductor:
    """Nothing but the job's state lasts across `_run`."""

    job: SpectralJob
    suspend: Callable[[], None]

    def convolve(self) -> None:
        job, words, builder = self.job, self.job.words, self.job.builder
        words[Word.WHOLE], words[Word.ASPECTS + X], words[Word.ASPECTS + W] = 1, *[Aspect.VALUE] * 2
        job[Number.SPREADING] = inf
        for _ in self._terms():
            words[Word.WHOLE] &= flag((job.kernel.notes + Note.FRACTIONS).broadcast().equals(0))
            self._run(JobPhase.GATHER)
            words[Word.WHOLE] = flag(self._total(Note.FRACTIONS).equals(0))
            with builder.when(job.nest.inputs == 1):
                self._run(JobPhase.SOURCES)
                job[Number.SPREADING] = spreading_cycles(job, self._total(Note.PRODUCTS))
            with builder.when((job[Number.SPREADING] > _TRANSFORM_CYCLES).any()):
                self._transform_term()
        with builder.when((job[Number.SPREADING] > _TRANSFORM_CYCLES).any()):
            self._run(JobPhase.BACK)
            self._estimate_noise(job.nest.dtype, is_value=True)
            self._run(JobPhase.TEST)
            for doubts in builder.branch((self._total(Note.PRODUCTS) > 0).any()):
                if not doubts:
                    job[Number.SPREADING] = inf
                    continue
                with builder.when((job[Number.SPREADING] > _REPAIR_CYCLES).any()):
                    self._repair()
        with builder.when((~(job[Number.SPREADING] > _REPAIR_CYCLES)).any()):
            self._run(JobPhase.SPREAD)
        self._run(JobPhase.STORE)

    def _transform_term(self) -> None:
        job, dtype = self.job, self.job.nest.dtype
        self._run(JobPhase.COLUMNS)
        self._measure(W, job.kernel.notes, 1, dtype)
        self._measure(X, job.notes(0), job.jobs.pieces, dtype)
        self._add_term(dtype)
        job[Number.LINES + W] = job.kernel.line.broadcast()
        self._multiply(JobPhase.ROWS)

    def _repair(self) -> None:
        job, builder, words = self.job, self.job.builder, self.job.words
        words[Word.RUNG] = 0
        with builder.loop() as leave_if:
            self._run(JobPhase.COUNT)
            job[Number.OPEN], job[Number.REACHED] = map(self._total, (Note.PRODUCTS, Note.REACHED))
            leave_if(_next_rung(builder, job.worker, job.nest, job.jobs, job.memory) != 0)
            for direct in builder.branch(words[Word.VERDICT] == DIRECT):
                if not direct:
                    self._convolve_aspects()
                    continue
                for _ in self._channels():
                    self._gather_again()
                    self._run(JobPhase.DIRECT)

    def _convolve_aspects(self) -> None:
        job = self.job
        with job.builder.when(job.words[Word.PASSES] == 1):
            self._run(JobPhase.TABLES)
        job[Number.LEAST + X] = job[Number.LEAST + W] = inf
        for _ in self._terms():
            self._gather_again()
            for operand, phase in ((W, JobPhase.KERNEL_COLUMNS), (X, JobPhase.WIDE_COLUMNS)):
                self._run(phase)
                self._measure(operand, job.notes(0), job.jobs.pieces, WIDE)
                least = job[Number.LEAST + operand].at_most(self._total(Note.LEAST))
                job[Number.LEAST + operand] = least
                job[Number.NON_FINITE + operand] += self._total(Note.NON_FINITE)
                job[Number.INFINITE + operand] += self._total(Note.INFINITE)
            self._add_term(WIDE)
            job[Number.LINES + W] = 0.0
            self._run(JobPhase.KERNEL_ROWS)
            self._multiply(JobPhase.WIDE_ROWS)
        self._run(JobPhase.WIDE_BACK)
        self._estimate_noise(WIDE, job.words[Word.VERDICT] == JobVerdict.VALUES)
        self._run(JobPhase.JUDGE)

    def _multiply(self, phase: JobPhase) -> None:
        """A line of either spectrum leaks into a few other bins, where the other may have one."""
        job = self.job
        job[Number.LINES + X] = 0.0
        self._run(phase)
        job[Number.LEAKS] += job[Number.LINES + X] * job[Number.LINES + W]

    def _run(self, phase: JobPhase) -> None:
        job, jobs = self.job, self.job.jobs
        # Direct sums may take long, so each run of outputs is then a piece.
        runs = prod(jobs.tile[:2]) * ceil_div(jobs.tile[2], RUN)
        many = phase == JobPhase.DIRECT and jobs.pieces > 1
        job.words[Word.PHASE], job.words[Word.PIECES] = phase, select(many, runs, jobs.pieces)
        self.suspend()

    def _channels(self) -> Iterator[None]:
        words = self.job.words
        words[Word.CHANNEL] = 0
        with self.job.builder.loop() as leave_if:
            yield
            leave_if(words[Word.CHANNEL] == self.job.nest.inputs - 1)
            words[Word.CHANNEL] += 1

    def _terms(self) -> Iterator[None]:
        self.job[Number.LEVEL] = self.job[Number.LEAKS] = 0.0
        return self._channels()

    def _gather_again(self) -> None:
        with self.job.builder.when(self.job.nest.inputs > 1):
            self._run(JobPhase.GATHER)

    def _total(self, note: Note) -> Vector:
        return _over(self.job.builder, self.job.notes(0), self.job.jobs.pieces, note)

    def _measure(self, operand: int, notes: Pointer, count: int, dtype: np.dtype[Any]) -> None:
        job = self.job
        job[Number.NORMS + operand], peak = self._norm(notes, count, dtype)
        with job.builder.when(job.words[Word.ASPECTS + operand] == Aspect.VALUE):
            later = peak.like(job.words[Word.CHANNEL]) > 0
            job[Number.PEAKS + operand] = peak.where(
                later, peak.at_least(job[Number.PEAKS + operand])
            )

    def _norm(self, notes: Pointer, count: int, dtype: np.dtype[Any]) -> tuple[Vector, Vector]:
        """A bound on the norm, even if squares left the dtype's range, and the peak."""
        builder, tiny = self.job.builder, float(np.finfo(dtype).smallest_normal)
        energy, peak = (_over(builder, notes, count, note) for note in (Note.ENERGY, Note.PEAK))
        length = peak.like(self.job.jobs.spectra.length)
        norm = energy.sqrt().where((energy < tiny**0.8) | energy.equals(inf), peak * length.sqrt())
        return norm.where(peak > 0, norm.at_least(length * tiny)), peak

    def _add_term(self, dtype: np.dtype[Any]) -> None:
        """Add the squares without forming them. Denormal products have errors of a fixed size."""
        job, (x, w) = self.job, (self.job[Number.NORMS + operand] for operand in (X, W))
        least = x.like(job.jobs.spectra.length) * float(np.finfo(dtype).smallest_normal)
        term = (x * w).where((x > 0) & (w > 0), (x * w).at_least(least))
        larger = (total := job[Number.LEVEL]).at_least(term)
        a, b = total / larger, term / larger
        job[Number.LEVEL] = (larger * a.fma(a, b * b).sqrt()).where((total + term).equals(0), 0)

    def _estimate_noise(self, dtype: np.dtype[Any], is_value: object) -> None:
        job, words = self.job, self.job.words
        (norm, peak), level = self._norm(job.notes(0), job.jobs.pieces, dtype), job[Number.LEVEL]
        typical = norm.at_least(level) / norm.like(job.jobs.spectra.length).sqrt()
        noise = (typical * _TYPICAL_NOISE).at_least(
            peak.at_least(job[Number.LEAKS]) * _PEAK_NOISE
        ) * float(np.finfo(dtype).epsneg)
        job[Number.NOISE] = noise = noise.where(~(level + norm < inf), nan)
        words[Word.ROUNDS] = words[Word.WHOLE] * flag(noise < _ROUNDABLE)
        with job.builder.when(is_value):
            needed = (noise / job.jobs.tolerance).where(level.equals(0), -1)
            # Sums of whole numbers must be exact as far as the nest's dtype holds them all.
            inexact = needed.at_least(1.001 * 2.0 ** (np.finfo(job.nest.dtype).nmant + 1))
            job[Number.NEEDED] = needed.where(needed.like(words[Word.WHOLE]) > 0, inexact)


def _over(builder: Builder, notes: Pointer, count: int, note: Note) -> Vector:
    result = builder.variable((notes + note).broadcast())
    for piece in builder.range(count, start=1):
        result.value = note.combine(result.value, (notes + (piece * NOTE_PITCH + note)).broadcast())
    return result.value
