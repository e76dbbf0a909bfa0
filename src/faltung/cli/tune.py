"""`faltung tune`: measure each layer's candidates, and keep the winners for later processes."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Annotated, get_args

import typer
from rich.table import Table

import faltung
from faltung.api.plan import untuned_plan
from faltung.bench.errors import UsageError
from faltung.bench.layers import Layer
from faltung.bench.models import load_model, names_model
from faltung.bench.regret import is_same
from faltung.bench.selection import select
from faltung.cli import flags
from faltung.cli.calibrate import run_calibration
from faltung.cli.console import (
    byte_size,
    counted,
    fail,
    milliseconds,
    new_table,
    print_json,
    show,
    warn,
)
from faltung.cli.progress import Skipped, report_skipped, run_each
from faltung.cli.reports.models import describe_model
from faltung.cli.reports.summaries import (
    Json,
    by_direction,
    heading,
    layer_json,
    plan_json,
    run_json,
)
from faltung.planner.database import TuningDatabase, tuning_database
from faltung.saved.container import is_saved


@dataclass(frozen=True)
class Tuned:
    layer: Layer
    plans: list[faltung.Plan]  # Fastest first.
    model_seconds: float | None  # Of the cost model's choice, if it is one of them.


def tune(
    source: Annotated[list[str] | None, get_args(flags.WorkloadWords)[1]] = None,
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Fit the cost model to this machine instead.")
    ] = False,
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
    as_json: flags.Json = False,
) -> None:
    """Time the candidate plans of each layer, and remember the fastest on this machine."""
    engine = threads, algorithm, numerics, precision, deterministic, workspace_limit
    with flags.engine_options(*engine) as opts:
        if calibrate == bool(source):
            raise UsageError("give either a PROBLEM or --calibrate")
        if not source:
            _calibrate(opts.threads, as_json)
            return
        if names_model(source):
            flags.reject_layer_flags(
                "tune", patterns, directions, layout, packed, plain, dtype, device
            )
            _tune_model(source, batch, dtype, as_json)
            return
        workload = select(
            source, patterns, directions, batch, layout, packed, plain, dtype, device, warn
        )
        began = perf_counter()
        results = run_each(workload.layers, _tune)
        outcome = _outcome(began)
        tuned = [result for result in results if isinstance(result, Tuned)]
        if as_json:
            rows = [_json(result) for result in tuned]
            print_json(run_json(workload, opts, results) | outcome | {"layers": rows})
        else:
            for group in by_direction(results).values():
                typer.echo(heading(workload.name, group, opts))
                show(_table(group))
    report_skipped(results)
    _conclude(counted(len(tuned), "layer"), outcome, as_json)


def _tune_model(source: Sequence[str], batch: int | None, dtype: str | None, as_json: bool) -> None:
    """Its layers have keys of their own, so they are tuned as they run."""
    if is_saved(source[0]):
        raise UsageError("a saved model has its plans; use compile --search measure")
    began = perf_counter()
    with faltung.options(search="measure") as options:
        model = load_model(source, batch, dtype)
    outcome = _outcome(began)
    describe_model(model, options, as_json, **outcome)
    if not as_json:
        typer.echo()
    _conclude(model.path, outcome, as_json)


def _calibrate(threads: int, as_json: bool) -> None:
    began = perf_counter()
    result, outcome = run_calibration(threads, as_json), _outcome(began)
    if as_json:
        print_json(result | outcome)
    _conclude("the cost model", outcome, as_json)


def _outcome(began: float) -> Json:
    seconds, path = perf_counter() - began, tuning_database.path
    # A second view of the file lacks the records that are held in memory alone.
    stored = set(tuning_database.records()) <= set(TuningDatabase(path.parent).records())
    return {"database": str(path), "stored": stored, "seconds": seconds}


def _conclude(what: str, outcome: Json, as_json: bool) -> None:
    if not outcome["stored"]:
        fail(f"the results could not be stored in {outcome['database']}")
    if not as_json:
        typer.echo(f"Tuned {what} in {outcome['seconds']:.1f} s, into {outcome['database']}")


def _tune(layer: Layer) -> Tuned:
    plans, model = faltung.find(layer.problem), untuned_plan(layer.problem)
    return Tuned(layer, plans, next((p.seconds for p in plans if is_same(p, model)), None))


def _table(results: Sequence[Tuned | Skipped]) -> Table:
    table = new_table("layer", ">tried", "fastest", ">workspace", ">ms", ">untuned\nms")
    for result in results:
        if isinstance(result, Skipped):
            table.add_row(result.layer.name, "", "not supported", style="dim")
            continue
        best = result.plans[0]
        table.add_row(
            result.layer.name,
            str(len(result.plans)),
            best.description,
            byte_size(best.workspace_bytes),
            milliseconds(best.seconds or 0),
            "-" if result.model_seconds is None else milliseconds(result.model_seconds),
        )
    return table


def _json(result: Tuned) -> Json:
    return layer_json(result.layer) | {
        "plan": plan_json(result.plans[0]),
        "tried": len(result.plans),
        "untuned_seconds": result.model_seconds,
    }
