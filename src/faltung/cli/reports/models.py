"""A whole model, as the reports of all subcommands spell it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import typer

from faltung.bench.measure import BASELINE
from faltung.bench.models import LoadedModel, open_model, usage_errors
from faltung.bench.whole_model import Race
from faltung.bench.workloads import Workload
from faltung.cli.console import counted, milliseconds, print_json
from faltung.cli.reports.summaries import Json
from faltung.planner.machine import machine_name
from faltung.problem.options import Options
from faltung.problem.text import plain
from faltung.saved.model import SavedModel


def race_lines(race: Race, workload: Workload) -> Iterator[str]:
    ours = race.seconds["faltung"]
    rivals = [
        f"{seconds / ours:.2f}x {name} ({milliseconds(seconds)} ms)"
        for name, seconds in race.seconds.items()
        if name != "faltung"
    ]
    converted = any(layer.problem.dtype != "float32" for layer in workload.layers)
    kind = " in int8" if race.is_quantized else " as it is stored" * converted
    yield ", ".join([f"The whole model{kind}: {milliseconds(ours)} ms", *rivals])
    if race.errors:
        standard = "the float32 model's" if BASELINE in race.seconds else "faltung's"
        errors = ", ".join(f"{name} {error:.1e}" for name, error in race.errors.items())
        yield f"Relative L2 distance of its outputs from {standard}: {errors}"


def race_json(race: Race) -> Json:
    return {"model_seconds": race.seconds} | ({"model_errors": race.errors} if race.errors else {})


def describe_model(model: LoadedModel, options: Options, as_json: bool, **more: Any) -> None:
    """What runs where, and each compiled graph with its plans."""
    if as_json:
        print_json(model_json(model, options) | more)
        return
    if model.is_saved:
        typer.echo(str(model.session))
        for graph in model.graphs if model.session._has_compiled else ():
            typer.echo(f"\nCompiled for these inputs\n{graph}")
        return
    typer.echo(model_heading(model, options))
    report = model.session.report()
    typer.echo(str(report))
    for number, part in enumerate(report.parts, 1):
        if part.graph:
            typer.echo(f"\nPart {number}\n{part.graph}")


def model_heading(model: LoadedModel, options: Options) -> str:
    inputs = [f"{plain(name)} {spelled(array)}" for name, array in model.feeds.items()]
    return f"{model.path}: {', '.join([*inputs, counted(options.threads, 'thread')])}"


def model_json(model: LoadedModel, options: Options) -> Json:
    ends = {
        "inputs": {name: spelled(array) for name, array in model.feeds.items()},
        "outputs": {name: spelled(array) for name, array in model.outputs.items()},
    }
    if model.is_saved:
        return saved_json(model.path, model.session) | ends
    report = model.session.report()
    return {
        "model": model.path,
        "machine": machine_name(),
        "options": options._asdict(),
        **ends,
        "parts": [
            part._asdict() | {"graph": part.graph and str(part.graph)} for part in report.parts
        ],
        "unsupported": [refusal._asdict() for refusal in report.unsupported],
        "handed_over": report.handed_over,
    }


def saved_json(path: str, model: SavedModel) -> Json:
    return {"model": path, "options": model._options._asdict(), "saved": model._summary._asdict()}


def describe_saved(path: str, as_json: bool) -> None:
    """Without running it."""
    with usage_errors():
        model = open_model(path)
    if as_json:
        print_json(saved_json(path, model))
    else:
        typer.echo(str(model))


def spelled(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return f"{value.dtype}[{'x'.join(map(str, value.shape))}]"
