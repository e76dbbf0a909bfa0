"""Schedules of the FFT for long kernels on few channels."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from math import log2, prod

from faltung.algorithms.base import LARGEST_WORKSPACE, Family, Request, Schedule
from faltung.algorithms.blocking import DirectSchedule, frugal_schedule
from faltung.algorithms.clipped import real_products
from faltung.algorithms.costs import Counts, Work, add, add_traffic
from faltung.algorithms.shapes import even_part
from faltung.algorithms.tilings import FIXED_CYCLES, NOTES
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.memory import lay_out
from faltung.jit.program import Step
from faltung.jit.records import STACK_SCRATCH
from faltung.jit.target import Target
from faltung.kernels.operands import along_axis
from faltung.kernels.spectral import Spectra, roots_kernel, spectra_kernel, spectral_kernel
from faltung.kernels.tile import Tile
from faltung.problem.nest import Nest, Shape, View
from faltung.problem.values import changed, lazy

_FEWEST_TAPS = 32
_MOST_TERMS = 1024
_LEAST_USEFUL = 1 / 64  # of the taps: all add to the error, but only those in the image to the sum
_LARGEST_SPECTRA = 256 << 20


def spectral_families(nest: Nest, request: Request) -> list[Family]:
    taps, lanes = prod(nest.kernel), request.target.lanes(nest.dtype)
    if (
        nest.kind == "wgrad"
        or taps < _FEWEST_TAPS
        or any(a.stride * a.dilation > 1 for a in nest.axes)
    ):
        return []
    if prod(map(real_products, nest.axes)) < _LEAST_USEFUL * taps * prod(nest.pixels):
        return []
    most_points = LARGEST_WORKSPACE // (8 * request.target.vector_bytes)

    def build(ratio: int) -> SpectralSchedule | None:
        """Transforms are about `ratio` times as long as the kernel, or as long as memory allows."""
        lengths = [
            _power_of_two(
                min(ratio * a.taps * 3 // 4, a.span(a.outputs, a.taps)) if a.taps > 1 else 1
            )
            for a in nest.axes[1:]
        ]
        lengths[2] = max(lengths[2], 2 * lanes)
        while prod(lengths) > 2 * most_points or (
            prod(lengths) > most_points and _has_terms(nest, lengths)
        ):
            lengths[lengths.index(max(lengths))] //= 2
        schedule = SpectralSchedule(nest, lanes, tuple(lengths))
        fits = schedule.terms <= _MOST_TERMS and schedule.packed_bytes <= _LARGEST_SPECTRA
        return schedule if fits else None

    floor = 8 * nest.multiplications / taps / lanes
    return [Family("spectral", build, {"ratio": (2, 4, 8, 16)}, [(2,), (4,), (8,)], floor)]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _piece(nest: Nest, lengths: Shape | list[int]) -> Shape:
    """A kernel is cut up if it would leave under a quarter of a transform to the outputs."""
    return tuple(
        a.taps if n - a.taps + 1 >= min(a.outputs, n / 4) else even_part(a.taps, n // 2)
        for a, n in zip(nest.axes[1:], lengths, strict=True)
    )


def _has_terms(nest: Nest, lengths: list[int]) -> bool:
    return nest.inputs > 1 or _piece(nest, lengths) != nest.kernel[1:]


@dataclass(frozen=True)
class SpectralSchedule(Schedule):
    """Its packing ends with the weights of the repair."""

    nest: Nest
    lanes: int
    lengths: Shape
    notes = NOTES

    @property
    def description(self) -> str:
        sides = "x".join(str(n) for n in self.lengths if n > 1)
        return f"tiles of {sides}, {2 * self.lanes} at once"

    @property
    def arithmetic(self) -> Hashable:
        return "spectral", self.lengths

    @property
    def reads_packing(self) -> bool:
        return True

    @property
    def packing(self) -> Hashable:
        return "spectra", self.lengths, _piece(self.nest, self.lengths)

    @property
    def packed_bytes(self) -> int:
        """With room for a repair of the last lane to read a whole vector."""
        return (self._size + self.lanes) * self.nest.dtype.itemsize + self._repair.packed_bytes

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    @lazy
    def terms(self) -> int:
        return self.nest.inputs * prod(
            map(ceil_div, self.nest.kernel[1:], _piece(self.nest, self.lengths))
        )

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        nest, spectra = self.nest.weights_only(), self._spectra(slot, offset)
        return [
            Step(roots_kernel, (nest, spectra, 1 / spectra.roots), 1),
            Step(
                spectra_kernel,
                (nest, spectra, 1 / prod(self.lengths)),
                self._spectrum_count,
                self._array_bytes,
            ),
            *self._repair.packing_steps(slot, offset + self._size),
        ]

    def steps(self, slot: int, offset: int) -> list[Step]:
        (direct, repair), nest = self._repair.arguments(slot, offset + self._size), self.nest
        nest = changed(
            direct, y=along_axis(nest.y), residual=nest.residual and along_axis(nest.residual)
        )
        spectra = self._spectra(slot, offset)
        tasks = prod(spectra.grid(nest, self.lanes))
        return [Step(spectral_kernel, (nest, spectra, repair), tasks, self.scratch_bytes)]

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        return self._repair.steps(slot, offset + self._size)

    def work(self, target: Target) -> Work:
        nest, points = self.nest, prod(self.lengths)
        tasks = prod(self._spectra(0, 0).grid(nest, self.lanes))
        counts = self._transform_counts(target, tasks * (self.terms + 1))
        for view, vectors in (
            (nest.x, 2 * tasks * self.terms * points),
            (nest.y, 2 * tasks * points),
        ):
            add(counts, "copy" if view.axes[3] == 1 else "gather", vectors)
            add(counts, "line", vectors * self.lanes * (abs(view.axes[3]) >= self.lanes))
            add(counts, "transpose", vectors)
            add(counts, "product", vectors * self.lanes / self.lengths[2])
        return Work(tasks, counts, fixed_cycles=FIXED_CYCLES)

    def packing_work(self, target: Target) -> Work:
        counts = self._transform_counts(target, self._spectrum_count)
        add(counts, "copy", 4 * self._spectrum_count * prod(self.lengths))
        return Work(self._spectrum_count, counts)

    def _transform_counts(self, target: Target, transforms: int) -> Counts:
        passes = transforms * log2(prod(self.lengths)) / 2
        counts: Counts = {"transform": 4 * passes * prod(self.lengths)}
        add_traffic(counts, target, 2 * passes * self._array_bytes, self._array_bytes)
        return counts

    def _spectra(self, slot: int, offset: int) -> Spectra:
        packed, piece = View(slot, 0, 0, (0, 0, 0, 0), offset), _piece(self.nest, self.lengths)
        return Spectra(self.lengths, piece, packed, max(self.lengths), self._layout[0][1:])

    @lazy
    def _repair(self) -> DirectSchedule:
        return frugal_schedule(self.nest, Tile(8, 1, self.lanes), False, False)

    @property
    def _spectrum_count(self) -> int:
        return self.nest.groups * self.nest.outputs * self.terms

    @property
    def _size(self) -> int:
        return round_up(2 * (max(self.lengths) + self._spectrum_count * prod(self.lengths)), 16)

    @property
    def _array_bytes(self) -> int:
        return prod(self.lengths) * 2 * self.lanes * self.nest.dtype.itemsize

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        rows = 2 * self.lanes * (self.lengths[2] + 2 * self.lanes) * self.nest.dtype.itemsize
        return lay_out(STACK_SCRATCH, self._array_bytes, self._array_bytes * (self.terms > 1), rows)
