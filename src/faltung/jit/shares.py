"""How the threads of a job divide a step's tasks among themselves.

The tasks are cut into one share for each thread that the step was planned for. A thread takes its
own from the front, which keeps neighbouring tasks and repeated calls on one core's cache. Then it
steals from the back of the others, first of those that run beside it on one L3 cache.

Nobody deals: a share whose word still describes an earlier step is whole. And nobody searches:
who takes the last task of a share marks it in a bitmap, which thieves read instead of the shares.
"""

from __future__ import annotations

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.crews import is_paused
from faltung.jit.integers import ceil_div, lowest_bit, minimum, select
from faltung.jit.pointers import Pointer
from faltung.runtime.records import (
    BITMAP_WORDS,
    LINE_WORDS,
    TASK_LIMIT,
    WORD_BITS,
    CoresField,
    JobField,
    StepField,
    WorkerField,
)


def open_job(builder: Builder, job: Pointer, threads: int) -> None:
    for share in builder.range(threads):
        _share(job, share)[0] = 0
    job[JobField.TASKS_DONE] = 0


def forget_hints(builder: Builder, job: Pointer, threads: int) -> None:
    """While no thread is in the job. Others may come next, and tickets may have been returned."""
    cores = builder.pointer(job[JobField.CORES])
    for word in builder.range(ceil_div(threads, WORD_BITS)):
        job[JobField.EMPTIED + word] = 0
        for group in builder.range(cores[CoresField.GROUPS]):
            job[JobField.NEIGHBOURS + group * BITMAP_WORDS + word] = 0


def join_neighbours(builder: Builder, worker: Pointer) -> None:
    """Threads are not pinned, so each looks where the system runs it now."""
    job, thread = builder.pointer(worker[WorkerField.JOB]), worker[WorkerField.THREAD]
    cores = builder.pointer(job[JobField.CORES])
    worker[WorkerField.NEIGHBOURS] = (job + JobField.NEIGHBOURS).address
    with builder.when(cores[CoresField.GROUPS] > 1):
        cpu = builder.call_address(cores[CoresField.CURRENT_CPU]) % TASK_LIMIT
        group = builder.pointer(cores[CoresField.GROUP_OF_CPU])[cpu % cores[CoresField.CPUS]]
        neighbours = job + (JobField.NEIGHBOURS + group * BITMAP_WORDS)
        neighbours.atomic_set_bit(thread)
        worker[WorkerField.NEIGHBOURS] = neighbours.address


def begin_step(worker: Pointer, job: Pointer, step: Pointer) -> None:
    """Where there are fewer threads than shares, each owns several in a row."""
    thread, shares = worker[WorkerField.THREAD], step[StepField.THREADS]
    threads = minimum(job[JobField.THREADS], shares)
    worker[WorkerField.STEP] = step.address
    worker[WorkerField.HOME] = home = thread * shares // threads
    worker[WorkerField.OWNED] = (thread + 1) * shares // threads - home
    worker[WorkerField.PASSED] = worker[WorkerField.CLAIMED] = 0


def end_step(builder: Builder, worker: Pointer, job: Pointer, step: Pointer) -> object:
    """Whether this thread has finished the step's last task.

    Only a thread that holds a task writes to the count or the bitmap, so none is left to do so.
    """
    claimed, done = worker[WorkerField.CLAIMED], job + JobField.TASKS_DONE
    total = builder.variable(0)
    with builder.when(claimed > 0):
        total.value = done.atomic_add(claimed)
    with builder.when(last := total.value == step[StepField.END_TASK] - step[StepField.FIRST_TASK]):
        done[0] = 0
        for word in builder.range(ceil_div(step[StepField.THREADS], WORD_BITS)):
            (job + (JobField.EMPTIED + word)).atomic_store(0)
    return last


@routine
def claim(builder: Builder, worker: Pointer) -> int:
    """The next task of this step, or -1.

    It goes round the shares twice: for its own and its neighbours', and then for all.
    """
    job, step = (builder.pointer(worker[field]) for field in (WorkerField.JOB, WorkerField.STEP))
    shares, task = step[StepField.THREADS], builder.variable(-1)
    with builder.when(is_paused(builder, worker) == 0), builder.loop() as leave_if:
        passed = worker[WorkerField.PASSED]
        leave_if((task.value >= 0) | (passed == 2 * shares))
        share, own = (
            (worker[WorkerField.HOME] + passed) % shares,
            passed < worker[WorkerField.OWNED],
        )
        skipped = builder.variable(0)
        with builder.when(passed >= worker[WorkerField.OWNED]):
            skipped.value = _not_worth_a_look(builder, worker, share, passed < shares)
        with builder.when(skipped.value == 0):
            skipped.value, task.value = _take(builder, job, step, share, own)
        round_end = select(passed < shares, shares, 2 * shares)
        worker[WorkerField.PASSED] = minimum(passed + skipped.value, round_end)
    worker[WorkerField.CLAIMED] += select(task.value >= 0, 1, 0)
    return task.value


def give_back(builder: Builder, worker: Pointer) -> None:
    """The task that this thread took first, in a job that has paused."""
    _share(builder.pointer(worker[WorkerField.JOB]), worker[WorkerField.HOME]).atomic_add(-1)
    worker[WorkerField.CLAIMED] -= 1


def _not_worth_a_look(builder: Builder, worker: Pointer, share: int, only_near: object) -> int:
    """How many shares from this one on. A late thread reads the next step's marks, to no harm."""
    job, step = (builder.pointer(worker[field]) for field in (WorkerField.JOB, WorkerField.STEP))
    shares, word, bit = step[StepField.THREADS], share // WORD_BITS, share % WORD_BITS
    neighbours = (builder.pointer(worker[WorkerField.NEIGHBOURS]) + word).atomic_load()
    near = select(job[JobField.THREADS] < shares, -1, neighbours)  # shares have other numbers then
    emptied = (job + (JobField.EMPTIED + word)).atomic_load()
    left = (-1 - emptied) & select(only_near, near, -1) & (-1 << bit)
    return minimum(select(left == 0, WORD_BITS, lowest_bit(left)) - bit, shares - share)


def _take(
    builder: Builder, job: Pointer, step: Pointer, share: int, own: object
) -> tuple[int, int]:
    """1 if the share is empty, and the task. With 0 and -1, another thread was first."""
    first, end, word = step[StepField.FIRST_TASK], step[StepField.END_TASK], _share(job, share)
    seen = word.atomic_load()
    front, back = builder.variable(seen % TASK_LIMIT), builder.variable(seen // TASK_LIMIT)
    with builder.when(back.value < first):
        front.value, back.value = (
            first + (end - first) * each // step[StepField.THREADS] for each in (share, share + 1)
        )
    left, task = minimum(back.value, end) - front.value, builder.variable(-1)
    rest = back.value * TASK_LIMIT + front.value + select(own, 1, -TASK_LIMIT)
    with builder.when(left > 0), builder.when(word.atomic_replace(seen, rest)):
        task.value = select(own, front.value, back.value - 1) - first
        with builder.when(left == 1):
            (job + JobField.EMPTIED).atomic_set_bit(share)
    return select(left > 0, 0, 1), task.value


def _share(job: Pointer, share: int) -> Pointer:
    return job + (JobField.SHARES + share * LINE_WORDS)
