"""The cost model: schedules count what they do, and this file prices it in cycles.

The prices were fitted to timings of all candidates for many layers, on an AMD Zen 3.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import mul

from faltung.jit.integers import ceil_div
from faltung.jit.target import Target
from faltung.problem.nest import MATRIX_SIDE
from faltung.problem.values import changed, lazy

Counts = dict[str, float]

CYCLES = {
    "fma_cycle": 1.0,  # of the register tile, at its peak
    "stall": 0.8,  # waiting for weights
    "plane": 10.0,  # touching another channel of a channels-first image
    "tile": 20.0,  # setting up and storing one register tile
    "product": 80.0,  # a call of the tile's routine
    "task": 200.0,
    "row": 12.0,  # starting a run of a copy
    "copy": 2.5,  # a vector, as are the next three
    "transpose": 3.6,
    "gather": 10.0,
    "transform": 1.3,  # loaded or stored by a transform
    "share": 10.0,  # of a weight gradient's partial sums, written and added up
    "line": 1.5,  # of x, that a weight gradient's tile does not find in L1
    "strip": 40.0,  # the calls that transform one
    "l2_byte": 0.003,  # bytes that come from each level: what prefetching does not hide
    "l3_byte": 0.017,
    "memory_byte": 0.03,
}
SCATTERED = 4  # times the cost of a byte that comes in order
_STREAMING_CYCLES = {"l3_byte": 0.07, "memory_byte": 0.08}  # they add up: 14 and 7 bytes a cycle
_COLD_CYCLES, _UNHIDDEN = 0.2, 0.2  # for a byte from memory, and the least of it that shows
_LAUNCH_CYCLES = 4000.0  # waking a team and waiting for it
_TAIL = 0.3  # cores differ in speed, so this much of the last task is spent waiting
# A pair of bands on the matrix unit. Its loads from L2 set the pace of a step, not its products.
_MATRIX_STEP, _SPLIT_STEP = 170.0, 280.0
_MATRIX_EPILOGUE, _MATRIX_TURN = 250.0, 150.0  # the first runs beside the steps


def price(counts: Counts) -> float:
    return sum(map(mul, map(CYCLES.__getitem__, counts), counts.values()), 0.0)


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

    def cycles(self, threads: int) -> float:
        """Of the busiest thread."""
        spread, repeated = self._prices
        if threads == 1:
            return spread + self.blocks * repeated + self.fixed_cycles
        tasks = max(self.tasks, 1)
        share, blocks = (ceil_div(tasks, threads) + _TAIL) / tasks, ceil_div(self.blocks, threads)
        return share * spread + (blocks + _TAIL) * repeated + self.fixed_cycles + _LAUNCH_CYCLES

    def cold_cycles(self, threads: int) -> float:
        """What it adds if the weights come from memory: the first block of each thread waits."""
        first_block = self._prices[0] / max(self.blocks, threads)
        fetching = self.weight_bytes * _COLD_CYCLES / ceil_div(threads, self.blocks)
        return max(fetching - first_block, _UNHIDDEN * fetching)

    def times(self, factor: float) -> Work:
        return changed(self, counts={name: n * factor for name, n in self.counts.items()})

    @lazy
    def _prices(self) -> tuple[float, float]:
        return price(self.counts), price(self.per_block)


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
