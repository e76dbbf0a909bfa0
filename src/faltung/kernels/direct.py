"""Direct summation in blocks: a box of pixels times a chunk of output channels is one task."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from math import prod

from faltung.jit.builder import Builder, Variable
from faltung.jit.integers import Const, ceil_div, minimum, select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.kernels.census import Piece, Sequel
from faltung.kernels.copies import add_round
from faltung.kernels.epilogue import Output, store_block
from faltung.kernels.lone_row import multiply_row
from faltung.kernels.matrix import Bands, form_bands, multiply_bands
from faltung.kernels.operands import Operand, block_at, input_zero
from faltung.kernels.panels import RawWeights, Reduction
from faltung.kernels.skipping import Skipping, Verdict, multiply_nonzeros, survey
from faltung.kernels.splitting import flag_words, has_huge
from faltung.kernels.streams import Lookahead, Stream
from faltung.kernels.tile import Product, Series, Store, Tile, fill_offsets, multiply
from faltung.kernels.window import TileInput, first_input
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape, View, dense_strides, dot


@dataclass(frozen=True)
class Scratch:
    """Offsets, in bytes."""

    steps: int
    x_rows: int
    y_rows: int
    residual_rows: int
    sums: int
    round_sums: int
    panel: int
    carried: int
    records: int
    window: int


@dataclass(frozen=True)
class Banding:
    """For the matrix unit: the stride within a band, its scratch, and the weights' low parts."""

    stride: int
    scratch: int
    w_low: int


@dataclass(frozen=True)
class Unsplit:
    """How a task is done whose factors must not be split. `flags` marks such panels."""

    w: View
    blocks: DirectBlocks
    flags: View


@dataclass(frozen=True)
class DirectBlocks:
    tile: Tile
    block: Shape
    chunk: int
    reduction: Reduction
    source: TileInput
    scratch: Scratch
    lookahead: Lookahead
    contiguous_steps: bool
    raw_weights: bool
    stores_from_registers: bool
    round_length: int | None  # the pieces that are added up apart, in a very long sum
    banding: Banding | None = None
    unsplit: Unsplit | None = None
    skipping: Skipping | None = None
    ragged: bool = False  # the outputs end within a panel
    lone_row: bool = False

    def grid(self, nest: Nest) -> Shape:
        """A box's groups follow each other, since their channels share the cache's lines."""
        blocks = map(ceil_div, nest.pixels, self.block)
        return (*blocks, nest.groups, ceil_div(nest.outputs, self.chunk))


def direct_kernel(
    builder: Builder, worker: Worker, nest: Nest, blocks: DirectBlocks, sequel: Sequel | None = None
) -> None:
    _sum_blocks(builder, worker, nest, blocks, worker.tasks(builder), sequel)


