"""Fetching the next block of a large image while the tile works on this one.

Kernels visit a block in an order that the hardware's prefetcher cannot follow, and then wait for
memory. In a channels-last image the next block starts where this one ends.
"""

from __future__ import annotations

from dataclasses import dataclass

from faltung.jit.builder import Builder
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.target import CACHE_LINE
from faltung.kernels.operands import Operand
from faltung.problem.nest import Nest, View


@dataclass(frozen=True)
class Stream:
    start: Pointer
    length: int

    @property
    def line(self) -> int:
        return CACHE_LINE // self.start.itemsize

    def part(self, index: int, parts: int) -> Stream:
        length = self.length // parts
        return Stream(self.start + index * length, length)


@dataclass(frozen=True)
class Lookahead:
    """How many elements of the input and of the output image to fetch for each block."""

    inputs: int = 0
    outputs: int = 0

    def streams(
        self, builder: Builder, worker: Worker, block: Nest, outputs: View
    ) -> tuple[Stream, ...]:
        """What follows a block. Its views start at the first channel."""
        last_read = [axis.span(axis.outputs, axis.taps) - 1 - axis.before for axis in block.axes]
        last_written = [count - 1 for count in block.pixels]
        x, y = (Operand.bind(builder, worker, view, block.dtype) for view in (block.x, outputs))
        return Stream(x.at(0, last_read), self.inputs), Stream(y.at(0, last_written), self.outputs)
