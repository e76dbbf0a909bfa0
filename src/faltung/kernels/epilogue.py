"""The one epilogue, y = activation(sum + bias + residual), and the store of a block through it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import is_known, minimum, unravel
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.vectors import Vector
from faltung.kernels.activations import activate, activate_all
from faltung.kernels.copies import copy_rows, fill_with_zeros
from faltung.kernels.operands import Operand, block_at, rounding, runs
from faltung.problem.activation import Activation
from faltung.problem.dtypes import FLOAT32, INT32
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, View, dot
from faltung.problem.quantization import Factor, rescales_first

FILL_CHANNELS = 512
_TRANSPOSED_RUN = 32  # pixels; the buffer for them comes out of the stack's small reserve


@dataclass(frozen=True)
class Scaling:
    """Takes integer sums to real numbers. `table` has the factors that all channels share."""

    channels: Operand
    table: Pointer
    sum_levels: tuple[int, int] | None

    def factor(self, which: Factor) -> Vector:
        return (self.table + which).broadcast()


@dataclass(frozen=True)
class Output:
    y: Operand
    bias: Operand | None
    residual: Operand | None
    activation: Activation | None
    scaling: Scaling | None = None
    residual_last: bool = False

    @classmethod
    def bind(cls, builder: Builder, worker: Worker, nest: Nest) -> Output:
        dtype = nest.dtype if not nest.quantized else FLOAT32 if nest.scale else INT32

        def operand(view: View) -> Operand:
            return Operand.bind(builder, worker, view, dtype)

        bias, scaling = nest.bias, None
        if nest.scale:
            table = worker.operand(builder, nest.scale.slot, dtype)
            scaling = Scaling(operand(nest.scale), table, nest.sum_levels)
            bias = bias and replace(bias, dtype="int32")
        addends = (operand(view) if view else None for view in (bias, nest.residual))
        y = operand(nest.y)
        if nest.terms == nest.y.dtype == "bfloat16":  # the products have dropped denormals anyway
            y = replace(y, start=rounding(y.start))
        return cls(y, next(addends), next(addends), nest.activation, scaling, nest.residual_last)

    def moved(self, pixel: Shape) -> Output:
        residual = self.residual and replace(self.residual, start=self.residual.at(pixel=pixel))
        return replace(self, y=replace(self.y, start=self.y.at(pixel=pixel)), residual=residual)

    def finish(self, total: Vector, read: Callable[[Operand], Vector]) -> Vector:
        """`read` loads the lanes of an operand that belong with `total`."""
        return self._completed(activate(self._summed(total, read), self.activation), read)

    def finish_all(
        self,
        builder: Builder,
        totals: Sequence[Vector],
        reads: Sequence[Callable[[Operand], Vector]],
    ) -> list[Vector]:
        summed = list(map(self._summed, totals, reads))
        return list(map(self._completed, activate_all(builder, summed, self.activation), reads))

    def _summed(self, total: Vector, read: Callable[[Operand], Vector]) -> Vector:
        total, scaling = total.converted(self.y.start.dtype), self.scaling
        if self.bias:
            total += read(self.bias)
        if scaling:
            total *= read(scaling.channels)
        if scaling and scaling.sum_levels:
            total = total.clamped(*scaling.sum_levels).rounded() * scaling.factor(Factor.SUM)
        if self.residual and self.residual_last:
            return total
        if self.residual and scaling:
            total = read(self.residual).fma(scaling.factor(Factor.RESIDUAL), total)
        elif self.residual:
            total += read(self.residual)
        return total

    def _completed(self, total: Vector, read: Callable[[Operand], Vector]) -> Vector:
        if self.residual and self.residual_last:
            return total + read(self.residual)
        if self.scaling and not rescales_first(self.activation):
            total *= self.scaling.factor(Factor.RESULT)
        return total

    def store(self, total: Vector, channel: int, pixel: Shape, count: int | None = None) -> None:
        """Finish and store a vector of one pixel's channels."""

        def read(operand: Operand) -> Vector:
            place = operand.at(channel, pixel) if operand is self.residual else operand.at(channel)
            return place.load(count, operand.channel)

        self.y.at(channel, pixel).store(self.finish(total, read), count, self.y.channel)

    def finish_row(
        self, total: Vector, channel: int, pixel: Shape, count: int | None = None
    ) -> Vector:
        """A vector of one channel's pixels."""

        def read(operand: Operand) -> Vector:
            if operand is not self.residual:
                return operand.at(channel).broadcast()
            return operand.at(channel, pixel).load(count, operand.axes[3])

        return self.finish(total, read)

    def store_row(self, total: Vector, channel: int, pixel: Shape, count: int | None) -> None:
        result = self.finish_row(total, channel, pixel, count)
        self.y.at(channel, pixel).store(result, count, self.y.axes[3])


@routine
def store_block(
    builder: Builder, sums: Pointer, strides: Shape, extents: Shape, channels: int, output: Output
) -> None:
    """y[k, p] = epilogue(sums[dot(p, strides) + k]). Each row of sums holds whole vectors."""
    images = [image.axes for image in (output.y, output.residual) if image]
    pitch, lanes = strides[3], sums.lanes
    for first, length in runs(builder, extents, [strides, *images]):
        run = sums + dot(first, strides)
        if not is_known(output.y.axes[3], 1):
            for column in builder.range(length):
                for k, count in builder.vectors(channels, lanes):
                    output.store(
                        (run + (column * pitch + k)).load(), k, (*first[:3], column), count
                    )
            continue
        # Planes may share cache sets, so each gets a long run before the next is touched.
        rows = builder.stack(lanes * _TRANSPOSED_RUN, sums.dtype)
        for k in builder.range(channels, step=lanes):
            for start in builder.range(length, step=_TRANSPOSED_RUN):
                columns = minimum(_TRANSPOSED_RUN, length - start)
                source = run + (start * pitch + k)
                copy_rows(builder, source, (1, pitch), rows, _TRANSPOSED_RUN, (lanes, columns))
                for j in builder.range(minimum(lanes, channels - k)):
                    for column, count in builder.vectors(columns, lanes):
                        total = (rows + (j * _TRANSPOSED_RUN + column)).load()
                        output.store_row(total, k + j, (*first[:3], start + column), count)


def fill_kernel(builder: Builder, worker: Worker, nest: Nest, block: Shape, grid: Shape) -> None:
    """y = epilogue(0)."""
    zeros = worker.scratch(builder).cast(nest.dtype)
    for task in worker.tasks(builder):
        fill_with_zeros(builder, zeros, FILL_CHANNELS)
        group, *position, chunk = unravel(task, grid)
        first, box = chunk * FILL_CHANNELS, block_at(position, block, nest.pixels)
        part = nest.crop(group, first, minimum(FILL_CHANNELS, nest.outputs - first), box)
        output = Output.bind(builder, worker, part)
        store_block(builder, zeros, (0, 0, 0, 0), part.pixels, part.outputs, output)
