"""Schedules for layers whose few outputs would leave most lanes of the register tile idle."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from math import prod

from faltung.algorithms.base import Family, Request, Schedule
from faltung.algorithms.costs import Counts, Work, add, add_traffic
from faltung.algorithms.shapes import Window, pixel_block
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.dots import Dots, dots_kernel
from faltung.kernels.operands import along_axis, along_either
from faltung.kernels.panels import packing_step
from faltung.kernels.tile import Tile
from faltung.kernels.window import Staging
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, Shape, View
from faltung.problem.values import lazy
from faltung.runtime.records import STACK_SCRATCH
from faltung.system.caches import lay_out

_LONGEST_SUM = 512  # in each lane
_ONE_PIXEL = (1, 1, 1, 1)


def dots_families(nest: Nest, request: Request) -> list[Family]:
    lanes = request.target.lanes(nest.dtype)
    if nest.groups > 1 or nest.outputs >= lanes or nest.inputs % lanes or nest.w_zero:
        return []
    staging: Staging = "none" if nest.x.channel == 1 and not nest.needs_gathering else "block"

    def build(vectors: int) -> DotsSchedule:
        block = pixel_block(nest, Tile(lanes, 1, lanes), lanes * vectors)
        return DotsSchedule(nest, lanes, block, staging)

    frugal = DotsSchedule(nest, lanes, _ONE_PIXEL, staging)
    if prod(nest.reduction) > _LONGEST_SUM * lanes or frugal.scratch_bytes > STACK_SCRATCH:
        return []
    return [Family("dots", build, {"vectors": (4, 16, 64, 256)}, [(4,), (16,), (64,)])]


@dataclass(frozen=True)
class DotsSchedule(Schedule):
    nest: Nest
    lanes: int
    block: Shape
    staging: Staging

    @property
    def description(self) -> str:
        reading = "in place" if self.staging == "none" else "gathered by block"
        return f"dot products, {prod(self.block)} pixels, input {reading}"

    @property
    def arithmetic(self) -> Hashable:
        return "dots"

    @property
    def reads_packing(self) -> bool:
        return True

    @property
    def packing(self) -> Hashable:
        return "dots"

    @property
    def packed_bytes(self) -> int:
        return self.nest.outputs * prod(self.nest.reduction) * self.nest.dtype.itemsize

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        """Each output is packed as a group of its own, whose channels are a vector of inputs."""
        nest, w, lanes = self.nest, self.nest.w, self.lanes
        w = replace(w, group=w.channel, channel=w.axes[0], axes=(lanes * w.axes[0], *w.axes[1:]))
        split = replace(nest, groups=nest.outputs, outputs=lanes, inputs=nest.inputs // lanes, w=w)
        return [packing_step(split, False, lanes, slot, offset)]

    def steps(self, slot: int, offset: int) -> list[Step]:
        nest, dots = self.nest, Dots(self.block, self._window.source, self._layout[0][1])
        specialised = replace(
            nest,
            x=along_either(nest.x),
            w=View(slot, 0, prod(nest.reduction), (0, 0, 0, 0), offset),
            y=along_axis(nest.y),
            residual=nest.residual and along_axis(nest.residual),
        )
        return [Step(dots_kernel, (specialised, dots), prod(dots.grid(nest)), self.scratch_bytes)]

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        block = pixel_block(self.nest, Tile(self.lanes, 1, self.lanes), self.lanes)
        fits = replace(self, block=block).scratch_bytes <= STACK_SCRATCH
        return replace(self, block=block if fits else _ONE_PIXEL).steps(slot, offset)

    def work(self, target: Target) -> Work:
        nest, depth = self.nest, prod(self.nest.reduction) // self.lanes
        grid = tuple(map(ceil_div, nest.pixels, self.block))
        vectors = prod(nest.pixels[:3]) * grid[3] * ceil_div(self.block[3], self.lanes)
        results, tasks = vectors * nest.outputs, prod(grid)
        counts: Counts = {
            "fma_cycle": results * depth * (self.lanes + 2) / 2,
            "tile": results,
            "gather": results * (nest.y.axes[3] != 1),
            "task": tasks,
        }
        inputs = prod(self.block) * nest.inputs * nest.dtype.itemsize
        add_traffic(counts, target, tasks * inputs, tasks * inputs)
        for name, count in self._window.counts(target).items():
            add(counts, name, tasks * count)
        return Work(tasks, counts)

    def packing_work(self, target: Target) -> Work:
        return Work(self.nest.outputs, {"gather": self.packed_bytes / target.vector_bytes})

    @lazy
    def _window(self) -> Window:
        return Window.around(self.nest, self.staging, self.block, self.nest.reduction, self.lanes)

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        steps = prod(self.nest.reduction) // self.lanes
        return lay_out(8 * steps, self._window.size * self.nest.dtype.itemsize)
