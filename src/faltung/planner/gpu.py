"""The planner's backend for GPUs: what a choice runs as, and how choices are timed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import torch

from faltung.algorithms.base import Surroundings
from faltung.gpu import devices
from faltung.gpu.algorithms import frugal
from faltung.gpu.program import GpuProgram, random_operands
from faltung.gpu.schedule import GpuSchedule
from faltung.gpu.target import GpuTarget
from faltung.gpu.trials import fault_of
from faltung.planner.executable import Choice, Executable
from faltung.planner.timing import race
from faltung.problem.errors import UnsupportedError, WorkspaceError
from faltung.problem.nest import Nest, Slot
from faltung.problem.values import lazy

LARGEST_WORKSPACE = 256 << 20


@dataclass(frozen=True)
class GpuExecutable(Executable):
    """It has one choice, or none for an empty result, and runs its `gpu_program`."""

    target: GpuTarget  # type: ignore[assignment]

    @property
    def description(self) -> str:
        if self.leading is None or self.frugal:
            return super().description
        return f"{self.algorithm} {_schedule(self.leading).description}"

    @property
    def notes(self) -> tuple[str, ...]:
        return self.leading.schedule.notes if self.leading and not self.frugal else ()

    @lazy
    def gpu_program(self) -> GpuProgram:
        steps: list[Any] = []
        for schedule in map(_schedule, self.choices):
            running = frugal(schedule) if self.frugal else schedule
            if fault := fault_of(running):
                raise UnsupportedError(f"algorithm={self.algorithm!r} does not apply: {fault}")
            steps += running.steps(Slot.W, 0)
        return GpuProgram(devices.gpu(self.target.device), steps, self.workspace_bytes)

    @lazy
    def gpu_packer(self) -> GpuProgram:
        steps = [step for c in self.choices for step in c.schedule.packing_steps(Slot.Y, 0)]
        return GpuProgram(devices.gpu(self.target.device), steps)


class GpuTestbed:
    """Each race has operands of its own, and hands their memory back to the driver."""

    def __init__(self, nest: Nest, _: Surroundings, target: GpuTarget) -> None:
        self._nest, self._gpu = nest, devices.gpu(target.device)

    def race(self, executables: Sequence[GpuExecutable], packed: bool) -> list[float]:
        """The seconds that each takes: infinitely many if the card cannot run it."""
        measured = [
            replace(each, choices=tuple(replace(c, origin="measured") for c in each.choices))
            for each in executables
        ]
        with self._gpu.selected():
            try:
                return self._race(measured, packed)
            except (torch.OutOfMemoryError, WorkspaceError) as error:
                reason = str(error)  # its traceback would keep the operands
            finally:
                self._gpu.release()
        raise MemoryError(f"cannot allocate the operands to measure on: {reason}")

    def _race(self, executables: Sequence[GpuExecutable], packed: bool) -> list[float]:
        sound = [each for each in executables if not any(map(fault_in, each.choices))]
        self._gpu.compile(launch for each in sound for launch in each.gpu_program.launches)
        # A GPU's clock depends on its data, so they are random.
        packed_bytes = max(each.packed_bytes for each in executables) * packed
        x, w, y, bias, residual = random_operands(self._nest, self._gpu, packed_bytes)
        operands = x, w, None, bias, residual, 0, lambda: y
        runs = {id(each): partial(each.gpu_program, *operands) for each in sound}
        able = [id(each) for each in sound if _can_run(runs[id(each)], each)]
        times = race([runs[key] for key in able], self._gpu.seconds) if able else []
        timed = dict(zip(able, times, strict=True))
        return [timed.get(id(each), inf) for each in executables]


def fault_in(choice: Choice) -> str | None:
    return fault_of(_schedule(choice))


def _schedule(choice: Choice) -> GpuSchedule:
    schedule = choice.schedule
    assert isinstance(schedule, GpuSchedule)
    return schedule if choice.origin == "model" else schedule.as_measured()


def _can_run(run: Callable[[], object], executable: GpuExecutable) -> bool:
    try:
        run()
    except torch.OutOfMemoryError:
        raise
    except (UnsupportedError, RuntimeError) as error:  # the second is how the library refuses
        name = executable.choices[0].configuration
        warnings.warn(f"{name} is left out of the search: {error}", RuntimeWarning, stacklevel=2)
        return False
    return True


def parts_of(nest: Nest, may_depend_on_strides: bool) -> list[Nest]:
    """The vendor's library takes a problem whole, and our kernels find their own phases."""
    return [nest] if nest.axes[0].size or nest.kind == "wgrad" else []
