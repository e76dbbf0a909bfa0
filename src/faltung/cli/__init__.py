"""The `faltung` command: one module for each subcommand."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from faltung import __version__
from faltung.bench.errors import BenchError, UsageError
from faltung.cli import bench, cache, explain, info, run, tune
from faltung.cli.compile import compile_model
from faltung.cli.console import USAGE_STATUS, fail
from faltung.cli.pasting import PastingCommand
from faltung.cli.status import doing, showing_status
from faltung.system import background


class _Commands(TyperGroup):
    """The benchmark library's errors end any command with their message."""

    def invoke(self, ctx: Any) -> Any:
        # A layer's name that the terminal cannot show must not cost the results.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        try:
            with showing_status():
                result = super().invoke(ctx)
                with doing("storing code for the next start"):
                    background.wait()
                return result
        except BenchError as error:
            fail(str(error), USAGE_STATUS if isinstance(error, UsageError) else 1)


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command(no_args_is_help=True)(run.run)
app.command("compile", no_args_is_help=True)(compile_model)
for _command in (bench.bench, explain.explain, tune.tune):
    app.command(cls=PastingCommand, no_args_is_help=True)(_command)
app.command()(info.info)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"faltung {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Show the version and exit.")


@app.callback()
def main(version: Annotated[bool, _VERSION] = False) -> None:
    """A convolution engine that generates its own vector kernels."""
