"""The shapes that schedules are built from: register tiles, blocks of pixels, and their windows."""

from __future__ import annotations

from functools import lru_cache
from math import gcd, prod
from operator import gt

from faltung.algorithms.costs import Counts, add_traffic, copy_kind
from faltung.jit.integers import Const, ceil_div, round_up
from faltung.jit.target import Target
from faltung.jit.tracing import unbranched
from faltung.kernels.streams import Lookahead, Runs
from faltung.kernels.tile import Tile, tiles_for
from faltung.kernels.window import Staging, TileInput
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Nest, Shape, View, dense_strides
from faltung.problem.values import changed
from faltung.system.caches import odd_lines

CACHED_IMAGE = 2 << 20  # bytes
_MOST_PLANES = 4  # each is a stream of its own in L1
_WIDEST_WINDOW = 64  # pixels; wider blocks have too few rows to share a halo


def even_part(extent: int, limit: int) -> int:
    """The size of the fewest equal parts within a limit."""
    return ceil_div(extent, ceil_div(extent, limit))


def fma_cycles(nest: Nest, tile: Tile, products: int) -> float:
    """At peak, for so many products of an input with all outputs of each group."""
    return nest.groups * ceil_div(nest.outputs, tile.lanes) * nest.reduction[0] * products / 2


