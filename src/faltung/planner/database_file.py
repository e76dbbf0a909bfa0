"""The tuning database's SQLite file: its schema, its transactions, and replacing a corrupt one.

A connection lasts for one operation and keeps forks out meanwhile, since SQLite's locks do not
survive one. The journal is the rollback kind: a write-ahead log cannot be read from a read-only
folder, nor shared over a network. Every failure leaves this module as an OSError.
"""

from __future__ import annotations

import json
import re
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from faltung.planner.records import FORMAT_VERSION, Key, Record, from_entry, to_entry
from faltung.system.folders import locked, report_trouble
from faltung.system.fork import no_fork

T = TypeVar("T")

MOST_RECORDS = 50_000
_PATIENCE_SECONDS = 5.0
_DAMAGED_COPIES = 3
_SCHEMA = """CREATE TABLE decisions (
    age INTEGER PRIMARY KEY,
    key TEXT NOT NULL,
    variant TEXT NOT NULL,
    entry TEXT NOT NULL,
    UNIQUE (key, variant)
)"""
_SELECT = "SELECT CAST(entry AS BLOB) FROM decisions"
_MAGIC = b"SQLite format 3\0"
# SQLITE_ERROR is a missing table or column, since the statements themselves are right.
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR}


def read(path: Path, key: Key | None = None) -> list[Record]:
    """The records of one key, or all, oldest first."""

    def select(connection: sqlite3.Connection) -> list[tuple[bytes | None]]:
        connection.execute("BEGIN")
        if not _has_schema(connection):
            return []
        if key is None:
            return connection.execute(f"{_SELECT} ORDER BY age").fetchall()
        query = f"{_SELECT} WHERE key = ? ORDER BY age"
        return connection.execute(query, [_column(key)]).fetchall()

    records = []
    for (entry,) in _operate(path, select):
        try:
            records.append(from_entry(entry or b""))
        except ValueError as error:
            report_trouble(path.parent, f"ignoring a malformed entry of {path}: {error}")
    return [record for record in records if key in (None, record.key)]


def write(path: Path, records: Sequence[Record]) -> None:
    """Store all of the records or none. The oldest make room."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    _operate(path, lambda connection: _insert(connection, records), "rwc")


def erase(path: Path) -> None:
    def delete(connection: sqlite3.Connection) -> None:
        connection.execute("BEGIN IMMEDIATE")
        if _has_schema(connection):
            connection.execute("DELETE FROM decisions")
        connection.execute("COMMIT")
        with suppress(sqlite3.OperationalError):  # it needs room, and only gives room back
            connection.execute("VACUUM")

    _operate(path, delete)


class _DamagedError(OSError):
    """The file is corrupt."""


def _operate(path: Path, operation: Callable[[sqlite3.Connection], T], mode: str = "rw") -> T:
    with no_fork:
        with suppress(_DamagedError), _connect(path, mode) as connection:
            return operation(connection)
        _start_anew(path)
        with _connect(path, mode) as connection:
            return operation(connection)


@contextmanager
def _connect(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    """Closing rolls back what was not committed. A protected file opens for reading alone."""
    # SQLite takes no server's name as the authority, so that of a Windows share goes in the path.
    uri = re.sub("^file://(?!/)", "file:////", path.absolute().as_uri()) + f"?mode={mode}"
    try:
        opened = sqlite3.connect(uri, timeout=_PATIENCE_SECONDS, isolation_level=None, uri=True)
        with closing(opened) as connection:
            yield connection
    except sqlite3.Error as error:
        damaged = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF in _DAMAGE
        raise (_DamagedError if damaged else OSError)(str(error)) from error
    except UnicodeDecodeError as error:  # SQLite's message quotes a garbled schema
        raise _DamagedError("malformed database schema") from error


def _has_schema(connection: sqlite3.Connection) -> bool:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    _refuse_newer(version)
    if version < 1 and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise _DamagedError("it has no format version")
    return bool(version >= 1)


def _refuse_newer(version: int) -> None:
    if version > FORMAT_VERSION:
        raise OSError(
            f"its format is version {version}, and this release knows up to {FORMAT_VERSION}; "
            "upgrade faltung, or set FALTUNG_CACHE_DIR to another folder"
        )


def _column(values: tuple[object, ...]) -> str:
    return json.dumps(values, default=int)


def _insert(connection: sqlite3.Connection, records: Sequence[Record]) -> None:
    rows = [(_column(r.key), _column((r.size, r.workspace_limit)), to_entry(r)) for r in records]
    connection.execute("BEGIN IMMEDIATE")
    if not _has_schema(connection):
        connection.execute(_SCHEMA)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    connection.executemany("REPLACE INTO decisions (key, variant, entry) VALUES (?, ?, ?)", rows)
    connection.execute(
        "DELETE FROM decisions"
        " WHERE age <= (SELECT age FROM decisions ORDER BY age DESC LIMIT 1 OFFSET ?)",
        [MOST_RECORDS],
    )
    connection.execute("COMMIT")


def _start_anew(path: Path) -> None:
    """Keep a corrupt file under another name, in place of the oldest such file."""
    try:
        with locked(path.parent, _PATIENCE_SECONDS):
            if _is_sound(path):  # another process was first
                return
            with path.open("rb") as file:
                header = file.read(64)
            if header.startswith(_MAGIC):
                _refuse_newer(int.from_bytes(header[60:], signed=True))
            places = [path.with_name(f"{path.name}.corrupt{n + 1}") for n in range(_DAMAGED_COPIES)]
            kept = min(places, key=lambda place: place.stat().st_mtime_ns if place.exists() else -1)
            path.replace(kept)
            path.touch()
    except OSError as error:
        raise OSError(f"it is corrupt, and cannot be replaced: {error}") from error
    report_trouble(path.parent, f"{path} was corrupt: kept it as {kept}, and started a new one")


def _is_sound(path: Path) -> bool:
    with suppress(_DamagedError), _connect(path, "rw") as connection:
        if _has_schema(connection):
            connection.execute("SELECT age, key, variant, entry FROM decisions LIMIT 1").fetchall()
        return connection.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
    return False
