"""`faltung explain`: a problem's plan as a tree, its rivals, and the algorithms that refused."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Annotated

import typer
from rich.text import Text
from rich.tree import Tree
from typer import Option

import faltung
from faltung.api import explain as _explain
from faltung.api.explain import Candidate, Part
from faltung.api.log import spell
from faltung.bench.layers import Layer
from faltung.bench.models import load_model, names_model
from faltung.bench.selection import select
from faltung.cli import flags
from faltung.cli.console import USAGE_STATUS, byte_size, fail, milliseconds, print_json, show, warn
from faltung.cli.progress import report_skipped, run_each
from faltung.cli.reports.models import describe_model, describe_saved
from faltung.cli.reports.summaries import Json, full_name, heading, layer_json, plan_json, run_json
from faltung.saved.container import is_saved

_FEW = 3  # Candidates that are shown of each algorithm.
_ORIGINS = {
    "model": "chosen by the cost model",
    "measured": "chosen by measuring",
    "remembered": "remembered from the tuning database",
}


@dataclass(frozen=True)
class Explained:
    layer: Layer
    plan: faltung.Plan
    parts: tuple[Part, ...]
    timed: list[faltung.Plan]


def explain(
    source: flags.WorkloadWords,
    patterns: flags.Patterns = None,
    directions: flags.Directions = None,
    batch: flags.Batch = None,
    layout: flags.Layout = None,
    packed: flags.Packed = None,
    plain: flags.Plain = False,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    threads: flags.Threads = None,
    algorithm: flags.Algorithm = None,
    numerics: flags.Numerics = None,
    precision: flags.Precision = None,
    deterministic: flags.Deterministic = False,
    workspace_limit: flags.WorkspaceLimit = None,
    measure: Annotated[
        bool, Option("--measure", help="Time the promising plans first, and store the winner.")
    ] = False,
    everything: Annotated[
        bool, Option("--all", help=f"Every candidate, not the best {_FEW} of each algorithm.")
    ] = False,
    as_json: flags.Json = False,
) -> None:
    """Show the plan that a problem gets, the other candidates, and why algorithms refused."""
    engine = threads, algorithm, numerics, precision, deterministic, workspace_limit
    with flags.engine_options(*engine) as opts:
        if names_model(source):
            flags.reject_layer_flags(
                "explain", patterns, directions, layout, packed, plain, dtype, device
            )
            if is_saved(source[0]) and measure:
                fail("a saved model has its plans; use compile --search measure", USAGE_STATUS)
            if is_saved(source[0]) and not (source[1:] or batch or dtype):
                describe_saved(source[0], as_json)
                return
            with faltung.options(search="measure" if measure else opts.search):
                describe_model(load_model(source, batch, dtype), opts, as_json)
            return
        workload = select(
            source, patterns, directions, batch, layout, packed, plain, dtype, device, warn
        )
        results = run_each(workload.layers, partial(_explained, measure=measure))
        explained = [result for result in results if isinstance(result, Explained)]
        if as_json:
            rows = [_json(result, everything) for result in explained]
            print_json(run_json(workload, opts, results) | {"layers": rows})
        else:
            for index, result in enumerate(explained):
                typer.echo("\n" * bool(index) + heading(result.layer.name, [result], opts))
                typer.echo(f"{spell(result.layer.problem)}\n")
                show(_tree(result, everything))
    report_skipped(results)


def _explained(layer: Layer, measure: bool) -> Explained:
    timed = faltung.find(layer.problem) if measure else []
    explanation = _explain.explain(layer.problem)
    return Explained(layer, explanation.plan, explanation.parts, timed)


def _best_few(candidates: Sequence[Candidate], everything: bool) -> tuple[Candidate, ...]:
    places: Counter[str] = Counter()
    kept = []
    for candidate in candidates:
        places[candidate.algorithm] += 1
        if everything or places[candidate.algorithm] <= _FEW:
            kept.append(candidate)
    return tuple(kept)


def _tree(result: Explained, everything: bool) -> Tree:
    plan = result.plan
    tree = Tree(Text(plan.description, style="bold"))
    repeatable = ", the bits of deterministic mode" * plan.deterministic
    tree.add(f"{_ORIGINS[plan.origin]}; workspace {byte_size(plan.workspace_bytes)}{repeatable}")
    for note in plan.notes:
        tree.add(f"note: {note}")
    for number, part in enumerate(result.parts, 1):
        place = f"part {number} of {len(result.parts)}: " * (len(result.parts) > 1)
        _add_part(tree.add(Text(place + part.title, style="bold")), part, everything)
    if result.timed:
        branch = tree.add(Text("measured, fastest first", style="bold"))
        width = max(len(milliseconds(timed.seconds or 0)) for timed in result.timed)
        for timed in result.timed:
            branch.add(
                f"{milliseconds(timed.seconds or 0):>{width}} ms  {full_name(timed)}; "
                f"workspace {byte_size(timed.workspace_bytes)}"
            )
    return tree


def _add_part(tree: Tree, part: Part, everything: bool) -> None:
    chosen = tree.add(Text(f"runs {_terms(part.chosen)}", style="green"))
    chosen.add(f"{part.chosen.math} math, about {part.chosen.estimated_cycles:,.0f} cycles")
    for step in part.chosen.steps:
        chosen.add(step)
    if shown := _best_few(part.others, everything):
        branch = tree.add("other candidates, with their estimate over that of the choice")
        for other in shown:
            ratio = other.estimated_cycles / (part.chosen.estimated_cycles or 1)
            branch.add(f"{ratio:5.2f}x  {_terms(other)}")
        if hidden := len(part.others) - len(shown):
            branch.add(Text(f"and {hidden} more, which --all shows", style="dim"))
    if part.refusals:
        branch = tree.add("refused")
        for algorithm, reason in part.refusals.items():
            branch.add(f"{algorithm}: {reason}")


def _terms(candidate: Candidate) -> str:
    return (
        f"{candidate.algorithm} {candidate.configuration} threads={candidate.threads}; "
        f"workspace {byte_size(candidate.workspace_bytes)}"
    )


def _json(result: Explained, everything: bool) -> Json:
    parts = [
        asdict(replace(part, others=_best_few(part.others, everything)))
        | {"candidates": 1 + len(part.others)}
        for part in result.parts
    ]
    timed = [plan_json(plan) for plan in result.timed]
    return layer_json(result.layer) | {
        "plan": plan_json(result.plan),
        "parts": parts,
        "measured": timed,
    }
