"""`faltung bench`: time a network's layers beside the other engines that are installed."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from faltung.bench.charts import check_plot, draw
from faltung.bench.floors import measure_floors
from faltung.bench.measure import Measured, Settings, measure, peak_flops_for, peers_for
from faltung.bench.models import LoadedModel, load_model, names_model
from faltung.bench.peers import PACKAGES
from faltung.bench.regret import Regret, measure_regret
from faltung.bench.selection import select
from faltung.bench.whole_model import Race, model_workload, race
from faltung.bench.workloads import Workload
from faltung.cli import flags, scaling
from faltung.cli.console import USAGE_STATUS, fail, print_json, show, warn
from faltung.cli.progress import report_skipped, run_each
from faltung.cli.reports.floors import floors_json, kinds_table, limits_line, nodes_table
from faltung.cli.reports.models import model_heading, model_json, race_json, race_lines
from faltung.cli.reports.regret import regret_json, regret_panel, regret_table
from faltung.cli.reports.summaries import by_direction, heading, run_json
from faltung.cli.reports.timings import (
    inexact_lines,
    listed,
    results_json,
    results_panel,
    results_table,
    spread_line,
)
from faltung.problem.dtypes import BYTES
from faltung.problem.options import Options


def bench(
    source: flags.WorkloadWords,
    patterns: flags.Patterns = None,
    directions: flags.Directions = None,
    batch: flags.Batch = None,
    layout: flags.Layout = None,
    packed: flags.Packed = None,
    plain: flags.Plain = False,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    threads: flags.ThreadCounts = None,
    algorithm: flags.Algorithm = None,
    numerics: flags.Numerics = None,
    precision: flags.Precision = None,
    deterministic: flags.Deterministic = False,
    workspace_limit: flags.WorkspaceLimit = None,
    verify: Annotated[
        bool, Option("--verify", help="Check each result against a float64 reference.")
    ] = False,
    no_peers: Annotated[bool, Option("--no-peers", help="Time faltung alone.")] = False,
    peer: Annotated[
        list[str] | None,
        Option(metavar="NAME", help=f"Only this peer: {', '.join(PACKAGES)}. May be repeated."),
    ] = None,
    worst: Annotated[
        int | None,
        Option(min=1, metavar="N", help="List only the N layers with the lowest speed-up."),
    ] = None,
    regret: Annotated[
        bool, Option("--regret", help="Compare the cost model's choice with the measured best.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Time each node of an ONNX model, beside its floor.")
    ] = False,
    rounds: Annotated[int, Option(min=1, help="Turns that each engine gets on a layer.")] = 5,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw a chart too: .png, .svg or .pdf.")
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Time a network's convolutions, beside each other engine that is installed."""
    counts = [] if threads is None else scaling.thread_counts(threads)
    if scales := len(counts) > 1:
        others = {"--profile": profile, "--regret": regret, "--worst": worst, "--verify": verify}
        if given := next(filter(others.get, others), None):
            fail(f"{given} takes one count of threads, got {threads}", USAGE_STATUS)
        if names_model(source):
            choices = patterns, directions, layout, packed, plain, dtype, device
            flags.reject_layer_flags("bench with several --threads", *choices)
    if profile:
        if not names_model(source):
            fail(f"--profile needs an ONNX model, got {source[0]}", USAGE_STATUS)
        for_layers = {
            "--layer": patterns,
            "--direction": directions,
            "--layout": layout,
            "--packed or --unpacked": packed is not None,
            "--plain": plain,
            "--device": device not in (None, "cpu"),
            "--peer": peer,
            "--plot": plot,
            "--verify": verify,
            "--regret": regret,
        }
        if given := next(filter(for_layers.get, for_layers), None):
            fail(f"--profile times the model as it is, so {given} does not apply", USAGE_STATUS)
    elif regret and verify:
        fail("--regret compares times alone; run --verify apart", USAGE_STATUS)
    elif (peer or worst) and (no_peers or regret):
        given, other = "--peer" if peer else "--worst", "--regret" if regret else "--no-peers"
        fail(f"{given} compares with other engines, which {other} leaves out", USAGE_STATUS)
    if plot:
        check_plot(plot)
    engine = algorithm, numerics, precision, deterministic, workspace_limit
    packages = [] if no_peers else peer or PACKAGES
    with flags.engine_options(max(counts, default=None), *engine) as opts:
        if scales and names_model(source):
            load = partial(load_model, source, batch, dtype)
            scaling.report(
                scaling.of_model(source[0], load, counts, rounds, packages), plot, as_json
            )
            return
        model = load_model(source, batch, dtype) if names_model(source) else None
        if model and profile:
            _against_the_floors(model, opts, rounds, worst, as_json)
            return
        layers = model_workload(model, dtype and str(dtype)) if model else source
        batch = None if model else batch  # A model's layers have it already.
        workload = select(
            layers, patterns, directions, batch, layout, packed, plain, dtype, device, warn
        )
        if regret:
            _against_the_search(workload, opts, rounds, plot, as_json)
            return
        peers = {} if no_peers else peers_for(workload, peer, warn)
        if worst and not peers:
            fail("--worst needs a peer, and none is installed for these layers", USAGE_STATUS)
        whole = None
        if model and workload.device == "cpu":
            whole = race(model, opts.threads, rounds, packages, warn)
        settings = Settings(opts.threads, rounds, verify, peers, warn)
        if scales:
            scaling.report(scaling.of_layers(workload, counts, opts, settings), plot, as_json)
        else:
            _against_peers(workload, opts, settings, whole, worst, plot, as_json)


