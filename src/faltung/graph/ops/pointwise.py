"""A formula of broadcast operands, as it is or reduced over some axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from faltung.algorithms.sweeps import TASK_ELEMENTS, reduce_step
from faltung.api.arrays import Array
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.quantized import dequantize_array, quantize_array
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, broadcast
from faltung.pickles import stored
from faltung.problem.derivation import derived
from faltung.problem.dtypes import FLOAT32
from faltung.problem.formula import COPY, Formula, Ref, Term, extend, operand
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, dot

_NUMPY: dict[object, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "pow": np.power,
    "exp": np.exp,
    "quantize": quantize_array,
    "dequantize": dequantize_array,
}
_FEW_RESULTS, _MANY_TERMS = 256, 1 << 20
_MOST_OPERANDS, _SHORT_FORMULA = 8, 3  # of a reduction that is unrolled
_JOINING = {
    kind: Term(function, (operand(0), operand(1)))
    for kind, function in {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}.items()
}
_PIECE = 1 << 14  # of a long axis: it bounds a task's time


@stored("graph.Map")
@dataclass(frozen=True)
class Map(Op):
    formula: Formula

    def infer(self, *shapes: Extents) -> Inferred:
        return broadcast(*shapes)

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        operands = [each.broadcast(site.shape) for each in inputs]
        result = site.result(leader(operands).order, reusable=range(len(inputs)))
        site.map(self.formula, operands, result)
        return result

    def fold(self, *arrays: Array) -> Array | None:
        (term,) = self.formula
        if term.function not in _NUMPY:
            return None
        arguments = [arrays[a.index] if type(a) is Ref else float(a) for a in term.arguments]
        with np.errstate(all="ignore"):
            return derived(_NUMPY[term.function], *arguments)


@stored("graph.Reduce")
@dataclass(frozen=True)
class Reduce(Op):
    """It keeps the reduced axes, with an extent of 1. `after` is a formula of each result."""

    kind: str
    axes: Shape
    formula: Formula = COPY
    after: Formula = COPY

    @property
    def selects(self) -> bool:
        return self.kind in ("max", "min") and self.formula == self.after == COPY

    def infer(self, *shapes: Extents) -> Inferred:
        return [1 if axis in self.axes else n for axis, n in enumerate(broadcast(*shapes))]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        shape: Any = broadcast(*(each.shape for each in inputs))
        operands = [each.broadcast(shape) for each in inputs]
        result = site.result(leader(operands).order)
        self.write(site, operands, result)
        return result

    def write(self, site: Site, operands: list[Placed], y: Placed) -> None:
        """From operands of one shape."""
        shape = operands[0].shape
        divisor = prod(shape[axis] for axis in self.axes) if self.kind == "mean" else 1
        op = replace(self, kind="sum" if self.kind == "mean" else self.kind)
        if op._is_short(shape, operands):
            op._unrolled(site, operands, y, divisor)
        elif site.options.deterministic:
            op._through_rows(site, operands, y, divisor)
        else:
            op._in_stages(site, operands, y, divisor)

    def finish(self, site: Site, sums: Placed, y: Placed, terms: int) -> None:
        """From partial sums of so many terms in all, and their low parts."""
        divisor = terms if self.kind == "mean" else 1
        replace(self, kind="sum")._at_once(site, [sums], y, divisor, paired=False)

    def _is_short(self, shape: Shape, operands: list[Placed]) -> bool:
        """Such terms are added in pairs anyway."""
        terms = prod(shape[axis] for axis in self.axes)
        is_small = terms * len(operands) <= _MOST_OPERANDS and len(self.formula) <= _SHORT_FORMULA
        return terms in (2, 4) and is_small and all(x.dtype.kind in "fV" for x in operands)

    def _unrolled(self, site: Site, operands: list[Placed], y: Placed, divisor: int) -> None:
        """As a map, with operands for each term."""
        terms, slices, totals = list[Term](), list[Placed](), list[Ref]()
        for index in np.ndindex(*(operands[0].shape[axis] for axis in self.axes)):
            refs = [operand(len(slices) + i) for i in range(len(operands))]
            totals.append(extend(terms, self.formula, refs))
            for x in operands:
                offset = x.offset + dot(index, [x.strides[axis] for axis in self.axes])
                slices.append(x._replace(shape=y.shape, offset=offset))
        while len(totals) > 1:
            totals = [*totals[2:], extend(terms, (_JOINING[self.kind],), totals[:2])]
        if divisor > 1:
            totals = [extend(terms, (Term("mul", (operand(0), 1 / divisor)),), totals)]
        extend(terms, self.after, totals)
        site.map(tuple(terms), slices, y)

    def _through_rows(self, site: Site, operands: list[Placed], y: Placed, divisor: int) -> None:
        """With each result's terms copied into a row, neither strides nor batch order the sum."""
        shape = operands[0].shape
        rest = [axis for axis in range(len(shape)) if axis not in self.axes]
        order, kept = (*rest, *self.axes), [shape[axis] for axis in rest]
        terms = self._temporary(site, shape, order)
        site.map(self.formula, operands, terms)
        rows = site.reshaped(terms.transposed(order), (*kept, prod(shape[a] for a in self.axes)))
        totals = site.reshaped(y, (*kept, 1))
        Reduce(self.kind, (len(rest),), after=self.after)._in_stages(site, [rows], totals, divisor)

    def _in_stages(self, site: Site, operands: list[Placed], y: Placed, divisor: int) -> None:
        shape, order = operands[0].shape, leader(operands).order
        if any(shape[axis] > 4 * _PIECE for axis in self.axes):
            partial = self._by_pieces(site, operands, max(self.axes, key=shape.__getitem__), order)
        elif kept := self._kept_at_first(shape, order):
            first = Reduce(self.kind, tuple(a for a in self.axes if a not in kept), self.formula)
            partial, part, low = self._partial(site, first._reduced(shape), kept[0], order)
            first._at_once(site, operands, part, low=low)
        else:
            self._at_once(site, operands, y, divisor)
            return
        replace(self, formula=COPY)._at_once(site, [partial], y, divisor, paired=False)

    def _by_pieces(self, site: Site, operands: list[Placed], axis: int, order: Shape) -> Placed:
        """The result for each piece of an axis. The last piece may be short, or empty."""

        def cut(x: Placed, first: int, pieces: int, length: int) -> Placed:
            part = x.sliced(axis, range(first * length, (first + pieces) * length))
            return site.reshaped(part, (*x.shape[:axis], pieces, length, *x.shape[axis + 1 :]))

        shape, pieces = operands[0].shape, operands[0].shape[axis] // _PIECE
        reduced = self._reduced(shape)
        by_piece = (*reduced[:axis], pieces + 1, *reduced[axis + 1 :])
        partial, part, low = self._partial(site, by_piece, axis, order)
        first = replace(self, after=COPY)
        within = replace(first, axes=tuple(a + (a >= axis) for a in self.axes))
        whole = [cut(x, 0, pieces, _PIECE) for x in operands]
        within._at_once(site, whole, cut(part, 0, pieces, 1), low=low)
        rest = [x.sliced(axis, range(pieces * _PIECE, shape[axis])) for x in operands]
        first._at_once(site, rest, part.sliced(axis, range(pieces, pieces + 1)), low=low)
        return partial

    def _partial(
        self, site: Site, shape: Shape, axis: int, order: Shape
    ) -> tuple[Placed, Placed, int | None]:
        """What the second stage reads, and where the first writes its totals and their low parts.

        Those of a sum follow the totals along a reduced axis.
        """
        is_sum, count = self.kind == "sum", shape[axis]
        both = self._temporary(site, (*shape[:axis], count << is_sum, *shape[axis + 1 :]), order)
        return both, both._replace(shape=shape), count * both.strides[axis] if is_sum else None

    def _kept_at_first(self, shape: Shape, order: Shape) -> list[int]:
        """Reduced axes that give threads their tasks, or vectors their lanes."""
        axes = [axis for axis in order if axis in self.axes and shape[axis] > 1]
        if len(axes) < 2 or prod(shape) < 4 * TASK_ELEMENTS:
            return []
        interleaved = axes[-1] == order[-1] and order[-2] not in axes  # as a group's channels are
        results = prod(self._reduced(shape))
        too_coarse = results < _FEW_RESULTS or prod(shape) > results * _MANY_TERMS
        kept = axes[:1] * too_coarse + axes[-1:] * interleaved
        return kept if len(kept) < len(axes) else kept[-1:]

    def _at_once(
        self,
        site: Site,
        operands: list[Placed],
        y: Placed,
        divisor: int = 1,
        low: int | None = None,
        paired: bool = True,
    ) -> None:
        shape = operands[0].shape
        if prod(y.shape):
            strides = [each.broadcast(shape).strides for each in (y, *operands)]
            dtypes = [each.dtype for each in (y, *operands)]
            formulas = self.formula, self.after
            step = reduce_step(
                dtypes, formulas, shape, strides, self.kind, self.axes, divisor, low, paired
            )
            site.sweep(step, [y, *operands], prod(shape))

    def _temporary(self, site: Site, shape: Shape, order: Shape) -> Placed:
        is_quantized = self.after != COPY and site.dtype.kind != "f"
        return site.temporary(shape, order, FLOAT32 if is_quantized else None)

    def _reduced(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(shape))


def leader(operands: list[Placed]) -> Placed:
    """The one whose memory order the result takes: the least broadcast, then channels-last."""
    return max(operands, key=lambda each: (sum(map(bool, each.strides)), each.strides[1:2] == (1,)))
