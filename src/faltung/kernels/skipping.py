"""The register tile's product for an x that is mostly zero, as it is after a ReLU.

    sums[i, :] += Σ x[i, d] * w[d, :]        over the d where x[i, d] is not zero

One row of x meets several panels at once. Its depth is taken in segments, whose weights stay in L1
while the rows pass, and a word has a bit for each nonzero of a segment. The terms come in the
order of the dense tile, so the sums are the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from functools import reduce
from operator import add

from faltung.jit.builder import Builder, Variable
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, count_bits, lowest_bit, minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.tile import (
    BUSY_SUMS,
    Offsets,
    Product,
    Series,
    Store,
    Tile,
    finish_rows,
    offset_at,
)
from faltung.problem.dtypes import INT32
from faltung.problem.frozen import dataclass
from faltung.system.caches import CACHE_LINE

LONGEST_SEGMENT = 64
_SAMPLED_ROWS, _SAMPLED_STEPS = 6, 3


class Verdict(IntEnum):
    """On a product's x. It holds for all the outputs of a block, as the words of bits do."""

    UNKNOWN = 0
    DENSE = 1
    SPARSE = 2


def panels_at_once(tile: Tile) -> int:
    return ceil_div(BUSY_SUMS, tile.vectors)


@dataclass(frozen=True)
class Skipping:
    """So many steps in a `run` are neighbours in x. The sums of so many `rows` are carried
    from one segment to the next. Skipping pays up to a `density` of so many percent."""

    run: int
    segment: int
    rows: int
    density: int
    stride: int | None = Const(1)  # from one step to the next in x, if that is even

    def carried(self, tile: Tile) -> int:
        return self.rows * panels_at_once(tile) * tile.width

    def record_words(self, rows: int, depth: int) -> int:
        """Of a product: its verdict, and then each segment's words for all rows."""
        return 1 + rows * ceil_div(depth, self.run) * ceil_div(self.run, self.segment)


