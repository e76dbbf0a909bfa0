"""One trip through memory: the stages of some chains, which meet in a block's window."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from operator import add, sub
from typing import Any

import numpy as np

from faltung.algorithms.filters.arithmetic import Arithmetic
from faltung.algorithms.filters.blocks import Blocking, Effort, Job, blocking
from faltung.algorithms.filters.space import Loop, loops_over
from faltung.algorithms.filters.sums import Stage, Sum
from faltung.jit.integers import Const, round_up
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.filters.chains import Chain, FilterBlocks, Sweep, filter_kernel
from faltung.kernels.filters.endings import Ending
from faltung.kernels.filters.sums import MOST_SETS, Form, form_for
from faltung.kernels.filters.windows import Line
from faltung.kernels.operands import storage_of
from faltung.problem.filters import Layout, Weights
from faltung.problem.geometry import PADDING_MODES
from faltung.problem.nest import Shape, Slot, View
from faltung.problem.values import lazy
from faltung.system.caches import lay_out, odd_lines

_MEMORY_ROW, _CACHED_ROW = 150.0, 10.0  # cycles to start one
_GATHER, _STORE = 3.0, 1.5  # cycles for a vector
_TAP, _SHARED_TAP = 0.8, 0.55
_SHARING = 0.8  # runs for each tap, above which they save too few loads


class Tables:
    """The offsets and the weights of all sums, which the kernels read as operands."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.offsets, self.weights = np.empty(0, np.int64), np.empty(0, dtype)

    def add(self, entries: Weights, weights: Weights) -> tuple[int, int]:
        starts, dtype = (self.offsets.size, self.weights.size), self.weights.dtype
        weights = weights if dtype.kind == "f" else weights.astype(np.int64)
        self.offsets = np.append(self.offsets, entries)
        self.weights = np.append(self.weights, weights.astype(dtype))
        return starts


@dataclass(frozen=True)
class Terms:
    """What all trips of a filter share. With `in_order`, no sum's order follows the strides."""

    arithmetic: Arithmetic
    cval: float
    magnitude: bool
    in_order: bool
    target: Target
    threads: int


