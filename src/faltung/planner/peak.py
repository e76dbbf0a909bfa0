"""The machine's peak rates of float32 arithmetic and of copying, measured."""

from __future__ import annotations

import time

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.runner import Worker
from faltung.jit.steps import Stage, Step, compile_program
from faltung.jit.target import host_target
from faltung.runtime.program import Program
from faltung.system.memory import AlignedBuffer

_FLOAT = np.dtype(np.float32)
_CHAINS, _ROUNDS, _TASKS_A_THREAD, _TRIALS = 12, 20_000, 100, 20
_RUN, _PASSES = 1 << 13, 8  # a task copies so many floats, and a trial passes over all so often


def measure_peak_flops(threads: int) -> float:
    """The best of several runs of nothing but independent multiply-adds."""
    target, tasks = host_target(), threads * _TASKS_A_THREAD
    program = compile_program([Stage([Step(_multiply_add, (_ROUNDS,), tasks)], threads)], target)
    start = AlignedBuffer(_CHAINS * target.vector_bytes)
    start.array.view(_FLOAT)[:] = 0.25
    return 2 * tasks * _ROUNDS * _CHAINS * target.lanes(_FLOAT) / _fastest(program, start)


def measure_bandwidth(threads: int) -> float:
    """The bytes read and written in a second, by a copy that outgrows the cores' own caches."""
    target = host_target()
    tasks = 2 * threads * target.l2_bytes // (_RUN * _FLOAT.itemsize) + 1
    program = compile_program([Stage([Step(_copy, (), tasks)] * _PASSES, threads)], target)
    source, copy = (AlignedBuffer(tasks * _RUN * _FLOAT.itemsize) for _ in range(2))
    source.array[:] = 1
    return 2 * _PASSES * tasks * _RUN * _FLOAT.itemsize / _fastest(program, source, copy)


def _fastest(program: Program, *operands: AlignedBuffer) -> float:
    addresses, fastest = [each.address for each in operands], float("inf")
    for _ in range(_TRIALS):
        began = time.perf_counter()
        program(0, *addresses)
        fastest = min(fastest, time.perf_counter() - began)
    return fastest


def _copy(builder: Builder, worker: Worker) -> None:
    source, copy = (worker.operand(builder, slot, _FLOAT) for slot in (1, 2))
    for task in worker.tasks(builder):
        for start in builder.range((task + 1) * _RUN, task * _RUN, 4 * source.lanes):
            (copy + start).store_all([(source + (start + i * copy.lanes)).load() for i in range(4)])


def _multiply_add(builder: Builder, worker: Worker, rounds: int) -> None:
    start, results = worker.operand(builder, 1, _FLOAT), worker.scratch(builder).cast(_FLOAT)
    for _ in worker.tasks(builder):
        chains = [builder.variable((start + i * start.lanes).load()) for i in range(_CHAINS)]
        factor = start.broadcast()
        for _ in builder.range(rounds):
            for chain in chains:
                chain.value = chain.value.fma(factor, factor)
        for i, chain in enumerate(chains):
            (results + i * start.lanes).store(chain.value)
