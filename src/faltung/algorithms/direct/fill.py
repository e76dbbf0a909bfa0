"""Outputs that no tap reaches: the epilogue of a sum of nothing."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from faltung.algorithms.base import Schedule
from faltung.algorithms.costs import Work
from faltung.algorithms.shapes import even_box
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.epilogue import FILL_CHANNELS, fill_kernel
from faltung.kernels.operands import specialise_images
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape


@dataclass(frozen=True)
class FillSchedule(Schedule):
    nest: Nest

    @property
    def description(self) -> str:
        return "epilogue alone"

    @property
    def arithmetic(self) -> Hashable:
        return None

    def work(self, target: Target) -> Work:
        nest = self.nest
        vectors = ceil_div(nest.outputs, target.lanes(nest.dtype))
        return Work(prod(self._grid), {"copy": nest.groups * prod(nest.pixels) * vectors})

    def steps(self, slot: int, offset: int) -> list[Step]:
        arguments = specialise_images(self.nest), self._block, self._grid
        return [Step(fill_kernel, arguments, prod(self._grid))]

    @property
    def _block(self) -> Shape:
        return even_box(self.nest.pixels, 512)

    @property
    def _grid(self) -> Shape:
        nest = self.nest
        blocks = map(ceil_div, nest.pixels, self._block)
        return (nest.groups, *blocks, ceil_div(nest.outputs, FILL_CHANNELS))
