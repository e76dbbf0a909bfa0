"""What a convolution node keeps from one size to the next: its plans and its packed weights."""

from __future__ import annotations

from faltung.api.packings import Packings
from faltung.jit.tracing import unbranched
from faltung.planner.executable import Executable
from faltung.planner.nearby import PACKING_REACH, distance
from faltung.problem.nest import Nest, Shape

_MOST_PLANS = 4


class Weights:
    """Packing takes longer than a call, so a nearby size keeps the configuration it finds."""

    def __init__(self) -> None:
        self._plans: list[tuple[Shape, Executable]] = []  # by pixels, the latest first
        self.packings = Packings()

    def nearby_plan(self, nest: Nest) -> Executable | None:
        near = (
            plan
            for size, plan in self._plans
            if unbranched(distance, size, nest.pixels) <= PACKING_REACH
        )
        return next(near, None)

    def note(self, nest: Nest, executable: Executable) -> None:
        self._plans = [(nest.pixels, executable), *self._plans][:_MOST_PLANS]
