"""How a weight gradient is cut into tasks, and what a method of summing one of them offers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Protocol

from faltung.jit.builder import Builder
from faltung.jit.integers import ceil_div, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.kernels.operands import block_at
from faltung.kernels.panels import Reduction
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Box, Nest, Shape


@dataclass(frozen=True)
class Patches:
    """dw, cut into boxes of channels and taps by chunks of outputs. Rows follow dw's own order.

    A single share is `Const(1)`, and its sums stand at the start of the scratch. Those of a round
    come next.
    """

    rows: Reduction
    chunk: int
    shares: int
    depthwise: bool
    size: int  # of a share: its sums, and what a guard keeps after them
    rounds: int | None  # in which a share is summed, if it is very long

    def grid(self, nest: Nest) -> Shape:
        boxes = map(ceil_div, nest.reduction, self.rows.piece)
        return (nest.groups, *boxes, ceil_div(nest.outputs, self.chunk))

    def part(self, nest: Nest, index: int) -> Nest:
        group, *position, chunk = unravel(index, self.grid(nest))
        box, first = block_at(position, self.rows.piece, nest.reduction), chunk * self.chunk
        part = nest.crop(group, first, minimum(self.chunk, nest.outputs - first), box)
        return replace(part, x=part.x.moved(channel=first)) if self.depthwise else part


@dataclass(frozen=True)
class Selection:
    """If it `applies`, an input channel counts only where its number in `channels` is not 0, and
    the first share adds to the sums that it finds."""

    applies: object
    channels: Pointer


@dataclass(frozen=True)
class PatchShare:
    """One task: where its sums go, with their strides by channel and tap, and its blocks."""

    part: Nest
    patches: Patches
    index: int
    sums: Pointer
    scratch: Pointer
    only: Selection | None = None

    @property
    def strides(self) -> Shape:
        return self.patches.rows.strides(self.part.reduction, self.patches.chunk)

    def blocks(self, builder: Builder, block: Shape, extents: Shape) -> Iterator[tuple[int, Box]]:
        """Loop over its blocks: how many came before, and the box."""
        grid = tuple(map(ceil_div, extents, block))
        first, end = (prod(grid) * i // self.patches.shares for i in (self.index, self.index + 1))
        for index in builder.range(end, first):
            yield index - first, block_at(unravel(index, grid), block, extents)


class Method(Protocol):
    def sum_share(self, builder: Builder, worker: Worker, share: PatchShare) -> None: ...
