"""The one copy: any strided matrix into rows of whole vectors."""

from __future__ import annotations

from collections.abc import Callable

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import Const, ceil_div, is_known, maximum, minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.problem.frozen import dataclass

_SEGMENT_BYTES = 16  # shuffles within these parts of a register are the cheap ones


def transpose(rows: list[Vector]) -> list[Vector]:
    """Transpose a square of vectors: within segments first, then segment by segment."""
    lanes = len(rows)
    segment = min(lanes, _SEGMENT_BYTES // rows[0].dtype.itemsize)
    half = segment // 2
    zipped = [i // segment * segment + i % segment // 2 + i % 2 * lanes for i in range(lanes)]
    for _ in range(segment.bit_length() - 1):
        rows = [
            rows[first + i].shuffle(rows[first + i + half], [lane + upper for lane in zipped])
            for first in range(0, lanes, segment)
            for i in range(half)
            for upper in (0, half)
        ]
    while segment < lanes:
        lower = [i - segment + lanes if i & segment else i for i in range(lanes)]
        rows = [
            rows[i & ~segment].shuffle(rows[i | segment], [lane + (i & segment) for lane in lower])
            for i in range(lanes)
        ]
        segment *= 2
    return rows


def deinterleaved(vectors: list[Vector]) -> list[Vector]:
    """A vector for each channel, from pixels with as many channels as there are vectors."""
    count, lanes = len(vectors), vectors[0].lanes
    if count % 2 == 0:
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        halves = ([a.shuffle(b, range(odd, 2 * lanes, 2)) for a, b in pairs] for odd in (0, 1))
        return [vector for pair in zip(*map(deinterleaved, halves), strict=True) for vector in pair]
    # A channel's elements are all in different lanes.
    places = [range(c, count * lanes, count) for c in range(count)]
    blends = (_blended(vectors, {n % lanes: n // lanes for n in each}) for each in places)
    return [v.shuffle(v, [n % lanes for n in each]) for v, each in zip(blends, places, strict=True)]


def interleaved(channels: list[Vector]) -> list[Vector]:
    """The inverse of `deinterleaved`."""
    count, lanes = len(channels), channels[0].lanes
    if count % 2 == 0:
        zipped = [i // 2 + i % 2 * lanes for i in range(2 * lanes)]
        pairs = zip(interleaved(channels[::2]), interleaved(channels[1::2]), strict=True)
        return [a.shuffle(b, zipped[at : at + lanes]) for a, b in pairs for at in (0, lanes)]
    inverse = pow(count, -1, lanes)
    moved = [
        v.shuffle(v, [(i - c) * inverse % lanes for i in range(lanes)])
        for c, v in enumerate(channels)
    ]
    return [
        _blended(moved, {i: (n * lanes + i) % count for i in range(lanes)}) for n in range(count)
    ]


def _blended(vectors: list[Vector], sources: dict[int, int]) -> Vector:
    """Each lane comes from the same lane of the vector that is named for it."""
    result, lanes = vectors[0], len(sources)
    for n, vector in enumerate(vectors[1:], 1):
        result = result.shuffle(vector, [i + lanes * (sources[i] == n) for i in range(lanes)])
    return result


def lane_sums(rows: list[Vector]) -> Vector:
    """Lane i of the result is the sum of all lanes of row i."""
    lanes = len(rows)
    segment = min(lanes, _SEGMENT_BYTES // rows[0].dtype.itemsize)
    half = segment // 2
    evens = [
        i // segment * segment + i % half * 2 + i % segment // half * lanes for i in range(lanes)
    ]
    picks = [(evens, [lane + 1 for lane in evens])] * (segment.bit_length() - 1)
    while segment < lanes:
        own = [i + lanes if i & segment else i for i in range(lanes)]
        picks.append((own, [i ^ segment for i in own]))
        segment *= 2
    for first, second in picks:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [a.shuffle(b, first) + a.shuffle(b, second) for a, b in pairs]
    return rows[0]


def copy_rows(
    builder: Builder,
    source: Pointer,
    strides: tuple[int, int],
    target: Pointer,
    pitch: int,
    shape: tuple[int, int],
    change: Callable[[Vector], Vector] | None = None,
) -> None:
    """target[i * pitch + j] = change(source[i * strides[0] + j * strides[1]]).

    Each row's last vector is stored whole, filled up with harmless numbers. The next row's first
    is always stored later, so a pitch may leave no room for them.
    """
    (row_stride, lane_stride), (rows, columns), lanes = strides, shape, source.lanes
    change = change or (lambda vector: vector)
    if is_known(row_stride, 1):
        last = (columns - 1) // lanes * lanes
        for done in builder.range(columns, step=lanes):
            column = select(pitch < last + lanes, last - done, done)
            lines = [source + minimum(column + j, columns - 1) * lane_stride for j in range(lanes)]
            for row, count in builder.vectors(rows, lanes):
                for i, vector in enumerate(transpose([(line + row).load(count) for line in lines])):
                    with builder.when(count is None or i < count):
                        (target + ((row + i) * pitch + column)).store(change(vector))
        return
    if is_known(lane_stride, 1):
        dense = (row_stride == columns) & (pitch == columns)
        rows, columns = select(dense, 1, rows), select(dense, rows * columns, columns)
    whole_rows = 0
    if is_known(lane_stride, 1) and source.dtype.kind != "f":
        # Bytes have no masked load, and any integer is harmless: read on into the next rows.
        whole_rows = select(row_stride == columns, maximum(rows - ceil_div(lanes, columns), 0), 0)
        for row in builder.range(whole_rows):
            for column in builder.range(columns, step=lanes):
                (target + (row * pitch + column)).store((source + (row * columns + column)).load())
    for row in builder.range(rows, whole_rows):
        line, copy = source + row * row_stride, target + row * pitch
        for column, count in builder.vectors(columns, lanes):
            vector = (line + column * lane_stride).load(count, lane_stride)
            (copy + column).store(change(vector))


@dataclass(frozen=True)
class Slices:
    """The target's columns come in slices of a constant `width`, which lie `distance` apart."""

    width: int
    distance: int

    def place(self, target: Pointer, column: int) -> Pointer:
        return target + column // self.width * self.distance

    def copy(
        self,
        builder: Builder,
        source: Pointer,
        row_stride: int,
        target: Pointer,
        pitch: int,
        shape: tuple[int, int],
    ) -> None:
        """As `copy_rows`, for contiguous rows. Each is visited once for all of its whole slices."""
        (rows, columns), starts = shape, range(0, self.width, source.lanes)
        whole = columns // self.width * self.width
        for row in builder.range(select(whole > 0, rows, 0)):
            copy = builder.variable(target + row * pitch)
            for first in builder.range(whole, step=self.width):
                line = source + (row * row_stride + first)
                copy.value.store_all([(line + column).load() for column in starts])
                copy.value += self.distance
        with builder.when(whole < columns):
            last, strides = self.place(target, whole), (row_stride, Const(1))
            copy_rows(builder, source + whole, strides, last, pitch, (rows, columns - whole))


def fill_with_zeros(builder: Builder, target: Pointer, count: int, zero: int | None = None) -> None:
    """Or with what stands for them. Whole vectors are stored, here too."""
    vector = builder.zero(target.dtype).like(0 if zero is None else zero)
    for start in builder.range(count, step=target.lanes):
        (target + start).store(vector)


@routine
def add_round(builder: Builder, totals: Pointer, sums: Pointer, count: int, earlier: int) -> None:
    """Add one round of a long sum to the totals of the `earlier` ones, if there are any."""
    for start in builder.range(count, step=sums.lanes):
        value, total = (sums + start).load(), totals + start
        total.store(value.where(value.like(earlier) > 0, value + total.load()))
