"""Operations on an image's channels, which are fastest where those are contiguous."""

from __future__ import annotations

from math import prod

from faltung.algorithms.shapes import even_part
from faltung.algorithms.sweeps import SHORT, TASK_ELEMENTS
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.census import Form, by_pixel, take_census
from faltung.graph.ops.matrices import as_matrices
from faltung.graph.ops.pointwise import Reduce
from faltung.graph.ops.rows import inverse_root
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents
from faltung.jit.integers import Const, ceil_div
from faltung.jit.steps import Step
from faltung.kernels.census import Records
from faltung.kernels.interleaving import interleaving_kernel
from faltung.kernels.matrices import Rows
from faltung.kernels.moments import (
    BlockMoments,
    Moments,
    channel_moments_kernel,
    group_statistics_kernel,
)
from faltung.pickles import stored
from faltung.problem.formula import COPY, Term, operand, result
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

_SQUARED_DISTANCE = Term("sub", (operand(0), operand(1))), Term("mul", (result(0), result(0)))
# A longer block would lose digits, and a shorter one leave more to merge.
_MOMENTS = Form(BlockMoments, len(Moments._fields), pixels=128)


@stored("graph.Interleave")
@dataclass(frozen=True)
class Interleave(Op):
    """The first channel of each input, then the second of each, and so on."""

    def infer(self, *shapes: Extents) -> Inferred:
        batch, channels, *sizes = shapes[0]
        return [batch, channels * len(shapes), *sizes]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        y = site.result(inputs[0].order)
        rows = [found for x in (y, *inputs) if (found := _by_pixel(x))]
        columns = inputs[0].shape[1]
        if len(rows) <= len(inputs) or columns < site.lanes(site.dtype):
            for first, x in enumerate(inputs):
                site.copy(x, y.sliced(1, range(first, y.shape[1], len(inputs))))
            return y
        (batch, matrices), pixels = as_matrices(rows), rows[0].shape[1]
        height = even_part(pixels, ceil_div(TASK_ELEMENTS, y.shape[1]))
        of = Rows(site.dtype, tuple(matrices), batch, (pixels, columns), height)
        site.sweep(Step(interleaving_kernel, (of,), prod(of.grid)), rows, prod(y.shape))
        return y


@stored("graph.GroupStatistics")
@dataclass(frozen=True)
class GroupStatistics(Op):
    """For each channel its group's mean, and then for each its group's 1 / √(variance + ε).

    Without an ε, the second is the variance. `over_batch`, all samples count as one.
    """

    groups: int
    epsilon: float | None
    over_batch: bool = False

    def infer(self, *shapes: Extents) -> Inferred:
        batch, channels, *sizes = shapes[0]
        return [1 if self.over_batch else batch, 2 * channels, *[1] * len(sizes)]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        (x,), y = inputs, site.temporary(site.shape, (*range(len(site.shape)),))
        has_lanes = x.shape[1] > SHORT and 0 not in x.shape
        if has_lanes and site.options.deterministic and not _by_pixel(x):
            x = site.copy(x, site.temporary(x.shape, channels_last(x.shape), x.dtype))
        if has_lanes and (rows := _by_pixel(x)):
            self._in_one_pass(site, rows, y)
        elif self.over_batch:
            self._in_two_passes(site, _as_one_sample(x), _as_one_sample(y))
        elif x.shape[0]:
            self._in_two_passes(site, x, y)
        return y

    def _in_one_pass(self, site: Site, x: Placed, y: Placed) -> None:
        blocks = take_census(site, _MOMENTS, [x], self.over_batch, None)
        (batch, count, rows, channels), pitch = blocks.shape, blocks.strides[2]
        totals = site.temporary((batch * rows * pitch,), (0,))
        first, second = (Records(slot, site.dtype, Const(rows), pitch) for slot in (1, 2))
        tasks = batch * pitch // site.lanes(site.dtype)
        step = Step(channel_moments_kernel, (first, second, count), tasks)
        site.sweep(step, [totals, blocks], prod(blocks.shape))
        step = Step(group_statistics_kernel, (second, channels, self.groups, self.epsilon), batch)
        site.sweep(step, [y, totals], prod(totals.shape))

    def _in_two_passes(self, site: Site, x: Placed, y: Placed) -> None:
        (batch, channels), spatial = x.shape[:2], tuple(range(2, len(x.shape)))
        by_group = batch, self.groups, channels // self.groups
        means, factors = (y.sliced(1, range(first, first + channels)) for first in (0, channels))
        last = COPY if self.epsilon is None else inverse_root(self.epsilon)
        passes = (
            (COPY, [x], COPY, means),
            (_SQUARED_DISTANCE, [x, means.broadcast(x.shape)], last, factors),
        )
        for formula, operands, after, target in passes:
            Reduce("mean", spatial, formula).write(site, operands, target)
            own, shared = (
                site.reshaped(target, by_group),
                site.temporary((*by_group[:2], 1), (0, 1, 2)),
            )
            Reduce("mean", (2,), after=after).write(site, [own], shared)
            site.copy(shared.broadcast(by_group), own)


def channels_last(shape: Shape) -> Shape:
    return (0, *range(2, len(shape)), 1)


def _as_one_sample(x: Placed) -> Placed:
    """With the batch as a spatial axis."""
    swapped = x.transposed((1, 0, *range(2, len(x.shape))))
    return swapped.broadcast((1, *swapped.shape))


def _by_pixel(x: Placed) -> Placed | None:
    return by_pixel(x) if x.strides[1] == 1 else None
