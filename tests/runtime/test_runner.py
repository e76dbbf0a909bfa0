"""The native runner on many threads, with kernels that only record what happens to them."""

import ctypes
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from faltung.jit import shares
from faltung.jit.compiler import compile_function
from faltung.jit.integers import select
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.steps import Stage, Step, compile_program
from faltung.jit.target import detected_target
from faltung.runtime import program, team
from faltung.runtime.records import LINE_WORDS, CoresField, JobField, StepField, WorkerField

INSIDE, STOP = 0, 1
LINUX = sys.platform == "linux"  # where groups are read


def counting_kernel(builder, worker, before, spins):
    runs, finished, too_early = (worker.operand(builder, n, WORDS) for n in (1, 2, 3))
    for task in worker.tasks(builder):
        too_early.atomic_add(select(finished.atomic_load() < before, 1, 0))
        for _ in builder.range(spins):
            builder.relax()
        (runs + (before + task)).atomic_add(1)
        finished.atomic_add(1)


def lingering_kernel(builder, worker):
    words = worker.operand(builder, 1, WORDS)
    (words + INSIDE).atomic_add(1)
    for _ in worker.turns(builder, lambda: (words + STOP).atomic_load() != 0):
        builder.relax()
    (words + INSIDE).atomic_add(-1)


@pytest.fixture
def eight_cores(monkeypatch):
    """A team of its own, which takes each real CPU for a group."""
    groups = [{cpu} for cpu in range(2 if LINUX else 1)]
    monkeypatch.setattr(team, "process_threads", lambda: 8)
    monkeypatch.setattr(team, "topology", lambda: SimpleNamespace(groups=groups))
    monkeypatch.setattr(program, "team", team.Team())
    yield program.team
    hired = program.team._cores[CoresField.HIRED : CoresField.SEATS]
    assert program.team._cores[CoresField.DEMAND] == 0
    assert not any(hired)


def check_a_random_program(seed, most_threads, calls):
    draw, stages, total = random.Random(seed), [], 0
    for _ in range(draw.randint(1, 12)):
        tasks, threads = draw.choice([1, 2, 7, 64, 65, 300]), draw.randint(1, most_threads)
        spins = draw.choice([0, 0, 30, 300])
        stages.append(Stage([Step(counting_kernel, (total, spins), tasks)], threads))
        total += tasks
    run = compile_program(stages, detected_target())
    for _ in range(calls):
        runs, finished, too_early = (np.zeros(n, np.int64) for n in (total, 1, 1))
        run(0, runs.ctypes.data, finished.ctypes.data, too_early.ctypes.data)
        assert (runs == 1).all()
        assert not too_early.any()


@pytest.mark.parametrize("most_threads", [2, 8, 150])
@pytest.mark.parametrize("callers", [1, 4])
def test_each_task_runs_once_and_after_the_step_before(eight_cores, most_threads, callers):
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(lambda seed: check_a_random_program(seed, most_threads, 4), range(12)))


@contextmanager
def lingering(threads):
    """A call on another thread. Gives a function that counts the threads in it."""
    run = compile_program(
        [Stage([Step(lingering_kernel, (), threads)], threads)], detected_target()
    )
    words = np.zeros(2, np.int64)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(run, 0, words.ctypes.data)
        try:
            yield lambda: words[INSIDE]
        finally:
            words[STOP] = 1
        call.result()


def comes_to(calls, expected):
    for _ in range(20_000):
        if [inside() for inside in calls] == expected:
            return True
        time.sleep(0.001)
    return False


def test_callers_share_the_cores_and_take_them_back(eight_cores):
    with lingering(8) as first:
        assert comes_to([first], [8])
        with lingering(8) as second:
            assert comes_to([first, second], [4, 4])
            with lingering(4) as third:
                assert comes_to([first, second, third], [3, 3, 1])
        assert comes_to([first], [8])
    assert eight_cores._size == 8


def test_small_callers_each_get_their_threads(eight_cores):
    with lingering(3) as first, lingering(3) as second, lingering(2) as third:
        assert comes_to([first, second, third], [3, 3, 2])


