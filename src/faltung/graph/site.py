"""What an operation may ask for as it turns itself into launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from faltung.algorithms.base import Blocks
from faltung.algorithms.sweeps import TASK_ELEMENTS, map_step
from faltung.api.arrays import Array
from faltung.graph.placed import Placed
from faltung.jit.steps import Stage, Step, compile_program
from faltung.jit.target import host_target
from faltung.jit.tracing import unbranched
from faltung.kernels.census import Sequel
from faltung.problem.formula import COPY, Formula
from faltung.problem.nest import Nest, Shape
from faltung.problem.options import Options
from faltung.runtime.program import Program

T = TypeVar("T")
# Of a convolution: x, w, y, the bias, the residual and the table.
Operands = tuple[Placed, Placed, Placed, Placed | None, Placed | None, Placed | None]


@dataclass
class Site(ABC):
    """One node at one size of call. The shape and the dtype are those of its result.

    Where the dtype is float32, its inputs and its result may lie in memory as halves.
    """

    shape: Shape
    dtype: np.dtype[Any]
    options: Options

    @abstractmethod
    def result(self, order: Shape, reusable: Iterable[int] = ()) -> Placed:
        """It may be the memory of one of the `reusable` inputs, if nothing reads that again."""

    @abstractmethod
    def temporary(self, shape: Shape, order: Shape, dtype: np.dtype[Any] | None = None) -> Placed:
        """By default, it has the dtype of the node."""

    @abstractmethod
    def table(self, array: Array) -> Placed:
        """A constant that serves only this size of call. If it is traced, only its start counts."""

    @abstractmethod
    def convolve(
        self,
        nest: Nest,
        operands: Operands,
        table: Array | None,
    ) -> None:
        """Constant weights are packed now. `table` has the values of a quantisation's."""

    @abstractmethod
    def blocks_before(self, images: Sequence[Placed], written: Placed | None) -> Blocks | None:
        """Those of a convolution that has just made one of the images, if it can take a sequel on
        them all. They are (N, pixels, C)."""

    @abstractmethod
    def add_sequel(self, sequel: Sequel, operands: Sequence[Placed]) -> None:
        """To the convolution that `blocks_before` has found. They follow its own operands."""

    @abstractmethod
    def memo(self, key: Hashable, make: Callable[[], T]) -> T:
        """Networks repeat their layers, so most of what one needs has been made for another."""

    @abstractmethod
    def launch(self, program: Program, operands: Sequence[Placed | None]) -> None:
        """Append a program, whose operands live at least until then."""

    def lanes(self, dtype: np.dtype[Any]) -> int:
        """Of the vectors that `sweep` compiles for."""
        return host_target().lanes(dtype)

    def constant(self, array: Array) -> Placed:
        return Placed.of(array)

    def reshaped(self, x: Placed, shape: Shape) -> Placed:
        view = x.reshaped(shape) or self.copy(
            x, self.temporary(x.shape, (*range(len(x.shape)),), x.dtype)
        ).reshaped(shape)
        assert view is not None
        return view

    def copy(self, source: Placed, target: Placed) -> Placed:
        self.map(COPY, [source], target)
        return target

    def map(self, formula: Formula, operands: Sequence[Placed], target: Placed) -> None:
        arrays = [target, *operands]
        if elements := prod(target.shape):
            dtypes, strides = [each.dtype for each in arrays], [each.strides for each in arrays]
            key = repr(formula), target.shape, *dtypes, *strides  # as a number, -0.0 equals 0.0
            step = partial(map_step, dtypes, formula, target.shape, strides)
            self.launch(self.memo(key, lambda: self._program(step(), elements)), arrays)

    def sweep(self, step: Step, operands: Sequence[Placed], elements: int) -> None:
        self.launch(self._program(step, elements), operands)

    def _program(self, step: Step, elements: int) -> Program:
        stage = Stage([step], unbranched(min, self.options.threads, 1 + elements // TASK_ELEMENTS))
        return compile_program([stage], host_target())
