"""Which threads work on a job. Its crew is the caller, and the workers that the caller has hired.

Jobs that together want more threads than there are cores get them in proportion. Each caller
reviews its portion now and then. If that has changed, it pauses the job and hires anew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import lowest_bit, maximum, minimum, select
from faltung.jit.pointers import Pointer
from faltung.jit.system_calls import locked, now, sleep, wake, yield_core
from faltung.runtime.records import WORD_BITS, CoresField, JobField, SeatField, WorkerField

REVIEW_NANOSECONDS = 500_000
_SPIN_NANOSECONDS = 500_000  # bridges the Python between two layers
_SPINS_BEFORE_YIELD = 2000
_WOKEN_BY_EACH = 16  # about as many as it can signal before the first of them runs
_AT_WORK = 1  # in a seat, in place of the job's address


@contextmanager
def demanding(builder: Builder, job: Pointer, threads: int) -> Iterator[None]:
    cores = builder.pointer(job[JobField.CORES])
    job[JobField.WANTED] = wanted = minimum(threads, _limit(builder, cores))
    (cores + CoresField.DEMAND).atomic_add(wanted)
    yield
    (cores + CoresField.DEMAND).atomic_add(-wanted)


def portion(builder: Builder, job: Pointer) -> int:
    """The threads that it may have now. A job on its own gets all that it wants."""
    cores, wanted = builder.pointer(job[JobField.CORES]), job[JobField.WANTED]
    count = maximum(minimum(cores[CoresField.COUNT], _limit(builder, cores)), wanted)
    return maximum(wanted * count // maximum((cores + CoresField.DEMAND).atomic_load(), count), 1)


def is_paused(builder: Builder, worker: Pointer) -> int:
    """The calling thread keeps the time."""
    job = builder.pointer(worker[WorkerField.JOB])
    first = worker[WorkerField.THREAD] == 0
    with builder.when(first), builder.when(now(builder) > job[JobField.NEXT_REVIEW]):
        _review(builder, job)
    return (job + JobField.PAUSED).atomic_load()


@contextmanager
def hired(builder: Builder, job: Pointer, threads: int) -> Iterator[None]:
    """Idle workers help within the block. At its end, only those that came are waited for."""
    cores, count = builder.pointer(job[JobField.CORES]), builder.variable(1)
    with builder.loop() as leave_if:
        leave_if(count.value == threads)
        idle = _first_idle(builder, cores)
        leave_if(idle < 0)
        with builder.when((cores + CoresField.HIRED).atomic_set_bit(idle)):
            job[JobField.CREW + count.value] = idle
            count.value += 1
    job[JobField.THREADS] = count.value
    # The last come first, so that a worker who sees its invitation can wake those below it.
    for later in builder.range(count.value, start=1):
        seat = _seat(cores, job[JobField.CREW + count.value - later])
        seat[SeatField.THREAD] = count.value - later
        (seat + SeatField.JOB).atomic_store(job.address)
    _wake_others(builder, job, 0)
    yield
    for thread in builder.range(count.value, start=1):
        number = job[JobField.CREW + thread]
        invitation = _seat(cores, number) + SeatField.JOB
        invitation.atomic_replace(job.address, 0)
        for leave_if in waiting(builder):
            leave_if(invitation.atomic_load() == 0)
        (cores + CoresField.HIRED).atomic_clear_bit(number)


def invitations(builder: Builder, cores: Pointer) -> Iterator[tuple[Pointer, int]]:
    """The life of one of our own workers: each job that it joins, and its number there."""
    number = (cores + CoresField.STARTED).atomic_add(1) - 1
    seat = _seat(cores, number)
    invitation = seat + SeatField.JOB
    with builder.loop():
        _idle(builder, cores, number)
        job = invitation.atomic_load()
        with builder.when(job != 0), builder.when(invitation.atomic_replace(job, _AT_WORK)):
            _wake_others(builder, builder.pointer(job), seat[SeatField.THREAD])
            yield builder.pointer(job), seat[SeatField.THREAD]
            invitation.atomic_store(0)


def waiting(
    builder: Builder, is_crowded: Callable[[], object] = lambda: True
) -> Iterator[Callable[[object], None]]:
    """A spinning loop that comes to yield its core, which the awaited thread may be sharing."""
    spins = builder.variable(0)
    with builder.loop() as leave_if:
        yield leave_if
        builder.relax()
        spins.value += 1
        with builder.when(spins.value > _SPINS_BEFORE_YIELD), builder.when(is_crowded()):
            yield_core(builder)


@routine
def _review(builder: Builder, job: Pointer) -> None:
    time, allowed, threads = now(builder), portion(builder, job), job[JobField.THREADS]
    job[JobField.NEXT_REVIEW] = time + REVIEW_NANOSECONDS
    is_anyone_idle = _first_idle(builder, builder.pointer(job[JobField.CORES])) >= 0
    can_grow = (allowed > threads) & (is_anyone_idle | (job[JobField.THREAD_NUMBER] != 0))
    with builder.when((time > job[JobField.DEADLINE]) | (allowed < threads) | can_grow):
        (job + JobField.PAUSED).atomic_store(1)


def _idle(builder: Builder, cores: Pointer, number: int) -> None:
    """Until it is invited, or has slept and been woken: more jobs are likely to follow then."""
    seat, bedtime = _seat(cores, number), now(builder) + _SPIN_NANOSECONDS
    invitation, asleep = seat + SeatField.JOB, seat + SeatField.ASLEEP

    def is_crowded() -> object:
        demand = (cores + CoresField.DEMAND).atomic_load()
        return maximum(demand, number + 2) > cores[CoresField.COUNT]

    for leave_if in waiting(builder, is_crowded):
        leave_if(invitation.atomic_load() != 0)
        with builder.when(tired := now(builder) > bedtime), locked(builder, seat + SeatField.MUTEX):
            asleep.atomic_store(1)
            with builder.when(invitation.atomic_load() == 0):
                sleep(builder, seat + SeatField.CONDITION, seat + SeatField.MUTEX)
            asleep.atomic_store(0)
        leave_if(tired)


def _wake_others(builder: Builder, job: Pointer, thread: int) -> None:
    """A crew wakes as a tree, since each signal is a call of the system."""
    cores, first = builder.pointer(job[JobField.CORES]), 1 + thread * _WOKEN_BY_EACH
    for other in builder.range(minimum(first + _WOKEN_BY_EACH, job[JobField.THREADS]), start=first):
        seat = _seat(cores, job[JobField.CREW + other])
        is_asleep = (seat + SeatField.ASLEEP).atomic_load() != 0
        with builder.when(is_asleep), locked(builder, seat + SeatField.MUTEX):
            wake(builder, seat + SeatField.CONDITION)


def _first_idle(builder: Builder, cores: Pointer) -> int:
    """Or -1. So a lone caller always gets the same workers, and they the same shares."""
    word, idle = builder.variable(0), builder.variable(0)
    with builder.loop() as leave_if:  # the last bit of all belongs to no worker
        idle.value = -1 - (cores + (CoresField.HIRED + word.value)).atomic_load()
        leave_if(idle.value != 0)
        word.value += 1
    number = word.value * WORD_BITS + lowest_bit(idle.value)
    return select(number < (cores + CoresField.WORKERS).atomic_load(), number, -1)


def _limit(builder: Builder, cores: Pointer) -> int:
    return builder.pointer(cores[CoresField.LIMIT]).atomic_load()


def _seat(cores: Pointer, number: int) -> Pointer:
    return cores + (CoresField.SEATS + number * SeatField.END)
