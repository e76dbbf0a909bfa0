"""The depthwise layer of a chain. It reads a window with a constant pitch and zeros around."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from operator import gt

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import ceil_div, is_known, minimum, select
from faltung.jit.pointers import Pointer
from faltung.kernels.epilogue import Output
from faltung.kernels.operands import Operand
from faltung.kernels.sliding import Strip, add_row, load_real, store_strip
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis

MOST_ROWS = 15  # that a kernel spans


@dataclass(frozen=True)
class Slice:
    """The window's first row is the first that `height` reads, and rows of padding are left out.

    So many rows at its top are `known` from the block above, and lie at the distance `kept`.
    """

    window: Operand
    height: Axis
    columns: int  # of outputs
    known: int
    kept: int


@dataclass(frozen=True)
class Filters:
    """From the `first` channel on, among panels of so many."""

    w: Operand
    panel: int
    first: int

    def at(self, channel: int) -> Pointer:
        within = (self.first + channel) % self.panel
        return self.w.at(self.first + channel - within) + within


@routine
def slide(
    builder: Builder,
    strip: Strip,
    gap: int,
    x: Slice,
    filters: Filters,
    channels: int,
    output: Output,
) -> None:
    """Strips whose outputs lie `gap` apart interleave."""
    lanes, pitch = x.window.start.lanes, x.window.axes[3] * gap
    table, zero = builder.stack(2 * MOST_ROWS), builder.zero(x.window.start.dtype)
    for row in builder.range(x.height.outputs):
        entries = _list_rows(builder, x, row, filters.w.axes[2], table)
        for first in _strips(builder, x.columns, strip.outputs, gap):
            y = output.moved((0, 0, row, first))
            exists = partial(gt, ceil_div(x.columns - first, gap))
            whole = ((k, None) for k in builder.range(channels, step=lanes))
            for k, count in builder.vectors(channels, lanes) if strip.ragged else whole:
                corner, w = x.window.at(k, (0, 0, 0, first * strip.stride)), filters.at(k)
                sums = [builder.variable(zero) for _ in range(strip.outputs)]
                for entry in builder.range(entries, step=2):
                    line, taps = corner + table[entry], w + table[entry + 1]
                    weights = [(taps + i * filters.panel).load() for i in range(strip.taps)]
                    inputs = load_real(builder, line, pitch, None, strip.inputs)
                    add_row(strip, inputs, weights, sums)
                store_strip(builder, sums, y, gap, exists, k, count)


def _list_rows(builder: Builder, x: Slice, row: int, w_line: int, table: Pointer) -> int:
    """The offsets into x and w of the kernel's rows that are not in the padding, in pairs."""
    height, entries = x.height, builder.variable(0)
    for tap in builder.range(height.taps):
        place = row * height.stride + tap * height.dilation
        table[entries.value] = place * x.window.axes[2] + select(place < x.known, x.kept, 0)
        table[entries.value + 1] = tap * w_line
        is_real = (place >= height.before) & (place - height.before < height.size)
        entries.value += select(is_real, 2, 0)
    return entries.value


def _strips(builder: Builder, columns: int, outputs: int, gap: int) -> Iterator[int]:
    """Loop over their first outputs."""
    for start in builder.range(columns, step=outputs * gap):
        for phase in builder.range(gap if is_known(gap, 1) else minimum(gap, columns - start)):
            yield start + phase
