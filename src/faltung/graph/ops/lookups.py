"""Operations that read a tensor at places which another tensor gives."""

from __future__ import annotations

from math import prod

from faltung.algorithms.sweeps import TASK_ELEMENTS, map_step
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.channels import channels_last
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, agreed, are_known, broadcast
from faltung.jit.integers import ceil_div, round_up
from faltung.jit.steps import Step
from faltung.jit.target import host_target
from faltung.kernels.lookups import LONGEST_AXIS, TAPS, Sampling, gather_kernel, sample_kernel
from faltung.pickles import stored
from faltung.problem.formula import Term, Typed, operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

_MOVE = (Term(Typed("cast", "int64", "int64"), (operand(0),)),)  # so each array keeps its width


@stored("graph.Gather")
@dataclass(frozen=True)
class Gather(Op):
    """x at an int64 index on each of `axes`. All inputs have one rank, and broadcast otherwise.

    A negative index counts from the end, and one that is out of range reads the first element.
    """

    axes: Shape

    def infer(self, *shapes: Extents) -> Inferred:
        x, *indices = shapes
        if any(len(shape) != len(x) for shape in indices):
            raise ValueError(f"the indices must have as many axes as shape {x}, got {indices[0]}")
        shape = broadcast(self._without_axes(x), *indices)
        if are_known(*shapes) and 0 not in shape and any(x[axis] == 0 for axis in self.axes):
            raise ValueError(f"every index is out of range for shape {x}")
        return shape

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        x, *indices = inputs
        y = site.result(x.order)
        if elements := prod(y.shape):
            first = x._replace(shape=self._without_axes(x.shape))  # type: ignore[arg-type]
            arrays = [y, *(each.broadcast(y.shape) for each in (first, *indices))]
            dtypes, strides = [a.dtype for a in arrays], [a.strides for a in arrays]
            walk = map_step(dtypes, _MOVE, y.shape, strides)
            indexed = (tuple(values[a] for a in self.axes) for values in (x.shape, x.strides))
            site.sweep(
                Step(gather_kernel, (*walk.arguments, *indexed), walk.tasks), arrays, elements
            )
        return y

    def _without_axes(self, shape: Extents) -> Extents:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(shape))


@stored("graph.GridSample")
@dataclass(frozen=True)
class GridSample(Op):
    """As ONNX's: x is (N, C, *spatial) and the grid (N, *points, axes), with the last axis first.

    `mode` is one of `TAPS`, and `padding` is "zeros", "border" or "reflection".
    """

    mode: str
    padding: str
    align_corners: bool

    def infer(self, *shapes: Extents) -> Inferred:
        x, grid = shapes
        if not 3 <= len(x) == len(grid) <= 5:
            raise ValueError(f"x and the grid must both have 3 to 5 axes, got {x} and {grid}")
        agreed("the spatial axes of x and the grid's coordinates", (len(x) - 2, grid[-1]))
        if any(isinstance(n, int) and n > LONGEST_AXIS for n in x[2:]):
            raise ValueError(f"x may have {LONGEST_AXIS} pixels on an axis, got shape {x}")
        return [agreed("the batches of x and of the grid", (x[0], grid[0])), x[1], *grid[1:-1]]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        (x, grid), (batch, channels, *spatial) = inputs, site.shape
        order, points = channels_last(x.shape), prod(spatial)
        y = site.result(order)
        if not prod(y.shape):
            return y
        if x.strides[1] != 1 < channels:
            x = site.copy(x, site.temporary(x.shape, order, x.dtype))
        rows = y.transposed(order).reshaped((batch, points, channels))
        if rows is None or rows.strides[2] != 1 < channels:
            target = site.temporary(y.shape, order)
            self._sample(
                site, x, grid, site.reshaped(target.transposed(order), (batch, points, channels))
            )
            return site.copy(target, y)
        self._sample(site, x, grid, rows)
        return y

    def _sample(self, site: Site, x: Placed, grid: Placed, rows: Placed) -> None:
        (batch, points, channels), rank = rows.shape, len(x.shape) - 2
        grid, lanes = site.reshaped(grid, (batch, points, rank)), host_target().lanes(x.dtype)
        work = TAPS[self.mode] ** rank * round_up(channels, lanes)  # of a point
        job = Sampling(
            x.dtype,
            self.mode,
            self.padding,
            self.align_corners,
            batch,
            points,
            round_up(ceil_div(4 * TASK_ELEMENTS, work), lanes),
            channels,
            x.shape[:1:-1],
            rows.strides[:2],
            (x.strides[0], *x.strides[:1:-1]),
            grid.strides,
        )
        step = Step(sample_kernel, (job,), prod(job.grid))
        site.sweep(step, [rows, x, grid], batch * points * work)
