"""Which float32 factors may be split into two bfloat16, of whose products three are summed.

That keeps 16 bits of each product, however small its factors are. It fails in two ways. A part of
a huge factor, or a sum, may overflow, and the low part of Inf is NaN. And sums of whole numbers
must be exact, but would lack the fourth product. So a task looks at its factors before it
multiplies, and leaves those to the vector units.
"""

from __future__ import annotations

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.dot_products import terms_of
from faltung.jit.integers import minimum, select, unravel
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.runner import Worker
from faltung.jit.storage import SPLIT_LIFT
from faltung.kernels.matrix import WIDTH
from faltung.kernels.operands import Operand
from faltung.kernels.panels import RawWeights, Reduction
from faltung.kernels.wholeness import nearest_whole
from faltung.problem.dtypes import INT32
from faltung.problem.nest import Nest, Shape, View, dot

MOST_WORDS = 1 << 11  # of depth in one running sum, which then cannot overflow with factors...
_LARGEST = 2.0**33  # ...up to this
_LARGEST_BITS = int(np.float32(_LARGEST * SPLIT_LIFT).view(np.uint32)) >> 16
_TERMS = np.dtype(np.int16)


@routine
def has_huge(builder: Builder, high: Pointer, extents: Shape, strides: Shape, words: int) -> int:
    """1 if a box of rows, each of so many words, holds a high part that is too large or NaN."""
    largest = builder.variable(builder.zero(_TERMS))
    for index in builder.grid(extents):
        row = (high + dot(index, strides)).cast(_TERMS)
        for start in builder.range(2 * words, step=row.lanes):
            largest.value = largest.value.at_least((row + start).load() & 0x7FFF)
    return select((largest.value > _LARGEST_BITS).any(), 1, 0)


@routine
def has_whole_column(builder: Builder, high: Pointer, low: int, depth: int, columns: int) -> int:
    """1 if a column of a panel holds whole numbers alone, and not only zeros."""
    found = builder.variable(0)
    for k in builder.range(columns, step=high.lanes):
        fractions, sizes = (builder.variable(builder.zero(high.dtype)) for _ in range(2))
        row = builder.variable(0)
        with builder.loop() as leave_if:
            leave_if((row.value == depth) | (fractions.value.equals(0).bits() == 0))
            for plane in (high, high + low):
                for lifted in terms_of((plane + (row.value * WIDTH + k)).load(), "bfloat16"):
                    part = lifted * (1 / SPLIT_LIFT)
                    fractions.value = fractions.value.at_least(abs(part - nearest_whole(part)))
                    sizes.value = sizes.value.at_least(abs(part))
            row.value += 1
        found.value |= (fractions.value.equals(0) & (sizes.value > 0)).bits()
    return minimum(found.value, 1)


def splitting_kernel(
    builder: Builder,
    worker: Worker,
    nest: Nest,
    packed: View,
    low: int,
    flags: View,
    grid: Shape,
) -> None:
    """Pack each panel, and flag it if it is for the vector units."""
    reduction = Reduction(nest.reduction, nest.reduction, channel_major=False)
    for task in worker.tasks(builder):
        group, panel = unravel(task, grid)
        first, depth = panel * WIDTH, packed.channel
        high = Operand.bind(builder, worker, packed.moved(group, first), nest.dtype).start
        raw = RawWeights.bind(builder, worker, nest, group, first, (0, 0, 0, 0))
        channels = minimum(WIDTH, nest.outputs - first)
        raw.pack(builder, reduction, nest.reduction, channels, high, WIDTH, low)
        unfit = has_huge(builder, high, (), (), depth * WIDTH)
        unfit |= has_whole_column(builder, high, low, depth, channels)
        flag_words(builder, worker, flags, group)[panel] = unfit


def flag_words(builder: Builder, worker: Worker, flags: View, group: int) -> Pointer:
    """One for each panel. The view counts float32s, as the packing does."""
    return Operand.bind(builder, worker, flags.moved(group), INT32).start.cast(WORDS)
