"""What the result of a repairing transform says of each output."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from math import inf, nan
from typing import NamedTuple

from faltung.jit.vectors import Mask, Vector
from faltung.kernels.spectral.fourstep import WIDE, Portion
from faltung.kernels.spectral.job import Number, SpectralJob, Word
from faltung.kernels.spectral.sieves import GRID
from faltung.kernels.wholeness import nearest_whole


class JobVerdict(IntEnum):
    ZEROS = 0
    VALUES = 1
    SIZES = 2
    REACH = 3
    COARSE = 4
    FINE = 5
    NANS = 6
    SIGNS = 7


class _Outputs(NamedTuple):
    """A vector of them: their results so far, and what an earlier transform has kept for them."""

    results: Vector
    kept: Vector

    def settled(self, mask: Mask, value: Vector | float) -> _Outputs:
        return self._replace(results=self.results.where(self.results.is_nan() & mask, value))


def _zeros(job: SpectralJob, terms: Vector, outputs: _Outputs) -> _Outputs:
    return outputs.settled(terms < 0.5, 0)


def _values(job: SpectralJob, value: Vector, outputs: _Outputs) -> _Outputs:
    """If even the least term is large enough, a sum within the noise may as well be zero."""
    rounds, needed = value.like(job.words[Word.ROUNDS]) > 0, job[Number.NEEDED]
    any_term_does = job[Number.LEAST] * job[Number.LEAST + 1] > 2 * needed
    value = value.where(rounds, nearest_whole(value) + 0.0)
    value = value.where(any_term_does & ~(abs(value) > job[Number.NOISE]), 0)
    return outputs.settled(rounds | any_term_does | (abs(value) > needed), value)._replace(
        kept=value
    )


def _sizes(job: SpectralJob, size: Vector, outputs: _Outputs) -> _Outputs:
    return outputs.settled(size > job[Number.NEEDED] + job[Number.NOISE], outputs.kept)


def _reach(job: SpectralJob, outliers: Vector, outputs: _Outputs) -> _Outputs:
    still_open = outliers.like(nan).where(outliers > 0.5, inf)
    return outputs._replace(results=still_open.where(abs(outputs.results) < inf, outputs.results))


def _coarse(job: SpectralJob, value: Vector, outputs: _Outputs) -> _Outputs:
    return outputs._replace(kept=nearest_whole(value * (1 / GRID)) * GRID)


def _fine(job: SpectralJob, value: Vector, outputs: _Outputs) -> _Outputs:
    rounds = value.like(job.words[Word.ROUNDS]) > 0
    total = outputs.kept + value.where(rounds, nearest_whole(value))
    return outputs.settled(rounds, total + 0.0)._replace(kept=total)


def _nans(job: SpectralJob, terms: Vector, outputs: _Outputs) -> _Outputs:
    """If some of those terms may be infinite, their signs decide."""
    all_nan = job[Number.INFINITE + job.words[Word.OPERAND]].equals(0)
    return _Outputs(outputs.results.where(all_nan & (terms > 0.5), nan), terms)


def _signs(job: SpectralJob, signs: Vector, outputs: _Outputs) -> _Outputs:
    total = signs.like(nan).where(abs(signs) > outputs.kept - 0.5, signs * inf)
    return outputs._replace(
        results=outputs.results.where(outputs.kept > 0.5, outputs.results + total)
    )


_RULES: dict[JobVerdict, Callable[[SpectralJob, Vector, _Outputs], _Outputs]] = {
    JobVerdict.ZEROS: _zeros,
    JobVerdict.VALUES: _values,
    JobVerdict.SIZES: _sizes,
    JobVerdict.REACH: _reach,
    JobVerdict.COARSE: _coarse,
    JobVerdict.FINE: _fine,
    JobVerdict.NANS: _nans,
    JobVerdict.SIGNS: _signs,
}


def judge(job: SpectralJob, piece: Portion) -> None:
    """The transform's results have taken the place of the kernel's spectrum."""
    builder, layout, verdict = job.builder, job.jobs.layout, job.words[Word.VERDICT]
    planes = [job.widened(job.place(place)) for place in (layout.results, layout.kept)]
    for run in job.runs(piece):
        found, *places = (
            plane + run.offset for plane in (job.place(layout.spectrum, WIDE), *planes)
        )
        for i in builder.range(run.length, step=found.lanes):
            before = _Outputs(*((place + i).load() for place in places))
            after = [builder.variable(value) for value in before]
            for kind, rule in _RULES.items():
                with builder.when(verdict == kind):
                    for variable, value in zip(
                        after, rule(job, (found + i).load(), before), strict=True
                    ):
                        variable.value = value
            for whole in builder.branch(i + found.lanes <= run.length):
                for place, variable in zip(places, after, strict=True):
                    (place + i).store(variable.value, None if whole else run.length - i)
