"""The families of schedules on transformed tiles, and their likely settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from faltung.algorithms.base import LARGEST_WORKSPACE, Family, Request, Setting
from faltung.algorithms.direct.families import packing_modes
from faltung.algorithms.shapes import (
    even_box,
    even_chunk,
    even_part,
    fma_cycles,
    thriftiest_tile,
)
from faltung.algorithms.transformed.schedule import TransformedSchedule
from faltung.algorithms.transformed.tilings import (
    MANY_POINTS,
    Menu,
    accurate_tilings,
    grid_of,
)
from faltung.algorithms.transformed.wgrad import transforming_families
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.tracing import settled
from faltung.kernels.panels import is_channel_major
from faltung.kernels.transformed.strips import Transforms
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Axis, Nest
from faltung.problem.values import changed

_LONGEST_SUM = 128  # the transforms amplify the rounding of these sums
_MOST_INLINE_TILES = 128
_FEW_TAPS = 49
_STACKED, _LONGEST_RUN = "stacked", 16  # the channels of all phases of the last axis
_ROOM = LARGEST_WORKSPACE * 7 // 8  # for the transformed tiles of a block


def transformed_families(
    nest: Nest, request: Request, menu: Menu, besides: list[Family]
) -> list[Family]:
    """With an algorithm's other families. It is refused only if there are none of either."""
    try:
        return _tiled_families(nest, request, menu) + besides
    except UnsupportedError:
        if not besides:
            raise
        return besides


def _tiled_families(nest: Nest, request: Request, menu: Menu) -> list[Family]:
    if request.strict and not nest.quantized:
        raise UnsupportedError('numerics="strict" allows direct summation only')
    is_depthwise = nest.groups > 1 and nest.inputs == nest.outputs == 1
    if is_depthwise and prod(nest.kernel) <= _FEW_TAPS and not (request.forced or request.thorough):
        raise UnsupportedError("its tiles would fill one lane")  # and their matrices take time
    offers = list(
        (transforming_families if nest.kind == "wgrad" else _families)(nest, request, menu)
    )
    if not offers:
        raise UnsupportedError("no tile holds the accuracy contract on this problem")
    return offers


def stacked_families(nest: Nest, request: Request, menu: Menu) -> list[Family]:
    """For strided layers of few inputs. Their phases take points of their own otherwise, and so
    the transforms of the outputs cost more than the products."""
    stacked = _stacked(nest)
    if stacked is None or request.strict or not (request.family or _STACKED).startswith(_STACKED):
        return []
    request = replace(request, family=request.family and request.family.removeprefix(_STACKED))
    with suppress(UnsupportedError):
        return [f._replace(name=_STACKED + f.name) for f in _families(nest, request, menu, stacked)]
    return []


def _stacked(nest: Nest) -> Nest | None:
    """The dense convolution whose channels are the nest's, for each phase of its strides."""
    inputs, phases = nest.reduction[0], prod(axis.stride for axis in nest.axes)
    if nest.kind != "forward" or not 1 < phases <= _LONGEST_SUM // 2 // inputs:
        return None
    if inputs * nest.axes[3].stride > _LONGEST_RUN or not all(map(_can_stack, nest.axes)):
        return None
    axes = tuple(
        Axis(a.size // a.stride, a.outputs, ceil_div(a.taps, a.stride), before=a.before // a.stride)
        for a in nest.axes
    )
    return changed(nest, inputs=inputs * nest.fold * phases, axes=axes)


def _can_stack(axis: Axis) -> bool:
    """Errors are estimated as if all phases had the same taps and padding, given some size."""
    roomy = (
        axis.size >= 2 * axis.taps > 2 * axis.stride and axis.outputs * axis.stride <= 2 * axis.size
    )
    return axis.dilation == 1 and (axis.stride == 1 or roomy)


def _families(
    nest: Nest, request: Request, menu: Menu, stacked: Nest | None = None
) -> Iterator[Family]:
    tile, modes = thriftiest_tile(nest, request.target), packing_modes(request)
    hasty = request.raw_weights and not request.deterministic  # each call packs anew
    channel_major = hasty and is_channel_major(nest)
    dense, run = stacked or nest, nest.reduction[0] * nest.axes[3].stride if stacked else 0
    inputs, channel_major = dense.reduction[0], channel_major and not stacked
    # The last vector of a run of phases is stored whole.
    piece = round_up(even_part(inputs, _LONGEST_SUM) + -run % tile.lanes, tile.width)
    terms = min(piece, inputs) + ceil_div(inputs, piece)

    def build(
        transforms: Transforms, tiles: int, across: str, panels: int, slices: int, packing: str
    ) -> TransformedSchedule:
        batch, *grid = grid_of(nest, transforms)
        block = even_box((batch if across == "batch" else batch // nest.pixels[0], *grid), tiles)
        chunk = even_chunk(nest.outputs, tile.width, tile.width * panels)
        width = tile.width * (1 if piece % (slices * tile.width) else slices)
        width = max(width, round_up(run, tile.width))
        weights = channel_major, packing == "inline", stacked, hasty
        return TransformedSchedule(nest, tile, transforms, block, chunk, width, piece, *weights)

    knobs: dict[str, Sequence[Any]] = {
        "tiles": (6, 12, 18, 30, 64),
        "across": ("batch", "image"),
        "panels": request.sizes((1, 2, 4), finer=(8,)),
        "slices": (1, 2),
        "packing": modes,
    }
    for tiling, promising in accurate_tilings(dense, menu, terms, request):
        transforms, likely = tiling.transforms, list[Setting]()
        tiles, points = settled(prod(grid_of(nest, transforms))), prod(transforms.points)
        tile_bytes = points * (round_up(inputs, piece) + tile.width) * nest.dtype.itemsize
        fitting = [n for n in knobs["tiles"] if min(n, tiles) * tile_bytes <= _ROOM] or [6]
        # Weights are transformed anew for each block, unless there are enough to pay for a packing.
        if request.raw_weights and tiles <= _MOST_INLINE_TILES:
            likely.append((fitting[-1], "batch", 1, 1, "inline"))
        if not likely or tiles > fitting[-1] or transforms.rank > 2:
            most, slices = (18, 2) if prod(nest.kernel) <= 4 else (30, 1)
            if nest.x.channel != 1 and transforms.tile[3] == 1:
                most = 64  # fewer tiles would make each plane's run short
            most = min(most, fitting[-1])
            spills = (
                min(most, tiles) * tile_bytes > 4 * request.target.l2_bytes and inputs > 4 * piece
            )
            likely.append((most, "batch", *((4, 2) if spills else (1, slices)), "ahead"))
        # Small blocks stay in cache and no thread repeats another's, but each reads all weights.
        if points > MANY_POINTS and 2 * tile_bytes * nest.outputs <= request.target.l3_bytes:
            likely += [(few, "batch", 1, 2, "ahead") for few in (6, 12)]
        elif nest.outputs <= 2 * tile.width and 30 * tile_bytes > request.target.l2_bytes:
            likely.append((12, "batch", 1, 2, "ahead"))
        floor = fma_cycles(dense, tile, tiles * points)
        yield Family(tiling.name, partial(build, transforms), knobs, likely * promising, floor)
