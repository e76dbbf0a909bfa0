"""A job: a tile of one output channel, and the memory in which its phases hand on their work."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from math import prod
from operator import add, mul, sub

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, minimum, unravel
from faltung.jit.pointers import BYTES, WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import Storage
from faltung.jit.vectors import Mask, Vector
from faltung.kernels.operands import Operand
from faltung.kernels.spectral.fourstep import WIDE, Fourier, Portion, matrix_size
from faltung.kernels.spectral.sieves import Note
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, View, dense_strides, dot
from faltung.problem.values import lazy

RUN = 256  # outputs of a row that are handled at once
NOTE_PITCH = 8  # a cache line for each piece
SUMMARY = 16  # elements before a kernel's plane: its notes, and two more numbers


class JobPhase(IntEnum):
    GATHER = 0
    COLUMNS = 1
    ROWS = 2
    BACK = 3
    TEST = 4
    STORE = 5
    # The rest repair. Those of a transform are in float64.
    COUNT = 6
    TABLES = 7
    KERNEL_COLUMNS = 8
    KERNEL_ROWS = 9
    WIDE_COLUMNS = 10
    WIDE_ROWS = 11
    WIDE_BACK = 12
    JUDGE = 13
    DIRECT = 14
    # These take the place of all that in a window of mostly zeros.
    SOURCES = 15
    SPREAD = 16


class Word(IntEnum):
    MARK = 0  # where the conductor goes on
    JOB = 1
    PHASE = 2
    PIECES = 3
    CHANNEL = 4
    WHOLE = 5  # 1 if both operands are, as far as they have been seen
    ROUNDS = 6  # 1 if rounding then removes all the noise
    VERDICT = 7
    ASPECTS = 8  # of x, and of w
    OPERAND = 10
    PASSES = 11
    RUNG = 12  # where the ladder goes on


class Number(IntEnum):
    LEVEL = 0  # the norm of the errors that the operands bring
    NOISE = 1
    NEEDED = 2  # the sum of magnitudes from which on an output holds the contract
    OPEN = 3  # the notes of the latest count
    REACHED = 4
    LIMITS = 5  # of x and of w, as are the rest
    PEAKS = 7
    NORMS = 9
    NON_FINITE = 11
    INFINITE = 13
    LEAST = 15
    LINES = 17  # the largest bins of one channel's spectra
    LEAKS = 19  # the sum of their products
    SPREADING = 20  # the cycles that it would take for each point


STATE_BYTES = 512


def flag(mask: Mask) -> int:
    """1 or 0, for a mask whose lanes agree."""
    return mask.bits() & 1


@dataclass(frozen=True)
class Spectra:
    """The shape of the transforms, and the packing: the tables, and then for each kernel
    [group][output][input] a summary, its flat plane and its spectrum."""

    rows: int
    columns: int
    window: Shape  # on the spatial axes
    packed: View
    tables: int  # their size

    @property
    def length(self) -> int:
        return 2 * self.rows * self.columns

    @property
    def pitches(self) -> Shape:
        return dense_strides(self.window)

    @property
    def kernel_size(self) -> int:
        return 2 * SUMMARY + self.length + matrix_size(self.rows, self.columns)

    def reach(self, nest: Nest) -> int:
        """The length of a flat kernel."""
        return dot([taps - 1 for taps in nest.kernel[1:]], self.pitches) + 1

    def fourier(self, start: Pointer) -> Fourier:
        return Fourier(self.rows, self.columns, start)

    def bind(self, builder: Builder, worker: Worker, nest: Nest) -> Pointer:
        return Operand.bind(builder, worker, self.packed, nest.dtype).start

    def kernel(self, packing: Pointer, index: int) -> KernelSpectrum:
        start = packing + (self.tables + index * self.kernel_size)
        return KernelSpectrum(
            start.cast(WIDE), start + 2 * SUMMARY, start + (2 * SUMMARY + self.length)
        )


@dataclass(frozen=True)
class KernelSpectrum:
    notes: Pointer
    plane: Pointer
    spectrum: Pointer

    @property
    def peak_offset(self) -> Pointer:
        return self.notes.cast(WORDS) + len(Note)

    @property
    def line(self) -> Pointer:
        """Its largest bin."""
        return self.notes + (len(Note) + 1)


@dataclass(frozen=True)
class JobLayout:
    """Of a job's memory, in bytes. All but the last few places are touched by a repair alone."""

    kept: int
    spectrum: int
    tables: int
    sums: int
    matrix: int
    inputs: int
    results: int
    notes: int
    state: int