def _arrive(builder, worker, job, step):
    shares.join_neighbours(builder, worker)
    shares.begin_step(worker, job, step)


def _leave(builder, worker, job, step):
    return select(shares.end_step(builder, worker, job, step), 1, 0)


def _claim(builder, worker, job, step):
    return shares.claim(builder, worker)


class Puppets:
    """The threads of a job, which the test moves one at a time. Thread n is on CPU n."""

    def __init__(self, threads, groups=()):
        self.job = np.zeros(JobField.SHARES + 256 * LINE_WORDS, np.int64)
        self._cores = team._cores_record(threads, groups)
        self._current_cpu = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: self._moving)
        self._cores[CoresField.CURRENT_CPU] = ctypes.cast(self._current_cpu, ctypes.c_void_p).value
        self.job[JobField.CORES] = ctypes.addressof(self._cores)
        self.job[JobField.THREADS], self.job[JobField.NEXT_REVIEW] = threads, 1 << 62
        self._workers = np.zeros((threads, len(WorkerField)), np.int64)
        self._workers[:, WorkerField.JOB] = self.job.ctypes.data
        self._workers[:, WorkerField.THREAD] = range(threads)
        self._steps, self._first = [], 1
        examples, kind = [Pointer(None, None, WORDS)] * 3, ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
        self.arrive, self.claim, self.leave = (
            self._mover(kind(compile_function(each, detected_target(), *examples)))
            for each in (_arrive, _claim, _leave)
        )

    def next_step(self, tasks, shares):
        step = np.zeros(len(StepField), np.int64)
        step[StepField.FIRST_TASK], step[StepField.END_TASK] = self._first, self._first + tasks
        step[StepField.THREADS] = shares
        self._steps.append(step)
        self._first += tasks + 1

    def all_claims(self, thread):
        return list(iter(lambda: self.claim(thread), -1))

    def _mover(self, function):
        def move(thread, step=-1):
            self._moving = thread
            records = self._workers[thread], self.job, self._steps[step]
            return function(*(record.ctypes.data for record in records))

        return move


@pytest.mark.skipif(not LINUX, reason="groups are read on Linux only")
def test_a_thread_steals_from_its_neighbours_first():
    threads = Puppets(6, groups=[{0, 2, 5}, {1, 3, 4}])
    threads.next_step(12, 6)
    for thread in range(6):
        threads.arrive(thread)
    assert threads.claim(0) == 0
    assert threads.all_claims(2) == [4, 5, 11, 10, 1, 7, 6, 9, 8, 3, 2]


def test_fewer_threads_than_shares_take_runs_of_them_in_order():
    threads = Puppets(2)
    threads.next_step(12, 6)
    threads.arrive(1)
    assert threads.all_claims(1) == [6, 7, 8, 9, 10, 11, 1, 0, 3, 2, 5, 4]


def test_a_thief_does_not_read_shares_that_have_been_emptied():
    threads = Puppets(200)
    threads.next_step(200, 200)
    for thread in (*range(130), *range(131, 200)):
        threads.arrive(thread)
        assert threads.claim(thread) == thread
    others = threads.job[JobField.SHARES :: LINE_WORDS]
    others[:7], others[8:] = 0, 0  # whoever read one now would take it for whole
    assert threads.all_claims(7) == [130]


@pytest.mark.parametrize("count", [2, 5, 64, 65, 130])
def test_threads_that_move_in_any_order_and_fall_behind(count):
    draw, threads, places = random.Random(count), Puppets(count), {}
    for step in range(8):
        tasks = draw.choice([1, count, count + 1, 3 * count])
        planned = min(tasks, draw.choice([count, draw.randint(1, count)]))
        threads.next_step(tasks, planned)
        taken, left, has_ended = [], set(), False
        while not has_ended:
            thread = draw.randrange(count)
            if thread not in places:
                if thread < planned and thread not in left:
                    threads.arrive(thread)
                    places[thread] = step
            elif (task := threads.claim(thread, places[thread])) >= 0:
                assert places[thread] == step
                taken.append(task)
            else:
                left |= {thread} if places[thread] == step else set()
                has_ended = threads.leave(thread, places.pop(thread))
        assert sorted(taken) == list(range(tasks))
