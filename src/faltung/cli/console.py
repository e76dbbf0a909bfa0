"""What the subcommands print with: results go to stdout, all else to stderr."""

import json
import math
import sys
from typing import NoReturn

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table

from faltung.problem.text import plain

USAGE_STATUS = 2
_LONGEST_LINE = 2000  # Of a message, which may quote what was read.


def show(result: RenderableType) -> None:
    """Print at full width: a narrow terminal should wrap a line, not drop its digits."""
    Console(width=sys.maxsize, markup=False, emoji=False, highlight=False).print(result)


def print_json(document: object) -> None:
    typer.echo(json.dumps(_finite(document), indent=2))


def new_table(*headings: str) -> Table:
    """A heading that starts with > belongs to a column of figures."""
    columns = (
        Column(heading.removeprefix(">"), justify="right" if heading[:1] == ">" else "left")
        for heading in headings
    )
    return Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)


def warn(message: str) -> None:
    typer.secho(_plain_lines(message), fg="yellow", err=True)


def fail(message: str, status: int = 1) -> NoReturn:
    typer.secho(f"Error: {_plain_lines(message)}", fg="red", err=True)
    raise typer.Exit(status)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


def byte_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.{min(power, 1)}f} {['B', 'KiB', 'MiB', 'GiB'][power]}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _plain_lines(message: str) -> str:
    return "\n".join(plain(_shortened(line)) for line in message.split("\n"))


def _shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} ... {line[-half:]}"


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become text."""
    if isinstance(value, dict):
        return {key: _finite(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(entry) for entry in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
