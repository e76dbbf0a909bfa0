"""The native runner: it walks a program's steps on any number of threads.

Each step's tasks are dealt into one share for each thread. A thread takes its own from the front,
which keeps neighbouring tasks and repeated calls on one core's cache, and then steals from the back
of the others. No thread is ever waited for unless it holds a task.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import callback, routine
from faltung.jit.integers import minimum, select
from faltung.jit.matrix_unit import MatrixUnit
from faltung.jit.pointers import BYTES, Pointer
from faltung.jit.system_calls import in_parallel, locked, now, sleep, wake, yield_core
from faltung.problem.frozen import dataclass
from faltung.runtime.records import (
    LINE_WORDS,
    STACK_SCRATCH,
    TASK_LIMIT,
    JobField,
    ProgramField,
    SeatField,
    StepField,
    TeamField,
    WorkerField,
)

_PAUSE_NANOSECONDS = 100_000_000
_SPIN_NANOSECONDS = 500_000  # bridges the Python between two layers
_SPINS_BEFORE_YIELD = 2000
_X86_CONTROL = 0x1F80  # round to nearest, keep denormals and mask exceptions, as 0 does on Arm


@dataclass(frozen=True)
class Worker:
    """What a step's kernel knows of the thread that runs it."""

    record: Pointer
    matrix_unit: MatrixUnit | None = None  # if the step asks for it

    def tasks(self, builder: Builder) -> Iterator[int]:
        """Loop over the tasks that this thread gets. Variables carry over between them."""
        with builder.loop() as leave_if:
            task = _claim(builder, self.record)
            leave_if(task < 0)
            yield task

    def turns(self, builder: Builder, finished: Callable[[], object]) -> Iterator[None]:
        """Repeat short turns of work that the step's threads share out among themselves.

        The step's tasks are then only tickets, at least one a thread, which keep it from ending.
        """
        job = builder.pointer(self.record[WorkerField.JOB])
        for _ in self.tasks(builder):
            with builder.loop() as leave_if:
                leave_if(finished())
                with builder.when(paused := _is_paused(builder, self.record)):
                    # No thread steals before the work is finished, so the ticket was its own.
                    _share(job, self.record[WorkerField.THREAD]).atomic_add(-1)
                    self.record[WorkerField.CLAIMED] -= 1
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
    with builder.when(resume == 0):
        job[JobField.PROGRAM] = program.address
        job[JobField.OPERANDS] = operands
        job[JobField.STEP] = job[JobField.TASKS_DONE] = 0
        _deal(builder, job, 0)
    job[JobField.PAUSED] = 0
    job[JobField.DEADLINE] = now(builder) + _PAUSE_NANOSECONDS
    limit = builder.pointer(team[TeamField.LIMIT]).atomic_load()
    job[JobField.THREADS] = minimum(program[ProgramField.THREADS], limit)
    has_team = builder.variable(0)
    with builder.when(job[JobField.THREADS] > 1):
        has_team.value = select((team + TeamField.BUSY).atomic_replace(0, 1), 1, 0)
    for alone in builder.branch(has_team.value == 0):
        if alone:
            _work(builder, job, 0)
        else:
            for openmp in builder.branch(team[TeamField.OPENMP_PARALLEL] != 0):
                (_run_on_openmp if openmp else _run_on_workers)(builder, team, job)
            (team + TeamField.BUSY).atomic_store(0)
    return select(job[JobField.STEP] < program[ProgramField.STEP_COUNT], 1, 0)


def serve(builder: Builder, team: Pointer) -> None:
    """The life of one of our own workers: spin briefly, sleep, help with a job, and again."""
    thread = (team + TeamField.STARTED).atomic_add(1)
    seat, inside = _seat(team, thread), team + TeamField.INSIDE
    calls, asleep = seat + SeatField.CALLS, seat + SeatField.ASLEEP
    seen = builder.variable(0)
    with builder.loop():
        bedtime = now(builder) + _SPIN_NANOSECONDS
        with builder.loop() as leave_if:
            leave_if(calls.atomic_load() != seen.value)
            builder.relax()
            with builder.when(now(builder) > bedtime), locked(builder, seat + SeatField.MUTEX):
                asleep.atomic_store(1)
                with builder.when(calls.atomic_load() == seen.value):
                    sleep(builder, seat + SeatField.CONDITION, seat + SeatField.MUTEX)
                asleep.atomic_store(0)
        seen.value = calls.atomic_load()
        inside.atomic_add(1)
        job = (team + TeamField.JOB).atomic_load()
        with builder.when(job != 0):
            _work(builder, builder.pointer(job), thread)
        inside.atomic_add(-1)


def _run_on_workers(builder: Builder, team: Pointer, job: Pointer) -> None:
    (team + TeamField.JOB).atomic_store(job.address)
    for thread in builder.range(job[JobField.THREADS], start=1):
        seat = _seat(team, thread)
        (seat + SeatField.CALLS).atomic_add(1)
        is_asleep = (seat + SeatField.ASLEEP).atomic_load() != 0
        with builder.when(is_asleep), locked(builder, seat + SeatField.MUTEX):
            wake(builder, seat + SeatField.CONDITION)
    _work(builder, job, 0)
    (team + TeamField.JOB).atomic_store(0)
    for leave_if in _waiting(builder):
        leave_if((team + TeamField.INSIDE).atomic_load() == 0)


