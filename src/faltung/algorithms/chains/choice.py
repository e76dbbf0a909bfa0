"""Whether a chain beats its layers run one by one, and in which blocks.

Each layer keeps its own tile, so only the differences are estimated. A chain saves the passage of
tensors from core to core. It pays for halos that are computed twice, and for fewer, larger tasks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from faltung.algorithms.base import LARGEST_WORKSPACE, Schedule
from faltung.algorithms.chains.links import Depthwise, as_depthwise, as_head, as_tail
from faltung.algorithms.chains.schedule import ChainSchedule
from faltung.algorithms.costs import UNHIDDEN, launch_cycles
from faltung.algorithms.depthwise.sliding import strip_for
from faltung.algorithms.direct.blocking import TASK_MULTIPLICATIONS, DirectSchedule
from faltung.algorithms.prices import Prices
from faltung.algorithms.shapes import even_chunk, even_part
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.steps import workspace_bytes
from faltung.jit.target import Target
from faltung.jit.tracing import settled, unbranched
from faltung.kernels.activations import is_long
from faltung.kernels.skipping import panels_at_once
from faltung.problem.nest import Axis, Nest

_BAND_PIXELS, _WIDEST_BAND = 256, 128
_TAIL = 0.05  # of a task, which is spent waiting for the slower core
_UNEVEN = 1.04  # the same for a layer's own, shorter tasks
_ACTIVATION_CYCLES, _STRIP_CYCLES = 12, 3  # for a vector: a long formula, and a strip's overhead
_PASSAGE = 1.5  # a byte that is written and then read elsewhere, over one that is fetched cold


class Terms(NamedTuple):
    target: Target
    prices: Prices
    threads: int
    workspace_limit: int | None


class Chosen(NamedTuple):
    schedule: ChainSchedule | None  # None if the layers are better left apart
    threads: int


def choose_chain(layers: Sequence[Schedule], terms: Terms) -> Chosen:
    """For two or three layers in a row. The chain may leave out the third."""
    middle = as_depthwise(layers[1])
    if not middle or not (head := as_head(layers[0], middle.nest)):
        return Chosen(None, 1)
    tail = as_tail(layers[2], middle.nest) if layers[2:] else None
    costs = _Costs(*settled((head, middle.nest, tail)), terms)
    best, least = Chosen(None, 1), costs.apart
    for chain in _candidates(head, middle, tail, terms):
        priced = settled(chain)
        for threads in {1, min(terms.threads, priced.tasks)}:
            if (cycles := costs.joined(priced, threads)) < least and _fits(chain, threads, terms):
                best, least = Chosen(chain, threads), cycles
    return best


def _candidates(
    head: DirectSchedule, middle: Depthwise, tail: DirectSchedule | None, terms: Terms
) -> Iterator[ChainSchedule]:
    """Bands of all channels, and whole images of a few."""
    nest, tile, target = middle.nest, head.tile, terms.target
    (samples, _, rows, columns), height = nest.pixels, nest.axes[2]
    width = tile.width * (panels_at_once(tile) if head.skipping else 1)
    image = prod(axis.size for axis in nest.axes[2:]) * width * nest.itemsize(nest.x)
    if settled(image) <= target.l2_bytes // 4:
        yield ChainSchedule(head, middle, None, (1, 1, rows, columns), width, width)

    halo, pixel = height.span(1, height.taps) - height.stride, nest.outputs * nest.itemsize(nest.y)
    room = target.l2_bytes // 2 // pixel  # for the pixels of the band, or those of the halos
    strip = strip_for(nest, tile.lanes).outputs * nest.axes[3].dilation
    widest = min(_WIDEST_BAND, room // max(halo * nest.axes[3].stride, 1))
    columns = unbranched(min, even_chunk(columns, strip, widest), columns)
    shares = ceil_div(terms.threads, samples * ceil_div(nest.pixels[3], columns))
    for last in (tail, None) if tail else (None,):
        pixels = min(_BAND_PIXELS, room) if last else _BAND_PIXELS
        band = even_part(ceil_div(rows, shares), unbranched(max, 1, pixels // columns))
        band = unbranched(max, band, ceil_div(halo, height.stride))
        block = 1, 1, unbranched(min, band, rows), columns
        yield ChainSchedule(head, middle, last, block, round_up(nest.outputs, width), width)


def _fits(chain: ChainSchedule, threads: int, terms: Terms) -> bool:
    nests = [link.nest for link in (chain.head, chain.middle, chain.tail) if link]
    is_short = sum(nest.multiplications for nest in nests) <= TASK_MULTIPLICATIONS * chain.tasks
    scratch, limit = chain.scratch_bytes, terms.workspace_limit
    is_near = scratch <= min(2 * terms.target.l2_bytes, LARGEST_WORKSPACE)
    return is_short and is_near and (limit is None or workspace_bytes(0, scratch, threads) <= limit)


class _Costs:
    """In cycles of the busiest thread, for all the layers."""

    def __init__(
        self, head: DirectSchedule, middle: Nest, tail: DirectSchedule | None, terms: Terms
    ) -> None:
        self._terms, lanes = terms, head.tile.lanes
        strips = prod(middle.pixels) * ceil_div(middle.outputs, lanes)
        self._head = self._dense(head)
        self._middle = strips * (prod(middle.kernel) / 2 + _STRIP_CYCLES + _activating(middle))
        self._tail = self._dense(tail) if tail else 0.0
        self._tail_apart = self._alone(self._tail, middle, tail.packed_bytes) if tail else 0.0
        first = self._alone(self._head, None, head.packed_bytes)
        self.apart = first + self._alone(self._middle, head.nest, 0) + self._tail_apart

    def joined(self, chain: ChainSchedule, threads: int) -> float:
        nest, prices, tasks = chain.middle.nest, self._terms.prices, chain.tasks
        (height, width), slices = nest.axes[2:], chain.chunk // chain.width
        head = self._head * _overlap(width, chain.block[3])
        work = head + self._middle + (self._tail if chain.tail else 0)
        work += tasks * (prices["task"] + 4 * slices * prices["product"])
        if chain.chunk < nest.outputs:  # each task takes a piece of every pixel
            work += 4 * prices["line"] * tasks * prod(chain.block)
        # A thread's first task finds no halo, and nor do those that it takes from another.
        halos = head / (nest.pixels[0] * height.size) * chain.halo_rows * chain.block[3]
        halos *= (threads > 1) / nest.pixels[3]
        weights = chain.head.packed_bytes + (chain.tail.packed_bytes if chain.tail else 0)
        sharing = min(threads, ceil_div(nest.outputs, chain.chunk))
        cycles = work * (ceil_div(tasks, threads) + _TAIL * (threads > 1)) / tasks + halos
        cycles += self._fetching(weights / sharing) + launch_cycles(threads, prices)
        return cycles + (0 if chain.tail else self._tail_apart)

    def _dense(self, layer: DirectSchedule) -> float:
        nest, tile = layer.nest, layer.tile
        tiles = prod(nest.pixels) * ceil_div(nest.outputs, tile.width) / tile.rows
        products = prod(nest.reduction) * tile.cycles(tile.rows) * layer.pace
        finishing = self._terms.prices["tile"] + tile.rows * tile.vectors * _activating(nest)
        return tiles * (products + finishing)

    def _alone(self, work: float, source: Nest | None, weights: int) -> float:
        """A layer that reads what another has written, in a step of its own."""
        target, prices, threads, _ = self._terms
        size = prod(source.pixels) * source.outputs * source.itemsize(source.y) if source else 0
        passage = size * _PASSAGE * prices["cold_byte"]
        on_one = work + passage * (size > target.l2_bytes // 2) + self._fetching(weights)
        shared = (work * _UNEVEN + passage + self._fetching(weights)) / threads
        return min(on_one, shared + launch_cycles(max(threads, 2), prices))

    def _fetching(self, weights: float) -> float:
        return UNHIDDEN * weights * self._terms.prices["cold_byte"]


def _activating(nest: Nest) -> int:
    return _ACTIVATION_CYCLES * is_long(nest.activation)


def _overlap(axis: Axis, block: int) -> float:
    """How many times blocks read an input, on average."""
    halo = axis.span(1, axis.taps) - axis.stride
    return 1 + (ceil_div(axis.outputs, block) - 1) * halo / axis.size
