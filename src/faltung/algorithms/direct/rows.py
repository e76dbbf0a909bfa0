"""Schedules for layers that are image filters: few channels, in planes or side by side."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from faltung.algorithms.base import Family, Request
from faltung.algorithms.costs import Counts, Work, add, add_traffic
from faltung.algorithms.direct.blocking import LONGEST_SUM
from faltung.algorithms.direct.packed import PanelSchedule
from faltung.algorithms.shapes import even_box
from faltung.jit.integers import Const, ceil_div, round_up
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.filters.layers import RowBlocks, rows_kernel
from faltung.kernels.filters.sums import MOST_SETS, Form, form_for, pays_in_place
from faltung.kernels.filters.windows import Cut
from faltung.kernels.operands import along_axis
from faltung.kernels.tile import Tile
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import PADDING_MODES
from faltung.problem.nest import Nest, Shape, View
from faltung.problem.values import changed, lazy
from faltung.system.caches import lay_out, odd_lines

_MOST_CHANNELS = 4
_WIDEST_BLOCK, _WIDEST_STAGE = 2048, 2048  # elements of a row, in all channels for the second


def rows_families(nest: Nest, request: Request) -> list[Family]:
    lanes, inputs = request.target.lanes(nest.dtype), nest.groups * nest.inputs
    if (
        nest.outputs > min(_MOST_CHANNELS, lanes)
        or (inputs > _MOST_CHANNELS and nest.x.axes[3] != 1)
        or nest.pixels[3] < 2 * lanes
        or prod(nest.reduction) > LONGEST_SUM
        or any(axis.stride > 1 for axis in nest.axes)
        or nest.quantized
        or nest.changes_inputs
    ):
        return []

    def build(elements: int) -> RowsSchedule:
        return RowsSchedule(nest, Tile(8, 1, lanes), elements)

    sizes, floor = (2048, 8192, 32768), nest.multiplications / lanes / 2
    return [Family("rows", build, {"elements": sizes}, [(n,) for n in sizes], floor)]


def _side_by_side(view: View, groups: int, channels: int) -> int:
    """All channels if a row holds nothing else, or else 1."""
    total = groups * channels
    dense = (channels == 1 or view.channel == 1) and (groups == 1 or view.group == channels)
    return total if dense and view.axes[3] == total <= _MOST_CHANNELS else 1


@dataclass(frozen=True)
class RowsSchedule(PanelSchedule):
    elements: int  # of x in a block

    @property
    def description(self) -> str:
        form = self._runs[0]
        return f"rows of pixels, {form.rows} by {form.columns * self.tile.lanes} at once"

    @property
    def arithmetic(self) -> Hashable:
        return "rows", self._runs[1]

    @property
    def identity(self) -> Hashable:
        return "rows", self._cuts

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    def steps(self, slot: int, offset: int) -> list[Step]:
        nest, together = self.nest, tuple(map(Const, self._together))
        x, y = (
            changed(view, axes=(*view.axes[:3], n)) if view.axes[3] == n else view
            for view, n in zip((nest.x, nest.y), together, strict=True)
        )
        residual, w = (
            nest.residual and along_axis(nest.residual),
            self.reading_panels(slot, offset).w,
        )
        blocks = RowBlocks(
            *self._runs,
            self._cuts,
            self._pitches[1:],
            self._pitches[0],
            PADDING_MODES.index(nest.padding_mode),
            (together[0], together[1]),
            self._staged,
            self._in_place,
            self._layout[0],
        )
        by_rows = changed(nest, x=x, w=w, y=y, residual=residual, padding_mode="zeros")
        return [Step(rows_kernel, (by_rows, blocks), self._tasks, self.scratch_bytes)]

    def work(self, target: Target) -> Work:
        nest, lanes, tasks, (form, period) = self.nest, self.tile.lanes, self._tasks, self._runs
        (batch, planes, rows, columns), depth = nest.pixels, prod(nest.reduction)
        results = nest.groups * nest.outputs * batch * planes
        bands = results * ceil_div(rows, form.rows)
        tiles = bands * ceil_div(columns, form.columns * lanes)
        runs = depth / nest.kernel[2] if period is None else depth * min(1, period / nest.kernel[3])
        # Most loads straddle two halves of a line, and take twice as long.
        loads = (depth + runs * (form.sets - 1)) * form.vectors
        counts: Counts = {
            "fma_cycle": tiles * max(depth * form.sets * form.vectors / 2 + 2 * runs, 0.9 * loads),
            "tile": tiles / 2,
            "task": tasks * (2 + self._groups * (nest.inputs + nest.outputs * depth / 40)),
        }
        *window, length = self._extents(mean=True)
        lines = tasks * self._groups * nest.inputs * prod(window)
        add(counts, "row", lines * (1 + 0.2 * (length - columns / self._cuts[4].pieces)))
        moves = [(nest.x, lines * length / lanes, self._together[0])]
        if self._staged:
            moves.append((nest.y, results * rows * ceil_div(columns, lanes), self._together[1]))
            add(counts, "product", bands * self._cuts[4].pieces)
        for view, vectors, together in moves:
            add(counts, "copy" if view.axes[3] == together else "gather", vectors)
        add_traffic(counts, target, tasks * self.scratch_bytes, self.scratch_bytes)
        return Work(tasks, counts)

    @lazy
    def _together(self) -> tuple[int, int]:
        nest = self.nest
        x, y = (nest.x, nest.groups, nest.inputs), (nest.y, nest.groups, nest.outputs)
        return _side_by_side(*x), _side_by_side(*y)

    @property
    def _groups(self) -> int:
        """In a task."""
        return self.nest.groups if max(self._together) > 1 else 1

    @lazy
    def _runs(self) -> tuple[Form, int | None]:
        """The form, and the period of its runs if they go along a row."""
        (*_, down, across), lanes = self.nest.axes, self.tile.lanes
        if down.taps > 1 and down.dilation == 1 and down.outputs >= MOST_SETS:
            return form_for(down.taps, abreast=False), None
        if across.taps > 1.25 * lanes and across.dilation == 1:
            return form_for(across.taps // lanes, abreast=True), lanes
        return form_for(0, abreast=False), across.taps

    @lazy
    def _cuts(self) -> tuple[Cut, ...]:
        nest, form, groups = self.nest, self._runs[0], self._groups
        pixels, (batch, *rest) = self.elements // (groups * nest.inputs), nest.pixels
        grains = (1, form.rows, min(form.columns * self.tile.lanes, rest[2]))
        widest = _WIDEST_STAGE // (groups * nest.outputs) if self._is_staged else _WIDEST_BLOCK
        halo = prod(nest.kernel[1:3])
        width = max(min(rest[2], pixels // (4 * halo) if halo > 1 else pixels, widest), grains[2])
        block = (*even_box(nest.pixels[1:3], max(pixels // width, 1)), width)
        spatial = (
            Cut(n, min(ceil_div(n, size), n // grain), grain)
            for n, size, grain in zip(rest, block, grains, strict=True)
        )
        return Cut(nest.groups, nest.groups // groups, 1), Cut(batch, batch, 1), *spatial

    @property
    def _tasks(self) -> int:
        return prod(cut.pieces for cut in self._cuts)

    @lazy
    def _is_staged(self) -> bool:
        """The last tiles would step back over what may be the residual."""
        nest, width = self.nest, self._runs[0].columns * self.tile.lanes
        return nest.y.axes[3] != 1 or nest.residual is not None or nest.pixels[3] < width

    @lazy
    def _in_place(self) -> bool:
        nest, rows = self.nest, self.nest.inputs * prod(self.nest.kernel[:3])
        as_it_is = nest.x.axes[3] == 1 and nest.x.dtype is None and not self._is_staged
        return as_it_is and pays_in_place(self._runs[0], rows, nest.pixels[3] // self.tile.lanes)

    @property
    def _staged(self) -> int | None:
        rows = self._runs[0].rows * self._pitches[2]
        return odd_lines(rows, self.nest.dtype) if self._is_staged else None

    def _extents(self, mean: bool = False) -> list[int]:
        """Of a plane of the window."""
        return [
            (ceil_div(cut.outputs, cut.pieces) if mean else cut.longest)
            + axis.span(1, axis.taps)
            - 1
            for cut, axis in zip(self._cuts[2:], self.nest.axes[1:], strict=True)
        ]

    @lazy
    def _pitches(self) -> Shape:
        """With room for a gather's overrun, and for the tiles that jut out of a stage."""
        (planes, rows, length), lanes = self._extents(), self.tile.lanes
        jutting = round_up(self._cuts[4].longest, self._runs[0].columns * lanes)
        pitch = odd_lines(max(length + lanes, jutting), self.nest.dtype)
        return odd_lines(planes * rows * pitch, self.nest.dtype), rows * pitch, pitch, 1

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        nest, size, depth = self.nest, self.nest.dtype.itemsize, prod(self.nest.reduction)
        channels, (plane, _, pitch, _) = self._groups * nest.outputs, self._pitches
        return lay_out(
            16 * depth,
            size * (channels * depth + self.tile.lanes),
            size * channels * (self._staged or 0),
            8 * sum(self._extents()),
            size * (self._groups * nest.inputs * plane + MOST_SETS * pitch),
        )
