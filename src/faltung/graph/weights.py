"""What a convolution node keeps from one size to the next: its plans and its packed weights."""

from __future__ import annotations

from collections.abc import Iterator

from faltung.api.packings import Packings
from faltung.jit.tracing import unbranched
from faltung.planner.executable import Executable
from faltung.planner.nearby import PACKING_REACH, distance
from faltung.problem.nest import Nest, Shape

_MOST_PLANS = 16


class Weights:
    """Packing takes longer than a call, so a nearby size keeps the configuration it finds."""

    def __init__(self) -> None:
        self._plans: list[tuple[Shape, Executable]] = []  # by pixels
        self.packings = Packings()

    def nearby_plans(self, nest: Nest) -> Iterator[Executable]:
        """The oldest first, so that a size which comes back finds the same, and keeps its bits."""
        for size, plan in self._plans:
            if unbranched(distance, size, nest.pixels) <= PACKING_REACH:
                yield plan

    def note(self, nest: Nest, executable: Executable) -> None:
        self._plans = [*self._plans[: _MOST_PLANS - 1], (nest.pixels, executable)]
