"""Implicit GEMM, for any nest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from typing import Any

from faltung.algorithms.base import Family
from faltung.gpu import costs
from faltung.gpu.arguments import (
    VECTOR,
    KernelForm,
    channels_of,
    flattened,
    needs_wide_indices,
    weights_of,
)
from faltung.gpu.kernels.gemm import gemm, gemm_wgrad
from faltung.gpu.launch import GpuLaunch, itemsize
from faltung.gpu.schedule import (
    GpuRequest,
    GpuSchedule,
    KernelSchedule,
    is_planar,
    math_of,
    pixel_blocks,
    sharing_knobs,
    taps_a_phase,
    weight_order,
    weights_knob,
)
from faltung.jit.integers import ceil_div
from faltung.problem.nest import Nest, Shape, Slot, View
from faltung.problem.values import changed

_SIDES = (16, 32, 64, 128, 256)
_DEPTHS = (16, 32, 64)
_LIKELY_TILES = ((128, 256), (256, 128), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32))
_MOST_FOLDED = 31  # channels
# What a thread may hold of a tile before its registers spill. An element that is loaded alone needs
# an address of its own.
_MOST_SUMS = {"half": 128, "tf32": 64, "ieee": 32}
_MOST_SCATTERED = 16


@dataclass(frozen=True)
class GemmSchedule(KernelSchedule):
    stages: int = 2

    @property
    def description(self) -> str:
        tile = self.tile
        shape = f"{tile.rows}x{tile.columns}x{tile.depth}{' folded' * tile.folded}"
        return f"{shape}, {self.stages} stages{self.sharing}"

    @property
    def family(self) -> str:
        return "folded" if self.tile.folded else "tiles"

    @property
    def kernel(self) -> Any:
        return gemm_wgrad if self.nest.kind == "wgrad" else gemm

    @property
    def order(self) -> Shape:
        return weight_order(self.nest, self.nest.kind == "wgrad" or not self.tile.folded)

    @property
    def warps(self) -> int:
        sums = self.tile.rows * self.tile.columns
        return 8 if sums > 64 * _MOST_SUMS[self.math] or not self._x_in_vectors else 4

    @property
    def pipeline_stages(self) -> int:
        return self.stages

    @property
    def steps_a_task(self) -> int:
        if self.nest.kind == "wgrad":
            return ceil_div(prod(self.nest.pixels), self.tile.depth)
        return self._blocks_of_terms(self.tile.depth)

    def tasks(self, nest: Nest) -> int:
        tile, outputs = self.tile, channels_of(nest)[1]
        if nest.kind == "wgrad":
            return nest.groups * ceil_div(outputs, tile.rows) * self._blocks_of_terms(tile.columns)
        return nest.groups * pixel_blocks(nest, tile.rows) * ceil_div(outputs, tile.columns)

    def task_cycles(self, steps: int) -> float:
        tile, size = self.tile, itemsize(self.nest.x)
        loading = sum(costs.load_cycles(n, size, vectors) for n, vectors in self._loads)
        return costs.task_cycles(steps, tile.rows * tile.columns * tile.depth, loading, self.math)

    def launch(self, nest: Nest, share_stride: int = 0) -> GpuLaunch:
        return super().launch(flattened(nest), share_stride)

    def fits(self) -> bool:
        """The shared memory and the registers, without being mostly empty."""
        tile, threads = self.tile, 32 * self.warps
        inputs, outputs = channels_of(self.nest)
        terms = inputs * (prod(taps_a_phase(self.nest)) if tile.folded else 1)
        sides = (tile.rows, tile.columns) if self._is_wgrad else (tile.columns, tile.depth)
        staged = sum(elements for elements, _ in self._loads) * itemsize(self.nest.x)
        scattered = sum(elements for elements, in_vectors in self._loads if not in_vectors)
        most = min(_MOST_SUMS[self.math], 32 if scattered else self._sums_beside_epilogue)
        return (
            all(side < max(2 * n, 32) for side, n in zip(sides, (outputs, terms), strict=True))
            and tile.rows * tile.columns <= threads * most
            and scattered <= threads * _MOST_SCATTERED
            and (self.math != "ieee" or tile.depth == _DEPTHS[0])
            and max(self.stages * staged, 4 * tile.rows * tile.columns) <= self.target.shared_bytes
        )

    @property
    def _is_wgrad(self) -> bool:
        return self.nest.kind == "wgrad"

    @property
    def _loads(self) -> tuple[tuple[int, bool], ...]:
        """Of a step's tiles of x and of the other operand: elements, and whether in vectors."""
        tile = self.tile
        x, other = (tile.columns, tile.rows) if self._is_wgrad else (tile.rows, tile.columns)
        return (x * tile.depth, self._x_in_vectors), (other * tile.depth, self._w_in_vectors)

    @property
    def _x_in_vectors(self) -> bool:
        return not self.tile.folded and _in_vectors(self.nest.x, channels_of(self.nest)[0])

    @property
    def _w_in_vectors(self) -> bool:
        nest, (inputs, outputs) = self.nest, channels_of(self.nest)
        if self._is_wgrad:
            return _in_vectors(nest.w, outputs)
        if self.weights != "raw":
            return (outputs if self.tile.folded else inputs) % VECTOR == 0
        w = weights_of(nest)
        summed = w.axes[0] == 1 and inputs % VECTOR == 0 and not self.tile.folded
        return _all_but_one_divide(nest.w.strides) and (
            summed or (w.channel == 1 and outputs % VECTOR == 0)
        )

    @property
    def _sums_beside_epilogue(self) -> int:
        nest = self.nest
        views = [view for view in (nest.y, nest.residual) if view]
        if self._is_wgrad:
            dense = all(v.axes[0] == 1 and _all_but_one_divide(v.strides) for v in views)
        else:
            dense = all(_in_vectors(view, channels_of(nest)[1]) for view in views)
        light = not nest.residual and (not nest.activation or nest.activation.kind == "relu")
        return 32 if not dense else 128 if light and not needs_wide_indices(nest, 0) else 64

    def _blocks_of_terms(self, size: int) -> int:
        inputs, taps = channels_of(self.nest)[0], prod(taps_a_phase(self.nest))
        return ceil_div(taps * inputs, size) if self.tile.folded else taps * ceil_div(inputs, size)


