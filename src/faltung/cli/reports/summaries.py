"""Layers, plans and options, as the reports of all subcommands spell them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

from faltung import Plan
from faltung.bench.layers import Layer, image_shape, memory_format_of
from faltung.bench.precision import dtype_name
from faltung.bench.workloads import Workload
from faltung.cli.console import byte_size, counted
from faltung.cli.progress import Skipped
from faltung.planner.backends import target_of
from faltung.planner.machine import machine_name
from faltung.problem.options import Options

Json = dict[str, Any]


class Result(Protocol):
    @property
    def layer(self) -> Layer: ...


R = TypeVar("R", bound=Result)


def by_direction(results: Iterable[R]) -> dict[str, list[R]]:
    groups: dict[str, list[R]] = {}
    for result in results:
        groups.setdefault(result.layer.direction, []).append(result)
    return groups


def heading(name: str, results: Sequence[Result], options: Options, threads: str = "") -> str:
    """What the layers of one direction have in common, and the options that they ran under."""
    problems = [result.layer.problem for result in results]
    direction, device = results[0].layer.direction, problems[0].device

    def either(values: Iterable[object]) -> str:
        return " or ".join(map(str, dict.fromkeys(values)))

    batches = sorted({image_shape(problem, "x")[0] for problem in problems})
    packing = either("packed" if problem.packed else "unpacked" for problem in problems)
    limit = options.workspace_limit
    words = [
        direction,
        either(map(dtype_name, problems)),
        f"batch {batches[0]}" + f" to {batches[-1]}" * (len(batches) > 1),
        either(memory_format_of(problem).replace("_", "-") for problem in problems),
        f"{packing} weights" * (direction != "wgrad"),
        threads or counted(options.threads, "thread") if device == "cpu" else f"on {device}",
        "TF32 allowed" * (options.allow_tf32 and device != "cpu"),
        "bfloat16 allowed" * (options.allows_bfloat16 and device == "cpu"),
        "strict" * (options.numerics == "strict"),
        "deterministic" * options.deterministic,
        "" if limit is None else f"workspace up to {byte_size(limit)}",
    ]
    return f"{name}: {', '.join(filter(None, words))}"


def headline(plan: Plan) -> str:
    """Algorithm and tile: a plan's description up to its first comma outside parentheses."""
    return re.split(r",(?![^(]*\))", plan.description)[0]


def full_name(plan: Plan) -> str:
    """Enough to tell the plans of one search apart."""
    return f"{plan.algorithm} {plan.configuration} threads={_threads(plan)}"


def run_json(workload: Workload, options: Options, results: Sequence[object]) -> Json:
    """The members that the JSON of bench, explain and tune starts with."""
    skipped = [result for result in results if isinstance(result, Skipped)]
    return {
        "workload": workload.name,
        "machine": machine_name(target_of(workload.device)),
        "options": options._asdict(),
        "notes": workload.notes,
        "skipped": [layer_json(result.layer) | {"reason": result.reason} for result in skipped],
    }


def layer_json(layer: Layer) -> Json:
    return {
        "name": layer.name,
        "count": layer.count,
        "direction": layer.direction,
        "flop": layer.flop,
        "problem": asdict(layer.problem),
    }


def plan_json(plan: Plan) -> Json:
    names = "algorithm configuration math description origin workspace_bytes deterministic notes"
    timed = {} if plan.seconds is None else {"seconds": plan.seconds}
    return (
        {name: getattr(plan, name) for name in names.split()} | {"threads": _threads(plan)} | timed
    )


def _threads(plan: Plan) -> int:
    return max((choice.threads for choice in plan._call.executable.choices), default=1)
