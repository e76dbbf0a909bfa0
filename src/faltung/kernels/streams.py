"""Fetching the next block of a large image while the tile works on this one.

Kernels visit a block in an order that the hardware's prefetcher cannot follow, and then wait for
memory. In a channels-last image the next block starts where this one ends.
"""

from __future__ import annotations

from collections.abc import Callable

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, select
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.kernels.operands import Operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, View
from faltung.system.caches import CACHE_LINE


@dataclass(frozen=True)
class Runs:
    """Stretches of `length` elements, `pitch` apart. Without a pitch there is only one."""

    length: int = 0
    count: int = 1
    pitch: int | None = None


@dataclass(frozen=True)
class Stream:
    start: Pointer
    runs: Runs

    def part(self, index: int, parts: int) -> Stream:
        """Some of its runs, or a part of the only one."""
        runs, length = self.runs, self.runs.length // parts
        if runs.pitch is None:
            return Stream(self.start + index * length, Runs(length))
        single, count = runs.count == 1, ceil_div(runs.count, parts)
        start = self.start + index * select(single, length, count * runs.pitch)
        return Stream(start, Runs(select(single, length, runs.length), count, runs.pitch))

    def fetcher(self, builder: Builder, turns: int) -> Callable[[], None]:
        """What fetches all of it in so many turns, a few lines in each."""
        runs, line = self.runs, CACHE_LINE // self.start.itemsize
        skew = 0 if runs.pitch is None else self.start.address % CACHE_LINE // self.start.itemsize
        lines = ceil_div(skew + runs.length, line)
        pace = ceil_div(lines if runs.pitch is None else lines * runs.count, turns)
        place, left = builder.variable(self.start), builder.variable(lines)

        def fetch() -> None:
            for _ in builder.range(pace):
                place.value.prefetch()
                place.value += line
                if runs.pitch is not None:
                    ended = left.value == 1
                    place.value += select(ended, runs.pitch - lines * line, 0)
                    left.value = select(ended, lines, left.value - 1)

        return fetch


@dataclass(frozen=True)
class Lookahead:
    """What to fetch of the input and of the output image for each block."""

    inputs: Runs = Runs()
    outputs: Runs = Runs()

    def streams(
        self, builder: Builder, worker: Worker, block: Nest, outputs: View
    ) -> tuple[Stream, ...]:
        """What follows a block, from the first channel of its views on."""
        last_read = [axis.span(axis.outputs, axis.taps) - 1 - axis.before for axis in block.axes]
        last_written = [count - 1 for count in block.pixels]
        x, y = (Operand.bind(builder, worker, view, block.dtype) for view in (block.x, outputs))
        return Stream(x.at(0, last_read), self.inputs), Stream(y.at(0, last_written), self.outputs)
