"""The planner's backend for GPUs: what a choice runs as, and how choices are timed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import torch
from torch import Tensor

from faltung.algorithms.base import Surroundings
from faltung.gpu import devices
from faltung.gpu.algorithms import frugal_steps
from faltung.gpu.program import GpuProgram
from faltung.gpu.schedule import GpuSchedule
from faltung.gpu.target import GpuTarget
from faltung.planner.executable import Choice, Executable
from faltung.planner.timing import race
from faltung.problem.errors import UnsupportedError, WorkspaceError
from faltung.problem.nest import Nest, Shape, Slot, View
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
            steps += frugal_steps(schedule) if self.frugal else schedule.steps(Slot.W, 0)
        return GpuProgram(devices.gpu(self.target.device), steps, self.workspace_bytes)

    @lazy
    def gpu_packer(self) -> GpuProgram:
        steps = [step for c in self.choices for step in c.schedule.packing_steps(Slot.Y, 0)]
        return GpuProgram(devices.gpu(self.target.device), steps)


class GpuTestbed:
    """Each race has operands of its own, and hands their memory back to the driver."""

    def __init__(self, nest: Nest, _: Surroundings, target: GpuTarget) -> None:
        self._nest, self._gpu = nest, devices.gpu(target.device)
        self._dtype = getattr(torch, nest.x.dtype or "float32")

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
        programs = [each.gpu_program for each in executables]
        self._gpu.compile(launch for program in programs for launch in program.launches)
        # A GPU's clock depends on its data, so they are random, but not from the user's generator.
        generator = torch.Generator(self._gpu.device).manual_seed(0)
        sizes = {view.slot: _elements(view, extents) for view, extents in self._nest.operands()}
        if packed:
            sizes[Slot.W] = max(each.packed_bytes for each in executables) // self._dtype.itemsize
        operands = {slot: self._random(size, generator) for slot, size in sizes.items()}
        x, w, y, bias, residual = map(operands.get, range(Slot.X, Slot.RESIDUAL + 1))
        runs = [partial(each, x, w, None, bias, residual, 0, lambda: y) for each in programs]
        able = [index for index, run in enumerate(runs) if _can_run(run, executables[index])]
        times = race([runs[index] for index in able], self._gpu.seconds) if able else []
        timed = dict(zip(able, times, strict=True))
        return [timed.get(index, inf) for index in range(len(runs))]

    def _random(self, size: int, generator: torch.Generator) -> Tensor:
        return torch.randn(size, generator=generator, dtype=self._dtype, device=self._gpu.device)


def _schedule(choice: Choice) -> GpuSchedule:
    schedule = choice.schedule
    assert isinstance(schedule, GpuSchedule)
    return schedule if choice.origin == "model" else schedule.as_measured()


def _elements(view: View, extents: Shape) -> int:
    steps = zip(extents, view.strides, strict=True)
    return 1 + sum(max(extent - 1, 0) * stride for extent, stride in steps)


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
