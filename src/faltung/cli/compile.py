"""`faltung compile`: an ONNX model as a file that starts at once."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import faltung
from faltung.bench.models import open_model, read_feeds, saved_calls, usage_errors
from faltung.cli import flags
from faltung.cli.console import byte_size
from faltung.cli.reports.models import spelled
from faltung.problem.text import plain
from faltung.saved.container import SUFFIX


class SearchChoice(StrEnum):
    HEURISTIC = "heuristic"
    MEASURE = "measure"


def compile_model(
    model: Annotated[str, Argument(metavar="MODEL", help="An ONNX file, or a saved model.")],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT...",
            help="Files or shapes, as for run. Those whose shape the model fixes may be left out.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", show_default=f"MODEL{SUFFIX}"),
    ] = None,
    also: Annotated[
        list[str] | None,
        Option(metavar="INPUT,...", help="The inputs of another size to save. May be repeated."),
    ] = None,
    isa: Annotated[
        str,
        Option(metavar="NAME,...", help="The CPUs to build for: native, sse, avx2, avx512, neon."),
    ] = "native",
    search: Annotated[
        SearchChoice | None, Option(help="measure times the promising plans, and saves the best.")
    ] = None,
    batch: flags.Batch = None,
    threads: flags.Threads = None,
    algorithm: flags.Algorithm = None,
    numerics: flags.Numerics = None,
    precision: flags.Precision = None,
    deterministic: flags.Deterministic = False,
    workspace_limit: flags.WorkspaceLimit = None,
) -> None:
    """Save a model with its machine code, for faltung.load."""
    from faltung.graph.saving import targets  # which loads the engine

    engine = threads, algorithm, numerics, precision, deterministic, workspace_limit
    with (
        flags.engine_options(*engine) as opts,
        faltung.options(search=str(search or opts.search)),
        usage_errors(),
    ):
        names, session = targets(isa), open_model(model)
        path = output or Path(model).with_suffix(SUFFIX)
        read = partial(read_feeds, session, batch=batch, invents=True)
        again = () if inputs or batch else range(1, len(saved_calls(session)))
        feeds = [read(inputs or []), *(read([], call=number) for number in again)]
        feeds += [read(words.split(",")) for words in also or ()]
        session.save(path, *feeds, isa=isa)
    size, built = byte_size(path.stat().st_size), ", ".join(names) or "no CPU"
    typer.echo(f"{plain(str(path))}: {size}, with machine code for {built}, at these sizes:")
    for feed in feeds:
        typer.echo("  " + ", ".join(f"{plain(name)} {spelled(x)}" for name, x in feed.items()))
