"""The repair of the outputs that a job's first transform leaves open.

They are summed directly, unless that would take longer than more transforms, in float64:

1. The wider type has less noise.
2. Whole numbers too large for rounding to remove the noise are cut into a coarse and a fine part.
3. The operands' masks show which outputs are zero, and their sizes whose terms merely cancelled.
4. The largest values are left out, again and again, for the outputs that they do not reach.

All these count NaN and Inf as zeros. Their own masks and signs are convolved last.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

from faltung.jit.builder import Builder
from faltung.jit.integers import select
from faltung.jit.vectors import Vector
from faltung.kernels.spectral.fourstep import WIDE
from faltung.kernels.spectral.job import Number, SpectralJob, Word, flag
from faltung.kernels.spectral.sieves import GRID, Aspect
from faltung.kernels.spectral.verdicts import JobVerdict
from faltung.problem.frozen import dataclass

X, W = 0, 1
DIRECT = -1  # in place of a verdict
_PRODUCTS_A_POINT = 200  # of a direct sum, in the time of a repairing transform
_PEELED = {4: 2.0**-20, 8: 2.0**-8}  # by item size: of its peak, the most that an operand keeps


def next_rung(job: SpectralJob) -> int:
    """Name a verdict and its operands' aspects in the job's state and return 0, or 1 at the end."""
    with job.builder.resumable(job.words + Word.RUNG) as suspend:
        _Ladder(job, job.builder, suspend).climb()
    job.words[Word.RUNG] = 0
    return 1


@dataclass(frozen=True)
class _Ladder:
    """Nothing but the job's state lasts across `_convolve`, which also counts what is open."""

    job: SpectralJob
    builder: Builder
    suspend: Callable[[], None]

    def climb(self) -> None:
        job, builder, words = self.job, self.builder, self.job.words
        words[Word.PASSES] = 0
        for operand in (X, W):
            job[Number.LIMITS + operand] = inf
            job[Number.NON_FINITE + operand] = job[Number.INFINITE + operand] = 0.0
        has_values = flag(job[Number.NOISE] < inf) * (job.nest.dtype == WIDE)
        self._if_worth_it(JobVerdict.VALUES, Aspect.VALUE, has_values == 0)
        self._cut_whole_numbers()
        self._if_worth_it(JobVerdict.ZEROS, Aspect.NONZERO)
        self._if_worth_it(JobVerdict.SIZES, Aspect.SIZE)
        for operand in (X, W):
            self._peel(operand)
        with builder.when((job[Number.OPEN] > 0).any()):
            words[Word.VERDICT] = DIRECT
            self.suspend()
        for operand in (X, W):
            with builder.when((job[Number.NON_FINITE + operand] > 0).any()):
                self._convolve(JobVerdict.NANS, operand, Aspect.NON_FINITE, Aspect.PRESENT)
            with builder.when((job[Number.INFINITE + operand] > 0).any()):
                self._convolve(JobVerdict.SIGNS, operand, Aspect.INFINITE_SIGN, Aspect.SIGN)

    def _cut_whole_numbers(self) -> None:
        job, words = self.job, self.job.words
        cuttable = (words[Word.WHOLE] != 0) & (job[Number.NOISE] < GRID / 4).any()
        with self.builder.when(cuttable & self._is_worth_a_pass(job[Number.OPEN])):
            larger = flag(job[Number.PEAKS + W] > job[Number.PEAKS + X])
            self._convolve(JobVerdict.COARSE, larger, Aspect.COARSE, Aspect.VALUE)
            self._convolve(JobVerdict.FINE, words[Word.OPERAND], Aspect.FINE, Aspect.VALUE)

    def _peel(self, operand: int) -> None:
        job = self.job
        with self.builder.loop() as leave_if:
            peak = job[Number.PEAKS + operand]
            leave_if(flag(peak > 0) * select(self._is_worth_a_pass(job[Number.OPEN]), 1, 0) == 0)
            job[Number.LIMITS + operand] = peak * _PEELED[job.nest.dtype.itemsize]
            self._convolve(JobVerdict.REACH, operand, Aspect.BEYOND, Aspect.NONZERO)
            leave_if(
                select(self._is_worth_a_pass(job[Number.OPEN] - job[Number.REACHED]), 0, 1) != 0
            )
            self._convolve(JobVerdict.VALUES, operand, Aspect.VALUE, Aspect.VALUE)
            with self.builder.when(self._is_worth_a_pass(job[Number.OPEN] - job[Number.REACHED])):
                self._convolve(JobVerdict.SIZES, operand, Aspect.SIZE, Aspect.SIZE)
        job[Number.LIMITS + operand] = inf

    def _if_worth_it(self, verdict: JobVerdict, aspect: Aspect, applies: object = True) -> None:
        with self.builder.when(self._is_worth_a_pass(self.job[Number.OPEN]) & applies):
            self._convolve(verdict, X, aspect, aspect)

    def _is_worth_a_pass(self, products: Vector) -> Any:
        """The bar rises with each pass, so that all of them cost little more than direct sums."""
        length, passes = self.job.jobs.spectra.length, self.job.words[Word.PASSES]
        return (products > length * (_PRODUCTS_A_POINT // 4) * (4 + passes)).any()

    def _convolve(self, verdict: JobVerdict, operand: int, aspect: Aspect, other: Aspect) -> None:
        """One aspect of an operand with another of the other."""
        words = self.job.words
        words[Word.VERDICT], words[Word.OPERAND] = verdict, operand
        words[Word.ASPECTS + operand], words[Word.ASPECTS + 1 - operand] = aspect, other
        words[Word.PASSES] += 1
        self.suspend()
