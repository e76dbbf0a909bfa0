"""The choices for all parts of a problem, as the programs that pack and that compute."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from faltung.algorithms.base import Schedule
from faltung.algorithms.costs import Work
from faltung.jit.steps import Stage, at_once, compile_program, workspace_bytes
from faltung.jit.target import Target, runnable
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Slot
from faltung.problem.values import lazy
from faltung.runtime.program import Program
from faltung.system.caches import lay_out


def shared_bytes(schedule: Schedule, packs_ahead: bool) -> int:
    return lay_out(schedule.packed_bytes * packs_ahead, schedule.shared_bytes)[1]


def works_of(schedule: Schedule, packs_ahead: bool, target: Target) -> list[Work]:
    """The convolution's own comes first."""
    return [schedule.work(target), *([schedule.packing_work(target)] if packs_ahead else [])]


@dataclass(frozen=True)
class Choice:
    """For one part. With `packs_ahead`, each call first packs its weights into the workspace."""

    algorithm: str
    configuration: str
    schedule: Schedule
    threads: int
    packs_ahead: bool
    cycles: float
    origin: str = "model"  # or "measured" in this search, or "remembered" from an earlier one
    seconds: float | None = None

    @property
    def family(self) -> str:
        return self.configuration.partition(" ")[0]

    @property
    def shared_bytes(self) -> int:
        return shared_bytes(self.schedule, self.packs_ahead)

    @property
    def workspace_bytes(self) -> int:
        return workspace_bytes(self.shared_bytes, self.schedule.scratch_bytes, self.threads)

    def stage(self, offset: int) -> Stage:
        """`offset` is where its weights start among the packed ones."""
        if self.packs_ahead:
            steps = self.schedule.packing_steps(Slot.WORKSPACE, 0)
            steps += self.schedule.steps(Slot.WORKSPACE, 0)
        else:
            steps = self.schedule.steps(Slot.W, offset)
        return Stage(steps, self.threads, self.shared_bytes)


@dataclass(frozen=True)
class Executable:
    """It goes by the name of its `leading` choice. Nothing is compiled before the first use."""

    choices: tuple[Choice, ...]
    leading: Choice | None
    itemsize: int
    target: Target
    frugal: bool = False  # memory ran out: read the same packed weights, with no workspace

    @property
    def algorithm(self) -> str:
        return self.leading.algorithm if self.leading and not self.frugal else "direct"

    @property
    def configuration(self) -> str:
        return self.leading.configuration if self.leading and not self.frugal else "frugal"

    @property
    def math(self) -> str:
        math = (self.leading.schedule if self.leading else Schedule).math
        return Schedule.math if self.frugal and math.startswith("split") else math

    @property
    def origin(self) -> str:
        return self.leading.origin if self.leading else "model"

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [note for choice in self.choices for note in choice.schedule.notes]
        return tuple(dict.fromkeys(notes))

    @property
    def description(self) -> str:
        if self.leading is None or self.frugal:
            return f"direct, with no {'workspace' if self.frugal else 'outputs'}"
        parts = f", the largest of {len(self.choices)} parts" if len(self.choices) > 1 else ""
        return f"{self.algorithm} {self.leading.schedule.description}{parts}"

    @property
    def arithmetic(self) -> Hashable:
        """Executables of one problem that agree in this give the same bits."""
        return self.frugal, *((c.algorithm, c.schedule.arithmetic) for c in self.choices)

    @lazy
    def packing(self) -> Hashable:
        return tuple(filter(None, (choice.schedule.packing for choice in self.choices)))

    @property
    def packed_bytes(self) -> int:
        return self._packed_layout[1]

    @lazy
    def workspace_bytes(self) -> int:
        booked = [] if self.frugal else [choice.workspace_bytes for choice in self.choices]
        return max(booked, default=0)

    @property
    def steering(self) -> list[slice]:
        """The bytes of its packing that must be real if it is to take its real time."""
        places = zip(self._packed_layout[0], (c.schedule for c in self.choices), strict=True)
        ends = ((start + each.packed_bytes, each.steering_bytes) for start, each in places)
        return [slice(end - size, end) for end, size in ends if size]

    def with_packed_weights(self) -> Executable:
        choices = tuple(
            replace(choice, schedule=choice.schedule.with_packed_weights(), packs_ahead=False)
            for choice in self.choices
        )
        return replace(self, choices=choices)

    def followed_by(self, sequel: object) -> Program:
        """For a single choice, whose schedule `finishes` blocks."""
        stage = self.choices[0].stage(0)
        *earlier, last = stage.steps
        steps = [*earlier, replace(last, arguments=(*last.arguments, sequel))]
        return compile_program([replace(stage, steps=steps)], self.target)

    def pack(self, w: int, packed: int, table: int = 0) -> None:
        at_once(self._packer)(0, 0, w, packed, 0, 0, table)

    def run(
        self, x: int, w: int, y: int, bias: int, residual: int, workspace: int, table: int = 0
    ) -> None:
        """Takes addresses: 0 for an absent operand, and for a workspace from the pool."""
        self._ready(workspace, x, w, y, bias, residual, table)

    @lazy
    def _packed_layout(self) -> tuple[tuple[int, ...], int]:
        return lay_out(*(choice.schedule.packed_bytes for choice in self.choices))

    @property
    def _placed(self) -> list[tuple[Choice, int]]:
        offsets = (offset // self.itemsize for offset in self._packed_layout[0])
        return list(zip(self.choices, offsets, strict=True))

    @lazy
    def _packer(self) -> Program:
        stages = [
            Stage(steps(Slot.Y, at), c.threads)
            for c, at in self._placed
            for steps in (c.schedule.packing_steps, c.schedule.snapshot_steps)
        ]
        return compile_program([stage for stage in stages if stage.steps], runnable(self.target))

    @lazy
    def program(self) -> Program:
        return self._compile()

    @lazy
    def _ready(self) -> Program:
        return (vars(self).get("program") or self._compile()).without_steps()

    def _compile(self) -> Program:
        stages = [
            Stage(c.schedule.frugal_steps(Slot.W, at), c.threads) if self.frugal else c.stage(at)
            for c, at in self._placed
        ]
        return compile_program(stages, self.target)