def even_chunk(channels: int, multiple: int, limit: int) -> int:
    """As `even_part`, in whole multiples."""
    return multiple * even_part(ceil_div(channels, multiple), max(1, limit // multiple))


def even_box(extents: Shape, limit: int) -> Shape:
    """A box of at most so many elements, filled from the last axis on."""
    box = []
    for extent in reversed(extents):
        box.append(even_part(extent, limit))
        limit //= box[-1]
    return tuple(reversed(box))


def pixel_block(nest: Nest, tile: Tile, pixels: int) -> Shape:
    """A box of at most so many output pixels. A cut row is a whole number of tiles if it can be."""
    halo = any(axis.taps >= 2 * axis.stride for axis in nest.axes[:3])
    limit = min(pixels, _WIDEST_WINDOW) if halo else pixels
    width = unbranched(_cut_row, nest.pixels[3], tile.rows, limit)
    return (*even_box(nest.pixels[:3], pixels // width), width)


def _cut_row(length: int, multiple: int, limit: int) -> int:
    width = even_part(length, limit)
    whole = round_up(width, multiple)
    return whole if width < length and whole <= limit else width


def lookahead(nest: Nest, block: Shape) -> Lookahead:
    """For the large, dense, channels-last images, if blocks of pixels follow each other in them."""
    follows = unbranched(_follow, nest.pixels, block)

    def runs(view: View, channels: int, stride: int) -> Runs:
        size = prod(nest.pixels) * stride * channels * nest.itemsize(view)
        dense = view.channel == 1 and view.axes[3] == channels
        is_wanted = follows * dense * unbranched(gt, size, CACHED_IMAGE)
        return Runs(prod(block) * stride * channels * is_wanted)

    every_input_is_read = all(axis.stride <= axis.taps for axis in nest.axes)
    stride = prod(axis.stride for axis in nest.axes) * every_input_is_read
    return Lookahead(runs(nest.x, nest.inputs, stride), runs(nest.y, nest.outputs, 1))


def patch_lookahead(
    nest: Nest, block: Shape, inputs: int, outputs: int, cached: float
) -> Lookahead:
    """The same for a task of a weight gradient, which reads only so many channels of each pixel.

    Images of at most `cached` bytes are left alone.
    """

    def runs(view: View, channels: int, pixels: int, step: int) -> Runs:
        pitch = view.axes[3] * step
        large = prod(nest.pixels) * pitch * nest.itemsize(view) > cached
        if not (large and view.channel == 1 and _follow(nest.pixels, block)):
            return Runs(0, 0, pitch=0)  # without a pitch, it would be another kernel
        if channels >= pitch:
            return Runs(pixels * pitch, 1, pitch)
        return Runs(channels, pixels, pitch)

    row, skips_little = nest.axes[3], all(axis.stride <= max(axis.taps, 2) for axis in nest.axes)
    step = row.stride if row.taps == 1 else 1
    spanned = prod(block) * prod(axis.stride for axis in nest.axes) // step if skips_little else 0
    return Lookahead(runs(nest.x, inputs, spanned, step), runs(nest.w, outputs, prod(block), 1))


def _sampling(axis: Axis, pixels: int, taps: int) -> int:
    """The distance between the inputs that so many outputs and taps read."""
    if axis.stride == axis.dilation == 1 or (axis.dilation == 1 and taps > 1):
        return 1
    return gcd(axis.stride * (pixels > 1), axis.dilation * (taps > 1)) or 1


def _follow(pixels: Shape, block: Shape) -> bool:
    """Whether each block is an interval of the pixels."""
    first_cut = next((axis for axis in range(4) if block[axis] > 1), 3)
    return all(block[axis] >= pixels[axis] for axis in range(first_cut + 1, 4))


def thriftiest_tile(nest: Nest, target: Target, depthwise: bool = False, rows: int = 0) -> Tile:
    """Chosen by the channels, not the image, so that a layer keeps its packing at any size."""
    return _thriftiest(nest.outputs, target, target.lanes(nest.dtype), depthwise, rows, nest.terms)


def other_tiles(nest: Nest, target: Target, usual: Tile) -> dict[int | str, Tile]:
    """By their vectors: those beside the usual one that a measured search may prefer."""
    tiles = tiles_for(target, usual.lanes, terms=nest.terms)
    near = (tile for tile in tiles if abs(tile.vectors - usual.vectors) in (1, 2))
    return {tile.vectors: tile for tile in near if 1 < tile.vectors <= nest.outputs / tile.lanes}


def plain_tile(target: Target, special: Tile) -> Tile:
    """For float32 products, on panels that divide those of a tile with other terms."""
    return next(t for t in tiles_for(target, special.lanes) if special.width % t.width == 0)


@lru_cache(maxsize=1024)
def _thriftiest(
    outputs: int, target: Target, lanes: int, depthwise: bool, rows: int, terms: str | None
) -> Tile:
    def cycles(tile: Tile) -> tuple[float, bool]:
        height = rows or tile.rows
        whole = ceil_div(outputs, tile.width) * tile.cycles(height) / height
        ragged = 1.1 if depthwise else 1.04
        return whole * (ragged if outputs % tile.width else 1.0), tile.vectors % 2 == 1

    return min(tiles_for(target, lanes, depthwise, terms), key=cycles)


@dataclass(frozen=True)
class Window:
    """What a block of pixels reads of x. It is empty where x is read in place."""

    nest: Nest
    source: TileInput
    extents: Shape
    channels: int
    lanes: int
    copies: int = 1

    @classmethod
    def around(
        cls, nest: Nest, staging: Staging, block: Shape, summed: Shape, lanes: int
    ) -> Window:
        """`summed` is how many channels and taps it serves."""
        channels, *taps = summed
        if staging == "tap":
            single = cls.around(nest, "piece", block, (channels, 1, 1, 1), lanes)
            steps = (1, *dense_strides(taps, odd_lines(single.size, nest.dtype)))
            source = changed(single.source, staging=staging, step_strides=steps)
            return changed(single, source=source, copies=prod(taps))
        sampling, extents = [1] * 4, [0] * 4
        strides, channel = tuple(stride // nest.fold for stride in nest.x.axes), nest.x.channel
        if staging != "none":
            for i, (axis, pixels, count) in enumerate(
                zip(nest.axes, block, (1, *taps), strict=True)
            ):
                sampling[i] = _sampling(axis, pixels, count)
                extents[i] = ceil_div(axis.span(pixels, count), sampling[i])
            pitch = channels if channels < lanes else round_up(channels, lanes)
            if pitch * nest.dtype.itemsize % 256 == 0:
                pitch = odd_lines(pitch, nest.dtype)
            strides, channel = dense_strides(extents, pitch), 1
        scaled = list(zip(nest.axes, strides, sampling, strict=True))
        by_pixel = tuple(axis.stride // step * stride for axis, stride, step in scaled)
        by_tap = tuple(axis.dilation // step * stride for axis, stride, step in scaled)
        if sampling[3] == 1 and nest.x.channel != 1:
            sampling[3] = Const(1)
        source = TileInput(staging, by_pixel, (channel, *by_tap[1:]), tuple(sampling), strides)
        window = cls(nest, source, tuple(extents), channels, lanes)
        if nest.terms != "split":
            return window
        return changed(window, source=changed(source, low=odd_lines(window.size, nest.dtype)))

    def in_planes(self) -> Window:
        """For a tile that broadcasts x: a few planes are copied as they are, not transposed."""
        nest, source = self.nest, self.source
        few = self.channels <= _MOST_PLANES and not nest.terms and source.staging == "block"
        if not (few and nest.x.channel != 1 and nest.x.axes[3] == source.sampling[3] == 1):
            return self
        plane = odd_lines(prod(self.extents) + self.lanes, nest.dtype)
        by_pixel, by_tap, strides = (
            tuple(stride // source.strides[3] for stride in each)
            for each in (source.pixel_strides, source.step_strides[1:], source.strides)
        )
        source = TileInput("block", by_pixel, (plane, *by_tap), source.sampling, strides)
        return changed(self, source=changed(source, in_planes=True))

    @property
    def size(self) -> int:
        """In elements, with room for the last vector to overrun."""
        if self.source.in_planes:
            return self.channels * self.source.step_strides[0]
        one = self.extents[0] * self.source.strides[0] + self.lanes
        return self.copies * odd_lines(one, self.nest.dtype) if self.copies > 1 else one

    def counts(self, target: Target) -> Counts:
        """The work of gathering it."""
        x, channels, rows = self.nest.x, self.channels, self.copies * prod(self.extents[:3])
        kind = copy_kind(x.channel, x.axes[3] * self.source.sampling[3])
        narrow = kind == "copy" and channels < self.lanes and x.axes[3] == channels * self.nest.fold
        if self.source.in_planes:
            kind, narrow = "copy", True
        vectors = channels / self.lanes if narrow else ceil_div(channels, self.lanes)
        if self.nest.rounds_factors and x.dtype != self.nest.terms:
            vectors *= 5 if self.nest.terms == "split" else 2  # a word is made from two floats
        counts: Counts = {
            kind: rows * self.extents[3] * vectors,
            "row": 3 * rows,
            "plane": channels * rows * (x.channel != 1),
        }
        moved = rows * self.extents[3] * channels * self.nest.dtype.itemsize
        add_traffic(counts, target, 2 * moved, moved)
        return counts
