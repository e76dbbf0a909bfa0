"""The cost model: schedules count what they do, and a CPU's prices turn that into cycles."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import mul
from typing import NamedTuple

from faltung.algorithms.prices import FIXED, Prices
from faltung.jit.integers import ceil_div
from faltung.jit.target import Target
from faltung.problem.nest import MATRIX_SIDE
from faltung.problem.values import changed

Counts = dict[str, float]

SCATTERED = 4  # times the cost of a byte that comes in order
_STREAMING_CYCLES = {"l3_byte": 0.07, "memory_byte": 0.08}  # they add up: 14 and 7 bytes a cycle
UNHIDDEN = 0.2  # the least share of fetching cold weights that shows
_TAIL = 0.6  # cores differ in speed, so many spend this much of the last task waiting, and two half
_SLOWEST = 0.15  # or this much, where each of many has one task and there is nothing to steal
_LAUNCH_A_THREAD = 0.125  # each further one takes its turn at the step's counters
_STREAMS = 2.5  # memory feeds this many times the root of a team: 10 of 16 cores, or 20 of 64
# A pair of bands on the matrix unit. Its loads from L2 set the pace of a step, not its products.
_MATRIX_STEP, _SPLIT_STEP = 170.0, 280.0
_MATRIX_EPILOGUE, _MATRIX_TURN = 250.0, 150.0  # the first runs beside the steps


def price(counts: Counts, prices: Prices = FIXED) -> float:
    return sum(map(mul, map(prices.__getitem__, counts), counts.values()), 0.0)


def launch_cycles(threads: int, prices: Prices = FIXED) -> float:
    """The price is that of two threads."""
    return prices["launch"] * (1 + _LAUNCH_A_THREAD * (threads - 2)) if threads > 1 else 0.0


def fastest_team(cycles: Callable[[int], float], most: int) -> tuple[float, int]:
    """The least cycles, and their threads: the most, halved for as long as that pays, or one."""
    best, threads = (cycles(most), most), most
    while threads > 2 and (halved := (cycles(threads := ceil_div(threads, 2)), threads)) < best:
        best = halved
    return min(best, (cycles(1), 1)) if most > 1 else best


@dataclass(frozen=True)
class Work:
    """`counts` is spread over the tasks.

    Tasks fall into `blocks`, and `per_block` is done by each thread that has a task of a block.
    """

    tasks: int
    counts: Counts
    blocks: int = 1
    per_block: Counts = field(default_factory=dict)
    fixed_cycles: float = 0.0
    weight_bytes: int = 0  # that each block reads
    unevenness: float = 1.0  # the largest block over the average one

    def at(self, prices: Prices) -> Cost:
        return Cost(self, prices, price(self.counts, prices), price(self.per_block, prices))

    def cycles(self, threads: int, prices: Prices = FIXED) -> float:
        return self.at(prices).cycles(threads)

    def times(self, factor: float) -> Work:
        return changed(self, counts={name: n * factor for name, n in self.counts.items()})


class Cost(NamedTuple):
    """Work at some prices: the cycles that are spread over its tasks, and those of each block."""

    work: Work
    prices: Prices
    spread: float
    repeated: float

    def cycles(self, threads: int) -> float:
        """Of the busiest thread."""
        work, prices, spread, repeated = self
        if threads == 1:
            return spread + work.blocks * repeated + work.fixed_cycles
        tasks = max(work.tasks, 1)
        tail = _SLOWEST if 2 < tasks <= threads else _TAIL * (1 - 1 / threads)
        share = (max(ceil_div(tasks, threads), work.unevenness) + tail) / tasks
        blocks = max(ceil_div(work.blocks, threads), work.unevenness) + tail
        streaming = work.counts.get("memory_byte", 0.0) * sum(_STREAMING_CYCLES.values())
        busiest = max(share * spread + blocks * repeated, streaming / (_STREAMS * threads**0.5))
        return busiest + work.fixed_cycles + launch_cycles(threads, prices)

    def cold_cycles(self, threads: int) -> float:
        """What it adds if the weights come from memory: the first block of each thread waits."""
        work, prices, spread, _ = self
        fetching = work.weight_bytes * prices["cold_byte"] / ceil_div(threads, work.blocks)
        return max(fetching - spread / max(work.blocks, threads), UNHIDDEN * fetching)


def matrix_cycles(terms: str | None, bands: float, depth: int) -> float:
    """For one panel. A band without a partner loads as many weights as a pair."""
    steps = depth / MATRIX_SIDE * (_SPLIT_STEP if terms == "split" else _MATRIX_STEP)
    return max(bands / 2 + 0.2, 0.7) * (max(steps, _MATRIX_EPILOGUE) + _MATRIX_TURN)


def add(counts: Counts, name: str, count: float) -> None:
    counts[name] = counts.get(name, 0.0) + count


def add_traffic(counts: Counts, target: Target, moved: float, footprint: float) -> None:
    """Count bytes that are reused once `footprint` bytes have passed through the caches.

    Hits fade out gradually, from half of a cache's size to one and a half times it.
    """
    for name, nearer in _levels(target):
        if 2 * footprint <= nearer:
            break
        missed = moved * (footprint / nearer - 0.5) if footprint < 1.5 * nearer else moved
        counts[name] = counts.get(name, 0.0) + missed


def add_transform_traffic(counts: Counts, target: Target, moved: float, footprint: float) -> None:
    """The same for a transform's loads and stores, which go a line at a time to many planes."""
    missed: Counts = {}
    add_traffic(missed, target, moved, footprint)
    for level, count in missed.items():
        add(counts, f"transform_{level}", count)


def add_weights(counts: Counts, target: Target, moved: float, footprint: float) -> None:
    """Count weights that the tile prefetches: they are cheap until they outrun its arithmetic."""
    far: Counts = {}
    add_traffic(far, target, moved, footprint)
    cycles = -counts["fma_cycle"]
    for level, count in far.items():
        add(counts, level, count)
        cycles += count * _STREAMING_CYCLES.get(level, 0.0)
    add(counts, "stall", max(0.0, cycles))


def _levels(target: Target) -> tuple[tuple[str, int], ...]:
    """Each level, and the size of the one before. Other cores take their part of L3."""
    far = max(target.l3_bytes // 2, target.l2_bytes)
    return ("l2_byte", target.l1_bytes), ("l3_byte", target.l2_bytes), ("memory_byte", far)


def copy_kind(lane_stride: int, row_stride: int) -> str:
    return "copy" if lane_stride == 1 else "transpose" if row_stride == 1 else "gather"
