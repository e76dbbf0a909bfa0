"""The register tile's product on the matrix unit: two bands of x by a panel of 32 outputs.

                        w   ┌────┬────┐
    a band is 16 rows   │   │ 6  │ 7  │  16 words of depth
    at one stride     ┌─┴─┐ ├────┼────┤
                      │ 4 │ │ 0  │ 1  │  the numbers are registers
                      │ 5 │ │ 2  │ 3  │
                      └───┘ └────┴────┘

Rows of x that lie a few strides apart share a band, so one runs on through the halo of a padded
window into its next line. What it sums for the rows between is not used.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import ceil_div, minimum, select
from faltung.jit.matrix_unit import MatrixUnit
from faltung.jit.pointers import BYTES, WORDS, Pointer
from faltung.jit.storage import SPLIT_LIFT
from faltung.jit.vectors import Vector
from faltung.kernels.tile import Product, Series, Store, Tile, finish_rows, offset_at
from faltung.problem.frozen import dataclass
from faltung.problem.nest import MATRIX_SIDE as SIDE
from faltung.system.caches import CACHE_LINE

WIDTH = 2 * SIDE
_SUMS_BYTES = 4 * WIDTH * WIDTH
_X, _W = (4, 5), (6, 7)
_HIGH, _LOW = 0, 1
# The parts of x and of w that are multiplied. Each pair keeps one factor of the pair before.
_SPLIT_PARTS = (_LOW, _HIGH), (_HIGH, _HIGH), (_HIGH, _LOW)


def matrix_tile(lanes: int, terms: str | None) -> Tile:
    return Tile(WIDTH, WIDTH // lanes, lanes, terms=terms)


def factor_parts(terms: str | None) -> int:
    return 2 if terms == "split" else 1


def bands_bytes(height: int) -> int:
    """The scratch of a product with so many rows."""
    return _SUMS_BYTES + 8 * (3 * height + 3)


@dataclass(frozen=True)
class Bands:
    """How a product's rows are grouped. The distances to low parts are for split factors."""

    unit: MatrixUnit
    scratch: Pointer
    stride: int
    x_low: int
    w_low: int


class _Tables(NamedTuple):
    bands: Pointer  # their number
    starts: Pointer  # of each band, in x
    firsts: Pointer  # each band's first row, and then the height, twice
    places: Pointer  # of each row, among the sums of its pair of bands

    @classmethod
    def of(cls, bands: Bands, height: int) -> _Tables:
        count = (bands.scratch.cast(BYTES) + _SUMS_BYTES).cast(WORDS)
        return cls(count, count + 1, count + (1 + height), count + (3 + 2 * height))


@routine
def form_bands(builder: Builder, bands: Bands, rows: Pointer, height: int, tight: bool) -> None:
    """A band may reach beyond the last row, unless x is `tight`. It then begins earlier instead."""
    tables, reach = _Tables.of(bands, height), (SIDE - 1) * bands.stride
    count, start = builder.variable(0), builder.variable(0)
    for i in builder.range(height):
        distance = rows[i] - start.value
        apart = (distance < 0) | (distance > reach) | (distance % bands.stride != 0)
        with builder.when((i == 0) | apart):
            start.value = minimum(rows[i], rows[height - 1] - reach) if tight else rows[i]
            tables.starts[count.value], tables.firsts[count.value] = start.value, i
            count.value += 1
        within = (rows[i] - start.value) // bands.stride
        tables.places[i] = ((count.value - 1) % 2 * SIDE + within) * WIDTH
    tables.bands[0] = count.value
    tables.firsts[count.value] = tables.firsts[count.value + 1] = height


