"""Long kernels on few channels: y = IFFT(Σ FFT(x) * conj(FFT(w))), with a tile in each lane.

The weights are real, so the real and imaginary parts of a lane hold two tiles, of the same sample.
The sum runs over the input channels and over the pieces of a kernel that is longer than a tile.
A packing holds the roots of unity and then the spectra, as [group][output][term][bin][2].
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, maximum, minimum, round_up, select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.butterflies import Complex, Roots, transform
from faltung.kernels.copies import copy_rows, fill_with_zeros
from faltung.kernels.direct import Blocks, convolve_alone
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand, block_at
from faltung.kernels.window import ONE_CHANNEL, Reading, Span, gather_window
from faltung.problem.nest import Box, Nest, Shape, View, dense_strides, dot


@dataclass(frozen=True)
class Spectra:
    """`lengths` and `piece` are a transform's and the most taps in it, on the spatial axes.

    `offsets` place two arrays of elements, and a row of each tile, in scratch.
    """

    lengths: Shape
    piece: Shape
    packed: View
    roots: int
    offsets: Shape

    @property
    def tile(self) -> Shape:
        return (1, *(n - taps + 1 for n, taps in zip(self.lengths, self.piece, strict=True)))

    def terms(self, nest: Nest) -> Shape:
        return (nest.inputs, *map(ceil_div, nest.kernel[1:], self.piece))

    def tiles(self, nest: Nest) -> tuple[Shape, int]:
        """The grid of them in one sample, and the places that it takes: an even number."""
        grid = tuple(map(ceil_div, nest.pixels[1:], self.tile[1:]))
        return grid, round_up(prod(grid), 2)

    def grid(self, nest: Nest, lanes: int) -> Shape:
        return nest.groups, nest.outputs, ceil_div(nest.pixels[0] * self.tiles(nest)[1], 2 * lanes)

    def bind(self, builder: Builder, worker: Worker, nest: Nest) -> tuple[Roots, Pointer]:
        start = Operand.bind(builder, worker, self.packed, nest.dtype).start
        return Roots(start, self.roots), start + 2 * self.roots


def roots_kernel(
    builder: Builder, worker: Worker, nest: Nest, spectra: Spectra, step: float
) -> None:
    for _ in worker.tasks(builder):
        spectra.bind(builder, worker, nest)[0].fill(builder, step)


def spectra_kernel(
    builder: Builder, worker: Worker, nest: Nest, spectra: Spectra, scale: float
) -> None:
    """A task transforms one term of one output, in every lane alike."""
    data, lengths = worker.scratch(builder).cast(nest.dtype), spectra.lengths
    (roots, packed), element = spectra.bind(builder, worker, nest), 2 * data.lanes
    for task in worker.tasks(builder):
        group, k, c, *position = unravel(task, (nest.groups, nest.outputs, *spectra.terms(nest)))
        taps = block_at(position, spectra.piece, nest.kernel[1:])
        w = Operand.bind(builder, worker, nest.w.moved(group, k, (c, *taps.start)), nest.dtype)
        fill_with_zeros(builder, data, prod(lengths) * element)
        for tap in builder.grid(taps.extents):
            (data + dot(tap, dense_strides(lengths, element))).store(
                w.at(pixel=(0, *tap)).broadcast() * scale
            )
        for axis in range(3):
            transform(builder, data, _around(lengths, axis), roots, False)
        spectrum = packed + task * 2 * prod(lengths)
        for i in builder.range(2 * prod(lengths)):
            (spectrum + i).store((data + i * data.lanes).load(), count=1)


def spectral_kernel(
    builder: Builder, worker: Worker, nest: Nest, spectra: Spectra, repair: Blocks
) -> None:
    """`repair` sums a tile's row directly where a NaN or Inf has spread through transforms."""
    sums, spare, rows = ((worker.scratch(builder) + at).cast(nest.dtype) for at in spectra.offsets)
    (roots, packed), lengths, lanes = (
        spectra.bind(builder, worker, nest),
        spectra.lengths,
        sums.lanes,
    )
    terms, length = spectra.terms(nest), lengths[2]
    lines, line = lengths[0] * lengths[1], length * 2 * lanes
    for task in worker.tasks(builder):
        group, k, chunk = unravel(task, spectra.grid(nest, lanes))
        part = nest.crop(group, k, 1, Box((0, 0, 0, 0), nest.pixels))
        panel = nest.w.moved(group, k // lanes * lanes)  # the repair's, where this output is a lane
        part = replace(part, w=replace(panel, offset=panel.offset + k % lanes))
        tiles = _Tiles.of(builder, part, spectra, chunk, rows)
        for term in builder.range(prod(terms)):
            data = builder.pointer(select(term == 0, sums.address, spare.address), nest.dtype)
            tiles.gather(worker, unravel(term, terms), data)
            for axis in range(2):
                transform(builder, data, _around(lengths, axis), roots, False)
            spectrum = packed + ((group * nest.outputs + k) * prod(terms) + term) * 2 * prod(
                lengths
            )
            # Rows go there and back while they are in the nearest cache.
            for row in builder.range(lines):
                own, total = data + row * line, sums + row * line
                transform(builder, own, (1, length, 1), roots, False)
                _multiply(builder, own, spectrum + row * 2 * length, total, length, term)
                with builder.when(term == prod(terms) - 1):
                    transform(builder, total, (1, length, 1), roots, True)
        for axis in (1, 0):
            transform(builder, sums, _around(lengths, axis), roots, True)
        tiles.store(worker, sums, repair)


def _around(lengths: Shape, axis: int) -> tuple[int, int, int]:
    return prod(lengths[:axis]), lengths[axis], prod(lengths[axis + 1 :])


def _multiply(
    builder: Builder, x: Pointer, w: Pointer, total: Pointer, length: int, resume: int
) -> None:
    for adding in builder.branch(resume != 0):
        for i in builder.range(length):
            weight = Complex((w + 2 * i).broadcast(), (w + (2 * i + 1)).broadcast())
            product, place = (
                Complex.load(x + i * 2 * x.lanes).times(weight, conjugate=True),
                total + i * 2 * x.lanes,
            )
            (product + Complex.load(place) if adding else product).store(place)


@dataclass(frozen=True)
class _Tiles:
    """Those of one task. `corners` has four words for each; an idle place has sample -1."""

    builder: Builder
    nest: Nest
    spectra: Spectra
    corners: Pointer
    rows: Pointer

    @classmethod
    def of(
        cls, builder: Builder, nest: Nest, spectra: Spectra, chunk: int, rows: Pointer
    ) -> _Tiles:
        lanes, (grid, places) = rows.lanes, spectra.tiles(nest)
        corners = builder.stack(8 * lanes, WORDS)
        for place in builder.range(2 * lanes):
            number = chunk * 2 * lanes + place % lanes * 2 + place // lanes
            sample, index = number // places, number % places
            corners[4 * place] = select(
                (sample < nest.pixels[0]) & (index < prod(grid)), sample, -1
            )
            for axis, tile in enumerate(unravel(index, grid), start=1):
                corners[4 * place + axis] = tile * spectra.tile[axis]
        return cls(builder, nest, spectra, corners, rows)

    @property
    def _pitch(self) -> int:
        return self.spectra.lengths[2] + 2 * self.rows.lanes

    def gather(self, worker: Worker, term: Shape, data: Pointer) -> None:
        builder, nest, lengths, element = (
            self.builder,
            self.nest,
            self.spectra.lengths,
            2 * data.lanes,
        )
        x = Operand.bind(builder, worker, nest.x.moved(0, term[0]), nest.dtype)
        first_taps = (
            0,
            *(index * taps for index, taps in zip(term[1:], self.spectra.piece, strict=True)),
        )
        for row in builder.grid(lengths[:2]):
            for place in builder.range(element):
                line, corner = (
                    self.rows + place * self._pitch,
                    [self.corners[4 * place + i] for i in range(4)],
                )
                starts = zip(
                    nest.axes, corner, first_taps, (0, *row, 0), (1, 1, 1, lengths[2]), strict=True
                )
                spans = tuple(
                    Span(at + tap + i - a.before, n, Const(1), a.size)
                    for a, at, tap, i, n in starts
                )
                for idle in builder.branch(corner[0] < 0):
                    if idle:
                        fill_with_zeros(builder, line, lengths[2])
                    else:
                        gather_window(
                            builder,
                            x,
                            spans,
                            ONE_CHANNEL,
                            Reading.of(nest),
                            line,
                            (0, 0, 0, 1),
                        )
            target = data + dot(row, dense_strides(lengths, element)[:2])
            copy_rows(
                builder, self.rows, (Const(1), self._pitch), target, element, (lengths[2], element)
            )

    def store(self, worker: Worker, sums: Pointer, repair: Blocks) -> None:
        builder, nest, tile, element = self.builder, self.nest, self.spectra.tile, 2 * sums.lanes
        for row in builder.grid(tile[1:3]):
            source = sums + dot(row, dense_strides(self.spectra.lengths, element)[:2])
            copy_rows(
                builder, source, (Const(1), element), self.rows, self._pitch, (element, tile[3])
            )
            for place in builder.range(element):
                start = tuple(
                    self.corners[4 * place + i] + step for i, step in enumerate((0, *row, 0))
                )
                length = maximum(0, minimum(tile[3], nest.pixels[3] - start[3]))
                with builder.when(
                    (start[0] >= 0) & (start[1] < nest.pixels[1]) & (start[2] < nest.pixels[2])
                ):
                    part = nest.crop(0, 0, 1, Box(start, (1, 1, 1, length)))
                    self._store_row(worker, part, self.rows + place * self._pitch, repair)

    def _store_row(self, worker: Worker, part: Nest, line: Pointer, repair: Blocks) -> None:
        builder, length = self.builder, part.pixels[3]
        checksum = builder.variable(builder.zero(line.dtype))
        for column in builder.range(length, step=line.lanes):
            checksum.value = (line + column).load().fma(0.0, checksum.value)
        for spoilt in builder.branch(checksum.value.any_nan()):
            if spoilt:
                convolve_alone(builder, worker, part, repair)
                continue
            output = Output.bind(builder, worker, part)
            for column, count in builder.vectors(length, line.lanes):
                output.store_row((line + column).load(), 0, (0, 0, 0, column), count)
