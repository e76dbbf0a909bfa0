"""The native runner: it walks a program's steps on any number of threads.

No thread is ever waited for unless it holds a task, so threads may come late or not at all. Atomic
operations are sequentially consistent. Every other word that threads share is written before such
an operation, and read after one that has seen it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from faltung.jit import crews, shares
from faltung.jit.builder import Builder
from faltung.jit.compiler import callback
from faltung.jit.integers import select
from faltung.jit.matrix_unit import MatrixUnit
from faltung.jit.pointers import BYTES, Pointer
from faltung.jit.system_calls import in_parallel, now
from faltung.problem.frozen import dataclass
from faltung.runtime.records import (
    STACK_SCRATCH,
    TASK_LIMIT,
    JobField,
    ProgramField,
    StepField,
    TeamField,
    WorkerField,
)

_PAUSE_NANOSECONDS = 100_000_000
_X86_CONTROL = 0x1F80  # round to nearest, keep denormals and mask exceptions, as 0 does on Arm


@dataclass(frozen=True)
class Worker:
    """What a step's kernel knows of the thread that runs it."""

    record: Pointer
    matrix_unit: MatrixUnit | None = None  # if the step asks for it

    def tasks(self, builder: Builder) -> Iterator[int]:
        """Loop over the tasks that this thread gets. Variables carry over between them."""
        with builder.loop() as leave_if:
            task = shares.claim(builder, self.record)
            leave_if(task < 0)
            yield task

    def turns(self, builder: Builder, finished: Callable[[], object]) -> Iterator[None]:
        """Repeat short turns of work that the step's threads share out among themselves.

        The step's tasks are then only tickets, at least one a thread, which keep it from ending.
        """
        for _ in self.tasks(builder):
            with builder.loop() as leave_if:
                leave_if(finished())
                with builder.when(paused := crews.is_paused(builder, self.record) != 0):
                    # No thread takes a second ticket before the work is finished.
                    shares.give_back(builder, self.record)
                leave_if(paused)
                yield

    def operand(self, builder: Builder, slot: int, dtype: np.dtype[Any]) -> Pointer:
        return builder.pointer(builder.pointer(self.record[WorkerField.OPERANDS])[slot], dtype)

    def scratch(self, builder: Builder) -> Pointer:
        """This thread's own bytes, on a cache line: what the step booked, or STACK_SCRATCH.

        Touch them only within a task. A thread that comes late gets none, and the next step may
        already be using the workspace.
        """
        return builder.pointer(self.record[WorkerField.SCRATCH], BYTES)


def run(
    builder: Builder, program: Pointer, team: Pointer, operands: int, job: Pointer, resume: int
) -> int:
    """Start a job, or resume a paused one. Returns whether steps are left."""
    threads, steps = program[ProgramField.THREADS], program[ProgramField.STEP_COUNT]
    with builder.when(resume == 0):
        job[JobField.PROGRAM], job[JobField.OPERANDS] = program.address, operands
        job[JobField.STEP] = 0
        shares.open_job(builder, job, threads)
    job[JobField.CORES] = team[TeamField.CORES]
    job[JobField.WORK] = callback(builder, _work, job, 0)
    job[JobField.THREAD_NUMBER] = team[TeamField.OPENMP_THREAD_NUMBER]
    time = builder.variable(now(builder))
    job[JobField.DEADLINE] = time.value + _PAUSE_NANOSECONDS
    with crews.demanding(builder, job, threads), builder.loop() as leave_if:
        job[JobField.PAUSED], job[JobField.NEXT_REVIEW] = 0, time.value + crews.REVIEW_NANOSECONDS
        shares.forget_hints(builder, job, threads)
        _until_paused(builder, team, job)
        leave_if(job[JobField.STEP] == steps)
        time.value = now(builder)
        leave_if(time.value > job[JobField.DEADLINE])
    return select(job[JobField.STEP] < steps, 1, 0)


def serve(builder: Builder, cores: Pointer) -> None:
    """The life of one of our own workers."""
    for job, thread in crews.invitations(builder, cores):
        _take_part(builder, job, thread)


def _until_paused(builder: Builder, team: Pointer, job: Pointer) -> None:
    threads, parallel = crews.portion(builder, job), team[TeamField.OPENMP_PARALLEL]
    for on_openmp in builder.branch((parallel != 0) & (threads > 1)):
        if on_openmp:
            job[JobField.THREADS] = threads
            in_parallel(builder, parallel, callback(builder, _openmp_member, job), job.address)
        else:
            with crews.hired(builder, job, threads):
                _take_part(builder, job, 0)


def _openmp_member(builder: Builder, job: Pointer) -> None:
    thread = builder.call_address(job[JobField.THREAD_NUMBER]) % TASK_LIMIT
    with builder.when(thread < job[JobField.THREADS]):
        _take_part(builder, job, thread)


def _take_part(builder: Builder, job: Pointer, thread: int) -> None:
    builder.call_address(job[JobField.WORK], job.address, thread)


def _work(builder: Builder, job: Pointer, thread: int) -> None:
    """Take part in each step in turn, until the job ends or pauses."""
    program = builder.pointer(job[JobField.PROGRAM])
    current, paused = job + JobField.STEP, job + JobField.PAUSED
    worker, stack = builder.stack(len(WorkerField)), builder.stack(STACK_SCRATCH, BYTES)
    worker[WorkerField.JOB], worker[WorkerField.THREAD] = job.address, thread
    shares.join_neighbours(builder, worker)
    operands = builder.pointer(job[JobField.OPERANDS])
    workspace = operands[0]
    callers_control = builder.swap_float_control(_X86_CONTROL if builder.target.x86 else 0)
    with builder.loop() as leave_if:
        index = current.atomic_load()
        leave_if((index == program[ProgramField.STEP_COUNT]) | (paused.atomic_load() != 0))
        step = program + (ProgramField.STEPS + index * len(StepField))
        with builder.when(thread < step[StepField.THREADS]):
            booked = step[StepField.SCRATCH_BYTES]
            scratch = workspace + step[StepField.SCRATCH_START] + thread * booked
            worker[WorkerField.SCRATCH] = select(booked == 0, stack.address, scratch)
            worker[WorkerField.OPERANDS] = (operands + step[StepField.OPERANDS]).address
            shares.begin_step(worker, job, step)
            arguments = step + step[StepField.ARGUMENTS]
            builder.call_address(step[StepField.KERNEL], arguments.address, worker.address)
            with builder.when(shares.end_step(builder, worker, job, step)):
                current.atomic_store(index + 1)
        for proceed_if in crews.waiting(builder):
            proceed_if((current.atomic_load() != index) | (paused.atomic_load() != 0))
    builder.swap_float_control(callers_control)
