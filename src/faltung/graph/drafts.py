"""Answering a network's first call from drafts of its kernels, which take LLVM far less time."""

from __future__ import annotations

from collections.abc import Sequence

from faltung.graph.launches import Launch
from faltung.graph.network import Network
from faltung.jit.native import Batch
from faltung.jit.steps import at_once
from faltung.jit.target import host_target
from faltung.problem.options import Options
from faltung.runtime.program import Program
from faltung.system.environment import parse_flag, read_variable

_FEWEST_LAYERS = 10  # a smaller network has too few kernels to gain
_MOST_THREADS = 4  # more of them emit final code as fast as Python generates it
_SECONDS_LOST_PER_CYCLE = 2 / 3e9  # a draft runs about three times as long


def may_draft(network: Network, options: Options) -> bool:
    """Not under `deterministic`: which of two NaNs a sum keeps depends on the registers."""
    is_worth_it = len(network.weights) >= _FEWEST_LAYERS and options.threads <= _MOST_THREADS
    is_allowed = not options.deterministic and read_variable("FALTUNG_DRAFTS", parse_flag, True)
    is_tested = host_target().x86
    return is_worth_it and is_allowed and is_tested


def drafts_pay(batch: Batch, launches: Sequence[Launch], options: Options) -> bool:
    plans = filter(None, (link.executable for each in launches for link in each.links or [each]))
    cycles = sum(choice.cycles for plan in plans for choice in plan.choices)
    return batch.drafts and cycles * _SECONDS_LOST_PER_CYCLE < batch.seconds_left / options.threads


class Drafted:
    """A program whose final code is begun only once a call has had its answer."""

    def __init__(self, program: Program, batch: Batch) -> None:
        self._program, self._batch, self._has_answered = program, batch, False

    def run(self, table: bytes) -> None:
        if self._has_answered:
            self._batch.finish()
            self._program.run(table)
            return
        self._has_answered = True
        try:
            at_once(self._program).run(table)
        finally:
            self._batch.finish_in_background()
