"""Why a problem gets its plan: for each part, the choice, its rivals, and who refused."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from faltung.api.call import planner_for
from faltung.api.dispatch import call_of
from faltung.api.plan import Plan, checked_problem
from faltung.problem.nest import Nest
from faltung.problem.options import current_options
from faltung.problem.problem import Problem

if TYPE_CHECKING:
    from faltung.planner.executable import Choice
    from faltung.planner.offers import Offers


@dataclass(frozen=True)
class Candidate:
    algorithm: str
    configuration: str
    math: str
    description: str
    threads: int
    workspace_bytes: int
    estimated_cycles: float
    steps: tuple[str, ...]


@dataclass(frozen=True)
class Part:
    title: str
    chosen: Candidate
    others: tuple[Candidate, ...]
    refusals: dict[str, str]


@dataclass(frozen=True)
class Explanation:
    plan: Plan
    parts: tuple[Part, ...]


def explain(problem: Problem) -> Explanation:
    options = current_options()
    planner = planner_for(checked_problem(problem), options)
    executable = planner.choose()
    parts = tuple(map(_part, planner.parts, executable.choices))
    return Explanation(Plan(call_of(problem, options, executable)), parts)


def _part(offers: Offers, chosen: Choice) -> Part:
    others = (c for c in offers.ranked if c.schedule.identity != chosen.schedule.identity)
    return Part(
        _title(offers.nest), _candidate(chosen), tuple(map(_candidate, others)), offers.refusals()
    )


def _title(nest: Nest) -> str:
    rank = next((4 - i for i in (1, 2) if nest.pixels[i] > 1 or nest.kernel[i] > 1), 1)
    pixels, taps = ("x".join(map(str, shape[-rank:])) for shape in (nest.pixels, nest.kernel))
    if nest.kind == "fill":
        return "outputs that no tap reaches"
    groups = f"{nest.groups} groups of " if nest.groups > 1 else ""
    return f"{groups}{nest.inputs} to {nest.outputs} channels, {taps} taps, {pixels} pixels"


def _candidate(choice: Choice) -> Candidate:
    steps = (
        f"{step.kernel.__name__.strip('_').removesuffix('_kernel')}: {step.tasks} tasks"
        for step in choice.stage(0).steps
        if hasattr(step, "kernel")  # a call of the vendor's library has none
    )
    return Candidate(
        choice.algorithm,
        choice.configuration,
        choice.schedule.math,
        choice.schedule.description,
        choice.threads,
        choice.workspace_bytes,
        choice.cycles,
        tuple(steps),
    )
