"""What the schedules share that read their weights as plain panels, packed beforehand."""

from __future__ import annotations

from collections.abc import Hashable

from faltung.algorithms.base import Schedule
from faltung.algorithms.costs import Work
from faltung.algorithms.direct.blocking import DirectSchedule, frugal_schedule
from faltung.jit.steps import Step
from faltung.jit.target import Target
from faltung.kernels.operands import specialise_images
from faltung.kernels.panels import Reduction, panels_view
from faltung.kernels.tile import Tile
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest
from faltung.problem.values import changed


@dataclass(frozen=True)
class PanelSchedule(Schedule):
    """Panels are as wide as `tile`, with the taps outermost, as direct summation reads them."""

    nest: Nest
    tile: Tile

    @property
    def reads_packing(self) -> bool:
        return True

    @property
    def packing(self) -> Hashable:
        return self._direct.packing

    @property
    def packed_bytes(self) -> int:
        return self._direct.packed_bytes

    def packing_work(self, target: Target) -> Work:
        return self._direct.packing_work(target)

    def packing_steps(self, slot: int, offset: int) -> list[Step]:
        return self._direct.packing_steps(slot, offset)

    def snapshot_steps(self, slot: int, offset: int) -> list[Step]:
        return self._direct.snapshot_steps(slot, offset)

    def frugal_steps(self, slot: int, offset: int) -> list[Step]:
        return frugal_schedule(self.nest, self.tile, False, False).steps(slot, offset)

    def reading_panels(self, slot: int, offset: int) -> Nest:
        """The nest as a kernel takes it."""
        w = panels_view(self.nest, self._direct.reduction, self.tile.width, slot, offset)
        return changed(specialise_images(self.nest), w=w)

    @property
    def _direct(self) -> DirectSchedule:
        whole = Reduction(self.nest.reduction, self.nest.reduction, channel_major=False)
        return DirectSchedule(
            self.nest, self.tile, (1, 1, 1, 1), self.tile.width, whole, "none", False
        )