def _against_peers(
    workload: Workload,
    options: Options,
    settings: Settings,
    whole: Race | None,
    worst: int | None,
    plot: Path | None,
    as_json: bool,
) -> None:
    """`whole` has the times of the model that the layers come from, if they do."""
    peak_flops = peak_flops_for(workload, options.threads)
    results = run_each(workload.layers, partial(measure, settings=settings))
    measured = [result for result in results if isinstance(result, Measured)]
    if as_json:
        start = run_json(workload, options, results) | {"peak_flops": peak_flops}
        print_json(start | results_json(measured, worst) | (race_json(whole) if whole else {}))
    else:
        for group in by_direction(results).values():
            title = heading(workload.name, group, options)
            typer.echo(f"{title}; measured peak {peak_flops / 1e9:.0f} GFLOP/s")
            show(results_table(group, settings, peak_flops, worst))
            for line in [*inexact_lines(group), *([spread_line(group)] if worst else [])]:
                typer.echo(line)
        for line in race_lines(whole, workload) if whole else ():
            typer.echo(line)
    report_skipped(results)
    if plot and (groups := by_direction(listed(measured, worst)).values()):
        draw([results_panel(heading(workload.name, g, options), g) for g in groups], plot)
    if wrong := [result for result in measured if result.wrong]:
        names = ", ".join(f"{result.layer.name} ({result.layer.direction})" for result in wrong)
        kind = (
            "error in steps" if wrong[0].layer.problem.dtype_of("y") in BYTES else "relative error"
        )
        fail(f"{kind} above {wrong[0].tolerance:.3g} in {names}")


def _against_the_floors(
    model: LoadedModel, options: Options, rounds: int, worst: int | None, as_json: bool
) -> None:
    floors = measure_floors(model, options.threads, rounds)
    if as_json:
        print_json(model_json(model, options) | floors_json(floors))
        return
    typer.echo(f"{model_heading(model, options)}\n{limits_line(floors)}")
    show(nodes_table(floors, worst))
    show(kinds_table(floors))
    if not model.is_native:
        warn("What runs on ONNX Runtime is left out. `faltung explain` lists it.")


def _against_the_search(
    workload: Workload, options: Options, rounds: int, plot: Path | None, as_json: bool
) -> None:
    results = run_each(workload.layers, partial(measure_regret, rounds=rounds))
    timed = [result for result in results if isinstance(result, Regret)]
    if as_json:
        print_json(run_json(workload, options, results) | regret_json(timed))
    else:
        for group in by_direction(results).values():
            typer.echo(heading(workload.name, group, options))
            show(regret_table(group))
    report_skipped(results)
    if plot:
        groups = by_direction(timed).values()
        draw([regret_panel(heading(workload.name, g, options), g) for g in groups], plot)
