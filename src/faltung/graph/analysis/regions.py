"""Which parts of another runtime's graph to take over. It knows no runtime.

Supported operations are grouped by the number of changes of runtime before them. Each connected
group is cut down to its most profitable stretch, and kept if that clearly pays for its cuts.
Gains and costs are cycles of the planner's cost model, summed over all cores.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from faltung.algorithms.costs import SCATTERED, price

_CUT_CYCLES = 940e3  # two calls from Python, and two teams of threads to wake
_MARGIN = 2.0  # gains are rough, and a region that loses is worse than one that is missed
_TIE_CYCLES = 1.0

# Of the CPU that the prices were fitted on, so that a model is cut alike on every machine.
_VECTOR_BYTES, _PRODUCTS_A_CYCLE = 32, 16
NOMINAL_PIXELS = {1: 256, 2: 28 * 28, 3: 16**3}  # by the number of spatial axes
_NOMINAL_BYTES = 256 << 10


class Operation(NamedTuple):
    inputs: tuple[int, ...]  # positions of earlier operations
    supported: bool
    gain: float  # cycles saved by running it in faltung; negative where the host is better
    boundary_cost: float  # cycles, if its result has to cross between the runtimes


def find_regions(operations: Sequence[Operation]) -> list[list[int]]:
    """The positions of each region's operations, in order. All others stay with the host.

    No path leaves a region and returns to it, and none leads from a region to an earlier one.
    """
    if all(operation.supported for operation in operations):
        return [list(range(len(operations)))] if operations else []
    readers: list[set[int]] = [set() for _ in operations]
    for position, operation in enumerate(operations):
        for source in operation.inputs:
            readers[source].add(position)
    # A group with nothing to gain would only stand between others, so it is the host's.
    promising = {
        position
        for group in _connected(operations, _stages(operations))
        if any(operations[member].gain > 0 for member in group)
        for position in group
    }
    operations = [each._replace(supported=i in promising) for i, each in enumerate(operations)]
    stages, regions = _stages(operations), defaultdict[int, list[int]](list)
    for group in _connected(operations, stages):
        end, _ = _best_length(_profits_forward(operations, readers, group))
        length, profit = _best_length(_profits_backward(operations, readers, group[:end]))
        stretch = group[end - length : end]
        gain = sum(operations[position].gain for position in stretch)
        if gain > _MARGIN * (gain - profit + _CUT_CYCLES):
            regions[stages[group[0]]] += stretch
    return [sorted(regions[stage]) for stage in sorted(regions)]


def convolution_gain(
    w_shape: Sequence[int],
    groups: int = 1,
    stride: Sequence[int] = (1,),
    pixels: int | None = None,
    transposed: bool = False,
) -> float:
    """Cycles saved on a convolution with so many output pixels in its whole batch."""
    kernel = w_shape[2:]
    if pixels is None:
        pixels = NOMINAL_PIXELS.get(len(kernel), 1) * (prod(stride) if transposed else 1)
    products = prod(w_shape) * pixels / (prod(stride) if transposed else 1)
    cycles = price({"fma_cycle": products / _PRODUCTS_A_CYCLE})
    if min(w_shape[0] // groups, w_shape[1]) < 8:  # hosts are far below their peak on these
        return 2 * cycles
    if prod(kernel) == 1:
        return 0.05 * cycles
    suits_winograd = not transposed and prod(stride) == 1 and min(kernel) >= 3
    return (0.5 if suits_winograd and len(kernel) > 1 else 0.25) * cycles


def crossing_cost(nbytes: int | None) -> float:
    """Cycles to hand over a result of this size, which usually changes its memory order."""
    nbytes = _NOMINAL_BYTES if nbytes is None else nbytes
    moved = 2 * SCATTERED * nbytes  # read and written
    return price({"transpose": nbytes / _VECTOR_BYTES, "l3_byte": moved, "memory_byte": moved})


def _stages(operations: Sequence[Operation]) -> list[int]:
    """Odd for supported operations. A path that changes runtime moves to a later stage."""
    stages: list[int] = []
    for operation in operations:
        stage = max((stages[source] for source in operation.inputs), default=0)
        stages.append(stage + (stage % 2 != operation.supported))
    return stages


def _connected(operations: Sequence[Operation], stages: Sequence[int]) -> list[list[int]]:
    parents = list(range(len(operations)))

    def root(position: int) -> int:
        while parents[position] != position:
            parents[position] = position = parents[parents[position]]
        return position

    supported = [position for position, operation in enumerate(operations) if operation.supported]
    for position in supported:
        for source in operations[position].inputs:
            if stages[source] == stages[position]:
                parents[root(position)] = root(source)
    groups = defaultdict[int, list[int]](list)
    for position in supported:
        groups[root(position)].append(position)
    return list(groups.values())


def _profits_forward(
    operations: Sequence[Operation], readers: Sequence[set[int]], group: Sequence[int]
) -> Iterator[float]:
    """Gains less boundaries, of the group's first one, two, ... operations."""
    profit, unread, entering = 0.0, dict[int, int](), set[int]()
    for position in group:
        operation = operations[position]
        profit += operation.gain - operation.boundary_cost
        for source in set(operation.inputs) - entering:
            if source in unread:
                unread[source] -= 1
                profit += 0 if unread[source] else operations[source].boundary_cost
            else:
                entering.add(source)
                profit -= operations[source].boundary_cost
        unread[position] = len(readers[position])
        yield profit


def _profits_backward(
    operations: Sequence[Operation], readers: Sequence[set[int]], group: Sequence[int]
) -> Iterator[float]:
    """Likewise, of its last operations."""
    profit, inside, entering = 0.0, set[int](), set[int]()
    for position in reversed(group):
        operation = operations[position]
        leaves = not readers[position] or not readers[position] <= inside
        profit += operation.gain + ((position in entering) - leaves) * operation.boundary_cost
        new = set(operation.inputs) - entering
        profit -= sum(operations[source].boundary_cost for source in new)
        entering |= new
        inside.add(position)
        yield profit


def _best_length(profits: Iterator[float]) -> tuple[int, float]:
    """Of equals the longest, since what surrounds a convolution is fused into it."""
    best = 0, -float("inf")
    for length, profit in enumerate(profits, 1):
        if profit >= best[1] - _TIE_CYCLES:
            best = length, profit
    return best
