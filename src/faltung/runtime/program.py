"""Programs: lists of compiled steps, laid out for the native runner."""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from operator import index
from typing import Any, NamedTuple, SupportsIndex

from faltung.problem.errors import WorkspaceError
from faltung.problem.options import Options
from faltung.problem.values import lazy
from faltung.runtime.records import LINE_WORDS, TASK_LIMIT, JobField, StepField
from faltung.runtime.team import team
from faltung.system.caches import CACHE_LINE
from faltung.system.pool import BufferPool, scratch_pool

_STEP_WORDS = len(StepField)
_WORD, _RECORD = ctypes.c_int64, ctypes.c_char_p
_RUN = ctypes.CFUNCTYPE(_WORD, _RECORD, _WORD, _RECORD, _WORD, _WORD)
_job_pool = BufferPool("a job's record", 4 << 20, 16)
# Long work calls it now and then, and ends if it raises.
interruption = ContextVar[Callable[[], None] | None]("interruption", default=None)


class NativeRunner(NamedTuple):
    """The addresses of its two functions."""

    run: SupportsIndex  # starts or resumes a job: run(program, team, operands, job, resume)
    serve: SupportsIndex  # the life of a worker: serve(cores)


class CompiledStep(NamedTuple):
    """A step, with its kernel compiled and its arguments in words."""

    kernel: SupportsIndex  # its address, which may have to be waited for
    arguments: bytes
    tasks: int
    scratch_start: int
    scratch_bytes: int
    threads: int
    operands: int = 0


class Program:
    """Callable from many threads at once. Operand 0 is the workspace."""

    def __init__(
        self, steps: list[CompiledStep], workspace_bytes: int, runner: NativeRunner
    ) -> None:
        self._steps, self.workspace_bytes, self._runner = steps, workspace_bytes, runner

    def with_kernels(self, address_of: Callable[[Any], int]) -> Program:
        """The same steps, on other code."""
        steps = [CompiledStep(address_of(step.kernel), *step[1:]) for step in self._steps]
        return Program(steps, self.workspace_bytes, NativeRunner(*map(address_of, self._runner)))

    def without_steps(self) -> Program:
        """One that can only run, in half the memory: its record repeats the steps' arguments."""
        bare = Program([], self.workspace_bytes, self._runner)
        vars(bare)["_launch"] = self._launch
        del bare._steps
        return bare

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
        run, serve, record, threads, job_bytes = self._launch
        job, resume = _job_pool.take(job_bytes), 0
        # Each return to Python lets it handle signals. No thread is inside the job then.
        while resume := run(record, team.address_for(threads, serve), table, job.address, resume):
            if check := interruption.get():
                check()
        _job_pool.give_back(job)

    @lazy
    def _launch(self) -> tuple[Callable[..., int], int, bytes, int, int]:
        """The record is a header, the steps, and then their arguments."""
        steps, first_task = self._steps, 1
        if sum(step.tasks + 1 for step in steps) >= TASK_LIMIT:
            raise ValueError("the problem is too large: it has more than 2**31 blocks of work")
        threads = max((step.threads for step in steps), default=1)
        words, distance = [threads, len(steps)], len(steps) * _STEP_WORDS
        for kernel, arguments, tasks, *rest in steps:
            words += [index(kernel), distance, first_task, first_task + tasks, *rest]
            first_task += tasks + 1
            distance += len(arguments) // 8 - _STEP_WORDS
        record = b"".join([array("q", words).tobytes(), *(step.arguments for step in steps)])
        run, serve = map(index, self._runner)
        return _RUN(run), serve, record, threads, 8 * (JobField.SHARES + threads * LINE_WORDS)


def with_threads(program: Program, planned: int, options: Options) -> Program:
    """For another number of threads than was `planned`. Steps that took them all take more.

    Any number can finish a step, and the tasks stay the same. So do the results' bits.
    """
    steps, booked = [], program.workspace_bytes
    for step in program._steps:
        may_grow = step.threads == planned and not (step.scratch_bytes and options.workspace_limit)
        threads = min(options.threads, step.tasks if may_grow else step.threads)
        steps.append(step._replace(threads=threads))
        if threads > step.threads and step.scratch_bytes:
            booked = max(booked, step.scratch_start + threads * step.scratch_bytes + CACHE_LINE)
    return Program(steps, booked, program._runner)


@cache
def _pack_words(length: int) -> Callable[..., bytes]:
    return struct.Struct(f"{length}Q").pack
