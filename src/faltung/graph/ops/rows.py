"""Softmax and layer norm, which need all of a row, along one axis, for each of its results."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from faltung.algorithms.shapes import even_part
from faltung.algorithms.sweeps import TASK_ELEMENTS
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.matrices import as_matrices
from faltung.graph.ops.pointwise import Reduce, leader
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, broadcast
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.kernels.formulas import specialise_formula
from faltung.kernels.matrices import Rows
from faltung.kernels.softmax import Weighing, Zeroes, softmax_kernel
from faltung.kernels.standardising import standardising_kernel
from faltung.pickles import stored
from faltung.problem.dtypes import FLOAT32, HALVES
from faltung.problem.formula import COPY, Formula, Ref, Term, operand, result
from faltung.problem.frozen import dataclass

_X, _STATISTIC = operand(0), operand(1)
_CENTRED = Term("sub", (_X, _STATISTIC))
_PASSES = 3  # over each row


@dataclass(frozen=True)
class Rowwise(Op):
    """The `axis` counts from the end.

    One kernel serves contiguous rows of some `LENGTHS`. Shorter ones would waste its lanes. Others
    take a reduction and a map for each pass.
    """

    LENGTHS = range(0)
    axis: int = -1
    formula: Formula = COPY

    def infer(self, *shapes: Extents) -> Inferred:
        return broadcast(*shapes)

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        operands = [each.broadcast(site.shape) for each in inputs]
        y = site.result(leader(operands).order, reusable=range(len(inputs)))
        if prod(y.shape):
            self.write(site, operands, y)
        return y

    @abstractmethod
    def write(self, site: Site, operands: Sequence[Placed], y: Placed) -> None:
        """From operands of the shape of y, which may be one of them."""

    def _suits_rows(self, site: Site, arrays: Sequence[Placed]) -> bool:
        are_rows = all(x.strides[self.axis] in (0, 1) for x in arrays)
        return arrays[0].shape[self.axis] in self.LENGTHS and (
            are_rows or site.options.deterministic
        )

    def _by_rows(
        self,
        site: Site,
        arrays: Sequence[Placed],
        kernel: Callable[..., None],
        *arguments: Any,
        in_matrices: bool = False,
    ) -> None:
        """Rows are counted `in_matrices`, or else as far as the strides allow."""
        rank = max(len(arrays[0].shape), 2)
        arrays = [x.broadcast((1, *x.shape)[-rank:]) for x in arrays]
        axes = range(rank) if in_matrices else arrays[0].order
        order = (*(axis for axis in axes if axis != self.axis % rank), self.axis % rank)
        arrays = [x.transposed(order) for x in arrays]
        *outer, columns = arrays[0].shape
        joined = [rows for x in arrays if (rows := x.reshaped((prod(outer), columns)))]
        arrays = joined if len(joined) == len(arrays) and not in_matrices else arrays
        y, (batch, matrices) = arrays[0], as_matrices(arrays)
        height = even_part(y.shape[-2], ceil_div(TASK_ELEMENTS, columns))
        of = Rows(_computed_as(y), tuple(matrices), batch, y.shape[-2:], height)
        site.sweep(Step(kernel, (of, *arguments), prod(of.grid)), arrays, _PASSES * prod(y.shape))

    def _statistic(self, site: Site, y: Placed, reduce: Reduce, *operands: Placed) -> Placed:
        shape = tuple(1 if axis in reduce.axes else n for axis, n in enumerate(y.shape))
        statistic = site.temporary(shape, y.order, _computed_as(y))
        reduce.write(site, list(operands), statistic)
        return statistic.broadcast(y.shape)


@stored("graph.Softmax")
@dataclass(frozen=True)
class Softmax(Rowwise):
    """Of the formula. `Weighing` has the rest."""

    LENGTHS = range(32, 1 << 17)
    causal: bool = False
    zeroes: Zeroes = None

    @property
    def weighing(self) -> Weighing:
        return Weighing(specialise_formula(self.formula), self.causal, self.zeroes)

    def write(self, site: Site, operands: Sequence[Placed], y: Placed) -> None:
        arrays = [y, *operands]
        if self.causal or self.zeroes or self._suits_rows(site, arrays):
            self._by_rows(site, arrays, softmax_kernel, self.weighing, in_matrices=self.causal)
            return
        axes, scores = (self.axis % len(y.shape),), operands[0]
        if self.formula != COPY:
            site.map(self.formula, operands, scores := y)
        greatest = self._statistic(site, y, Reduce("max", axes), scores)
        site.map((_CENTRED, Term("exp", (result(0),))), [scores, greatest], y)
        share = self._statistic(site, y, Reduce("sum", axes, after=(Term("div", (1.0, _X)),)), y)
        site.map((Term("mul", (_X, _STATISTIC)),), [y, share], y)


@stored("graph.Standardise")
@dataclass(frozen=True)
class Standardise(Rowwise):
    """The formula, of (x - mean) / √(variance + ε) and of the other inputs."""

    LENGTHS = range(16, 4097)
    epsilon: float = 0.0

    def write(self, site: Site, operands: Sequence[Placed], y: Placed) -> None:
        if self._suits_rows(site, arrays := [y, *operands]):
            formula = specialise_formula(self.formula)
            self._by_rows(site, arrays, standardising_kernel, self.epsilon, formula)
            return
        (x, *others), axes = operands, (self.axis % len(y.shape),)
        mean = self._statistic(site, y, Reduce("mean", axes), x)
        square = _CENTRED, Term("mul", (result(0), result(0)))
        variance = Reduce("mean", axes, square, inverse_root(self.epsilon))
        factor = self._statistic(site, y, variance, x, mean)
        standardised = _CENTRED, Term("mul", (result(0), operand(2)))
        after = [Term(t.function, tuple(map(_two_later, t.arguments))) for t in self.formula]
        site.map((*standardised, *after), [x, mean, factor, *others], y)


def inverse_root(epsilon: float) -> Formula:
    """1 / √(x + ε)."""
    return Term("add", (_X, epsilon)), Term("sqrt", (result(0),)), Term("div", (1.0, result(1)))


def _two_later(argument: Any) -> Any:
    """After two more operands and two terms, the second of which takes the place of x."""
    if type(argument) is not Ref:
        return argument
    return result(1) if argument == _X else Ref(argument.kind, argument.index + 2)


def _computed_as(y: Placed) -> Any:
    return FLOAT32 if y.dtype.name in HALVES else y.dtype
