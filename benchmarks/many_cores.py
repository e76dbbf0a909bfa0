"""Predict the scaling on cores that this machine lacks, by replaying a program's measured tasks.

Each plan is made for so many threads. Its tasks are timed on one core, and then handed to simulated
cores as the runner would hand them out. Python's time between programs counts as serial. Every core
is taken to be as fast as this one is alone: shared bandwidth and lower clocks are not simulated.
"""

import argparse
import ctypes
import heapq
from collections import deque
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from operator import index
from time import perf_counter, thread_time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import faltung
from faltung.bench.measure import case_for
from faltung.bench.models import load_model, names_model
from faltung.bench.selection import select
from faltung.cli.console import milliseconds, new_table, show
from faltung.runtime.program import Program
from faltung.runtime.records import (
    LINE_WORDS,
    STACK_SCRATCH,
    TASK_LIMIT,
    JobField,
    StepField,
    WorkerField,
)
from faltung.system.cores import usable_cores
from faltung.system.executable import c_function
from faltung.system.memory import AlignedBuffer

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)


class Delays(NamedTuple):
    """In seconds."""

    barrier: float  # after each step on several threads
    steal: float
    launch: float  # of each program on several threads


def shares_of(tasks, threads):
    return [range(*ends) for ends in pairwise(tasks * n // threads for n in range(threads + 1))]


def simulate(alone, together, delays):
    """A step's seconds, from those of each task in a call of its own and of each whole share.

    A task is cheaper after its neighbour, with which it shares transformed inputs or weights.
    """
    shares, following = shares_of(len(alone), len(together)), list(alone)
    for share, seconds in zip(shares, together, strict=True):
        if rest := sum(alone[task] for task in share[1:]):
            discount = max(seconds - alone[share[0]], 0) / rest
            following[share.start : share.stop] = [alone[task] * discount for task in share]
    left, threads = [deque(share) for share in shares], len(shares)
    idle = [(0.0, thread, None) for thread in range(threads)]
    for _ in alone:
        time, thread, latest = heapq.heappop(idle)
        if left[thread]:
            task = left[thread].popleft()
        else:
            task, time = next(filter(None, left[thread:] + left)).pop(), time + delays.steal
        time += (following if latest in (task - 1, task + 1) else alone)[task]
        heapq.heappush(idle, (time, thread, task))
    return max(idle)[0] + delays.barrier * (threads > 1)


class Stopwatch:
    """It runs programs in the runner's place, on this thread, and times ranges of their tasks."""

    def __init__(self):
        self._run, self._cut = Program.run, None
        self._job = np.zeros(JobField.SHARES + LINE_WORDS, np.int64)
        self._job[JobField.THREADS], self._job[JobField.NEXT_REVIEW] = 1, 1 << 62
        self._step, self._worker = (np.zeros(len(k), np.int64) for k in (StepField, WorkerField))
        self._step[StepField.FIRST_TASK] = self._step[StepField.THREADS] = 1
        self._worker[WorkerField.JOB] = self._job.ctypes.data
        self._worker[WorkerField.STEP] = self._step.ctypes.data
        self._worker[WorkerField.NEIGHBOURS] = self._job[JobField.NEIGHBOURS :].ctypes.data
        self._worker[WorkerField.OWNED] = 1
        self._stack, nothing = AlignedBuffer(STACK_SCRATCH), KERNEL(c_function("labs"))
        self._overhead = np.median([self._time(nothing, b"", range(0)) for _ in range(1000)])

    def installed(self):
        """Graphs and layers must be compiled within the block."""
        return patch.multiple(
            Program,
            run=lambda program, table: self._replay(program, table),
            without_steps=lambda program: program,
        )

    def record(self, call, cut):
        """The seconds of each step's `cut(tasks, threads)`, the launches, and the other seconds."""
        self._cut, self._steps, self._launches, self._inside = cut, [], 0, 0.0
        try:
            seconds = elapsed(call, thread_time)
        finally:
            self._cut = None
        return self._steps, self._launches, seconds - self._inside

    def _replay(self, program, table):
        if not self._cut:
            return self._run(program, table)
        began, addresses = thread_time(), np.frombuffer(table, np.int64)
        for step in program._steps:
            scratch = addresses[0] + step.scratch_start
            self._worker[WorkerField.SCRATCH] = (
                scratch if step.scratch_bytes else self._stack.address
            )
            self._worker[WorkerField.OPERANDS] = addresses[step.operands :].ctypes.data
            self._step[StepField.END_TASK] = 1 + step.tasks
            time = partial(self._time, KERNEL(index(step.kernel)), step.arguments)
            ranges = self._cut(step.tasks, step.threads)
            self._steps.append([max(time(tasks) - self._overhead, 0) for tasks in ranges])
        self._launches += any(step.threads > 1 for step in program._steps)
        self._inside += thread_time() - began
        return None

    def _time(self, kernel, arguments, tasks):
        self._job[JobField.SHARES] = (1 + tasks.stop) * TASK_LIMIT + 1 + tasks.start
        self._worker[WorkerField.PASSED], worker = 0, self._worker.ctypes.data
        began = thread_time()
        kernel(arguments, worker)
        return thread_time() - began


def elapsed(call, clock):
    began = clock()
    call()
    return clock() - began


class Prediction(NamedTuple):
    """In seconds. `work` is that of all tasks, and `measured` is NaN without the cores."""

    one_thread: float
    work: float
    simulated: float
    measured: float


def predict(stopwatch, on_one, on_many, threads, delays, rounds):
    """A prediction for the call, and each of its steps' tasks, threads, work and seconds."""
    ones, manys, alone, together = [], [], [], []
    for _ in range(rounds):  # in turns, since a core's speed drifts
        ones.append(elapsed(on_one, thread_time))
        together.append(stopwatch.record(on_many, shares_of))
        alone.append(stopwatch.record(on_many, lambda tasks, _: shares_of(tasks, tasks)))
        if threads <= usable_cores():
            on_many()
            manys.append(elapsed(on_many, perf_counter))

    def medians(records):
        return [np.median(step, 0) for step in zip(*(r[0] for r in records), strict=True)]

    steps = [
        (len(tasks), len(shares), sum(shares), simulate(tasks, shares, delays))
        for tasks, shares in zip(medians(alone), medians(together), strict=True)
    ]
    serial = together[0][1] * delays.launch + min(other for _, _, other in together)
    work, simulated = (sum(step[column] for step in steps) for column in (2, 3))
    return Prediction(np.median(ones), work, simulated + serial, np.median(manys or np.nan)), steps


def calls_of(arguments):
    """Each one's name, its count, and a function that prepares it under the options in force."""

    def model():
        loaded = load_model(arguments.source, arguments.batch)
        return partial(loaded.session.run, None, loaded.feeds)

    if names_model(arguments.source):
        yield "model", 1, model
        return
    choices = None, arguments.direction, arguments.batch, None, None, False, None
    for layer in select(arguments.source, *choices).layers:
        prepare = partial(layer_call, case_for(layer.problem))
        yield f"{layer.name} {layer.direction}", layer.count, prepare


def layer_call(case):
    return case.call(faltung.plan(case.problem))


def prepared(prepare, threads, deterministic):
    with faltung.options(threads=threads, deterministic=deterministic):
        call = prepare()
        call(), call()  # the second is on the final code
    return call


def parse(words):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="+", help="an ONNX model or layers, as for `faltung bench`")
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 16])
    parser.add_argument("--batch", type=int)
    parser.add_argument("--direction", nargs="+", help="of layers: all is a training step's")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worst", type=int, default=0, help="list the steps that idle most")
    for name, microseconds in zip(Delays._fields, (2.0, 0.3, 10.0), strict=True):
        parser.add_argument(f"--{name}", type=float, default=microseconds, help="microseconds")
    return parser.parse_args(words)


