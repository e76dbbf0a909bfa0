"""Schedules of the weight gradient on transformed tiles."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import islice, starmap
from math import inf, prod, sqrt
from operator import mul

from faltung.algorithms.base import Family, Request
from faltung.algorithms.costs import Work, add, add_traffic, copy_kind
from faltung.algorithms.shapes import (
    CACHED_IMAGE,
    even_box,
    even_chunk,
    fma_cycles,
    patch_lookahead,
    thriftiest_tile,
)
from faltung.algorithms.skipping import gradient_skipping
from faltung.algorithms.transformed.noise import gradient_gain, trust_ratio
from faltung.algorithms.transformed.tilings import (
    FIXED_CYCLES,
    MANY_POINTS,
    NOTES,
    Menu,
    Tiling,
    accesses,
    accurate_tilings,
    grid_of,
    mixed_tile_penalty,
    strip_buffer,
)
from faltung.algorithms.wgrad.patches import (
    SHARES,
    PatchSchedule,
    can_share,
    enough_shares,
    share_counts,
)
from faltung.algorithms.wgrad.summing import REPAIRED_PIXELS, repair_of
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.target import Target
from faltung.jit.tracing import unbranched
from faltung.kernels.skipping import Skipping
from faltung.kernels.transformed.strips import WEIGHT_SLICE, Transforms, gaps_of, is_dense
from faltung.kernels.transformed.wgrad import Transforming
from faltung.kernels.transformed.wgrad_guard import PatchGuard, moments_size
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape
from faltung.problem.values import lazy
from faltung.system.caches import lay_out

_FEW_PIXELS = 160
_LEVEL_SLACK = 0.35  # the levels are bounds, and so need a smaller margin than an estimate
_TESTS_BEFORE_ROWS, _TESTS_BEFORE_ALL = 500, 12
# In percent: what a transform leaves of the products, times this, is the share of nonzeros at which
# skipping the zeros takes as long as the transform and its usual repairs.
_LEVEL_DENSITY, _MOST_NEEDED_DENSITY = 120, 40
_FEW_POINTS = 64  # with more, blocks must be smaller to stay in cache


def transforming_families(nest: Nest, request: Request, menu: Menu) -> Iterator[Family]:
    tile = thriftiest_tile(nest, request.target)

    def build(
        tiling: Tiling, tiles: int, inputs: int, outputs: int, shares: int
    ) -> TransformingSchedule | None:
        transforms = tiling.transforms
        grid = grid_of(nest, transforms)
        block = even_box(grid, tiles)
        blocks = prod(map(ceil_div, grid, block))
        terms = prod(block) + ceil_div(blocks, shares) + shares
        if not (can_share(nest, blocks, shares) and tiling.is_accurate(nest, terms)):
            return None
        piece = (min(even_chunk(nest.inputs, tile.width, inputs), nest.inputs), *nest.kernel[1:])
        chunk = even_chunk(nest.outputs, tile.width, outputs)
        how = gradient_skipping(nest, request, tile, (piece[0], chunk), REPAIRED_PIXELS, None)
        return TransformingSchedule(nest, tile, piece, chunk, block, shares, transforms, how)

    channels = (32, 64, 128)
    knobs = {
        "tiles": (16, 32, 64, 128),
        "inputs": channels,
        "outputs": channels,
        "shares": share_counts(request),
    }
    for tiling, promising in accurate_tilings(nest, menu, 1, request):
        transforms = tiling.transforms
        tiles, size = prod(grid_of(nest, transforms)), prod(transforms.tile)
        points, likely = prod(transforms.points), []
        if points > MANY_POINTS:
            shapes = [(32, 32, 32), (16, 32, 32)]
        elif transforms.rank == 2 and nest.axes[3].stride > 1 and nest.inputs >= 64:
            # Each patch transforms a wide window anew.
            shapes = [(128, 128, 128), (64, 64, 128), (32, 64, 64)]
        elif points > _FEW_POINTS:
            shapes = [(32, 32, 64), (16, 32, 64)]
        elif tiles <= 192:
            shapes = [(128, 64, 128), (128, 64, 64), (128, 32, 64)]
        else:
            shapes = [(64, 64, 128), (64, 64, 64), (32, 64, 64)]
        for shape in shapes * promising:
            least = enough_shares(nest, 2, request.threads, *shape[1:], shape[0] * size)
            # More shares also make shorter sums, which a large tile may need.
            usable = (n for n in SHARES if n >= least and build(tiling, *shape, n))
            likely += [(*shape, shares) for shares in islice(usable, 1)]
        floor = fma_cycles(nest, tile, tiles * points)
        yield Family(tiling.name, partial(build, tiling), knobs, likely, floor)


@dataclass(frozen=True)
class TransformingSchedule(PatchSchedule):
    """Its blocks are of tiles."""

    transforms: Transforms
    skipping: Skipping | None  # of its repair
    notes = NOTES

    @property
    def description(self) -> str:
        return (
            f"{self.transforms.name}, {self.piece[0]} by {self.chunk} channels, "
            f"{self.shares} shares in blocks of {prod(self.block)} tiles"
        )

    @property
    def arithmetic(self) -> Hashable:
        return self.transforms.tile, self.block, self.shares, self.piece, self.chunk

    @property
    def blocks(self) -> int:
        return prod(map(ceil_div, grid_of(self.nest, self.transforms), self.block))

    @property
    def method(self) -> Transforming:
        _, rows, inputs, gradients, products, first, second = self._layout[0]
        offsets = rows, inputs, gradients, products
        pixels = tuple(map(mul, self.block, self.transforms.tile))
        # Its scratch fills L2, so only an image from afar is worth the room.
        cached = CACHED_IMAGE if is_dense(gaps_of(self.nest)) else inf
        ahead = patch_lookahead(self.nest, pixels, self.piece[0], self.chunk, cached)
        return Transforming(
            self.transforms,
            self.tile,
            self.block,
            gaps_of(self.nest),
            *self._planes,
            ahead,
            self.guard,
            *offsets,
            (first, second),
        )

    @lazy
    def direct(self) -> PatchSchedule | None:
        return repair_of(self, self.skipping)

    @property
    def share_size(self) -> int:
        inputs = round_up(self.piece[0], self.tile.width)
        return super().share_size + moments_size(inputs, self.chunk, self.tile.lanes)

    @lazy
    def guard(self) -> PatchGuard:
        nest, transforms = self.nest, self.transforms
        grid = grid_of(nest, transforms)
        terms = prod(self.block) + ceil_div(self.blocks, self.shares) + self.shares
        ratio = trust_ratio(terms, transforms.rank, nest.dtype)
        matrices = zip(transforms.inputs, transforms.weights, transforms.outputs, strict=True)
        # A tile's energy is that of its columns, of which the moments know the peak and the sum.
        variance = prod(starmap(gradient_gain, matrices)) * transforms.inputs[-1].width
        windows = prod(grid[:3]) * ceil_div(grid[3], self.block[3])
        inputs = round_up(self.piece[0], self.tile.width)
        overlap = 1 / (windows * prod(self._strip))
        gain, start = ratio * _LEVEL_SLACK * sqrt(variance), super().share_size
        by_rows = bool(self.skipping) and not self.rounds
        tests = _TESTS_BEFORE_ROWS if by_rows else _TESTS_BEFORE_ALL
        return PatchGuard(gain, overlap, start, inputs, self.chunk, tests, by_rows)

    @property
    def needs_density(self) -> int | None:
        nest, transforms = self.nest, self.transforms
        products = prod(grid_of(nest, transforms)) * prod(transforms.points)
        share = _LEVEL_DENSITY * products // (prod(nest.pixels) * prod(nest.kernel))
        return unbranched(min, share, _MOST_NEEDED_DENSITY) if self.skipping else None

    @property
    def method_bytes(self) -> int:
        return self._layout[1]

    @property
    def _planes(self) -> tuple[int, int]:
        """Odd numbers of rows, to spread over the cache's sets."""
        return (prod(self.block) | 1) * self.tile.width, (self.piece[0] | 1) * self.tile.width

    @property
    def _strip(self) -> Shape:
        return strip_buffer(self.transforms, self.nest, self.block[3])[0]

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        size, width, points = (
            self.nest.dtype.itemsize,
            self.tile.width,
            prod(self.transforms.points),
        )
        pixels = strip_buffer(self.transforms, self.nest, self.block[3])[1]
        buffer = size * width * max(pixels, points * WEIGHT_SLICE)
        tiles_panel, products_panel = (size * points * plane for plane in self._planes)
        return lay_out(
            self.own_sums_bytes,
            8 * round_up(self.piece[0], width),
            tiles_panel * ceil_div(self.piece[0], width),
            tiles_panel * (self.chunk // width),
            products_panel * (self.chunk // width),
            buffer,
            buffer,
        )

    def work(self, target: Target) -> Work:
        nest, tile, transforms = self.nest, self.tile, self.transforms
        size, points, channels = nest.dtype.itemsize, prod(transforms.points), self.piece[0]
        grid, patches = (
            grid_of(nest, transforms),
            self.tasks // self.shares,
        )
        tiles, blocks = patches * prod(grid), patches * self.blocks
        panels, slices = self.chunk // tile.width, ceil_div(channels, tile.width)
        counts = self.finishing_counts(target)
        penalty = mixed_tile_penalty(transforms)
        add(counts, "fma_cycle", tiles * points * panels * tile.cycles(channels) * penalty)
        add(counts, "tile", blocks * points * panels * (ceil_div(channels, tile.rows) + 1))
        add(counts, "product", blocks * panels)
        strips = tiles / grid[3] * ceil_div(grid[3], self.block[3])
        add(counts, "strip", strips * (panels + slices))
        add(counts, "row", strips * (panels + slices) * prod(self._strip[:-1]) * 3)
        window = (*self._strip[:-1], self._strip[-1] / self.block[3])
        images = size * prod(nest.pixels) * nest.groups * (nest.inputs + nest.outputs)
        for view, count, shape in (
            (nest.x, channels, window),
            (nest.w, self.chunk, transforms.tile[-transforms.rank :]),
        ):
            vectors = tiles * ceil_div(count, tile.lanes)
            add(counts, "transform", vectors * (accesses(shape, transforms.points) + prod(shape)))
            add(counts, copy_kind(view.channel, view.axes[3]), vectors * prod(shape))
            add_traffic(counts, target, vectors * prod(shape) * target.vector_bytes, images)
        kernels = self.tasks * channels * self.chunk / tile.lanes
        add(
            counts,
            "transform",
            kernels * accesses(transforms.points, nest.kernel[-transforms.rank :]),
        )
        moved = (
            tiles * (channels * (1 + panels) + 2 * self.chunk) + 2 * blocks * channels * self.chunk
        )
        add_traffic(counts, target, size * points * moved, self.method_bytes)
        # Of few pixels, two channels share too few for the guard to take most results on trust.
        tested = min(1.0, (_FEW_PIXELS / prod(nest.pixels)) ** 4)
        add(counts, "transform", kernels * prod(nest.kernel) * (2 + 60 * tested))
        return self.with_combining(counts, target, FIXED_CYCLES)
