"""`faltung bench --threads 1,2,4`: how each engine's speed grows with its threads."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import typer

from faltung.bench.charts import draw_curves
from faltung.bench.measure import Settings
from faltung.bench.models import LoadedModel
from faltung.bench.scaling import Scaled, Scaling, scale_layer, scale_model, summed
from faltung.bench.workloads import Workload
from faltung.cli.console import USAGE_STATUS, counted, fail, print_json, show, warn
from faltung.cli.progress import report_skipped, run_each, with_progress
from faltung.cli.reports.scaling import scaling_curves, scaling_json, scaling_table
from faltung.cli.reports.summaries import by_direction, heading
from faltung.planner.machine import machine_name
from faltung.problem.options import MAX_THREADS, Options
from faltung.system.cores import allowed_cores


def thread_counts(text: str) -> list[int]:
    """In rising order."""
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) for word in words):
        fail(f"--threads is {text!r}; expected a count, or several as in 1,2,4", USAGE_STATUS)
    return sorted({min(int(word), MAX_THREADS) for word in words})


def of_model(
    path: str,
    load: Callable[[], LoadedModel],
    counts: Sequence[int],
    rounds: int,
    packages: Collection[str],
) -> list[Scaling]:
    turns = with_progress(counts, lambda threads: counted(threads, "thread"))
    return [Scaling(path, {n: scale_model(load, n, rounds, packages, warn) for n in turns})]


def of_layers(
    workload: Workload, counts: Sequence[int], options: Options, settings: Settings
) -> list[Scaling]:
    """The sum of each direction's."""
    if workload.device != "cpu":
        fail(f"--threads lists several counts, but {workload.device} takes none", USAGE_STATUS)
    results = run_each(workload.layers, partial(scale_layer, counts=counts, settings=settings))
    report_skipped(results)
    groups = by_direction(result for result in results if isinstance(result, Scaled)).values()
    threads = f"{counts[0]} to {counts[-1]} threads"
    return [summed(heading(workload.name, group, options, threads), group) for group in groups]


def report(scalings: Sequence[Scaling], plot: Path | None, as_json: bool) -> None:
    cores, most = allowed_cores(), max(scalings[0].seconds)
    if as_json:
        rows = list(map(scaling_json, scalings))
        print_json({"machine": machine_name(), "usable_cores": cores, "scaling": rows})
    else:
        for scaling in scalings:
            typer.echo(scaling.title)
            show(scaling_table(scaling))
    if most > cores:
        warn(f"This process has {counted(cores, 'core')}, which {most} threads have to share.")
    if plot:
        draw_curves(list(map(scaling_curves, scalings)), plot)
