"""How one axis is cut into tiles: what each reads, and which part of its result counts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import ceil, floor, lcm
from typing import NamedTuple

from faltung.dask._sources import ranges_between
from faltung.graph.analysis.reach import Reach
from faltung.pickles import stored


@stored("dask.Share")
class Share(NamedTuple):
    """What the tiles give of one output. Places count from the start of the whole output."""

    axis: int
    origins: tuple[int, ...]  # of each tile's result
    kept: tuple[range, ...]  # of each tile's result; where they overlap, they are blended
    chunks: tuple[range, ...]


@stored("dask.Cut")
class Cut(NamedTuple):
    reads: tuple[range, ...]
    shares: tuple[Share, ...] = ()  # for each output, unless the axis is left whole


class Growth(NamedTuple):
    """An output's axis: its size for one tile, and what it gains with each further input."""

    axis: int
    size: int
    scale: Fraction


def whole(size: int) -> Cut:
    return Cut((range(size),))


def sliding(
    axis: int, edges: Iterable[int], outputs: int, span: int = 1, stride: int = 1, padding: int = 0
) -> Cut:
    """For a convolution without padding of its own: the tiles bring theirs."""
    (kept,) = _output_chunks(edges, [Fraction(1, stride)], [outputs])
    reads = (
        range(k.start * stride - padding, (k.stop - 1) * stride - padding + span) for k in kept
    )
    return Cut(tuple(reads), (Share(axis, tuple(k.start for k in kept), kept, kept),))


class ExactCuts:
    """Cuts that leave each output as it is for the whole axis, which has this size."""

    def __init__(self, reach: Reach, size: int, axis: int) -> None:
        self._reach, self._size, self._axis = reach, size, axis
        self.alignment = step = reach.alignment
        if beyond := (size - reach.size) % step:
            raise ValueError(
                f"the model takes a size of {reach.size} on axis {axis} and moves in steps of "
                f"{step}, so x may have {size - beyond} or {size - beyond + step} there, "
                f"but has {size}; pad or crop it"
            )
        self._outputs = reach.output_sizes(size)
        before, after = self._spare([range(0)] * len(self._outputs))
        self.halo = -before, max(size - after, 0)

    def along(self, edges: Iterable[int]) -> Cut:
        """A tile for each chunk between these edges, as small as it can be."""
        chunks, reads = self._chunks(edges), []
        most = max(self._aligned(self._size - self._reach.least_size), 0)
        for kept in zip(*chunks, strict=True):
            before, after = (max(spare, 0) for spare in self._spare(kept))
            before = min(before, most)
            reads.append(range(before, self._size - min(after, most - before)))
        return self._cut(reads, chunks)

    def into(self, tile: int) -> Cut:
        """Tiles of one size, which is the largest that fits within `tile`."""
        size = self._size + self._aligned(tile - self._size)
        least = max(sum(self.halo) + self.alignment, self._reach.least_size)
        least = min(self._size - self._aligned(self._size - least), self._size)
        if size < least:
            raise ValueError(
                f"a tile needs a size of at least {least} on axis {self._axis}, for a halo of "
                f"{self.halo} and an alignment of {self.alignment}, but has {tile}; "
                "with smaller tiles, pass `overlap` to blend them"
            )
        step = self._aligned(size - sum(self.halo))
        chunks = self._chunks(range(step, self._size, step))
        spares = (self._spare(kept)[0] for kept in zip(*chunks, strict=True))
        starts = (min(max(spare, 0), self._size - size) for spare in spares)
        return self._cut([range(start, start + size) for start in starts], chunks)

    def _chunks(self, edges: Iterable[int]) -> list[tuple[range, ...]]:
        return _output_chunks(edges, [trace.scale for trace in self._reach.outputs], self._outputs)

    def _spare(self, kept: Sequence[range]) -> tuple[int, int]:
        """How much can go at each end of the input, so that these parts of the outputs hold."""
        each = list(zip(self._reach.outputs, self._outputs, kept, strict=True))
        before = min((k.start - trace.wrong[0]) / trace.scale for trace, _, k in each)
        after = min((size - k.stop - trace.wrong[1]) / trace.scale for trace, size, k in each)
        return self._aligned(before), self._aligned(after)

    def _aligned(self, size: Fraction | int) -> int:
        return floor(size) // self.alignment * self.alignment

    def _cut(self, reads: Sequence[range], chunks: Sequence[tuple[range, ...]]) -> Cut:
        """Neighbouring chunks that would read the same share a tile."""
        firsts = [i for i, read in enumerate(reads) if i == 0 or read != reads[i - 1]]
        tiles, shares = tuple(reads[i] for i in firsts), []
        for size in set(map(len, tiles)):
            self._reach.check(size)
        for trace, own in zip(self._reach.outputs, chunks, strict=True):
            origins = tuple(int(tile.start * trace.scale) for tile in tiles)
            kept = ranges_between([*(own[i].start for i in firsts), own[-1].stop])
            shares.append(Share(trace.axis, origins, kept, own))
        return Cut(tiles, tuple(shares))


def blended(axis: int, size: int, tile: int, overlap: int, growths: Sequence[Growth]) -> Cut:
    """Tiles at even steps from the start, and a last one that is flush with the end."""
    step, unit = tile - overlap, lcm(*(growth.scale.denominator for growth in growths))
    least = max(0, *(ceil(tile - growth.size / growth.scale) for growth in growths))
    if not least <= overlap < tile:
        raise ValueError(
            f"overlap must be from {least} to {tile - 1} on axis {axis}, got {overlap}"
        )
    if step % unit or (size - tile) % unit:
        raise ValueError(
            f"the model moves in steps of {unit} on axis {axis}, so that must divide both the size "
            f"of x less the tile, {size - tile}, and the tile less the overlap, {step}"
        )
    starts, shares = [*range(0, size - tile, step), size - tile], []
    for growth in growths:
        origins = tuple(int(start * growth.scale) for start in starts)
        kept = tuple(range(origin, origin + growth.size) for origin in origins)
        (chunks,) = _output_chunks(range(step, size, step), [growth.scale], [kept[-1].stop])
        shares.append(Share(growth.axis, origins, kept, chunks))
    return Cut(tuple(range(start, start + tile) for start in starts), tuple(shares))


def _output_chunks(
    edges: Iterable[int], scales: Sequence[Fraction], sizes: Sequence[int]
) -> list[tuple[range, ...]]:
    """The input's edges, scaled for each output, but for those that would leave one nothing."""
    rows = [[0] * len(sizes)]
    for edge in edges:
        row = [ceil(edge * scale) for scale in scales]
        if all(a < b < size for a, b, size in zip(rows[-1], row, sizes, strict=True)):
            rows.append(row)
    return [ranges_between(column) for column in zip(*rows, sizes, strict=True)]
