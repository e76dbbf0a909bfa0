"""`faltung cache`: what is kept on disk, which is tuning and machine code."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from typer import Argument

from faltung.algorithms import KERNEL_VERSION
from faltung.bench.notations.reading import read_text
from faltung.cli import flags
from faltung.cli.console import (
    USAGE_STATUS,
    byte_size,
    counted,
    fail,
    milliseconds,
    new_table,
    print_json,
    show,
    warn,
)
from faltung.cli.reports.summaries import Json
from faltung.gpu import devices
from faltung.gpu.target import is_gpu_machine
from faltung.planner.database import Record, tuning_database
from faltung.planner.machine import machine_name
from faltung.planner.records import from_export, to_entry, to_export
from faltung.runtime.code_cache import code_cache

_LARGEST_EXPORT = 64 << 20  # Bytes.

app = typer.Typer(no_args_is_help=True, help="Tuning and machine code that are kept on disk.")


class Contents(StrEnum):
    TUNING = "tuning"
    CODE = "code"
    ALL = "all"


@app.command("show")
def show_cache(as_json: flags.Json = False) -> None:
    """List the tuning records, and the size of the machine code."""
    records = tuning_database.records()
    if as_json:
        print_json(usage_json() | {"records": [_json(record) for record in records]})
        return
    groups: dict[tuple[str, int], list[Record]] = {}
    for record in records:
        groups.setdefault((record.key.machine, record.key.kernel_version), []).append(record)
    for (machine, version), group in groups.items():
        use = "this machine" if _applies(group[0]) else "not used here"
        typer.echo(f"{machine}, kernel version {version}: {use}")
        show(_table(group))
    for name, text in usage_lines().items():
        typer.echo(f"{name}: {text}")


@app.command("export")
def export_cache(
    file: Annotated[str, Argument(help="Where to write; - is standard output.")] = "-",
    as_json: flags.Json = False,
) -> None:
    """Write the tuning records as JSON, for other machines. No code is in it."""
    records = tuning_database.records()
    if file == "-":
        typer.echo(to_export(records), nl=False)
        return
    with _failing_plainly():
        Path(file).write_text(to_export(records), encoding="utf-8")
    message = f"Exported {counted(len(records), 'record')} to {file}"
    _conclude(message, {"exported": len(records), "file": file}, as_json)


@app.command("import", no_args_is_help=True)
def import_cache(
    file: Annotated[str, Argument(help="An export; - is standard input.")],
    as_json: flags.Json = False,
) -> None:
    """Add the records of an export. They replace those for the same problem and machine."""
    source = "standard input" if file == "-" else file
    with _failing_plainly():
        text = read_text(None if file == "-" else Path(file), _LARGEST_EXPORT, "an export")
    with _failing_plainly(f"{source}: "):
        count = tuning_database.import_json(text)
    if foreign := len({record[:3] for record in from_export(text) if not _applies(record)}):
        warn(
            f"{foreign} of them are for another machine or kernel version, and are not used here "
            f"({machine_name()}, kernel version {KERNEL_VERSION})"
        )
    message = f"Imported {counted(count, 'record')} into {tuning_database.path}"
    _conclude(message, {"imported": count, "usable": count - foreign}, as_json)


@app.command("clear", no_args_is_help=True)
def clear_cache(
    contents: Annotated[
        Contents, Argument(help="Code is soon compiled again; tuning has to be measured again.")
    ],
    as_json: flags.Json = False,
) -> None:
    """Remove the tuning records, the machine code, or both."""
    removed = {}
    with _failing_plainly():
        if contents != Contents.CODE:
            removed["tuning_records"] = len(tuning_database.records())
            tuning_database.clear()
        if contents != Contents.TUNING:
            removed["code_files"] = code_cache.usage()[0]
            code_cache.clear()
    amounts = (counted(count, name[:-1].replace("_", " ")) for name, count in removed.items())
    _conclude(f"Removed {' and '.join(amounts)}", {"removed": removed}, as_json)


def usage_json() -> Json:
    records, (files, size) = tuning_database.records(), code_cache.usage()
    usable = sum(map(_applies, records))
    return {
        "tuning": {"path": str(tuning_database.path), "records": len(records), "usable": usable},
        "code": {"path": str(code_cache.folder), "files": files, "bytes": size},
    }


def usage_lines() -> dict[str, str]:
    tuning, code = usage_json().values()
    records, files = counted(tuning["records"], "record"), counted(code["files"], "file")
    return {
        "tuning": f"{records}, {tuning['usable']} for this machine, in {tuning['path']}",
        "machine code": f"{files}, {byte_size(code['bytes'])}, in {code['path']}",
    }


def _applies(record: Record) -> bool:
    machine = record.key.machine
    here = devices.machines() if is_gpu_machine(machine) else [machine_name()]
    return machine in here and record.key.kernel_version == KERNEL_VERSION


def _json(record: Record) -> Json:
    entry: Json = json.loads(to_entry(record))
    return entry | {"usable": _applies(record)}


def _table(records: list[Record]) -> Table:
    table = new_table("layer", "size", ">threads", ">limit", "decision", ">ms")
    for key, size, limit, decision in records:
        table.add_row(
            key.layer,
            "x".join(map(str, size)),
            str(key.threads),
            "-" if limit is None else byte_size(limit),
            f"{decision.algorithm} {decision.configuration}",
            milliseconds(decision.seconds),
        )
    return table


def _conclude(message: str, document: Json, as_json: bool) -> None:
    if as_json:
        print_json(document)
    else:
        typer.echo(message)


@contextmanager
def _failing_plainly(source: str = "") -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        fail(f"{source}{error}", USAGE_STATUS)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