@dataclass(frozen=True)
class SpectralJobs:
    """All those of a nest. Each phase has `pieces`: 1 if every thread runs jobs of its own.

    `filled` is how much of the plane of inputs is read. `tolerance` is the contract's.
    """

    spectra: Spectra
    tile: Shape
    filled: int
    pieces: int
    tolerance: float
    layout: JobLayout

    def grid(self, nest: Nest) -> Shape:
        """Neighbours share their inputs."""
        tiles = map(ceil_div, nest.pixels[1:], self.tile)
        return nest.groups, nest.pixels[0], *tiles, nest.outputs


@dataclass(frozen=True)
class OutputRun:
    """Neighbouring outputs: their offset in a plane, and the first one's place in the image."""

    offset: int
    pixel: Shape
    length: int


@dataclass(frozen=True)
class SpectralJob:
    """The one that the state names."""

    builder: Builder
    worker: Worker
    nest: Nest
    jobs: SpectralJobs
    memory: Pointer

    def place(self, offset: int, dtype: np.dtype[np.generic] | None = None) -> Pointer:
        return (self.memory + offset).cast(dtype or self.nest.dtype)

    def widened(self, plane: Pointer) -> Pointer:
        """The same memory, read and written as float64."""
        return plane if plane.dtype == WIDE else plane.cast(WIDE, Storage(plane.dtype.name))

    @lazy
    def words(self) -> Pointer:
        """Found once, so that it lasts across a suspension."""
        return self.place(self.jobs.layout.state, WORDS)

    def __getitem__(self, number: int) -> Vector:
        return self.number(number).broadcast()

    def __setitem__(self, number: int, value: Vector | float) -> None:
        self.number(number).store(self.builder.zero(WIDE).like(value), count=1)

    def number(self, number: int) -> Pointer:
        return self.place(self.jobs.layout.state + STATE_BYTES // 2, WIDE) + number

    def notes(self, piece: int) -> Pointer:
        return self.place(self.jobs.layout.notes, WIDE) + piece * NOTE_PITCH

    @property
    def buffer(self) -> Pointer:
        """The thread's own, for a vector of rows."""
        return self.worker.scratch(self.builder).cast(BYTES)

    @property
    def position(self) -> Shape:
        """Its group, sample, tile on each axis, and output."""
        return unravel(self.words[Word.JOB], self.jobs.grid(self.nest))

    @property
    def kernel(self) -> KernelSpectrum:
        (group, *_, k), nest, spectra = self.position, self.nest, self.jobs.spectra
        index = (group * nest.outputs + k) * nest.inputs + self.words[Word.CHANNEL]
        return spectra.kernel(spectra.bind(self.builder, self.worker, nest), index)

    @property
    def corner(self) -> Shape:
        """Its first output."""
        _, sample, *tile, _ = self.position
        return sample, *map(mul, tile, self.jobs.tile)

    def runs(self, piece: Portion) -> Iterator[OutputRun]:
        """Loop over a piece of the outputs."""
        (sample, *corner), pitches = self.corner, self.jobs.spectra.pitches
        *rows, columns = map(minimum, self.jobs.tile, map(sub, self.nest.pixels[1:], corner))
        grid = (*rows, ceil_div(columns, RUN))
        for unit in piece.of(self.builder, prod(grid)):
            *row, stretch = unravel(unit, grid)
            place = (*row, stretch * RUN)
            pixel = (sample, *map(add, corner, place))
            yield OutputRun(dot(place, pitches), pixel, minimum(RUN, columns - place[2]))
