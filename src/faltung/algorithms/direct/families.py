"""The families of the direct kernel's schedules, and their likely settings."""

from __future__ import annotations

from functools import partial
from math import prod

from faltung.algorithms.arithmetic import in_words
from faltung.algorithms.base import USUAL, Family, Request, last_resort
from faltung.algorithms.direct.blocking import (
    LONGEST_SUM,
    TASK_MULTIPLICATIONS,
    DirectSchedule,
    frugal_schedule,
    has_lone_row,
)
from faltung.algorithms.shapes import (
    even_chunk,
    fma_cycles,
    other_tiles,
    pixel_block,
    thriftiest_tile,
)
from faltung.algorithms.skipping import (
    can_skip,
    expected_pace,
    in_whole_segments,
    skipping_for,
)
from faltung.jit.integers import round_up
from faltung.kernels.panels import (
    Reduction,
    is_channel_major,
)
from faltung.kernels.skipping import panels_at_once
from faltung.kernels.tile import Tile
from faltung.kernels.window import Staging
from faltung.problem.nest import Nest
from faltung.problem.values import changed
from faltung.runtime.records import STACK_SCRATCH

_SHORT_SUM = 64
_SMALL_PLANE = 64  # pixels


def direct_families(
    nest: Nest, request: Request, depthwise: bool = False, unfold: bool = False
) -> list[Family]:
    if nest.quantized and not depthwise:
        nest = in_words(nest, request)
    tile, raw_weights = thriftiest_tile(nest, request.target, depthwise), request.raw_weights
    channel_major = raw_weights and not request.deterministic and is_channel_major(nest)
    frugal = partial(frugal_schedule, nest, tile, raw_weights, channel_major)
    if request.deterministic:
        reduction = frugal().reduction
    else:
        reduction = Reduction.cut(nest.reduction, LONGEST_SUM, channel_major)
    stagings: list[Staging] = ["block"] if reduction.piece == nest.reduction else ["block", "piece"]
    vectors_fit = not depthwise or (nest.x.channel == 1 and nest.outputs % tile.width == 0)
    if not nest.needs_gathering and vectors_fit:
        if nest.x.channel == 1:
            stagings = ["none"]
        elif nest.inputs <= tile.lanes and not nest.terms:  # more planes would thrash the cache
            stagings.append("none")
    if unfold:
        stagings = ["tap"]

    usual, skips = tile, can_skip(nest, request, tile, reduction)
    if skips:
        reduction = in_whole_segments(reduction, LONGEST_SUM)
    # A depthwise tile's width decides how x is read, and a batch must find every arithmetic.
    others = {} if depthwise or request.deterministic else other_tiles(nest, request.target, tile)

    def build(
        tiles: int, panels: int, staging: Staging, packing: str, vectors: int | str
    ) -> DirectSchedule | None:
        tile = others.get(vectors, usual)
        block = pixel_block(nest, tile, tile.rows * tiles)
        chunk = even_chunk(nest.outputs, tile.width, tile.width * panels)
        if (skips or has_lone_row(nest, tile)) and panels >= panels_at_once(tile):
            at_once = even_chunk(
                nest.outputs, panels_at_once(tile) * tile.width, tile.width * panels
            )
            chunk = min(at_once, round_up(nest.outputs, tile.width))
        if prod(block) * chunk * prod(nest.reduction) > TASK_MULTIPLICATIONS:
            return None
        schedule = DirectSchedule(nest, tile, block, chunk, reduction, staging, packing == "inline")
        if skips and (how := skipping_for(nest, request, tile, reduction, block, chunk)):
            schedule = changed(schedule, skipping=how, pace=expected_pace(request))
        # A packed 1 x 1 that reads in place promises to book nothing.
        promised = staging == "none" and prod(nest.kernel) == 1 and request.promises_no_workspace
        if promised and tiles > 1 and schedule.scratch_bytes > STACK_SCRATCH:
            fitting = tiles * STACK_SCRATCH // schedule.scratch_bytes
            return build(max(fitting, 1), panels, staging, packing, vectors)
        return schedule

    modes = packing_modes(request)
    heights = request.sizes((4, 10, 20, 40, 80), finer=(2, 6, 14))
    knobs = {"tiles": heights, "panels": (1, 2, 4, 16), "staging": stagings}
    # Each chunk of outputs unfolds anew.
    shapes = [(10, 16, "ahead")] if unfold else _likely_shapes(nest, tile, modes)
    enough = 2 if panels_at_once(tile) == 2 else 4
    if has_lone_row(nest, tile) and not raw_weights:
        shapes = [(4, enough, "ahead"), (4, 16, "ahead")]
    elif skips:
        shapes += [(tiles, enough, mode) for tiles, panels, mode in shapes if panels < enough]
    likely = [(tiles, panels, stagings[0], packing, USUAL) for tiles, panels, packing in shapes]
    floor = fma_cycles(nest, tile, prod(nest.pixels) * prod(nest.kernel))
    floor *= expected_pace(request) if skips else 1
    blocks = Family(
        "blocks", build, knobs | {"packing": modes, "vectors": (USUAL, *others)}, likely, floor
    )
    return [blocks, last_resort(frugal)]


def _likely_shapes(nest: Nest, tile: Tile, modes: tuple[str, ...]) -> list[tuple[int, int, str]]:
    """The tiles and the panels of a task, and when its weights are packed."""
    depth = prod(nest.reduction)
    if tile.depthwise and nest.x.channel != 1 and prod(nest.pixels[1:]) > _SMALL_PLANE:
        # Each plane is a stream, and the hardware follows few at once.
        strided = any(axis.stride > 1 for axis in nest.axes)
        return [(80, 1, modes[-1]), (80, 1 if strided else 2, "ahead")]
    if tile.depthwise:
        return [(80, 1, modes[-1]), (40, 4, "ahead"), (10, 16, "ahead")]
    if "inline" in modes:  # packing is repeated for each block, so those are large
        return [(80, 1, "inline"), (20, 4, "ahead")]
    if depth <= _SHORT_SUM or nest.reduction[0] < tile.lanes:
        return [(80, 2, "ahead"), (10, 16, "ahead")]  # stores take the time, and like whole pixels
    return [(20, 2 if depth <= LONGEST_SUM else 1, "ahead")]


def packing_modes(request: Request) -> tuple[str, ...]:
    """Raw weights are packed all at once, or piece by piece where they are used."""
    return ("ahead", "inline") if request.raw_weights else ("ahead",)
