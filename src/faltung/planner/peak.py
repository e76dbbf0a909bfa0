"""The machine's peak rate of float32 arithmetic, measured."""

from __future__ import annotations

import time

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.runner import Worker
from faltung.jit.steps import Stage, Step, compile_program
from faltung.jit.target import host_target
from faltung.system.memory import AlignedBuffer

_FLOAT = np.dtype(np.float32)
_CHAINS, _ROUNDS, _TASKS_A_THREAD, _TRIALS = 12, 20_000, 100, 20


def measure_peak_flops(threads: int) -> float:
    """The best of several runs of nothing but independent multiply-adds."""
    target, tasks = host_target(), threads * _TASKS_A_THREAD
    program = compile_program([Stage([Step(_multiply_add, (_ROUNDS,), tasks)], threads)], target)
    start = AlignedBuffer(_CHAINS * target.vector_bytes)
    start.array.view(_FLOAT)[:] = 0.25
    fastest = float("inf")
    for _ in range(_TRIALS):
        began = time.perf_counter()
        program(0, start.address)
        fastest = min(fastest, time.perf_counter() - began)
    return 2 * tasks * _ROUNDS * _CHAINS * target.lanes(_FLOAT) / fastest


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