@dataclass(frozen=True, eq=False)
class Trip:
    """With an `x` of None it works in place in y, so its blocks hold whole lines."""

    chains: tuple[tuple[Stage, ...], ...]
    x: Layout | None
    y: Layout
    terms: Terms

    @lazy
    def blocking(self) -> Blocking:
        loops, lanes = self._loops, self._lanes
        efforts = []
        for chain in self.chains:
            efforts.append(Effort(self._halo(chain), _MEMORY_ROW, lanes, _GATHER))
            for _, each, halo in self._sums(chain):
                form = self._form(each)
                cycles = _STORE + each.loads * (_TAP if form.sets == 1 else _SHARED_TAP)
                efforts.append(
                    Effort(halo, _CACHED_ROW, form.columns * lanes, form.columns * cycles)
                )
        grains = [1] * (len(loops) - 1) + [efforts[-1].width]
        last = self.chains[-1][-1].sums[-1]
        grains[self._along(last)] = self._form(last).rows
        for i, loop in enumerate(loops):
            whole = self.x is None and loop.axis is not None
            grains[i] = loop.outputs if whole else min(grains[i], loop.outputs)
        outputs, dtype = tuple(loop.outputs for loop in loops), self.terms.arithmetic.dtype
        job = Job(outputs, tuple(grains), tuple(efforts), self._buffers, dtype)
        return blocking(job, self.terms.target, self.terms.threads)

    def step(self, tables: Tables) -> Step:
        cuts, dtype = self.blocking.cuts, self.terms.arithmetic.dtype
        pitches, room, places = self._window
        (_, at), scratch = lay_out(self._buffers * room * dtype.itemsize, 8 * places)
        fill = self.terms.cval if dtype.kind == "f" else int(self.terms.cval)
        blocks = FilterBlocks(dtype, *self._views, cuts, pitches, at, fill)
        chains = tuple(
            Chain(self._lines(chain), tuple(self._sweeps(number, tables)))
            for number, chain in enumerate(self.chains)
        )
        return Step(filter_kernel, (blocks, chains), prod(cut.pieces for cut in cuts), scratch)

    @lazy
    def _loops(self) -> tuple[Loop, ...]:
        filtered = {axis for chain in self.chains for stage in chain for axis in stage.edges}
        return loops_over(self.x or self.y, self.y, filtered)

    @lazy
    def _lanes(self) -> int:
        return self.terms.target.lanes(self.terms.arithmetic.dtype)

    @lazy
    def _buffers(self) -> int:
        """The window, a spare one, and the chains' total, as far as they are used."""
        sums = [each for chain in self.chains for stage in chain for each in stage.sums]
        return 1 + any(each.to_spare for each in sums) + (len(self.chains) > 1)

    @lazy
    def _window(self) -> tuple[Shape, int, int]:
        """Its pitches, the elements that a buffer takes, and the positions on all its axes."""
        dtype, block = self.terms.arithmetic.dtype, [cut.longest for cut in self.blocking.cuts]
        extents = list(map(add, block, map(max, (0,) * len(block), *map(self._halo, self.chains))))
        room, widest = list(extents), 0
        for chain in self.chains:
            for _, each, halo in self._sums(chain):  # the last tiles jut out
                form, along = self._form(each), self._along(each)
                widest = max(widest, width := form.columns * self._lanes)
                room[along] = max(room[along], round_up(block[along] + halo[along], form.rows))
                room[-1] = max(room[-1], round_up(block[-1] + halo[-1], width))
        pitches = [1]
        for extent in reversed(room):
            pitches.insert(0, odd_lines(pitches[0] * extent, dtype))
        # What juts out is read too: one step further on any axis.
        size = odd_lines(pitches[0] + sum(pitches[1:]) + widest, dtype)
        return tuple(pitches[1:]), size, sum(extents)

    def _on_loops(self, values: Shape) -> Shape:
        return tuple(0 if o.axis is None else values[o.axis] * o.unit for o in self._loops)

    def _halo(self, chain: tuple[Stage, ...]) -> Shape:
        halos = (each.halo for stage in chain for each in stage.sums)
        return self._on_loops(tuple(map(sum, zip(*halos, strict=True))))

    def _sums(self, chain: tuple[Stage, ...]) -> Iterator[tuple[Stage, Sum, Shape]]:
        """Each with the halo that it leaves."""
        halo = self._halo(chain)
        for stage in chain:
            for each in stage.sums:
                halo = tuple(map(sub, halo, self._on_loops(each.halo)))
                yield stage, each, halo

    def _along(self, each: Sum) -> int:
        """The loop, other than the row, on which the sum has most taps."""
        halo = self._on_loops(each.halo)[:-1]
        return max(range(len(halo)), key=lambda i: (halo[i], self._loops[i].outputs > 1, i))

    def _runs(self, each: Sum) -> tuple[bool, Weights, Weights]:
        """Whether its taps share loads abreast, their order by runs, and the runs' lengths."""
        along = self._along(each)
        abreast = not self._on_loops(each.halo)[along] or self._loops[along].outputs < MOST_SETS
        loop, step = (self._loops[-1], self._lanes) if abreast else (self._loops[along], 1)
        places = each.places.copy()
        steps = np.zeros(len(places), np.int64)
        if loop.axis is not None:
            steps, places[:, 1 + loop.axis] = divmod(places[:, 1 + loop.axis] * loop.unit, step)
        order = np.lexsort((steps, *places.T[::-1]))
        joined = (np.diff(steps[order]) == 1) & ~np.diff(places[order], axis=0).any(axis=1)
        return abreast, order, np.diff(np.flatnonzero([True, *~joined, True]))

    @lazy
    def _forms(self) -> dict[Sum, tuple[Form, Weights, Weights]]:
        """Each with the order of its taps, and the lengths of its runs."""
        forms = {}
        for each in (each for chain in self.chains for stage in chain for each in stage.sums):
            count, fused = len(each.places), not self.terms.arithmetic.literal
            form = replace(form_for(0, False), sign=each.sign, fused=fused)
            forms[each] = form, np.arange(count), np.ones(count, np.int64)
            if count and not (each.sign or each.in_order or self.terms.in_order):
                abreast, order, lengths = self._runs(each)
                if len(lengths) < _SHARING * count:
                    forms[each] = form_for(int(lengths.min()), abreast), order, lengths
        return forms

    def _form(self, each: Sum) -> Form:
        return self._forms[each][0]

    def _lines(self, chain: tuple[Stage, ...]) -> tuple[Line, ...]:
        edges: dict[int | None, tuple[int, str]] = {a: e for s in chain for a, e in s.edges.items()}
        lines = []
        for loop, halo in zip(self._loops, self._halo(chain), strict=True):
            before, mode = edges.get(loop.axis, (0, "zeros"))
            dense = loop is self._loops[-1] and loop.x_stride == 1
            stride, number = Const(1) if dense else loop.x_stride, PADDING_MODES.index(mode)
            lines.append(Line(loop.size, stride, loop.unit, before * loop.unit, halo, number))
        return tuple(lines)

    def _sweeps(self, number: int, tables: Tables) -> Iterator[Sweep]:
        chain, (_, room, _), row = self.chains[number], self._window, self._loops[-1]
        is_last, terms = number == len(self.chains) - 1, self.terms
        has_integers = self.y.dtype.kind != "f" and terms.arithmetic.dtype.kind == "f"
        cast = storage_of(self._views[1]) if has_integers else None
        for stage, each, halo in self._sums(chain):
            form, along = self._form(each), self._along(each)
            target: int | None = room * each.to_spare
            ending = Ending(each.divisor, cast if each is stage.sums[-1] else None)
            if each is chain[-1].sums[-1]:
                totals, squares = (self._buffers - 1) * room, terms.magnitude
                kept = cast if squares or len(self.chains) > 1 else None  # a store casts by itself
                earlier = totals if number else None
                ending = Ending(each.divisor, kept, squares, earlier, squares and is_last)
                fits = row.y_stride == 1 and row.outputs >= form.columns * self._lanes
                target = totals if not is_last else None if fits else 0
            entries, weights = self._entries(each)
            pairs, padded = len(each.partners), None
            if each is stage.sums[0] and stage is not chain[0]:
                padded = self._changed_padding(stage, chain)
            starts = tables.add(entries, weights)
            yield Sweep(
                form,
                Const(along),
                target is not None and self._on_loops(each.halo)[along] > 0,
                halo,
                target,
                ending,
                *starts,
                len(entries) - pairs,
                pairs,
                padded,
            )

    def _entries(self, each: Sum) -> tuple[Weights, Weights]:
        """The table of a sum, and its weights in that order."""
        pitches, room, _ = self._window
        steps = [room] + [0] * len(each.halo)
        for loop, pitch in zip(self._loops, pitches, strict=True):
            if loop.axis is not None:
                steps[1 + loop.axis] = pitch * loop.unit
        offsets = each.places @ steps
        _, order, lengths = self._forms[each]
        entries = np.transpose([offsets[order][np.cumsum(lengths) - lengths], lengths])
        entries[len(entries) - len(each.partners) :, 1] = each.partners @ steps
        return entries, each.weights[order]

    def _changed_padding(self, stage: Stage, chain: tuple[Stage, ...]) -> tuple[bool, ...] | None:
        """The loops on which a stage is padded with a constant that earlier ones have filtered."""
        constant = [axis for axis, (_, mode) in stage.edges.items() if mode == "zeros"]
        finite = all(np.isfinite(each.weights).all() for part in chain for each in part.sums)
        if not constant or (self.terms.cval == 0 and finite):
            return None
        return tuple(loop.axis in constant for loop in self._loops)

    @lazy
    def _views(self) -> tuple[View, View]:
        own = self.terms.arithmetic.dtype

        def view(slot: Slot, layout: Layout, strides: Shape) -> View:
            dtype = layout.dtype
            if dtype == own or (own.kind != "f" and dtype.itemsize == own.itemsize):
                return View(slot, 0, 0, strides)
            return View(slot, 0, 0, strides, dtype=dtype.name, truncates=dtype.kind != "f")

        x = view(
            Slot.X if self.x else Slot.Y, self.x or self.y, tuple(o.x_stride for o in self._loops)
        )
        return x, view(Slot.Y, self.y, tuple(loop.y_stride for loop in self._loops))
