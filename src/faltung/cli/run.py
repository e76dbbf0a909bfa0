"""`faltung run`: a model on arrays from files."""

from pathlib import Path
from typing import Annotated, Any
from zipfile import ZipFile

import numpy as np
import typer
from typer import Argument, Option

from faltung.bench.models import load_model
from faltung.cli import flags
from faltung.cli.console import USAGE_STATUS, fail, print_json
from faltung.cli.reports.models import model_json, spelled
from faltung.problem.text import plain

_MOST_SHOWN = 24  # Elements. A larger output is shown by its edges.


def run(
    model: Annotated[str, Argument(metavar="MODEL", help="An ONNX file, or a saved model.")],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT...",
            help="FILE.npy in the model's order, NAME=FILE.npy, or FILE.npz with several. "
            "A shape such as 1x3x224x224 stands for random values.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Save to .npy, or to .npz by name."),
    ] = None,
    report: Annotated[bool, Option("--report", help="Say what runs where.")] = False,
    profile: Annotated[bool, Option("--profile", help="Time each node on faltung.")] = False,
    threads: flags.Threads = None,
    algorithm: flags.Algorithm = None,
    numerics: flags.Numerics = None,
    precision: flags.Precision = None,
    deterministic: flags.Deterministic = False,
    workspace_limit: flags.WorkspaceLimit = None,
    as_json: flags.Json = False,
) -> None:
    """Run a model, and show or save its outputs."""
    if output and output.suffix not in (".npy", ".npz"):
        fail(f"--output is {output}; expected a name that ends in .npy or .npz", USAGE_STATUS)
    engine = threads, algorithm, numerics, precision, deterministic, workspace_limit
    with flags.engine_options(*engine) as opts:
        loaded = load_model([model, *(inputs or ())], invents=False)
    if output:
        _save(output, loaded.outputs)
    profiles = loaded.session.profile(loaded.feeds) if profile else []
    if as_json:
        timed = [[node._asdict() for node in each.nodes] for each in profiles]
        print_json(model_json(loaded, opts) | ({"profiles": timed} if profile else {}))
        return
    for name, value in loaded.outputs.items():
        typer.echo(f"{plain(name)}: {spelled(value)}")
        if not output:
            with np.printoptions(threshold=_MOST_SHOWN):
                typer.echo(str(value))
    reports = [loaded.session if loaded.is_saved else loaded.session.report()] if report else []
    for each in reports + profiles:
        typer.echo(f"\n{each}")


def _save(path: Path, outputs: dict[str, Any]) -> None:
    if path.suffix == ".npy" and len(outputs) > 1:
        fail(f"the model has the outputs {list(outputs)}, so save them to .npz", USAGE_STATUS)
    try:
        if path.suffix == ".npy":
            np.save(path, next(iter(outputs.values())), allow_pickle=False)
            return
        with ZipFile(path, "w") as archive:  # `np.savez` would take some names as its own.
            for name, value in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, value, allow_pickle=False)
    except (OSError, ValueError) as error:
        fail(f"{path} cannot be written: {getattr(error, 'strerror', error)}")
