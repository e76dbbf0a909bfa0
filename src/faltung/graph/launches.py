"""What a lowered network runs, and where a convolution among that can take a sequel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from faltung.algorithms.base import Blocks
from faltung.graph.ops.census import by_pixel
from faltung.graph.placed import Placed
from faltung.planner.executable import Executable
from faltung.problem.nest import Slot
from faltung.runtime.program import Program

_FURTHEST = 8  # launches back


class Launch(NamedTuple):
    """Its operands follow the workspace. One that replaces others, its `links`, has a `plan`."""

    node: int
    work: Program | Executable  # a convolution's is not compiled until it is known to stay
    operands: Sequence[Placed | None]
    links: tuple[Launch, ...] = ()
    plan: str = ""

    @property
    def executable(self) -> Executable | None:
        return self.work if isinstance(self.work, Executable) else None

    @property
    def program(self) -> Program:
        return self.work.program if isinstance(self.work, Executable) else self.work


def last_convolution(launches: Sequence[Launch]) -> int | None:
    recent = range(len(launches))[::-1][:_FURTHEST]
    return next((at for at in recent if launches[at].executable or launches[at].links), None)


def blocks_for_sequel(
    launches: Sequence[Launch], images: Sequence[Placed], written: Placed | None
) -> Blocks | None:
    """Of the last convolution, if it makes one of the images and could as well run last."""
    if (at := last_convolution(launches)) is None or not (plan := launches[at].executable):
        return None
    y, own = launches[at].operands[Slot.Y - 1], {x.buffer for x in launches[at].operands if x}
    if len(plan.choices) != 1 or any(map(_may_chain, launches[max(at - 1, 0) : at + 1])):
        return None
    if not y or {x for x in images if x.buffer is y.buffer} != {by_pixel(y)}:
        return None
    overwrites = written and written.buffer in own - {y.buffer}  # which other tasks may yet read
    is_tied = any(x and x.buffer in own for later in launches[at + 1 :] for x in later.operands)
    return None if overwrites or is_tied else plan.choices[0].schedule.finishes


def _may_chain(launch: Launch) -> bool:
    """Which gains more."""
    if not (plan := launch.executable) or plan.algorithm != "depthwise":
        return False
    return plan.choices[0].schedule.reads_packing and not plan.choices[0].packs_ahead
