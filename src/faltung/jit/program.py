"""Programs: lists of steps, compiled and laid out for the native runner."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count, repeat
from typing import Any, NamedTuple

from llvmlite import ir

from faltung.jit import runner
from faltung.jit.arguments import Signature, Static, flatten, rebuild
from faltung.jit.builder import Builder
from faltung.jit.compiler import compile_function, specialisations
from faltung.jit.integers import round_up
from faltung.jit.memory import BufferPool, scratch_pool
from faltung.jit.pointers import Pointer
from faltung.jit.records import LINE_WORDS, STACK_SCRATCH, JobField, StepField
from faltung.jit.target import CACHE_LINE, Target, host_target
from faltung.jit.team import ANY_RECORD, team
from faltung.jit.vectors import Real
from faltung.problem.errors import WorkspaceError
from faltung.problem.values import lazy

_FORMATS: dict[type, str] = {float: "d"}
_STEP_WORDS = len(StepField)
_job_pool = BufferPool()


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


@dataclass(frozen=True)
class Stage:
    """Steps that run on so many threads, and share the first bytes of the workspace."""

    steps: Sequence[Step]
    threads: int
    shared_bytes: int = 0

    @property
    def workspace_bytes(self) -> int:
        scratch = max(step.scratch_bytes for step in self.steps)
        return workspace_bytes(self.shared_bytes, scratch, self.threads)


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


class _Entry(NamedTuple):
    """A step, with its kernel compiled and its arguments in words."""

    kernel: int
    arguments: bytes
    tasks: int
    scratch_start: int
    scratch_bytes: int
    threads: int
    operands: int = 0


class Program:
    """Callable from many threads at once. Operand 0 is the workspace."""

    def __init__(self, stages: Sequence[Stage], target: Target) -> None:
        self.workspace_bytes = max((stage.workspace_bytes for stage in stages), default=0)
        self._entries = [_enter(step, stage, target) for stage in stages for step in stage.steps]

    def extend(self, other: Program, first_operand: int) -> None:
        """Before the first call: run another program next, on operands from this one on."""
        self.workspace_bytes = max(self.workspace_bytes, other.workspace_bytes)
        self._entries += [_Entry(*entry[:-1], first_operand) for entry in other._entries]

    def __call__(self, workspace: int, *operands: int) -> None:
        """Run on these addresses. A workspace of 0 is taken from the pool."""
        pooled = None
        if self.workspace_bytes and not workspace:
            try:
                pooled = scratch_pool.take(self.workspace_bytes)
            except MemoryError:
                message = f"cannot allocate {self.workspace_bytes} bytes of workspace"
                raise WorkspaceError(message) from None
            workspace = pooled.address
        self.run(_pack_words(1 + len(operands))(workspace + -workspace % CACHE_LINE, *operands))
        if pooled:
            scratch_pool.give_back(pooled)

    def run(self, table: bytes) -> None:
        """Run on a table of addresses, whose workspace starts on a cache line."""
        run, record, threads, job_bytes = self._launch
        job, resume = _job_pool.take(job_bytes), 0
        # Each return to Python lets it handle signals. No thread is inside the job then.
        while resume := run(record, team.address_for(threads), table, job.address, resume):
            pass
        _job_pool.give_back(job)

    @lazy
    def _launch(self) -> tuple[Callable[..., int], bytes, int, int]:
        """The record is a header, the steps, and then their arguments."""
        entries, first_task = self._entries, 0
        if sum(entry.tasks for entry in entries) >= runner.TASK_LIMIT:
            raise ValueError("the problem is too large: it has more than 2**31 blocks of work")
        threads = max((entry.threads for entry in entries), default=1)
        words, distance = [threads, len(entries)], len(entries) * _STEP_WORDS
        for kernel, arguments, tasks, *rest in entries:
            words += [kernel, distance, first_task, first_task + tasks, *rest]
            first_task, distance = first_task + tasks, distance + len(arguments) // 8 - _STEP_WORDS
        record = b"".join([array("q", words).tobytes(), *(entry.arguments for entry in entries)])
        return _runner(), record, threads, 8 * (JobField.SHARES + threads * LINE_WORDS)


@dataclass(frozen=True)
class _Kernel(Static):
    generator: Callable[..., None]
    signature: Signature


def _enter(step: Step, stage: Stage, target: Target) -> _Entry:
    leaves: list[int | float] = []
    kernel = _Kernel(step.kernel, flatten(step.arguments, leaves))
    address = compile_function(_step_entry, target, kernel, ANY_RECORD, ANY_RECORD)
    layout = "".join(map(_FORMATS.get, map(type, leaves), repeat("q")))
    scratch = round_up(stage.shared_bytes, CACHE_LINE), _booked(step.scratch_bytes)
    threads = min(stage.threads, step.tasks)
    return _Entry(address, struct.pack(layout, *leaves), step.tasks, *scratch, threads)


def _step_entry(builder: Builder, kernel: _Kernel, words: Pointer, worker: Pointer) -> None:
    positions = count()

    def read(kind: type) -> object:
        if kind is float:
            return Real(builder.code.load((words + next(positions)).value, typ=ir.DoubleType()))
        return words[next(positions)]

    kernel.generator(builder, runner.Worker(worker), *rebuild(kernel.signature, read))


@cache
def _pack_words(length: int) -> Callable[..., bytes]:
    return struct.Struct(f"{length}Q").pack


@cache
def _runner() -> Callable[..., int]:
    address = compile_function(runner.run, host_target(), ANY_RECORD, ANY_RECORD, 0, ANY_RECORD, 0)
    record, word = ctypes.c_char_p, ctypes.c_int64
    return ctypes.CFUNCTYPE(word, record, word, record, word, word)(address)