def _run_on_openmp(builder: Builder, team: Pointer, job: Pointer) -> None:
    job[JobField.THREAD_NUMBER] = team[TeamField.OPENMP_THREAD_NUMBER]
    member = callback(builder, _openmp_member, job)
    in_parallel(builder, team[TeamField.OPENMP_PARALLEL], member, job.address)


def _openmp_member(builder: Builder, job: Pointer) -> None:
    _work(builder, job, builder.call_address(job[JobField.THREAD_NUMBER]) % TASK_LIMIT)


@routine
def _work(builder: Builder, job: Pointer, thread: int) -> None:
    """Take part in each step in turn, until the job ends or pauses."""
    program = builder.pointer(job[JobField.PROGRAM])
    current, paused = job + JobField.STEP, job + JobField.PAUSED
    worker, stack = builder.stack(len(WorkerField)), builder.stack(STACK_SCRATCH, BYTES)
    worker[WorkerField.JOB], worker[WorkerField.THREAD] = job.address, thread
    operands = builder.pointer(job[JobField.OPERANDS])
    workspace = operands[0]
    callers_control = builder.swap_float_control(_X86_CONTROL if builder.target.x86 else 0)
    with builder.when(thread < job[JobField.THREADS]), builder.loop() as leave_if:
        index = current.atomic_load()
        leave_if((index == program[ProgramField.STEP_COUNT]) | (paused.atomic_load() != 0))
        step = _step(program, index)
        booked = step[StepField.SCRATCH_BYTES]
        scratch = workspace + step[StepField.SCRATCH_START] + thread * booked
        worker[WorkerField.SCRATCH] = select(booked == 0, stack.address, scratch)
        worker[WorkerField.STEP] = step.address
        worker[WorkerField.OPERANDS] = (operands + step[StepField.OPERANDS]).address
        worker[WorkerField.VICTIM] = worker[WorkerField.CLAIMED] = 0
        arguments = step + step[StepField.ARGUMENTS]
        with builder.when(thread < step[StepField.THREADS]):
            builder.call_address(step[StepField.KERNEL], arguments.address, worker.address)
        claimed = worker[WorkerField.CLAIMED]
        with builder.when(claimed > 0):
            done = (job + JobField.TASKS_DONE).atomic_add(claimed)
            with builder.when(done == step[StepField.END_TASK]):
                _deal(builder, job, index + 1)
                current.atomic_store(index + 1)
        for proceed_if in _waiting(builder):
            proceed_if((current.atomic_load() != index) | (paused.atomic_load() != 0))
    builder.swap_float_control(callers_control)


def _deal(builder: Builder, job: Pointer, index: int) -> None:
    program = builder.pointer(job[JobField.PROGRAM])
    with builder.when(index < program[ProgramField.STEP_COUNT]):
        step = _step(program, index)
        first, threads = step[StepField.FIRST_TASK], step[StepField.THREADS]
        tasks = step[StepField.END_TASK] - first
        for thread in builder.range(threads):
            front, back = (first + tasks * t // threads for t in (thread, thread + 1))
            _share(job, thread).atomic_store(back * TASK_LIMIT + front)


@routine
def _claim(builder: Builder, worker: Pointer) -> int:
    """The next task of this step, or -1."""
    job, step = (builder.pointer(worker[field]) for field in (WorkerField.JOB, WorkerField.STEP))
    thread, paused = worker[WorkerField.THREAD], job + JobField.PAUSED
    threads = step[StepField.THREADS]
    _is_paused(builder, worker)
    task = builder.variable(-1)
    with builder.loop() as leave_if:
        victim = worker[WorkerField.VICTIM]
        leave_if((task.value >= 0) | (victim == threads) | (paused.atomic_load() != 0))
        share = _share(job, (thread + victim) % threads)
        left = share.atomic_load()
        front, back = left % TASK_LIMIT, left // TASK_LIMIT
        for empty in builder.branch((front >= back) | (front >= step[StepField.END_TASK])):
            if empty:
                worker[WorkerField.VICTIM] = victim + 1
                continue
            own = victim == 0
            with builder.when(share.atomic_replace(left, left + select(own, 1, -TASK_LIMIT))):
                task.value = select(own, front, back - 1) - step[StepField.FIRST_TASK]
                worker[WorkerField.CLAIMED] += 1
    return task.value


def _is_paused(builder: Builder, worker: Pointer) -> object:
    """The calling thread keeps the time."""
    job = builder.pointer(worker[WorkerField.JOB])
    paused, first = job + JobField.PAUSED, worker[WorkerField.THREAD] == 0
    with builder.when(first), builder.when(now(builder) > job[JobField.DEADLINE]):
        paused.atomic_store(1)
    return paused.atomic_load() != 0


def _step(program: Pointer, index: int) -> Pointer:
    return program + (ProgramField.STEPS + index * len(StepField))


def _share(job: Pointer, thread: int) -> Pointer:
    return job + (JobField.SHARES + thread * LINE_WORDS)


def _seat(team: Pointer, thread: int) -> Pointer:
    return team + (TeamField.SEATS + thread * SeatField.END)


def _waiting(builder: Builder) -> Iterator[Any]:
    """A spinning loop that comes to yield its core, which the awaited thread may be sharing."""
    spins = builder.variable(0)
    with builder.loop() as leave_if:
        yield leave_if
        builder.relax()
        spins.value += 1
        with builder.when(spins.value > _SPINS_BEFORE_YIELD):
            yield_core(builder)
