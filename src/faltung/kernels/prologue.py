"""A formula that an image is read through, such as a norm and its activation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from faltung.jit.builder import Builder
from faltung.jit.integers import minimum
from faltung.jit.pointers import Pointer
from faltung.jit.vectors import Vector
from faltung.kernels.formulas import evaluate
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Prologue

_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class BoundPrologue:
    """`table` is where the first channel in hand has its first number."""

    of: Prologue
    table: Pointer

    def moved(self, channel: int = 0, sample: int = 0) -> BoundPrologue:
        return replace(self, table=self.table + (channel + sample * self.of.sample))

    def function(
        self, builder: Builder, read: Callable[[Pointer], Vector]
    ) -> Callable[[Vector], Vector]:
        """Of a vector of x. `read` loads the numbers that belong with its lanes."""
        numbers = [read(self.table + i * self.of.pitch) for i in range(self.of.rows)]
        return lambda x: evaluate(self.of.formula, [x, *numbers], builder.zero(x.dtype))

    def copy_rows(
        self,
        builder: Builder,
        source: Pointer,
        strides: tuple[int, int],
        target: Pointer,
        pitch: int,
        shape: tuple[int, int],
    ) -> None:
        """As the plain `copy_rows`, from pixels of one sample."""
        (row_stride, lane_stride), (rows, columns) = strides, shape
        lanes = source.lanes
        paired, whole = (columns // n * n for n in (2 * lanes, lanes))

        def down(top: int, column: int, vectors: int, count: int | None = None) -> None:
            """Some columns of some rows, whose numbers stay in registers."""
            changes = {
                i: self.moved(column + i).function(builder, lambda row: row.load(count))
                for i in range(0, vectors * lanes, lanes)
            }
            line = builder.variable(source + (top * row_stride + column * lane_stride))
            copy = builder.variable(target + (top * pitch + column))
            for _ in builder.range(minimum(_ROWS_AT_ONCE, rows - top)):
                for i, change in changes.items():
                    vector = (line.value + i * lane_stride).load(count, lane_stride)
                    (copy.value + i).store(change(vector))
                line.value += row_stride
                copy.value += pitch

        for top in builder.range(rows, step=_ROWS_AT_ONCE):
            with builder.when(whole < columns):  # first, since it may reach into the next row
                down(top, whole, 1, columns - whole)
            for column in builder.range(paired, step=2 * lanes):
                down(top, column, 2)
            with builder.when(paired < whole):
                down(top, paired, 1)