class GpuDirect:
    name = "direct"
    kinds: tuple[str, ...] = ("forward", "dgrad", "wgrad")

    def families(self, nest: Nest, request: GpuRequest) -> Iterator[Family]:
        inputs = channels_of(nest)[0]
        knobs = {
            "rows": _SIDES,
            "columns": _SIDES,
            "depth": _DEPTHS,
            # AMD's pipeline goes through registers, which a longer one would exhaust.
            "stages": (3, 2, 4) if request.target.backend == "cuda" else (2,),
            "weights": weights_knob(nest, request),
            **sharing_knobs(nest, request),
        }
        folds = inputs <= _MOST_FOLDED and inputs % 16 and prod(taps_a_phase(nest)) > 1
        for name in ("tiles", "folded") if folds else ("tiles",):
            build = partial(_build, nest, request, name == "folded")
            wanted = name == "folded" or not folds or inputs % VECTOR == 0
            yield Family(name, build, knobs, _likely(build, knobs) if wanted else [])


def frugal(schedule: GpuSchedule) -> GemmSchedule:
    """What serves in the place of any schedule: on its packed weights, and with no workspace."""
    nest = changed(schedule.nest, w=schedule.packed_view(Slot.W, 0))
    tile = KernelForm(64, 32, 16, planar=is_planar(nest))
    return GemmSchedule(nest, schedule.target, schedule.math, "raw", tile)


def _build(
    nest: Nest,
    request: GpuRequest,
    folded: bool,
    rows: int,
    columns: int,
    depth: int,
    stages: int,
    weights: str,
    waves: int,
    sums: str,
) -> GemmSchedule | None:
    planar = is_planar(nest) and not request.deterministic
    tile = KernelForm(rows, columns, depth, planar=planar, folded=folded)
    schedule = GemmSchedule(
        nest, request.target, math_of(nest, request), weights, tile, stages=stages
    )
    if request.deterministic:
        # A deterministic choice must be on offer at any strides, so it is one that fits at all.
        fits = max(rows, columns) <= 64 and (rows + columns) * depth <= 256 * _MOST_SCATTERED
        fits = fits and (schedule.math != "ieee" or depth == _DEPTHS[0])
    else:
        fits = schedule.fits()
    return schedule.shared(waves, sums) if fits else None


def _likely(build: Any, knobs: dict[str, Any]) -> list[tuple[Any, ...]]:
    """The usual tiles, narrowed until they fit, each at the greatest depth that does."""
    likely, stages = [], knobs["stages"][0]

    def widest(rows: int, columns: int, weights: str) -> tuple[float, tuple[Any, ...]]:
        narrowed = product(_up_to(rows, _SIDES), _up_to(columns, _SIDES), _DEPTHS[::-1])
        settings = ((*tile, stages, weights) for tile in narrowed)
        built = ((build(*setting, 0, "ordered"), setting) for setting in settings)
        return next((each.work(each.target).cycles(1), setting) for each, setting in built if each)

    for tile in _LIKELY_TILES:
        _, setting = min(widest(*tile, weights) for weights in knobs["weights"])
        likely += [(*setting, waves, "ordered") for waves in knobs["waves"][:3:2]]
    return list(dict.fromkeys(likely))


def _up_to(limit: int, values: Shape) -> list[int]:
    return [value for value in reversed(values) if value <= limit]


def _in_vectors(image: View, channels: int) -> bool:
    return image.channel == 1 and channels % VECTOR == 0 and _all_but_one_divide(image.strides)


def _all_but_one_divide(strides: Shape) -> bool:
    return sum(stride % VECTOR != 0 for stride in strides) == 1
