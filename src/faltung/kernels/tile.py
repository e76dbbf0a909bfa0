"""The register tile, which does nearly all multiplications in faltung.

    sums[i, :] += Σ_d x[rows[i] + steps[d]] * w[d, :]

    x: anywhere in memory       w: a panel, packed        sums: in registers
                                ┌──────────────────┐      ┌──────────────────┐
    rows[i] + steps[d]    depth │ vectors * lanes  │ rows │ vectors * lanes  │
                                └──────────────────┘      └──────────────────┘

The two offset tables turn any convolution into this product without unfolding it: `rows` places
the pixels, and `steps` the taps and channels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import product

from faltung.jit.arguments import Static
from faltung.jit.builder import Builder, Variable
from faltung.jit.compiler import routine
from faltung.jit.dot_products import add_dot, add_square
from faltung.jit.integers import ceil_div, is_known, maximum, minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.target import Target
from faltung.jit.vectors import Vector
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand
from faltung.kernels.streams import Stream
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot
from faltung.system.caches import CACHE_LINE

Offsets = Pointer | int  # a table, or a stride
_UNROLL = 4
BUSY_SUMS = 8  # two FMA units with a latency of four cycles
_LOAD_PACE = 1.17  # where loads are the limit, they do not reach two a cycle
_MOST_ROWS = 8  # each row takes a general register


@dataclass(frozen=True)
class Tile(Static):
    """With `depthwise`, x supplies a vector of channels in place of one number for all lanes.

    `group` is then the inputs and the outputs of each group. Its outputs share one input at a time.
    With `terms`, each element of x and of w is a word of them, and each product a dot product.
    """

    rows: int
    vectors: int
    lanes: int
    depthwise: bool = False
    group: tuple[int, int] = (1, 1)
    terms: str | None = None
    pace: float = 1.0  # the time of a product, over an FMA's
    squares: bool = False  # one instruction takes two rows, two outputs and two steps of depth

    def inputs_of(self, outputs: int) -> int:
        """How many channels of x go with so many outputs of a depthwise tile."""
        return outputs // self.group[1] * self.group[0]

    def load_inputs(self, place: Pointer, vector: int) -> Vector:
        place, (inputs, outputs) = place + self.inputs_of(vector * self.lanes), self.group
        if outputs == self.lanes:
            return place.broadcast()
        x = place.load()
        return (
            x.shuffle(x, [i // outputs * inputs for i in range(self.lanes)]) if outputs > 1 else x
        )

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def heights(self) -> range:
        """Rows are shared out evenly, so no tile is too small to keep the FMA units busy."""
        lowest = max(self.rows - 2, min(self.rows, ceil_div(BUSY_SUMS, self.vectors)))
        return range(self.rows, lowest - 1, -1)

    def cycles(self, rows: int) -> float:
        """For one step of depth, with two FMAs and two loads a cycle."""
        tiles = ceil_div(rows, self.rows)
        rows = max(rows, tiles * self.heights[-1])
        loads = rows * (self.vectors if self.depthwise else 1) + tiles * self.vectors
        loading = loads * (1.0 if self.depthwise else _LOAD_PACE)
        shuffling = 1.5 if 1 < self.group[1] < self.lanes else 1.0
        return max(rows * self.vectors, loading) / 2 * shuffling * self.pace


def tiles_for(
    target: Target, lanes: int, depthwise: bool = False, terms: str | None = None
) -> list[Tile]:
    """The tallest tile of each width. Weights take a register a vector, and x takes one."""
    fused = terms in target.dots if terms else target.fma
    split = bool(terms) and not (fused or target.x86)  # each term takes a register of its own
    waiting = 0 if fused else 5 if target.isa == "avx512" else 1  # products, until they are added
    spare = target.registers - 1 - waiting - split
    pace = 1.0 if fused or not terms else 1.4  # measured on a Zen 3
    squares = f"{terms} squares" in target.dots and lanes == 4
    most = 6 if squares else _MOST_ROWS  # a square's rows stay in registers
    widths = range(1, 4 if target.registers <= 16 else 5)
    form = lanes, depthwise, (1, 1), terms, pace, squares
    return [Tile(min(most, spare // n - 1 - split), n, *form) for n in reversed(widths)]


@dataclass(frozen=True)
class Product:
    """Rows of x times a panel. It adds to what is in `sums` if `resume` is not 0."""

    x: Pointer
    rows: Offsets
    steps: Offsets
    height: int
    depth: int
    w: Pointer
    sums: Pointer
    pitch: Offsets
    resume: int
    panel_rows: Pointer | None = None  # a table of them, where w is not packed
    zero: int | None = None  # the byte that stands for a zero in x


@dataclass(frozen=True)
class Series:
    """Repeats of a product at these strides. `following` is the panel that comes after them."""

    count: int
    x: int
    w: int
    sums: int
    following: Pointer
    streams: tuple[Stream, ...] = ()  # fetched meanwhile, a few lines for each tile
    first: int = 0  # the repeats before it are done already


@dataclass(frozen=True)
class Store:
    """Sends the results through the epilogue to y, a panel's channels further for each repeat.

    `channels` is given where they may end within a panel.
    """

    output: Output
    y_rows: Pointer
    residual_rows: Pointer
    channels: int | None = None


@routine
def multiply(
    builder: Builder, tile: Tile, of: Product, series: Series, store: Store | None
) -> None:
    tiles = ceil_div(of.height, tile.rows)
    usual, taller = of.height // tiles, of.height % tiles
    # The next panel arrives from far memory bit by bit, while this one is in use.
    pace = minimum(ceil_div(_UNROLL * tile.width, tiles * _prefetches(tile, of)), _line(of))
    fetchers = [stream.fetcher(builder, series.count * tiles) for stream in series.streams]
    for repeat in builder.range(series.count, series.first):
        w = of.w + repeat * series.w
        last = repeat == series.count - 1
        next_panel = select(last, series.following.address, (w + series.w).address)
        ahead = builder.variable(builder.pointer(next_panel, w.dtype))
        fetch_ahead = partial(_prefetch, ahead, _prefetches(tile, of), pace)
        x, sums = of.x + repeat * series.x, of.sums + repeat * series.sums
        done, offsets = builder.variable(0), _sums_of_zeros(builder, tile, of, w)
        for height in tile.heights:
            lowest = height == tile.heights[-1]
            count = select(usual == height, tiles - taller, select(usual + 1 == height, taller, 0))
            start = done.value
            done.value = of.height if lowest else start + count * height
            for first in builder.range(done.value, start, height):
                for fetch in fetchers:
                    fetch()
                # Rows past the end repeat the last one, and store the same result again.
                rows = [first + i for i in range(height)]
                rows = [minimum(row, of.height - 1) for row in rows] if lowest else rows
                starts = [(x + offset_at(of.rows, row)).cast(w.dtype, x.storage) for row in rows]
                totals = accumulate(
                    builder, tile, starts, of.steps, of.depth, w, fetch_ahead, of.panel_rows
                )
                if offsets:
                    for i, total in enumerate(totals):
                        total.value -= (offsets + i % tile.vectors * tile.lanes).load()
                finish_rows(builder, tile, of, rows, totals, sums, store, repeat * tile.width)


def accumulate(
    builder: Builder,
    tile: Tile,
    starts: list[Pointer],
    steps: Offsets,
    depth: int,
    w: Pointer,
    each_round: Callable[[], None] = lambda: None,
    panel_rows: Pointer | None = None,
) -> list[Variable[Vector]]:
    """The sums of the rows that begin at `starts`, row by row."""
    totals = [builder.variable(builder.zero(w.dtype)) for _ in range(len(starts) * tile.vectors)]
    bundled = tile.group[1] > 1
    # LLVM would reorder sums of integers, and hoist the loads of dot products or on Arm, and spill.
    pinned = bundled or tile.terms or w.dtype.kind == "i" or not builder.target.x86

    def advance(first: int, count: int) -> None:
        values = [total.value for total in totals]
        for d in (first + n for n in range(count)):
            step, panel_row = offset_at(steps, d), w + offset_at(panel_rows or tile.width, d)
            weights = [(panel_row + j * tile.lanes).load() for j in range(tile.vectors)]
            for i, start in enumerate(starts):
                place = start + step
                scalar = None if tile.depthwise else place.broadcast()
                for j, weight in enumerate(weights):
                    x = scalar or tile.load_inputs(place, j)
                    value = values[cell := i * tile.vectors + j]
                    value = (
                        add_dot(value, x, weight, tile.terms)
                        if tile.terms
                        else x.fma(weight, value)
                    )
                    values[cell] = value.pinned(register=cell) if pinned else value
        for total, value in zip(totals, values, strict=True):
            total.value = value

    unrolled = depth // _UNROLL * _UNROLL
    in_squares = tile.squares and len(starts) > 1 and is_known(steps, 1)
    with (
        _in_squares(builder, tile, starts, w, totals) if in_squares else nullcontext(advance) as add
    ):
        for first in builder.range(unrolled, step=_UNROLL):
            each_round()
            add(first, _UNROLL)
    for first in builder.range(depth, unrolled):
        advance(first, 1)
    return totals


@contextmanager
def _in_squares(
    builder: Builder, tile: Tile, starts: list[Pointer], w: Pointer, totals: list[Variable[Vector]]
) -> Iterator[Callable[[int, int], None]]:
    """Meanwhile a vector has two outputs of two rows. An odd last row is paired with itself."""
    pairs = [(i, min(i + 1, len(starts) - 1)) for i in range(0, len(starts), 2)]
    cells = list(product(range(tile.vectors), (0, 2), pairs))
    squares = {cell: builder.variable(builder.zero(w.dtype)) for cell in cells}

    def advance(first: int, count: int) -> None:
        for d in (first + n for n in range(0, count, 2)):
            x = {(i, j): (starts[i] + d).pairs(starts[j] + d) for i, j in pairs}
            for v in range(tile.vectors):
                upper, lower = ((w + ((d + n) * tile.width + 4 * v)).load() for n in (0, 1))
                for k, pair in product((0, 2), pairs):
                    columns, total = (
                        upper.shuffle(lower, [k, k + 4, k + 1, k + 5]),
                        squares[v, k, pair],
                    )
                    total.value = add_square(
                        total.value, x[pair], columns, str(tile.terms)
                    ).pinned()

    yield advance
    for v, pair in product(range(tile.vectors), pairs):
        left, right = (squares[v, k, pair].value for k in (0, 2))
        for row, lanes in zip(pair, ([0, 1, 4, 5], [2, 3, 6, 7]), strict=True):
            totals[row * tile.vectors + v].value = left.shuffle(right, lanes)


def _sums_of_zeros(builder: Builder, tile: Tile, of: Product, w: Pointer) -> Pointer | None:
    """What a row gives in which every byte stands for zero, and so every sum has too much."""
    if of.zero is None:
        return None
    row, sums = builder.stack(1), builder.stack(tile.width, w.dtype)
    row[0] = of.zero * 0x01010101
    depth = select(of.zero == 0, 0, of.depth)
    for j, total in enumerate(accumulate(builder, tile, [row.cast(w.dtype)], 0, depth, w)):
        (sums + j * tile.lanes).store(total.value)
    return sums


def finish_rows(
    builder: Builder,
    tile: Tile,
    of: Product,
    rows: list[int],
    totals: list[Variable[Vector]],
    sums: Pointer,
    store: Store | None,
    channel: int,
) -> None:
    """Every load precedes every store: rows may repeat, and y may be the residual."""
    cells = list(product(range(len(rows)), range(0, tile.width, tile.lanes)))

    def partial_sums() -> list[Pointer]:
        return [sums + offset_at(of.pitch, row) for row in rows]

    with builder.when(of.resume != 0):
        starts = partial_sums()
        for total, (i, k) in zip(totals, cells, strict=True):
            total.value += (starts[i] + k).load()
    results = [total.value for total in totals]
    by_row = [results[i : i + tile.vectors] for i in range(0, len(results), tile.vectors)]
    if store is None:
        for start, vectors in zip(partial_sums(), by_row, strict=True):
            start.store_all(vectors)
    elif store.channels is None:
        _store(builder, store, rows, by_row, channel)
    else:
        for j in range(tile.vectors):
            first, column = channel + j * tile.lanes, [[vectors[j]] for vectors in by_row]
            left = store.channels - first
            # With mask registers, one form serves whole vectors too, at no cost.
            for whole in builder.branch(builder.target.isa != "avx512" and left >= tile.lanes):
                with builder.when(whole or left > 0):
                    _store(builder, store, rows, column, first, None if whole else left)


def _store(
    builder: Builder,
    store: Store,
    rows: list[int],
    sums: list[list[Vector]],
    channel: int,
    count: int | None = None,
) -> None:
    """Each row's vectors from this channel on. With a `count` of lanes, it has only one."""
    output = store.output

    def read(row: int, k: int, operand: Operand) -> Vector:
        offset = store.residual_rows[row] if operand is output.residual else 0
        return (operand.at(channel) + offset + k * operand.channel).load(count, operand.channel)

    totals, vectors = [total for line in sums for total in line], len(sums[0])
    reads = [partial(read, row, j * totals[0].lanes) for row in rows for j in range(vectors)]
    finished = output.finish_all(builder, totals, reads)
    results = [finished[i : i + vectors] for i in range(0, len(finished), vectors)]
    starts = [output.y.at(channel) + store.y_rows[row] for row in rows]
    for start, line in zip(starts, results, strict=True):
        if count is None:
            start.store_all(line)
        else:
            start.store(line[0], count)


@routine
def fill_offsets(builder: Builder, table: Pointer, extents: Shape, strides: Shape) -> None:
    """The offsets of a box's elements, in row-major order."""
    entry = builder.variable(table)
    for index in builder.grid(extents):
        entry.value[0] = dot(index, strides)
        entry.value += 1


def _prefetch(cursor: Variable[Pointer], times: int, pace: int) -> None:
    for _ in range(times):
        cursor.value.prefetch()
        cursor.value += pace


def offset_at(offsets: Offsets, index: int) -> int:
    return offsets[index] if isinstance(offsets, Pointer) else index * offsets


def _line(of: Product) -> int:
    return CACHE_LINE // of.w.dtype.itemsize


def _prefetches(tile: Tile, of: Product) -> int:
    """In each unrolled round: enough for three tiles to fetch a whole panel."""
    return maximum(1, ceil_div(_UNROLL * tile.width, 3 * _line(of)))
