"""Making the call that serves a problem, on whichever device it is."""

from __future__ import annotations

from typing import TYPE_CHECKING

from faltung.api.call import Call, planner_for
from faltung.api.log import is_verbose, log_plan
from faltung.problem.options import Options
from faltung.problem.problem import Problem
from faltung.system.fork import no_fork

if TYPE_CHECKING:
    from faltung.planner.executable import Executable


def choose_call(problem: Problem, options: Options, assumption: str | None = None) -> Call:
    executable = planner_for(problem, options).choose()
    if is_verbose():
        log_plan(problem, executable.description, executable.origin)
    return call_of(problem, options, executable, assumption)


def call_of(
    problem: Problem, options: Options, executable: Executable, assumption: str | None = None
) -> Call:
    if problem.device == "cpu":
        return Call(problem, options, executable, assumption)
    with no_fork:  # a child would wait for ever on the half-done import
        from faltung.api.gpu_call import GpuCall

    return GpuCall(problem, options, executable, assumption)
