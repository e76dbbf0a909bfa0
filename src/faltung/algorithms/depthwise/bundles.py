"""Schedules for narrow groups: the lanes of a vector hold the outputs of several of them."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from faltung.algorithms.base import Family, Request, Schedule
from faltung.algorithms.costs import Work
from faltung.algorithms.direct.blocking import LONGEST_SUM, TASK_MULTIPLICATIONS, DirectSchedule
from faltung.algorithms.shapes import even_chunk, pixel_block, thriftiest_tile
from faltung.jit.integers import ceil_div
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.panels import Reduction, bundling_kernel
from faltung.kernels.tile import Tile
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest, View
from faltung.problem.values import changed


def can_bundle(nest: Nest, request: Request) -> bool:
    """The groups must follow each other as their channels do."""
    views = [
        (nest.x, nest.inputs),
        *((v, nest.outputs) for v in (nest.y, nest.bias, nest.residual) if v),
    ]
    return (
        nest.kind == "forward"
        and not (request.deterministic or nest.w_zero)
        and nest.groups > 1
        and nest.inputs <= nest.outputs > 1
        and request.target.lanes(nest.dtype) % nest.outputs == 0
        and all(count == 1 or view.group == count * view.channel for view, count in views)
    )


def bundled_tile(tile: Tile, target: Target, inputs: int, outputs: int) -> Tile:
    """To spread fewer inputs over the outputs takes one more register, for the shuffle's order."""
    short = inputs < outputs < tile.lanes and (tile.rows + 1) * tile.vectors + 2 > target.registers
    return changed(tile, rows=tile.rows - short, group=(inputs, outputs))


def bundle_family(nest: Nest, request: Request) -> Family:
    x = nest.x if nest.inputs > 1 else changed(nest.x, channel=nest.x.group)
    merged = changed(nest, groups=1, outputs=nest.groups * nest.outputs, x=x)
    tile = bundled_tile(
        thriftiest_tile(merged, request.target, True), request.target, nest.inputs, nest.outputs
    )
    reduction = Reduction.cut(nest.reduction, LONGEST_SUM, channel_major=False)

    def build(tiles: int, panels: int) -> BundledSchedule | None:
        block = pixel_block(merged, tile, tile.rows * tiles)
        chunk = even_chunk(merged.outputs, tile.width, tile.width * panels)
        if prod(block) * chunk * prod(nest.reduction) > TASK_MULTIPLICATIONS:
            return None
        return BundledSchedule(
            nest, DirectSchedule(merged, tile, block, chunk, reduction, "block", False)
        )

    knobs = {"tiles": (10, 20, 40, 80), "panels": (1, 2, 4, 16)}
    return Family("bundles", build, knobs, [(80, 2), (20, 4)])


@dataclass(frozen=True)
class BundledSchedule(Schedule):
    """`direct` sees one group with all the outputs. Only the packing knows better."""

    nest: Nest
    direct: DirectSchedule

    @property
    def description(self) -> str:
        groups = self.direct.tile.lanes // self.nest.outputs
        return f"{self.direct.description}, {groups} groups a vector"

    @property
    def arithmetic(self) -> Hashable:
        return "bundles"

    @property
    def reads_packing(self) -> bool:
        return True

    @property
    def packing(self) -> Hashable:
        return "bundles", self.nest.dtype.char, self.direct.tile.width

    @property
    def packed_bytes(self) -> int:
        return self.direct.packed_bytes

    @property
    def scratch_bytes(self) -> int:
        return self.direct.scratch_bytes

    def work(self, target: Target) -> Work:
        return self.direct.work(target)

    def steps(self, slot: int, offset: int) -> list[Step]:
        return self.direct.steps(slot, offset)

    def snapshot_steps(self, slot: int, offset: int) -> list[Step]:
        return self.direct.snapshot_steps(slot, offset)

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        return self.direct.frugal_steps(slot, offset)

    def packing_work(self, target: Target) -> Work:
        return Work(self._panels, {"gather": self.packed_bytes / target.vector_bytes})

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        packed = View(slot, 0, 0, (0, 0, 0, 0), offset)
        return [
            Step(
                bundling_kernel,
                (self.nest.weights_only(), packed, self.direct.tile.width),
                self._panels,
            )
        ]

    @property
    def _panels(self) -> int:
        return ceil_div(self.direct.nest.outputs, self.direct.tile.width)