def _sum_blocks(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    blocks: DirectBlocks,
    indices: Iterator[int],
    sequel: Sequel | None,
) -> None:
    unsplit, unfit = blocks.unsplit, builder.variable(0) if blocks.unsplit else None
    task = DirectTask(builder, worker, blocks, worker.scratch(builder), unfit)
    grid = blocks.grid(nest)
    tabled_shape, staged_block = builder.variable(-1), builder.variable(-1)
    for index in indices:
        *position, group, chunk = unravel(index, grid)
        box, first = block_at(position, blocks.block, nest.pixels), chunk * blocks.chunk
        part = nest.crop(group, first, minimum(blocks.chunk, nest.outputs - first), box)
        if blocks.tile.depthwise:
            part = replace(part, x=part.x.moved(channel=blocks.tile.inputs_of(first)))
        if unsplit and unfit:
            flags = flag_words(builder, worker, unsplit.flags, group) + first // blocks.tile.width
            unfit.value = 0
            for panel in builder.range(ceil_div(part.outputs, blocks.tile.width)):
                unfit.value |= flags[panel]
        if not blocks.contiguous_steps:
            with builder.when(tabled_shape.value < 0):
                task.fill_step_table()
        shape = dot(box.extents, dense_strides(blocks.block))
        with builder.when(shape != tabled_shape.value):
            tabled_shape.value = shape
            task.fill_row_tables(part)
        if blocks.source.staging == "block" or blocks.skipping:
            block = index if blocks.tile.depthwise else index // grid[-1]
            with builder.when(block != staged_block.value), task.if_fit():
                staged_block.value = block
                task.begin_block(part)
        streams = blocks.lookahead.streams(builder, worker, part, part.y.moved(channel=-first))
        ahead, piece = (
            [s.part(chunk, grid[-1]) for s in streams],
            Piece(index // grid[-1], box, first, part.outputs),
        )
        task.convolve(
            part, ahead + (sequel.streams(builder, worker, piece, nest.dtype) if sequel else [])
        )
        if unsplit and unfit:
            with builder.when(unfit.value != 0):
                plain = replace(part, terms=None, matrix=False, w=unsplit.w.moved(group, first))
                again = builder.range(prod(unsplit.blocks.grid(plain)))
                _sum_blocks(builder, worker, plain, unsplit.blocks, again, None)
                tabled_shape.value = staged_block.value = -1  # it has used the same scratch
        if sequel:
            sequel.census.take(builder, worker, piece)


def sum_pixels(
    builder: Builder, worker: Worker, part: Nest, blocks: DirectBlocks, around: Box, count: int
) -> None:
    """The sums of some pixels of one block, a row for each, within another kernel's task.

    That lends the start of its scratch, where it has put their offsets in the table of x's rows.
    They all lie in the box, whose window is all that is gathered.
    """
    task, reduction = (
        DirectTask(builder, worker, blocks, worker.scratch(builder)),
        blocks.reduction,
    )
    task.fill_step_table()
    task.stage(part.within(around), Box((0, 0, 0, 0), reduction.extents))
    skipped = dot(around.start, blocks.source.pixel_strides)
    for _, product, series in task.pieces(part):
        product = replace(product, x=product.x + -skipped, height=count)
        multiply(builder, blocks.tile, product, series, None)


@dataclass(frozen=True)
class DirectTask:
    """The parts of a task. Each takes the nest, cropped to that task."""

    builder: Builder
    worker: Worker
    blocks: DirectBlocks
    scratch: Pointer
    unfit: Variable[int] | None = None  # not 0 once a factor is known that must not be split

    def if_fit(self) -> AbstractContextManager[None]:
        return self.builder.when(self.unfit is None or self.unfit.value == 0)

    @property
    def bands(self) -> Bands | None:
        banding, unit = self.blocks.banding, self.worker.matrix_unit
        if not (banding and unit):
            return None
        low = 0 if self.blocks.source.low is None else self.blocks.source.low
        return Bands(unit, self.scratch + banding.scratch, banding.stride, low, banding.w_low)

    def table(self, offset: int) -> Pointer:
        return (self.scratch + offset).cast(WORDS)

    def buffer(self, offset: int, part: Nest) -> Pointer:
        return (self.scratch + offset).cast(part.dtype)

    def fill_step_table(self) -> None:
        reduction, steps = self.blocks.reduction, self.table(self.blocks.scratch.steps)
        strides = reduction.ordered(self.blocks.source.step_strides)
        fill_offsets(self.builder, steps, reduction.ordered(reduction.piece), strides)

    def fill_row_tables(self, part: Nest) -> None:
        layout = self.blocks.scratch
        tables = [(layout.x_rows, self.blocks.source.pixel_strides)]
        if self.blocks.stores_from_registers:
            tables.append((layout.y_rows, part.y.axes))
            if part.residual:
                tables.append((layout.residual_rows, part.residual.axes))
        for offset, strides in tables:
            fill_offsets(self.builder, self.table(offset), part.pixels, strides)
        if bands := self.bands:
            in_place = self.blocks.source.staging == "none"
            form_bands(self.builder, bands, self.table(layout.x_rows), prod(part.pixels), in_place)

    def begin_block(self, part: Nest) -> None:
        """What serves all chunks of outputs."""
        reduction = self.blocks.reduction
        if self.blocks.source.staging == "block":
            self.stage(part, Box((0, 0, 0, 0), reduction.extents))
        if how := self.blocks.skipping:
            for piece in self.builder.range(prod(reduction.counts)):
                self._record(how, piece)[0] = Verdict.UNKNOWN

    def _record(self, how: Skipping, piece: int) -> Pointer:
        words = how.record_words(prod(self.blocks.block), prod(self.blocks.reduction.piece))
        return self.table(self.blocks.scratch.records) + piece * words

    def stage(self, part: Nest, summed: Box) -> None:
        tile = self.blocks.tile
        channels = tile.inputs_of(part.outputs) if tile.depthwise else summed.extents[0]
        if tile.group[0] > 1:  # the inputs of its groups are interleaved, so all are taken
            summed = Box((0, *summed.start[1:]), summed.extents)
        window = self.buffer(self.blocks.scratch.window, part)
        source = self.blocks.source
        source.stage(self.builder, self.worker, part, summed, channels, window)
        if self.unfit:
            pixels = tuple(span.count for span in source.spans(part, summed))
            self.unfit.value |= has_huge(self.builder, window, pixels, source.strides, channels)

    def convolve(self, part: Nest, streams: list[Stream]) -> None:
        builder, blocks = self.builder, self.blocks
        output = Output.bind(builder, self.worker, part)
        pieces = prod(blocks.reduction.counts)
        for piece, product, series in self.pieces(part):
            last = piece == pieces - 1
            series = replace(series, streams=tuple(s.part(piece, pieces) for s in streams))
            for storing in builder.branch(blocks.stores_from_registers and last):
                rows = self.table(blocks.scratch.y_rows), self.table(blocks.scratch.residual_rows)
                store = Store(output, *rows, part.outputs if blocks.ragged else None)
                self._multiply(piece, product, series, store if storing else None)
        if not blocks.stores_from_registers:
            sums = self.buffer(blocks.scratch.sums, part)
            strides = dense_strides(part.pixels, blocks.chunk)
            with self.if_fit():
                store_block(builder, sums, strides, part.pixels, part.outputs, output)

    def _multiply(self, piece: int, product: Product, series: Series, store: Store | None) -> None:
        builder, tile = self.builder, self.blocks.tile
        if bands := self.bands:
            with self.if_fit():
                multiply_bands(builder, tile, product, series, store, bands)
            return
        if how := self.blocks.skipping:
            carried = (self.scratch + self.blocks.scratch.carried).cast(product.w.dtype)
            record, done = self._record(how, piece), builder.variable(0)
            with builder.when(record[0] == Verdict.UNKNOWN):
                survey(builder, product, how, record)
            with builder.when(record[0] == Verdict.SPARSE):
                done.value = multiply_nonzeros(
                    builder, tile, product, series, store, how, record, carried
                )
            series = replace(series, first=done.value)
        if self.blocks.lone_row:
            series = replace(series, first=multiply_row(builder, tile, product, series, store))
        multiply(builder, tile, product, series, store)

    def pieces(self, part: Nest) -> Iterator[tuple[int, Product, Series]]:
        """Loop over the reduction. Its products, once multiplied, end up in the sums."""
        builder, blocks, length = self.builder, self.blocks, self.blocks.round_length
        count, layout = prod(blocks.reduction.counts), blocks.scratch
        for piece in builder.range(count):
            last, resume = piece == count - 1, piece if length is None else piece % length
            product, series = self._products(part, blocks.reduction.box(piece), resume, last)
            if length is None:
                yield piece, product, series
                continue
            sums = self.buffer(layout.round_sums, part)
            yield piece, replace(product, sums=sums), series
            with builder.when(last | (resume == length - 1)):
                add_round(
                    builder, product.sums, sums, product.height * blocks.chunk, piece // length
                )

    def _products(
        self, part: Nest, summed: Box, resume: int, last: object
    ) -> tuple[Product, Series]:
        """One piece of the reduction, for every panel of the chunk."""
        blocks, layout, width = self.blocks, self.blocks.scratch, self.blocks.tile.width
        depth, panels = prod(summed.extents), ceil_div(part.outputs, width)
        if blocks.raw_weights:
            first = following = self.buffer(layout.panel, part)
            distance = depth * width
            for k in self.builder.range(part.outputs, step=width):
                raw = RawWeights.bind(self.builder, self.worker, part, 0, k, summed.start)
                count, panel = minimum(width, part.outputs - k), first + k * depth
                raw.pack(self.builder, blocks.reduction, summed.extents, count, panel, width)
        else:
            w = Operand.bind(
                self.builder, self.worker, part.w.moved(0, 0, summed.start), part.dtype
            )
            first, distance = w.start, width * w.channel
            following = first + (depth * width + select(last, (panels - 1) * distance, 0))
        product = Product(
            x=self._first_input(part, summed),
            rows=self.table(layout.x_rows),
            steps=Const(1) if blocks.contiguous_steps else self.table(layout.steps),
            height=prod(part.pixels),
            depth=depth,
            w=first,
            sums=self.buffer(layout.sums, part),
            pitch=blocks.chunk,
            resume=resume,
            zero=input_zero(part),
        )
        return product, Series(
            panels,
            blocks.tile.inputs_of(width) if blocks.tile.depthwise else 0,
            distance,
            width,
            following,
        )

    def _first_input(self, part: Nest, summed: Box) -> Pointer:
        source = self.blocks.source
        if source.staging == "none":
            start = first_input(self.builder, self.worker, part)
        else:
            start = self.buffer(self.blocks.scratch.window, part)
        if source.staging in ("piece", "tap"):
            self.stage(part, summed)
            return start + summed.start[0] if self.blocks.tile.group[0] > 1 else start
        return start + dot(summed.start, source.step_strides)
