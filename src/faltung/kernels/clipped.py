"""Direct summation tap by tap, each over just the pixels for which it lies inside the image.

Nothing is multiplied by zero padding.
"""

from __future__ import annotations

from math import prod

from faltung.jit.builder import Builder
from faltung.jit.integers import Const, ceil_div, maximum, minimum, unravel
from faltung.jit.pointers import WORDS
from faltung.jit.runner import Worker
from faltung.kernels.copies import fill_with_zeros
from faltung.kernels.epilogue import Output, store_block
from faltung.kernels.operands import Operand, block_at
from faltung.kernels.tile import Product, Series, Tile, fill_offsets, multiply
from faltung.kernels.window import InputRules, Span, gather_window
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Axis, Nest, Shape, dense_strides, dot


@dataclass(frozen=True)
class Clipping:
    """`piece` is the most channels in one sum, which are gathered into rows of `pitch`.

    Without a pitch, x is read in place. `offsets` place the rows, the sums and two tables.
    """

    tile: Tile
    block: Shape
    chunk: int
    piece: int
    pitch: int | None
    offsets: Shape

    def grid(self, nest: Nest) -> Shape:
        blocks = map(ceil_div, nest.pixels, self.block)
        return (nest.groups, *blocks, ceil_div(nest.outputs, self.chunk))


def reached(axis: Axis, tap: int) -> tuple[int, int]:
    """The first output for which a tap reads the image, and how many do."""
    shift = axis.before - tap * axis.dilation
    first = ceil_div(maximum(shift, 0), axis.stride)
    end = minimum(axis.outputs, ceil_div(maximum(shift + axis.size, 0), axis.stride))
    return first, maximum(end - first, 0)


def clipped_kernel(builder: Builder, worker: Worker, nest: Nest, clipping: Clipping) -> None:
    places, width = [worker.scratch(builder) + at for at in clipping.offsets], clipping.tile.width
    window, totals = (place.cast(nest.dtype) for place in places[:2])
    table, x_rows = (place.cast(WORDS) for place in places[2:])
    for task in worker.tasks(builder):
        group, *position, chunk = unravel(task, clipping.grid(nest))
        box, first = block_at(position, clipping.block, nest.pixels), chunk * clipping.chunk
        part = nest.crop(group, first, minimum(clipping.chunk, nest.outputs - first), box)
        x, w = (Operand.bind(builder, worker, view, nest.dtype) for view in (part.x, part.w))
        strides, panels = dense_strides(part.pixels, clipping.chunk), ceil_div(part.outputs, width)
        fill_with_zeros(builder, totals, prod(part.pixels) * clipping.chunk)
        for tap in builder.grid(part.kernel[1:]):
            start, extents = zip(*map(reached, part.axes, (0, *tap)), strict=True)
            spans = tuple(
                Span(
                    i * axis.stride + t * axis.dilation - axis.before, count, axis.stride, axis.size
                )
                for axis, i, t, count in zip(part.axes, start, (0, *tap), extents, strict=True)
            )
            with builder.when(prod(extents) > 0):
                fill_offsets(builder, table, extents, strides)
                if clipping.pitch is None:
                    steps = tuple(span.step * by for span, by in zip(spans, x.axes, strict=True))
                    fill_offsets(builder, x_rows, extents, steps)
                sums = totals + dot(start, strides)
                for c in builder.range(part.inputs, step=clipping.piece):
                    depth, panel = minimum(clipping.piece, part.inputs - c), w.at(pixel=(c, *tap))
                    if clipping.pitch is None:
                        inputs = x.at(c, [span.origin for span in spans])
                    else:
                        inputs, by_pixel = window, dense_strides(extents, clipping.pitch)
                        source, rules = x.from_channel(c), InputRules.of(part)
                        gather_window(builder, source, spans, depth, rules, window, by_pixel)
                    product = Product(
                        x=inputs,
                        rows=x_rows if clipping.pitch is None else clipping.pitch,
                        steps=Const(1),
                        height=prod(extents),
                        depth=depth,
                        w=panel,
                        sums=sums,
                        pitch=table,
                        resume=1,
                    )
                    series = Series(panels, 0, width * w.channel, width, panel + depth * width)
                    multiply(builder, clipping.tile, product, series, None)
        output = Output.bind(builder, worker, part)
        store_block(builder, totals, strides, part.pixels, part.outputs, output)
