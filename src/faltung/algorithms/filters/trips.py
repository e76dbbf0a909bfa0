"""One trip through memory: the stages of some chains, which meet in a block's window."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from operator import add, sub
from typing import NamedTuple

import numpy as np

from faltung.algorithms.filters.arithmetic import Arithmetic
from faltung.algorithms.filters.blocks import Blocking, Effort, Job, blockings
from faltung.algorithms.filters.space import Loop, loops_over, on_loops
from faltung.algorithms.filters.sums import Stage, Sum
from faltung.algorithms.filters.sweeps import Arranged, Tables, arranged
from faltung.jit.integers import Const, round_up
from faltung.jit.steps import Step, workspace_bytes
from faltung.jit.target import Target
from faltung.kernels.filters.chains import (
    Chain,
    FilterBlocks,
    Listing,
    Recheck,
    Sweep,
    filter_kernel,
)
from faltung.kernels.filters.endings import Ending
from faltung.kernels.filters.sums import WIDE, pays_in_place
from faltung.kernels.filters.windows import Line
from faltung.kernels.operands import storage_of
from faltung.problem.filters import Layout, Recipe
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import PADDING_MODES
from faltung.problem.nest import Shape, Slot, View
from faltung.problem.options import Options
from faltung.problem.values import lazy
from faltung.system.caches import lay_out, odd_lines

_MEMORY_ROW, _GATHER = 150.0, 3.0  # cycles to start one, and for a vector


class Terms(NamedTuple):
    """What all trips of a filter share."""

    recipe: Recipe
    arithmetic: Arithmetic
    options: Options
    target: Target


class _Scratch(NamedTuple):
    pitches: Shape
    buffer: int  # elements
    places: int  # the byte at which they start
    size: int


@dataclass(frozen=True, eq=False)
class Trip:
    """With an `x` of None it works in place in y, so its blocks hold whole lines."""

    chains: tuple[tuple[Stage, ...], ...]
    x: Layout | None
    y: Layout
    terms: Terms

    @lazy
    def blocking(self) -> Blocking:
        """The quickest within the workspace limit. If none is, the kernel needs the smallest."""
        found = blockings(self._job(), self.terms.target, self.terms.options.threads)
        if (limit := self.terms.options.workspace_limit) is None:
            return found[0]
        return min(
            found, key=lambda b: max(limit, workspace_bytes(0, self._scratch(b).size, b.threads))
        )

    def step(self, tables: Tables) -> Step:
        cuts, dtype, cval = self.blocking.cuts, self.terms.arithmetic.dtype, self.terms.recipe.cval
        scratch, fill = self._scratch(self.blocking), cval if dtype.kind == "f" else int(cval)
        blocks = FilterBlocks(
            dtype, *self._views, cuts, scratch.pitches, scratch.places, fill, self._in_place(tables)
        )
        chains = tuple(
            Chain(tuple(self._lines(chain)), tuple(self._sweeps(number, scratch, tables)))
            for number, chain in enumerate(self.chains)
        )
        return Step(filter_kernel, (blocks, chains), prod(cut.pieces for cut in cuts), scratch.size)

    @lazy
    def _loops(self) -> tuple[Loop, ...]:
        filtered = {axis for chain in self.chains for stage in chain for axis in stage.edges}
        return loops_over(self.x or self.y, self.y, filtered)

    @lazy
    def _lanes(self) -> int:
        return self.terms.target.lanes(self.terms.arithmetic.dtype)

    @lazy
    def _arranged(self) -> dict[Sum, Arranged]:
        found, loops, in_order = {}, self._loops, self.terms.options.deterministic
        for chain in self.chains:
            halo = self._halo(chain)
            for each in (each for stage in chain for each in stage.sums):
                halo = tuple(map(sub, halo, on_loops(each.halo, loops)))
                found[each] = arranged(each, halo, loops, self._lanes, in_order)
        return found

    @lazy
    def _buffers(self) -> int:
        """The window, a spare one, and the chains' total, as far as they are used."""
        return 1 + any(each.to_spare for each in self._arranged) + (len(self.chains) > 1)

    def _halo(self, chain: tuple[Stage, ...]) -> Shape:
        halos = (each.halo for stage in chain for each in stage.sums)
        return on_loops(tuple(map(sum, zip(*halos, strict=True))), self._loops)

    def _job(self) -> Job:
        loops, lanes, last = self._loops, self._lanes, self._arranged[self.chains[-1][-1].sums[-1]]
        efforts = [Effort(self._halo(chain), _MEMORY_ROW, lanes, _GATHER) for chain in self.chains]
        efforts += [each.effort(lanes) for each in self._arranged.values()]
        tile = {last.along: last.form.rows, len(loops) - 1: last.form.columns * lanes}
        grains = tuple(
            loop.outputs
            if self.x is None and loop.axis is not None
            else min(tile.get(i, 1), loop.outputs)
            for i, loop in enumerate(loops)
        )
        outputs = tuple(loop.outputs for loop in loops)
        return Job(outputs, grains, tuple(efforts), self._buffers, self.terms.arithmetic.dtype)

    def _scratch(self, blocking: Blocking) -> _Scratch:
        """With room for the tiles that jut out, and for what they read."""
        dtype, block = self.terms.arithmetic.dtype, [cut.longest for cut in blocking.cuts]
        extents = list(map(add, block, map(max, (0,) * len(block), *map(self._halo, self.chains))))
        room, widest, pitches = list(extents), 0, [1]
        for each in self._arranged.values():
            along, width = each.along, each.form.columns * self._lanes
            rows = round_up(block[along] + each.halo[along], each.form.rows)
            room[along] = max(room[along], rows + on_loops(each.sum.halo, self._loops)[along])
            room[-1], widest = (
                max(room[-1], round_up(block[-1] + each.halo[-1], width)),
                max(widest, width),
            )
        for extent in reversed(room):
            pitches.insert(0, odd_lines(pitches[0] * extent, dtype))
        buffer = odd_lines(pitches[0] + widest, dtype)
        (_, places), size = lay_out(self._buffers * buffer * dtype.itemsize, 8 * sum(extents))
        return _Scratch(tuple(pitches[1:]), buffer, places, size)

    @lazy
    def _views(self) -> tuple[View, View]:
        own = self.terms.arithmetic.dtype

        def view(slot: Slot, layout: Layout, strides: Shape) -> View:
            dtype = layout.dtype
            if dtype == own or (own.kind != "f" and dtype.itemsize == own.itemsize):
                return View(slot, 0, 0, strides)
            return View(slot, 0, 0, strides, dtype=dtype.name, truncates=dtype.kind != "f")

        x, y = zip(*((loop.x_stride, loop.y_stride) for loop in self._loops), strict=True)
        return view(Slot.X if self.x else Slot.Y, self.x or self.y, x), view(Slot.Y, self.y, y)

    def _lines(self, chain: tuple[Stage, ...]) -> Iterator[Line]:
        edges: dict[int | None, tuple[int, str]] = {a: e for s in chain for a, e in s.edges.items()}
        *outer, row = self._loops
        long = [loop for loop in outer if loop.size >= self._lanes]
        dense = next((loop for loop in (row, *long) if loop.x_stride == 1), None)
        for loop, halo in zip(self._loops, self._halo(chain), strict=True):
            before, mode = edges.get(loop.axis, (0, "zeros"))
            stride = Const(1) if loop is dense else loop.x_stride
            yield Line(
                loop.size, stride, loop.unit, before * loop.unit, halo, PADDING_MODES.index(mode)
            )

    def _sweeps(self, number: int, scratch: _Scratch, tables: Tables) -> Iterator[Sweep]:
        chain, loops, dtype = self.chains[number], self._loops, self.terms.arithmetic.dtype
        steps = [scratch.buffer, *self._on_axes(scratch.pitches)]
        for stage in chain:
            for each in stage.sums:
                plan, recheck = self._arranged[each], None
                target, ending = self._destination(number, stage, each, scratch.buffer)
                if each.literal:
                    literal = arranged(each.literal, plan.halo, loops, self._lanes, True)
                    recheck = Recheck(
                        literal.form, literal.listing(steps, WIDE, tables), each.parts
                    )
                downwards = target is not None and on_loops(each.halo, loops)[plan.along] > 0
                repads = each is stage.sums[0] and stage is not chain[0]
                yield Sweep(
                    plan.form,
                    plan.listing(steps, dtype, tables),
                    recheck,
                    Const(plan.along),
                    downwards,
                    plan.halo,
                    target,
                    ending,
                    self._changed_padding(stage, chain) if repads else None,
                )

    def _on_axes(self, strides: Shape) -> list[int]:
        """From the elements of loops to the pixels of axes."""
        steps = {loop.axis: n * loop.unit for loop, n in zip(self._loops, strides, strict=True)}
        return [steps.get(axis, 0) for axis in range(len(self.y.shape))]

    def _in_place(self, tables: Tables) -> Listing | None:
        """For a single short sum, which takes little longer than gathering its inputs."""
        (plan, *others), (x, y) = self._arranged.values(), self._views
        *reach, _ = on_loops(plan.sum.halo, self._loops)
        rows = prod(n + 1 for n in reach)
        dense = x.axes[-1] == y.axes[-1] == 1 and x.dtype is None and self.x is not None
        if others or plan.sum.literal or not dense:
            return None
        if not pays_in_place(plan.form, rows, self._loops[-1].outputs // self._lanes):
            return None
        return plan.listing([0, *self._on_axes(x.axes)], self.terms.arithmetic.dtype, tables)

    def _destination(
        self, number: int, stage: Stage, each: Sum, buffer: int
    ) -> tuple[int | None, Ending]:
        """A sweep's target, and its ending."""
        rounds = self.y.dtype.kind != "f" and self.terms.arithmetic.dtype.kind == "f"
        cast = storage_of(self._views[1]) if rounds and each is stage.sums[-1] else None
        if each is not self.chains[number][-1].sums[-1]:
            return buffer * each.to_spare, Ending(each.divisor, cast)
        totals, squares, row = (
            (self._buffers - 1) * buffer,
            self.terms.recipe.magnitude,
            self._loops[-1],
        )
        is_last, cast = (
            number == len(self.chains) - 1,
            cast if squares or len(self.chains) > 1 else None,
        )
        ending = Ending(
            each.divisor, cast, squares, totals if number else None, squares and is_last
        )
        fits = row.y_stride == 1 and row.outputs >= self._arranged[each].form.columns * self._lanes
        return totals if not is_last else None if fits else 0, ending

    def _changed_padding(self, stage: Stage, chain: tuple[Stage, ...]) -> tuple[bool, ...] | None:
        """The loops on which a stage is padded with a constant that earlier ones have filtered."""
        constant = [axis for axis, (_, mode) in stage.edges.items() if mode == "zeros"]
        finite = all(np.isfinite(each.weights).all() for part in chain for each in part.sums)
        if not constant or (self.terms.recipe.cval == 0 and finite):
            return None
        return tuple(loop.axis in constant for loop in self._loops)
