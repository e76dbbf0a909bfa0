"""Schedules of the FFT for long kernels on few channels. A transform holds the whole kernel."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import product
from math import log2, prod
from typing import Any

from faltung.algorithms.accuracy import OUTPUT_TOLERANCES
from faltung.algorithms.base import LARGEST_WORKSPACE, USUAL, Family, Request, Schedule
from faltung.algorithms.costs import Counts, Work, add, add_traffic
from faltung.algorithms.direct.blocking import frugal_schedule
from faltung.algorithms.direct.clipped import real_products
from faltung.algorithms.shapes import even_part
from faltung.algorithms.transformed.tilings import FIXED_CYCLES, NOTES
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.operands import along_axis, along_channels
from faltung.kernels.spectral import kernels
from faltung.kernels.spectral.fourstep import WIDE, matrix_size, tables_size
from faltung.kernels.spectral.job import (
    NOTE_PITCH,
    STATE_BYTES,
    SUMMARY,
    JobLayout,
    Spectra,
    SpectralJobs,
)
from faltung.kernels.spectral.phases import BLOCK, GATHERED_AT_ONCE
from faltung.kernels.tile import Tile
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Nest, Shape, Slot, View, dense_strides, dot
from faltung.problem.values import changed, lazy
from faltung.system.caches import CACHE_LINE, lay_out, odd_lines

_FEWEST_TAPS = 32
_MOST_INPUTS = 1024
_LEAST_USEFUL = 1 / 256  # of the products: all add to the error, but only some to an output
_USUAL_SPECTRA = 256 << 20  # bytes; only a few very long kernels may take more
_SHORTEST, _SHORTEST_ROW = 4096, 32
_LONGEST_TASK = 1 << 33  # products, if all its outputs are summed directly
_PIECE, _SHAREABLE, _USUALLY_ALONE, _LONGEST_ALONE = 1 << 14, 1 << 16, 1 << 17, 1 << 20  # points
_FEW_JOBS, _MOST_PIECES = 4, 256
_PHASE_CYCLES = 3000.0  # for all threads to end one and to start the next
_HANDING_ON = 1.4  # each phase of a shared job finds its input in other cores' caches


def spectral_families(nest: Nest, request: Request) -> list[Family]:
    taps, lanes = prod(nest.kernel), request.target.lanes(nest.dtype)
    dense = all(axis.stride * axis.dilation == 1 for axis in nest.axes)
    if nest.kind == "wgrad" or taps < _FEWEST_TAPS or nest.inputs > _MOST_INPUTS or not dense:
        return []
    pixels = min(prod(nest.pixels), prod(axis.size for axis in nest.axes))
    if prod(map(real_products, nest.axes)) < _LEAST_USEFUL * taps * pixels:
        return []
    axes = nest.axes[1:]
    rank, whole = sum(axis.taps > 1 for axis in axes), prod(map(_whole_window, axes))
    least = prod(min(_whole_window(axis), axis.taps * 5 // 4) for axis in axes)

    def build(ratio: int, sharing: str) -> SpectralSchedule | None:
        """Each `ratio` doubles the transform. With 4, it is the least that is efficient."""
        shortest = min(whole, max(taps * 2**rank * 3 // 2, _SHORTEST))
        length = _power_of_two(max(min(shortest * ratio // 4, whole), least, 2 * lanes * lanes))
        schedule = SpectralSchedule(nest, lanes, length, False)
        if sharing == USUAL:
            schedule = changed(schedule, shares=schedule.is_usually_shared)
        elif not (schedule.is_usually_shared and schedule.may_be_alone):
            return None
        weights = nest.groups * nest.outputs * nest.inputs * taps * nest.dtype.itemsize
        memory = schedule.scratch_bytes + schedule.shared_bytes
        longest = max(16 * taps, 2 * least, min(4**rank * taps, _LONGEST_ALONE))
        modest = memory <= LARGEST_WORKSPACE or length <= longest
        fits = modest and schedule.packed_bytes <= max(_USUAL_SPECTRA, 128 * weights)
        return schedule if fits else None

    knobs: dict[str, Any] = {"ratio": (2, 4, 8, 16, 32), "sharing": (USUAL, "none")}
    floor = 8 * nest.multiplications / taps / lanes
    return [Family("spectral", build, knobs, list(product(*knobs.values())), floor)]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _whole_window(axis: Axis) -> int:
    return axis.span(axis.outputs, axis.taps)


def _window(axis: Axis, tile: int, zeros: bool) -> int:
    """If one tile covers the axis, the zeros before it serve as those after it too."""
    span = axis.span(tile, axis.taps)
    if not zeros or tile < axis.outputs or axis.before < 0:
        return span
    return min(span, max(axis.before + axis.size, span - axis.before, tile, axis.taps))


def _tile(nest: Nest, length: int) -> Shape:
    """One whose window fits a transform: a few kernels wide on each axis that has room."""
    axes, zeros = nest.axes[1:], nest.padding_mode == "zeros"
    whole = [_window(axis, axis.outputs, zeros) for axis in axes]
    wanted = [axis.taps for axis in axes]
    wanted[2] = max(wanted[2], min(_SHORTEST_ROW, whole[2], length // prod(wanted[:2])))
    # Axes without taps come last and take what is left. Of the others, the tightest come first.
    order, tile = sorted(range(3), key=lambda i: (wanted[i] == 1, whole[i] / wanted[i])), [1] * 3
    for place, i in enumerate(order):
        later = [wanted[j] for j in order[place + 1 :] if wanted[j] > 1]
        growth = (length / wanted[i] / prod(later)) ** (1 / (1 + len(later)))
        room = min(max(int(wanted[i] * growth + 0.01), wanted[i]), length // prod(later))
        fits = room >= whole[i]
        tile[i] = axes[i].outputs if fits else even_part(axes[i].outputs, room - axes[i].taps + 1)
        length //= _window(axes[i], tile[i], zeros)
    return tuple(tile)


@dataclass(frozen=True)
class SpectralSchedule(Schedule):
    nest: Nest
    lanes: int
    length: int
    shares: bool  # each job among all threads
    notes = NOTES
    grows_with_kernel = True

    @property
    def description(self) -> str:
        sides = "x".join(str(n) for n in self._window if n > 1)
        sharing = ", each on all threads" * self.shares
        return f"windows of {sides} in transforms of {self.length}{sharing}"

    @property
    def arithmetic(self) -> Hashable:
        return "spectral", self.length, self.shares

    @property
    def reads_packing(self) -> bool:
        return True

    @property
    def packing(self) -> Hashable:
        return "spectra", self.length, self._window[1:]

    @property
    def packed_bytes(self) -> int:
        spectra = self._spectra(0, 0)
        return (spectra.tables + self._kernels * spectra.kernel_size) * self.nest.dtype.itemsize

    @property
    def steering_bytes(self) -> int:
        return self.packed_bytes

    @property
    def scratch_bytes(self) -> int:
        return self._buffer_bytes if self.shares else self._layout[1]

    @property
    def shared_bytes(self) -> int:
        return kernels.COUNTER_BYTES + self._layout[1] if self.shares else 0

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        nest = changed(self.nest, w=along_axis(self.nest.w)).weights_only()
        pieces, spectra = self._pieces_of(self.length), self._spectra(slot, offset)
        return [
            Step(
                kernels.packing_kernel,
                (nest, spectra, int(step), pieces),
                self._kernels * pieces,
                self._buffer_bytes,
            )
            for step in kernels.SpectralPacking
        ]

    def steps(self, slot: int, offset: int) -> list[Step]:
        nest = self.nest.with_channel_views(along_channels)
        residual = nest.residual and along_axis(nest.residual)
        nest = changed(
            nest, x=along_axis(nest.x), w=nest.x, y=along_axis(nest.y), residual=residual
        )
        jobs = self._jobs(slot, offset)
        if not self.shares:
            return [Step(kernels.own_jobs_kernel, (nest, jobs), self._count, self.scratch_bytes)]
        start = round_up(self.packed_bytes, CACHE_LINE) if slot == Slot.WORKSPACE else 0
        return [
            Step(kernels.opening_kernel, (nest, jobs, start), 1),
            Step(kernels.shared_jobs_kernel, (nest, jobs, start), self._pieces, self.scratch_bytes),
        ]

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        """The flat kernels serve as raw weights."""
        nest, spectra = self.nest, self._spectra(slot, offset)
        size, first = spectra.kernel_size, offset + spectra.tables + 2 * SUMMARY
        output = nest.inputs * size
        w = View(slot, nest.outputs * output, output, (size, *spectra.pitches), first)
        return frugal_schedule(changed(nest, w=w), Tile(8, 1, self.lanes), True, True).steps(0, 0)

    def work(self, target: Target) -> Work:
        nest, jobs, vectors = self.nest, self._count, self.length / self.lanes
        counts = self._transform_counts(target, jobs * (nest.inputs + 1))
        for view, times, shape in ((nest.x, nest.inputs, self._window), (nest.y, 1, self._tile)):
            moved = jobs * times * vectors
            add(counts, "copy" if view.axes[3] == 1 else "gather", 2 * moved)
            add(counts, "line", moved * self.lanes * (abs(view.axes[3]) >= self.lanes))
            add(counts, "row", jobs * times * 4 * prod(shape[:2]))
        add(counts, "task", jobs * (3 + 3 * nest.inputs))
        waiting = jobs * (3 + 3 * nest.inputs) * _PHASE_CYCLES * self.shares
        work = Work(jobs * self._pieces, counts, fixed_cycles=FIXED_CYCLES + waiting)
        return work.times(_HANDING_ON) if self.shares else work

    def packing_work(self, target: Target) -> Work:
        counts = self._transform_counts(target, self._kernels)
        add(counts, "copy", 2 * self._kernels * self.length / self.lanes)
        return Work(self._kernels * self._pieces_of(self.length), counts)

    def _transform_counts(self, target: Target, transforms: int) -> Counts:
        vectors = transforms * self.length / self.lanes
        counts: Counts = {"transform": vectors * (log2(self.length) + 3), "transpose": vectors}
        size = self.length * self.nest.dtype.itemsize
        add_traffic(counts, target, 12 * transforms * size, 4 * size)
        return counts

    @property
    def _kernels(self) -> int:
        return self.nest.groups * self.nest.outputs * self.nest.inputs

    @lazy
    def _tile(self) -> Shape:
        return _tile(self.nest, self.length)

    @lazy
    def _window(self) -> Shape:
        zeros = self.nest.padding_mode == "zeros"
        return tuple(
            _window(*each, zeros) for each in zip(self.nest.axes[1:], self._tile, strict=True)
        )

    @property
    def _jobs_a_sample(self) -> int:
        tiles = prod(map(ceil_div, self.nest.pixels[1:], self._tile))
        return self.nest.groups * tiles * self.nest.outputs

    @property
    def _count(self) -> int:
        return self.nest.pixels[0] * self._jobs_a_sample

    @property
    def may_be_alone(self) -> bool:
        """Whether a job is neither too large nor too long for one thread."""
        products = prod(self._tile) * prod(self.nest.reduction)
        return self.length <= _LONGEST_ALONE and products <= _LONGEST_TASK

    @property
    def is_usually_shared(self) -> bool:
        few = self._jobs_a_sample < _FEW_JOBS and self.length >= _SHAREABLE
        return few or self.length > _USUALLY_ALONE or not self.may_be_alone

    @lazy
    def _pieces(self) -> int:
        return max(2, self._pieces_of(self.length)) if self.shares else 1

    @staticmethod
    def _pieces_of(length: int) -> int:
        return min(ceil_div(length, _PIECE), _MOST_PIECES, _sides(length)[0] // 16 or 1)

    @property
    def _buffer_bytes(self) -> int:
        """For a vector of rows, or for what is gathered at once."""
        elements = max(2 * _sides(self.length)[1] * self.lanes, GATHERED_AT_ONCE + self.lanes)
        return elements * self.nest.dtype.itemsize

    def _spectra(self, slot: int, offset: int) -> Spectra:
        sides, packed = _sides(self.length), View(slot, 0, 0, (0, 0, 0, 0), offset)
        return Spectra(*sides, self._window, packed, tables_size(*sides, self.lanes))

    def _jobs(self, slot: int, offset: int) -> SpectralJobs:
        tolerance, layout = (
            OUTPUT_TOLERANCES[self.nest.dtype.itemsize],
            JobLayout(*self._layout[0][1:]),
        )
        spectra = self._spectra(slot, offset)
        return SpectralJobs(spectra, self._tile, self._filled, self._pieces, tolerance, layout)

    @property
    def _filled(self) -> int:
        """Direct sums read on where a transform wraps around."""
        spans = zip(self._tile, self.nest.kernel[1:], strict=True)
        last = dot([tile + taps - 2 for tile, taps in spans], dense_strides(self._window))
        return max(self.length, last + 1) + BLOCK * self.lanes

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        sides, size = _sides(self.length), self.nest.dtype.itemsize
        plane = odd_lines(self._filled, self.nest.dtype) * size
        matrix = (matrix_size(*sides) + BLOCK * self.lanes) * WIDE.itemsize
        return lay_out(
            self._buffer_bytes * (not self.shares),
            plane,
            matrix,
            tables_size(*sides, self.lanes * size // WIDE.itemsize) * WIDE.itemsize,
            matrix * (self.nest.inputs > 1),
            matrix,
            plane,
            plane,
            8 * NOTE_PITCH * self._pieces,
            STATE_BYTES,
        )


def _sides(length: int) -> tuple[int, int]:
    """Of the matrix, whose entries are pairs."""
    rows = 1 << (length.bit_length() - 2) // 2
    return rows, length // 2 // rows
