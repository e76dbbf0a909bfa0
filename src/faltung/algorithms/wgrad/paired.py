"""Weight gradients with bfloat16 products, on the vector units or on the matrix unit."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

from faltung.algorithms.arithmetic import family_name, form_of, math_of
from faltung.algorithms.base import Family, Request
from faltung.algorithms.costs import Work, add, add_traffic, copy_kind, matrix_cycles
from faltung.algorithms.shapes import Window, even_chunk, pixel_block, plain_tile, thriftiest_tile
from faltung.algorithms.wgrad.patches import PatchSchedule, can_share, enough_shares, share_counts
from faltung.algorithms.wgrad.summing import repair_of
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.target import Target
from faltung.kernels.matrix import bands_bytes, factor_parts, matrix_tile
from faltung.kernels.paired import Pairing, PairScratch, Planes
from faltung.kernels.tile import Tile
from faltung.problem.frozen import dataclass
from faltung.problem.nest import MATRIX_SIDE, Nest, Shape, dense_strides, dot
from faltung.problem.values import changed, lazy
from faltung.system.caches import lay_out, odd_lines

_MOST_ROWS = 1200
_DEEPEST = 1024  # words


@dataclass(frozen=True)
class PairedSchedule(PatchSchedule):
    """The nest stays in floats, and the tile has the terms."""

    matrix: bool
    apart: bool
    repairing_tile: Tile

    @property
    def description(self) -> str:
        unit = "on the matrix unit" if self.matrix else "pixels in pairs"
        return (
            f"{unit}, {self.tile.rows}x{self.tile.width} tile, {prod(self.piece)} rows by "
            f"{self.chunk} channels, {self.shares} shares in blocks of {prod(self.block)}"
        )

    @property
    def math(self) -> str:  # type: ignore[override]
        return math_of(self.tile.terms)

    @property
    def form(self) -> str | None:  # type: ignore[override]
        return form_of(self.tile.terms, self.matrix)

    @property
    def uses_matrix_unit(self) -> bool:
        return self.matrix

    @property
    def arithmetic(self) -> Hashable:
        return self.block, self.shares, self.apart, self.form

    @property
    def blocks(self) -> int:
        return prod(map(ceil_div, self.nest.pixels, self.block))

    @lazy
    def direct(self) -> PatchSchedule | None:
        return repair_of(changed(self, tile=self.repairing_tile))

    @property
    def method(self) -> Pairing:
        return Pairing(
            self.tile,
            self.block,
            self._window.source,
            self._planes,
            self.depth,
            self._panel_words,
            self._planes_words if self._parts == 2 else None,
            self._panels_words if self._parts == 2 else None,
            PairScratch(*self._layout[0][1:]),
        )

    @property
    def method_bytes(self) -> int:
        return self._layout[1]

    @property
    def is_dense(self) -> bool:
        """Whether neighbouring pixels of dy read neighbours in the window."""
        source = self._window.source
        axes = zip(source.pixel_strides, source.strides, self.block, strict=True)
        return all(step == stride or count == 1 for step, stride, count in axes)

    @lazy
    def depth(self) -> int:
        last = dot([count - 1 for count in self.block], dense_strides(self._window.extents))
        return round_up(last // 2 + 1, MATRIX_SIDE if self.matrix else 1)

    @lazy
    def _window(self) -> Window:
        summed = (self.piece[0], 1, 1, 1) if self.apart else self.piece
        return Window.around(self.nest, "piece", self.block, summed, self.tile.lanes)

    @property
    def _windows(self) -> int:
        return prod(self.piece[1:]) if self.apart else 1

    @lazy
    def _planes(self) -> Planes:
        window, kernel = self._window, self.piece[1:]
        taps = tuple(step // window.source.strides[3] for step in window.source.step_strides[1:])
        reach = 0 if self.apart else dot([count - 1 for count in kernel], taps)
        length = round_up(max(prod(window.extents), reach + 2 * self.depth), 2 * MATRIX_SIDE)
        channel = 2 * odd_lines(self._windows * length // 2, self.nest.dtype)
        taps = dense_strides(kernel, length) if self.apart else taps
        return Planes(window.extents, length, channel, taps, self.apart)

    @property
    def _parts(self) -> int:
        return factor_parts(self.tile.terms)

    @property
    def _planes_words(self) -> int:
        """A band of the matrix unit may reach beyond the last channel."""
        return (self.piece[0] + MATRIX_SIDE * self.matrix) * self._planes.channel // 2

    @property
    def _panel_words(self) -> int:
        return (max(self.depth, ceil_div(prod(self._window.extents), 2)) + 1) * self.tile.width

    @property
    def _panels_words(self) -> int:
        return self._panel_words * (self.chunk // self.tile.width)

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        size, rows = self.nest.dtype.itemsize, prod(self.piece)
        return lay_out(
            self.own_sums_bytes,
            8 * rows,
            8 * rows,
            size * self._window.size,
            size * self._planes_words * self._parts,
            size * self._panels_words * self._parts,
            bands_bytes(rows) * self.matrix,
        )

    def work(self, target: Target) -> Work:
        nest, tile, size = self.nest, self.tile, self.nest.dtype.itemsize
        rows, (channels, *kernel) = prod(self.piece), self.piece
        blocks, panels = self.tasks // self.shares * self.blocks, self.chunk // tile.width
        counts, pixels = self.finishing_counts(target), prod(self._window.extents)
        if self.matrix:
            bands = prod(kernel) * ceil_div(channels, MATRIX_SIDE)
            add(counts, "fma_cycle", blocks * panels * matrix_cycles(tile.terms, bands, self.depth))
            add(counts, "row", 2 * self.tasks * rows)
        else:
            add(counts, "fma_cycle", blocks * panels * self.depth * tile.cycles(rows))
            add(counts, "tile", blocks * panels * ceil_div(rows, tile.rows))
        add(counts, "product", blocks * (1 + panels + 2 * self._windows))
        for name, count in self._window.counts(target).items():
            add(counts, name, blocks * self._windows * count)
        vectors = blocks * pixels * self._parts
        add(counts, "transpose", 1.5 * vectors * self._windows * ceil_div(channels, tile.lanes))
        packing = copy_kind(nest.w.channel, nest.w.axes[3])
        add(counts, packing, 1.5 * vectors * panels * tile.vectors)
        images = size * prod(nest.pixels) * nest.groups * (nest.inputs + nest.outputs)
        moved = size * blocks * prod(self.block) * (channels + self.chunk)
        add_traffic(counts, target, moved, images)
        add_traffic(counts, target, 2 * blocks * self.sums_bytes, self.scratch_bytes)
        return self.with_combining(counts, target)


def paired_family(nest: Nest, special: Nest, request: Request) -> Family:
    """`special` is the same nest, with the terms and the unit to use."""
    target = request.target
    if special.matrix:
        tile = matrix_tile(target.lanes(nest.dtype), special.terms)
    else:
        tile = thriftiest_tile(special, target, rows=min(prod(nest.reduction), 240))
    repairing, taps = plain_tile(target, tile), prod(nest.kernel)

    def build(
        inputs: int, outputs: int, pixels: int, shares: int, staging: str
    ) -> PairedSchedule | None:
        channels = even_chunk(nest.inputs, MATRIX_SIDE, min(inputs, _MOST_ROWS // taps))
        piece = (min(channels, nest.inputs), *nest.kernel[1:])
        chunk = even_chunk(nest.outputs, tile.width, outputs)
        block = pixel_block(nest, tile, pixels)
        blocks = prod(map(ceil_div, nest.pixels, block))
        if prod(piece) > 2 * _MOST_ROWS or not can_share(nest, blocks, shares):
            return None
        shape = nest, tile, piece, chunk, block, shares
        schedule = PairedSchedule(*shape, special.matrix, staging == "tap", repairing)
        return schedule if schedule.is_dense and schedule.depth <= _DEEPEST else None

    stagings = ["block", "tap"] if taps > 1 else ["block"]
    knobs: dict[str, Sequence[Any]] = {
        "inputs": (32, 128, 256),
        "outputs": (64, 128, 256),
        "pixels": (128, 256, 512),
        "shares": share_counts(request),
        "staging": stagings,
    }
    likely = [
        (*sizes, enough_shares(nest, 8, request.threads, *sizes), staging)
        for sizes in ((256 if taps == 1 else 32, outputs, 512) for outputs in (128, 256))
        for staging in stagings
    ]
    return Family(family_name(special), build, knobs, likely)
