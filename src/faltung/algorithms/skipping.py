"""Where a layer or its gradient looks for zeros to skip, and what that is expected to save."""

from __future__ import annotations

from math import prod

from faltung.algorithms.base import Request
from faltung.algorithms.shapes import even_part
from faltung.jit.integers import Const, round_up
from faltung.kernels.panels import Reduction
from faltung.kernels.skipping import LONGEST_SEGMENT, Skipping, panels_at_once
from faltung.kernels.tile import Tile
from faltung.problem.dtypes import FLOAT32
from faltung.problem.nest import Nest, Shape
from faltung.problem.values import changed

_FEWEST_INPUTS, _FEWEST_ROWS, _MOST_ROWS = 32, 8, 128
# In percent. The two forms are level there on Zen 3, and later on Zen 5. It is lower where the
# search for zeros serves only one pass over the block.
_PAYING_DENSITY, _PAYING_AT_ONE_PASS = 70, 64
# Of the dense tile's time: after a ReLU, and where nothing is known of x.
_RECTIFIED_PACE, _RECTIFIED_GRADIENT_PACE, _UNKNOWN_PACE = 0.72, 0.82, 0.97


def can_skip(nest: Nest, request: Request, tile: Tile, reduction: Reduction) -> bool:
    around = request.surroundings
    may_have_zeros = around.rectified or not around.in_graph
    return may_have_zeros and not reduction.channel_major and _allows(nest, request, tile)


def _allows(nest: Nest, request: Request, tile: Tile) -> bool:
    """A sum that underflows to zero may get the other sign, which some options do not allow."""
    target = request.target
    return (
        nest.dtype == FLOAT32
        and not (nest.terms or nest.quantized or tile.depthwise)
        and nest.inputs >= _FEWEST_INPUTS
        and nest.outputs > (panels_at_once(tile) - 1) * tile.width
        and target.x86
        and target.fma
        and not (request.strict or request.deterministic)
    )


def skipping_for(
    nest: Nest, request: Request, tile: Tile, reduction: Reduction, block: Shape, chunk: int
) -> Skipping | None:
    width = panels_at_once(tile) * tile.width
    if chunk < width or prod(block) < _FEWEST_ROWS:
        return None
    rows = even_part(prod(block), _MOST_ROWS)
    density = _PAYING_DENSITY if nest.outputs >= 2 * width else _PAYING_AT_ONE_PASS
    return Skipping(reduction.piece[0], _segment(request, tile), rows, density)


def gradient_skipping(
    nest: Nest, request: Request, tile: Tile, patch: tuple[int, int], pixels: int, pitch: int | None
) -> Skipping | None:
    """For a patch of inputs and outputs, whose steps are so many pixels of a window.

    Those have a `pitch`, unless a halo lies between them.
    """
    inputs, outputs = patch
    is_whole = nest.inputs % tile.lanes == inputs % tile.lanes == 0
    is_large = inputs >= _FEWEST_INPUTS and outputs >= panels_at_once(tile) * tile.width
    if not (is_whole and is_large and _allows(nest, request, tile)):
        return None
    rows, stride = even_part(inputs, _MOST_ROWS), pitch and Const(pitch)
    return Skipping(pixels, _segment(request, tile), rows, _PAYING_AT_ONE_PASS, stride)


def _segment(request: Request, tile: Tile) -> int:
    """Its weights leave a quarter of L1 to the rows that pass."""
    step = panels_at_once(tile) * tile.width * FLOAT32.itemsize
    fitting = 3 * request.target.l1_bytes // 4 // step
    return Const(max(tile.lanes, min(LONGEST_SEGMENT, fitting // tile.lanes * tile.lanes)))


def in_whole_segments(reduction: Reduction, longest: int) -> Reduction:
    """A short segment costs almost as much to begin as a whole one."""
    channels = round_up(reduction.piece[0], LONGEST_SEGMENT)
    if channels > longest or reduction.piece[0] == reduction.extents[0]:
        return reduction
    return changed(reduction, piece=(channels, *reduction.piece[1:]))


def expected_pace(request: Request) -> float:
    return _RECTIFIED_PACE if request.surroundings.rectified else _UNKNOWN_PACE


def expected_gradient_pace(request: Request) -> float:
    around = request.surroundings
    return _RECTIFIED_GRADIENT_PACE if around.rectified else 1 if around.in_graph else _UNKNOWN_PACE
