"""Depthwise layers and narrow groups, which would leave a GEMM's tiles nearly empty."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from typing import Any

from faltung.algorithms.base import Family
from faltung.gpu import costs
from faltung.gpu.arguments import VECTOR, KernelForm, channels_of, courses_of
from faltung.gpu.kernels.lanes import lanes, lanes_wgrad
from faltung.gpu.launch import itemsize
from faltung.gpu.schedule import (
    GpuRequest,
    KernelSchedule,
    is_planar,
    pixel_blocks,
    sharing_knobs,
    taps_a_phase,
    weight_order,
    weights_knob,
)
from faltung.gpu.toeplitz import toeplitz_family
from faltung.jit.integers import ceil_div
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest, Shape

_NARROW = 8  # channels a group
_TILE = 512  # sums in each place of a run: four for each thread


@dataclass(frozen=True)
class LaneSchedule(KernelSchedule):
    @property
    def description(self) -> str:
        tile = self.tile
        return f"lanes {tile.rows}x{tile.columns}, runs of {tile.run}{self.sharing}"

    @property
    def family(self) -> str:
        return "lanes"

    @property
    def kernel(self) -> Any:
        return lanes_wgrad if self.nest.kind == "wgrad" else lanes

    @property
    def order(self) -> Shape:
        return weight_order(self.nest, summed_innermost=False)

    @property
    def steps_a_task(self) -> int:
        if self.nest.kind == "wgrad":
            return ceil_div(prod(self.nest.pixels), self.tile.rows)
        deep, _, along = taps_a_phase(self.nest)
        return deep * along * channels_of(self.nest)[0]

    def tasks(self, nest: Nest) -> int:
        blocks = ceil_div(nest.groups * channels_of(nest)[1], self.tile.columns)
        if nest.kind == "wgrad":
            return blocks * prod(nest.reduction)
        return blocks * pixel_blocks(nest, self.tile.rows, self.tile.run)

    def task_cycles(self, steps: int) -> float:
        nest, tile = self.nest, self.tile
        size = itemsize(nest.x)
        load = costs.load_cycles(_TILE, size, _in_vectors(nest, tile.columns))
        # A load takes a cycle for each cache line that it touches.
        load += tile.columns if tile.planar else tile.rows * (nest.groups > 1)
        if nest.kind == "wgrad":
            return costs.task_cycles(steps, _TILE, 2 * load, "ieee")
        taps = taps_a_phase(nest)[1]
        weights = costs.load_cycles(tile.columns, size, self.weights != "raw")
        loading = (taps + tile.run - 1) * load + taps * weights
        return costs.task_cycles(steps, taps * tile.run * _TILE, loading, "ieee")

    def guarded(self, nest: Nest) -> tuple[bool, ...]:
        deep, down, along = super().guarded(nest)
        return deep, down or self.tile.run > 1, along  # the last run may overhang


class GpuDepthwise:
    name = "depthwise"
    kinds: tuple[str, ...] = ("forward", "dgrad", "wgrad")

    def families(self, nest: Nest, request: GpuRequest) -> Iterator[Family]:
        if nest.inputs > _NARROW or (nest.inputs > 1 and nest.outputs > _NARROW):
            raise UnsupportedError(
                f"it is for narrow groups, and these have {nest.inputs} inputs "
                f"and {nest.outputs} outputs each"
            )
        knobs = {
            "columns": (1, 4, 16, 64, 128),
            "run": (4, 8, 2, 1) if _slides(nest) else (1,),
            "weights": weights_knob(nest, request),
            **sharing_knobs(nest, request),
        }
        likely = product((4, 64), knobs["run"][:2], knobs["weights"][-1:], knobs["waves"][::4])
        settings = [(*setting, "ordered") for setting in likely]
        yield Family("lanes", partial(_build, nest, request), knobs, settings)
        if family := toeplitz_family(nest, request):
            yield family


def _in_vectors(nest: Nest, columns: int) -> bool:
    depthwise = nest.x.group == nest.inputs == nest.outputs == 1
    return depthwise and nest.groups % VECTOR == 0 and columns > 1


def _slides(nest: Nest) -> bool:
    """Whether the next output down reads what this one's next tap does."""
    down = courses_of(nest)[1]
    if nest.kind == "wgrad" or down.positions == 1 or taps_a_phase(nest)[1] == 1:
        return False
    return (
        down.dilation == down.common if nest.kind == "dgrad" else down.stride == down.dilation == 1
    )


def _build(
    nest: Nest, request: GpuRequest, columns: int, run: int, weights: str, waves: int, sums: str
) -> LaneSchedule | None:
    if columns > 4 * nest.groups * channels_of(nest)[1]:
        return None
    if run > 4 and (request.deterministic or not _in_vectors(nest, columns)):
        return None  # the addresses would not fit the registers
    planar = is_planar(nest) and not request.deterministic
    tile = KernelForm(_TILE // columns, columns, run=run, planar=planar)
    math = "half" if nest.x.dtype else "ieee"
    return LaneSchedule(nest, request.target, math, weights, tile).shared(waves, sums)