@routine
def survey(builder: Builder, of: Product, how: Skipping, record: Pointer) -> None:
    """The verdict rests on a few rows, from all over the block."""
    nonzeros, seen = builder.variable(0), builder.variable(0)
    apart = ceil_div(of.height, _SAMPLED_ROWS) | 1
    for d, length in _segments(builder, of.depth, how):
        for row in builder.range(of.height, minimum(d // LONGEST_SEGMENT, of.height - 1), apart):
            start = of.x + (offset_at(of.rows, row) + offset_at(of.steps, d))
            nonzeros.value += count_bits(_nonzeros(builder, start, length, how.segment))
            seen.value += length
    is_sparse = 100 * nonzeros.value < how.density * seen.value
    record[0] = select(is_sparse, Verdict.SPARSE, Verdict.DENSE)
    for row in builder.range(select(is_sparse, of.height, 0)):
        x, word = of.x + offset_at(of.rows, row), builder.variable(record + (1 + row))
        for d, length in _segments(builder, of.depth, how):
            word.value[0] = _nonzeros(builder, x + offset_at(of.steps, d), length, how.segment)
            word.value += of.height


@routine
def survey_across(
    builder: Builder, of: Product, how: Skipping, record: Pointer, apart: int
) -> None:
    """The same where a vector of x holds rows, which lie so far `apart`. Each lane gathers the bits
    of one.

    The rows fill whole vectors.
    """
    lanes, halves = of.x.lanes, (record + 1).cast(INT32)
    nonzeros, seen = builder.variable(0), builder.variable(0)
    steps, vectors = of.steps if how.stride is None else how.stride, of.height // lanes

    def first_row(vector: int) -> int:
        return vector // apart * apart * lanes + vector % apart

    for d in builder.range(of.depth, step=_SAMPLED_STEPS):
        sample = (of.x + (offset_at(of.rows, first_row(d % vectors)) + offset_at(steps, d))).load()
        nonzeros.value += count_bits((~sample.equals(0)).bits())
        seen.value += lanes
    is_sparse = 100 * nonzeros.value < how.density * seen.value
    record[0] = select(is_sparse, Verdict.SPARSE, Verdict.DENSE)
    for row in map(first_row, builder.range(select(is_sparse, vectors, 0))):
        x, word = of.x + offset_at(of.rows, row), builder.variable(halves + 2 * row)
        for d, length in _segments(builder, of.depth, how):
            for half in (0, 1):
                bits, end = builder.variable(builder.zero(INT32)), minimum(length, 32 * half + 32)
                for back in builder.range(end - 32 * half):
                    is_zero = (x + offset_at(steps, d + end - 1 - back)).load().equals(0)
                    bits.value = bits.value + bits.value + bits.value.like(1).where(is_zero, 0)
                (word.value + half).store(bits.value, None, 2 * apart)
            word.value += 2 * of.height


@routine
def multiply_nonzeros(
    builder: Builder,
    tile: Tile,
    of: Product,
    series: Series,
    store: Store | None,
    how: Skipping,
    record: Pointer,
    scratch: Pointer,
) -> int:
    """As `multiply`, for the first panels of the series. Returns how many.

    It stops at panels with a weight that is not finite, which no zero may skip.
    """
    group, zero = panels_at_once(tile), builder.zero(of.w.dtype)
    wide, done = replace(tile, vectors=group * tile.vectors), builder.variable(0)
    fetchers = [
        stream.fetcher(builder, ceil_div(series.count, group) * of.height)
        for stream in series.streams
    ]

    def finish(first: int, row: int, totals: list[Variable[Vector]]) -> None:
        for fetch in fetchers:
            fetch()
        sums, channel = of.sums + first * series.sums, first * tile.width
        finish_rows(builder, wide, of, [row], totals, sums, store, channel)

    with builder.loop() as leave_if:
        first = done.value
        leave_if(first + group > series.count)
        panels = [of.w + (first + p) * series.w for p in range(group)]
        following = select(
            first + group == series.count, series.following.address, (panels[-1] + series.w).address
        )
        for top in builder.range(of.height, step=how.rows):
            end, words = minimum(top + how.rows, of.height), builder.variable(record + 1)
            for d, length in _segments(builder, of.depth, how):
                weights, last = [panel + d * tile.width for panel in panels], d + length == of.depth
                with builder.when(top == 0):
                    leave_if(_has_non_finite(builder, tile, weights, length))
                after = select(last, following, (weights[0] + length * tile.width).address)
                ahead = builder.variable(builder.pointer(after, of.w.dtype))
                lines = ceil_div(length * tile.width * of.w.itemsize, CACHE_LINE * (end - top))
                (x, steps), bits = _from_step(of, how, d), words.value
                words.value += of.height
                for finished in builder.branch(last):
                    for row in builder.range(end, top):
                        for _ in builder.range(lines):
                            for p in range(group):
                                (ahead.value + p * series.w).prefetch()
                            ahead.value += CACHE_LINE // of.w.itemsize
                        # Of a weight gradient's rows, many have nothing to add.
                        is_idle = how.stride is None and finished and _is_idle(of, d, bits[row])
                        with builder.when(is_idle == 0):
                            carried = scratch + (row - top) * wide.width
                            totals = [builder.variable(zero) for _ in range(wide.vectors)]
                            with builder.when(d > 0):
                                for j, total in enumerate(totals):
                                    total.value = (carried + j * tile.lanes).load()
                            line = x + offset_at(of.rows, row)
                            _add_terms(builder, tile, line, steps, bits[row], weights, totals)
                            if finished:
                                finish(first, row, totals)
                            else:
                                carried.store_all([total.value for total in totals])
        done.value = first + group
    return done.value


def _from_step(of: Product, how: Skipping, d: int) -> tuple[Pointer, Offsets]:
    """Where x starts for a segment, and the offsets of its steps from there."""
    if how.stride is None:
        return of.x, of.steps + d
    return of.x + offset_at(of.steps, d), how.stride


def _is_idle(of: Product, d: int, bits: int) -> int:
    return select((bits | d == 0) & (of.resume != 0), 1, 0)


def _add_terms(
    builder: Builder,
    tile: Tile,
    x: Pointer,
    steps: Offsets,
    bits: int,
    weights: list[Pointer],
    totals: list[Variable[Vector]],
) -> None:
    left = builder.variable(bits)
    with builder.when(bits != 0), builder.loop() as leave_if:
        d = lowest_bit(left.value)
        left.value &= left.value - 1
        value = (x + offset_at(steps, d)).broadcast()
        for j, total in enumerate(totals):
            row = weights[j // tile.vectors] + d * tile.width
            total.value = value.fma((row + j % tile.vectors * tile.lanes).load(), total.value)
        leave_if(left.value == 0)


def _segments(builder: Builder, depth: int, skipping: Skipping) -> Iterator[tuple[int, int]]:
    """Loop over their first steps and their lengths."""
    for run in builder.range(depth, step=skipping.run):
        end = minimum(run + skipping.run, depth)
        for d in builder.range(end, run, skipping.segment):
            yield d, minimum(skipping.segment, end - d)


def _nonzeros(builder: Builder, start: Pointer, length: int, usual: int) -> int:
    """A bit for each, and for each NaN."""
    bits = builder.variable(0)
    for whole in builder.branch(length == usual):
        unrolled = ((d, None) for d in range(0, usual, start.lanes))
        for d, count in unrolled if whole else builder.vectors(length, start.lanes):
            bits.value |= (~(start + d).load(count).equals(0)).bits() << d
    return bits.value


def _has_non_finite(builder: Builder, tile: Tile, weights: list[Pointer], depth: int) -> object:
    """What a row of zeros gives. Reading them in order is also the quickest way into L1."""
    places = [panel + j * tile.lanes for panel in weights for j in range(tile.vectors)]
    totals = [builder.variable(builder.zero(place.dtype)) for place in places]
    for d in builder.range(depth):
        for place, total in zip(places, totals, strict=True):
            total.value = (place + d * tile.width).load().fma(0.0, total.value)
    return reduce(add, (total.value for total in totals)).is_nan().any()
