"""The steps of a plan, the workspace that they book, and compiling them into a program."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from itertools import count, repeat
from operator import attrgetter
from typing import Any

from faltung.jit import ir, runner
from faltung.jit.arguments import Signature, Static, flatten, rebuild
from faltung.jit.builder import Builder
from faltung.jit.compiler import function_of, specialisations
from faltung.jit.integers import round_up
from faltung.jit.matrix_unit import configured
from faltung.jit.native import NativeFunction, batched
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.self_check import checked_target
from faltung.jit.target import Target
from faltung.jit.tracing import unbranched
from faltung.jit.vectors import Real
from faltung.problem.frozen import dataclass
from faltung.runtime.program import CompiledStep, NativeRunner, Program
from faltung.runtime.records import STACK_SCRATCH
from faltung.system.caches import CACHE_LINE

_FORMATS: dict[type, str] = {float: "d"}
_CLASS_OF = attrgetter("__class__")  # which for a traced number is that of its value
_ANY_RECORD = Pointer(None, None, WORDS)  # type: ignore[arg-type]  # an example, for its type only


@dataclass(frozen=True)
class Step:
    """`kernel(builder, worker, *arguments)` loops over `worker.tasks`, which may run in any order.

    There is at least one. Each thread has `scratch_bytes` of its own. A step starts when the one
    before it has ended.
    """

    kernel: Callable[..., None]
    arguments: tuple[Any, ...]
    tasks: int
    scratch_bytes: int = 0
    uses_matrix_unit: bool = False


@dataclass(frozen=True)
class Stage:
    """Steps that run on so many threads, and share the first bytes of the workspace."""

    steps: Sequence[Step]
    threads: int
    shared_bytes: int = 0

    @property
    def workspace_bytes(self) -> int:
        scratch = unbranched(max, [step.scratch_bytes for step in self.steps])
        return unbranched(workspace_bytes, self.shared_bytes, scratch, self.threads)


def compile_program(stages: Sequence[Stage], target: Target) -> Program:
    with batched():
        native = native_runner(checked_target())
        steps = [_compile(step, stage, target) for stage in stages for step in stage.steps]
    booked = unbranched(max, [0, *(stage.workspace_bytes for stage in stages)])
    return Program(steps, booked, native)


def at_once(program: Program) -> Program:
    """For a single call: on drafts, where a kernel's final code is not there yet."""
    return program.with_kernels(NativeFunction.soonest)


def workspace_bytes(shared_bytes: int, scratch_bytes: int, threads: int) -> int:
    """What a stage books: bytes that its steps share, then each thread's, and alignment."""
    total = round_up(shared_bytes, CACHE_LINE) + threads * _booked(scratch_bytes)
    return total + CACHE_LINE if total else 0


def threads_within(limit: int | None, shared_bytes: int, scratch_bytes: int, threads: int) -> int:
    """The most threads, up to those given, whose workspace fits a limit. It may be 0."""
    while threads and limit is not None:
        if workspace_bytes(shared_bytes, scratch_bytes, threads) <= limit:
            break
        threads -= 1
    return threads


def kernels_compiled() -> int:
    return specialisations(_step_entry)


def _booked(scratch_bytes: int) -> int:
    return round_up(scratch_bytes, CACHE_LINE) if scratch_bytes > STACK_SCRATCH else 0


@dataclass(frozen=True)
class _StepKernel(Static):
    generator: Callable[..., None]
    signature: Signature
    uses_matrix_unit: bool


def _compile(step: Step, stage: Stage, target: Target) -> CompiledStep:
    leaves: list[int | float] = []
    kernel = _StepKernel(step.kernel, flatten(step.arguments, leaves), step.uses_matrix_unit)
    function = function_of(_step_entry, flatten((kernel, _ANY_RECORD, _ANY_RECORD), []), target)
    scratch = round_up(stage.shared_bytes, CACHE_LINE), unbranched(_booked, step.scratch_bytes)
    threads = unbranched(min, stage.threads, step.tasks)
    return CompiledStep(
        function, unbranched(_pack_of(leaves), *leaves), step.tasks, *scratch, threads
    )


def _pack_of(leaves: Sequence[int | float]) -> Callable[..., bytes]:
    return struct.Struct("".join(map(_FORMATS.get, map(_CLASS_OF, leaves), repeat("q")))).pack


def _step_entry(builder: Builder, kernel: _StepKernel, words: Pointer, worker: Pointer) -> None:
    positions = count()

    def read(kind: type) -> object:
        if kind is float:
            return Real(builder.code.load((words + next(positions)).value, ir.DOUBLE))
        return words[next(positions)]

    with configured(builder) if kernel.uses_matrix_unit else nullcontext() as unit:
        kernel.generator(builder, runner.Worker(worker, unit), *rebuild(kernel.signature, read))


@cache
def native_runner(target: Target) -> NativeRunner:
    record = _ANY_RECORD
    run = function_of(runner.run, flatten((record, record, 0, record, 0), []), target)
    return NativeRunner(run, function_of(runner.serve, flatten((record,), []), target))