def main(words=None, timing=nullcontext):
    arguments, stopwatch = parse(words), Stopwatch()
    delays = Delays(*(getattr(arguments, name) * 1e-6 for name in Delays._fields))
    totals, losses = dict.fromkeys(arguments.threads, np.zeros(len(Prediction._fields))), []
    with stopwatch.installed():
        for name, count, prepare in calls_of(arguments):
            on_one = prepared(prepare, 1, arguments.deterministic)
            for threads in arguments.threads:
                on_many = prepared(prepare, threads, arguments.deterministic)
                with timing():
                    whole, steps = predict(
                        stopwatch, on_one, on_many, threads, delays, arguments.rounds
                    )
                totals[threads] = totals[threads] + count * np.array(whole)
                for number, (tasks, used, work, seconds) in enumerate(steps):
                    cells = threads, f"{name}, step {number}", tasks, used, milliseconds(work)
                    losses.append((count * (seconds - work / threads), *map(str, cells)))
    print(", ".join(f"{name} {seconds * 1e6:g} us" for name, seconds in delays._asdict().items()))
    show(summary({threads: Prediction(*total) for threads, total in totals.items()}))
    if arguments.worst:
        table = new_table(">cores", "step", ">tasks", ">threads", ">work ms", ">lost ms")
        for lost, *cells in sorted(losses, reverse=True)[: arguments.worst]:
            table.add_row(*cells, milliseconds(lost))
        show(table)


def summary(predictions):
    headings = ">cores", ">one thread\nms", ">all tasks\nms", ">simulated\nms"
    table = new_table(*headings, ">simulated\nefficiency", ">measured\nms", ">error")
    for threads, (one_thread, work, simulated, measured) in predictions.items():
        times = map(milliseconds, (one_thread, work, simulated))
        real = (
            ()
            if np.isnan(measured)
            else (milliseconds(measured), f"{simulated / measured - 1:+.1%}")
        )
        table.add_row(str(threads), *times, f"{one_thread / threads / simulated:.0%}", *real)
    return table


if __name__ == "__main__":
    main()