@routine
def multiply_bands(
    builder: Builder, tile: Tile, of: Product, series: Series, store: Store | None, bands: Bands
) -> None:
    """As `multiply`, where each 16 steps are neighbours. The vector units finish one pair of bands
    while the matrix unit multiplies the next."""
    unit, tables = bands.unit, _Tables.of(bands, of.height)
    pairs, stored = ceil_div(tables.bands[0], 2), bands.scratch.cast(of.w.dtype)
    # For each step of depth: its share of the rows that wait, and of the next panel's lines.
    share, lines = ceil_div(WIDTH * SIDE, of.depth), ceil_div(2 * SIDE, pairs)
    fetchers = [stream.fetcher(builder, series.count * pairs) for stream in series.streams]
    waiting, end, panel = (builder.variable(0) for _ in range(3))

    def finish(most: int) -> None:
        """Rows whose sums have left the matrix unit, and wait for the epilogue."""
        first, sums = waiting.value, of.sums + panel.value * series.sums
        waiting.value = minimum(first + most, end.value)
        for row in builder.range(waiting.value, first):
            totals = list(map(builder.variable, _row_sums(tile, stored + tables.places[row])))
            finish_rows(builder, tile, of, [row], totals, sums, store, panel.value * WIDTH)

    for repeat in builder.range(series.count):
        w = of.w + repeat * series.w
        next_panel = select(
            repeat == series.count - 1, series.following.address, (w + series.w).address
        )
        ahead = builder.variable(builder.pointer(next_panel, w.dtype))
        initial = _initial_sums(builder, tile, of, w, unit)
        for band in builder.range(tables.bands[0], step=2):
            for fetch in fetchers:
                fetch()
            for both in builder.branch(band + 1 < tables.bands[0]):
                starts = [of.x + tables.starts[band + i] for i in range(1 + both)]
                registers = range(2 * len(starts))
                for register in registers:
                    if initial:
                        unit.load(builder, register, initial + register % 2 * SIDE, 0)
                    else:
                        unit.clear(builder, register)
                for d in builder.range(of.depth, step=SIDE):
                    x = [start + offset_at(of.steps, d) * _in_a_word(start) for start in starts]
                    _add_products(builder, tile, bands, x, w + d * WIDTH)
                    for _ in builder.range(lines):
                        for part in range(factor_parts(tile.terms)):
                            (ahead.value + part * bands.w_low).prefetch()
                        ahead.value += CACHE_LINE // w.itemsize
                    finish(share)
                for register in registers:
                    corner = register // 2 * SIDE * WIDTH + register % 2 * SIDE
                    unit.store(builder, register, stored + corner, WIDTH)
            waiting.value, end.value = tables.firsts[band], tables.firsts[band + 2]
            panel.value = repeat
    finish(WIDTH)


def _add_products(
    builder: Builder, tile: Tile, bands: Bands, x: Sequence[Pointer], w: Pointer
) -> None:
    """One step of depth. A register is loaded just before its first product."""
    unit, held = bands.unit, dict[int, int]()
    terms = "uint8" if tile.terms == "uint8" else "bfloat16"
    for x_part, w_part in _SPLIT_PARTS if tile.terms == "split" else [(_HIGH, _HIGH)]:
        for i, band in enumerate(x):
            for j in range(2):
                if held.get(_W[j]) != w_part:
                    unit.load(builder, _W[j], w + (j * SIDE + w_part * bands.w_low), WIDTH)
                if held.get(_X[i]) != x_part:
                    unit.load(builder, _X[i], band + x_part * bands.x_low, bands.stride)
                held[_X[i]], held[_W[j]] = x_part, w_part
                unit.add_product(builder, 2 * i + j, _X[i], _W[j], terms)


def _initial_sums(
    builder: Builder, tile: Tile, of: Product, w: Pointer, unit: MatrixUnit
) -> Pointer | None:
    """Less what a row gives in which every byte stands for zero."""
    if of.zero is None:
        return None
    row, sums = builder.stack(SIDE, w.dtype), builder.stack(WIDTH, w.dtype)
    for k in range(0, SIDE, tile.lanes):
        (row + k).store(builder.zero(w.dtype).like(of.zero * 0x01010101))
    unit.load(builder, _X[0], row, 0)
    for j in range(2):
        unit.clear(builder, j)
    for d in builder.range(select(of.zero == 0, 0, of.depth), step=SIDE):
        for j in range(2):
            unit.load(builder, _W[j], w + (d * WIDTH + j * SIDE), WIDTH)
            unit.add_product(builder, j, _X[0], _W[j], "uint8")
    for j in range(2):
        unit.store(builder, j, sums + j * SIDE, 0)  # all of its rows are alike
    for k in range(0, WIDTH, tile.lanes):
        (sums + k).store(0 - (sums + k).load())
    return sums


def _row_sums(tile: Tile, start: Pointer) -> list[Vector]:
    """Both factors of a split product were lifted."""
    sums = [(start + k).load() for k in range(0, WIDTH, tile.lanes)]
    return [vector * SPLIT_LIFT**-2 for vector in sums] if tile.terms == "split" else sums


def _in_a_word(x: Pointer) -> int:
    return 4 // x.itemsize
