"""Large depthwise kernels as banded matrices, which tensor cores multiply."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, Self

from faltung.algorithms.base import Family
from faltung.gpu import costs
from faltung.gpu.arguments import VECTOR, KernelForm, NestSizes, channels_of, courses_of, hinted
from faltung.gpu.copies import dense, moved
from faltung.gpu.kernels.toeplitz import toeplitz
from faltung.gpu.launch import GpuLaunch, itemsize
from faltung.gpu.schedule import (
    C_ORDER,
    GpuRequest,
    KernelSchedule,
    math_of,
    taps_a_phase,
    weights_knob,
)
from faltung.jit.integers import ceil_div, round_up
from faltung.problem.nest import Nest, Shape, Slot
from faltung.problem.values import changed

_FEWEST_TAPS = 5  # along a row


@dataclass(frozen=True)
class ToeplitzSchedule(KernelSchedule):
    """If `staged`, x is first copied to the workspace, by planes and in rows of whole vectors."""

    staged: bool = False

    @property
    def description(self) -> str:
        tile = self.tile
        return f"toeplitz {tile.rows}x{tile.columns}x{tile.depth}{', staged' * self.staged}"

    @property
    def family(self) -> str:
        return "toeplitz"

    @property
    def kernel(self) -> Any:
        return toeplitz

    @property
    def order(self) -> Shape:
        return C_ORDER

    @property
    def warps(self) -> int:
        return 4 if self.tile.rows <= 64 else 8

    @property
    def pipeline_stages(self) -> int:
        return 2

    @property
    def steps_a_task(self) -> int:
        (deep, down, along), tile = taps_a_phase(self.nest), self.tile
        course = courses_of(self.nest)[2]
        read = (tile.columns - 1) * course.stride + along + tile.depth - 1
        return deep * down * ceil_div(min(read, course.size), tile.depth)

    def tasks(self, nest: Nest) -> int:
        deep, down, along = courses_of(nest)
        rows = ceil_div(nest.axes[0].size * deep.positions * down.positions, self.tile.rows)
        blocks = rows * deep.phases * down.phases * ceil_div(along.positions, self.tile.columns)
        return nest.groups * channels_of(nest)[1] * blocks

    def task_cycles(self, steps: int) -> float:
        tile, size = self.tile, itemsize(self.nest.x)
        in_vectors = self.staged or self._extents[5] % VECTOR == 0
        loading = costs.load_cycles(tile.rows * tile.depth, size, in_vectors)
        loading += costs.load_cycles(tile.depth * tile.columns, size, in_vectors=False)
        return costs.task_cycles(steps, tile.rows * tile.columns * tile.depth, loading, self.math)

    def cycles(self) -> float:
        return super().cycles() + costs.copy_cycles(self.own_bytes, self.target) * self.staged

    @property
    def own_bytes(self) -> int:
        return prod(self._staged_extents) * itemsize(self.nest.x) * self.staged

    def launches(self, nest: Nest) -> list[Any]:
        if not self.staged:
            return [self._with_row_of(self._extents[5], self.launch(nest))]
        *planes, row = self._staged_extents
        start, width = self.own_offset // itemsize(nest.x), self._extents[5]
        x = dense(self._staged_extents, C_ORDER, Slot.WORKSPACE, start, nest.x.dtype)
        margin = x.moved(pixel=(0, 0, 0, width))
        return [
            *[moved((*planes, row - width), margin, margin, shares=0)] * (row > width),
            moved(self._extents, nest.x, x),
            self._with_row_of(row, self.launch(changed(nest, x=x))),
        ]

    def trial_forms(self) -> list[Self]:
        return [
            replace(self, weights="raw", staged=False),
            replace(self, weights="repacked", staged=True),
        ]

    def guarded(self, nest: Nest) -> tuple[bool, ...]:
        return *super().guarded(nest)[:2], True  # the last columns may overhang

    def _with_row_of(self, size: int, launch: GpuLaunch) -> GpuLaunch:
        layer = NestSizes(*launch.sizes)
        axes = (*layer.axes[:2], layer.axes[2]._replace(size=hinted(size)))
        return replace(launch, sizes=layer._replace(axes=axes))

    @property
    def _extents(self) -> Shape:
        return self.nest.operands()[0][1]

    @property
    def _staged_extents(self) -> Shape:
        return *self._extents[:5], round_up(self._extents[5], VECTOR)


def toeplitz_family(nest: Nest, request: GpuRequest) -> Family | None:
    """Not for `deterministic`, since whether x can be staged depends on the batch."""
    along, math = nest.axes[3], math_of(nest, request)
    sliding = along.dilation == 1 and (nest.kind == "forward" or along.stride == 1)
    banded = sliding and along.taps >= _FEWEST_TAPS and nest.padding_mode == "zeros"
    if nest.kind == "wgrad" or channels_of(nest)[0] > 1 or not banded:
        return None
    if math == "ieee" or request.deterministic:
        return None
    by_rows = nest.x.axes[3] == 1
    knobs: dict[str, tuple[Any, ...]] = {
        "rows": (64, 128, 256),
        "columns": (16, 32),
        "depth": (16, 32),
        "x": ("staged", "direct") if by_rows else ("staged",),
        "weights": tuple(weights_knob(nest, request)),
    }
    x = "direct" if by_rows and nest.operands()[0][1][5] % VECTOR == 0 else "staged"
    likely = [(rows, n, n, x, knobs["weights"][0]) for rows, n in product((128, 256), (16, 32))]
    return Family("toeplitz", partial(_build, nest, request, math), knobs, likely)


def _build(
    nest: Nest,
    request: GpuRequest,
    math: str,
    rows: int,
    columns: int,
    depth: int,
    x: str,
    weights: str,
) -> ToeplitzSchedule | None:
    along = courses_of(nest)[2]
    if (columns > 16 and along.outputs <= 16) or (depth > 16 and along.size <= 16):
        return None
    tile = KernelForm(rows, columns, depth)
    return ToeplitzSchedule(nest, request.target, math, weights, tile, staged=x == "staged")
