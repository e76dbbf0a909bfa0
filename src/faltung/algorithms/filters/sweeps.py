"""A sum on the loops of an image: the way its tiles go, their form, and its table of taps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from faltung.algorithms.filters.blocks import Effort
from faltung.algorithms.filters.space import Loop, on_loops
from faltung.algorithms.filters.sums import Sum
from faltung.kernels.filters.chains import Listing
from faltung.kernels.filters.sums import MOST_SETS, Form, form_for
from faltung.problem.filters import Weights
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape

_SHARING = 0.8  # runs for each tap, above which they save too few loads
_ROW, _STORE, _TAP, _SHARED_TAP = 10.0, 1.5, 0.8, 0.55  # cycles; all but the first for a vector


class Tables:
    """The taps of all sums, in one array of words that the kernels read."""

    def __init__(self) -> None:
        self.weights: list[int] = []  # where they are, in steps of their own size
        self.words = np.empty(0, np.int64)

    def add(self, values: Weights, dtype: np.dtype[Any]) -> int:
        start, whole = self.words.size, dtype.kind != "f"
        if not whole:
            self.weights += range(first := start * 8 // dtype.itemsize, first + values.size)
        data = (values.astype(np.int64) if whole else values).astype(dtype).tobytes()
        self.words = np.append(self.words, np.frombuffer(data + bytes(-len(data) % 8), np.int64))
        return start


@dataclass(frozen=True, eq=False)
class Arranged:
    """Its taps are added in an `order`, as runs of these `lengths`. It leaves a `halo`."""

    sum: Sum
    halo: Shape
    along: int
    form: Form
    order: Weights
    lengths: Weights

    def effort(self, lanes: int) -> Effort:
        form = self.form
        cycles = _STORE + self.sum.loads * (_TAP if form.sets == 1 else _SHARED_TAP)
        return Effort(self.halo, _ROW, form.columns * lanes, form.columns * cycles)

    def listing(self, steps: list[int], dtype: np.dtype[Any], tables: Tables) -> Listing:
        """`steps` take a tap's place to its offset."""
        each, lengths, pairs = self.sum, self.lengths, len(self.sum.partners)
        firsts = self.order[np.cumsum(lengths) - lengths]
        entries = np.transpose([each.places[firsts] @ steps, lengths])
        entries[len(entries) - pairs :, 1] = each.partners @ steps
        starts = tables.add(entries, entries.dtype), tables.add(each.weights[self.order], dtype)
        return Listing(*starts, len(entries) - pairs, pairs)


def arranged(
    each: Sum, halo: Shape, loops: tuple[Loop, ...], lanes: int, in_order: bool
) -> Arranged:
    """Tiles go along the loop, other than the row, on which the sum has most taps."""
    reach, count = on_loops(each.halo, loops), len(each.places)
    along = max(range(len(loops) - 1), key=lambda i: (reach[i], loops[i].outputs > 1, i))
    if count and not (each.sign or each.in_order or in_order):
        abreast = not reach[along] or loops[along].outputs < MOST_SETS
        order, lengths = _runs(each, loops[-1], lanes) if abreast else _runs(each, loops[along], 1)
        if len(lengths) < _SHARING * count:
            return Arranged(
                each, halo, along, form_for(int(lengths.min()), abreast), order, lengths
            )
    form = replace(form_for(0, False), sign=each.sign, fused=each.fused)
    return Arranged(each, halo, along, form, np.arange(count), np.ones(count, np.int64))


def _runs(each: Sum, loop: Loop, step: int) -> tuple[Weights, Weights]:
    """Of taps that lie a step apart on a loop: the taps' order, and the lengths."""
    places, steps = each.places.copy(), np.zeros(len(each.places), np.int64)
    if loop.axis is not None:
        steps, places[:, 1 + loop.axis] = divmod(places[:, 1 + loop.axis] * loop.unit, step)
    order = np.lexsort((steps, *places.T[::-1]))
    joined = (np.diff(steps[order]) == 1) & ~np.diff(places[order], axis=0).any(axis=1)
    return order, np.diff(np.flatnonzero([True, *~joined, True]))
