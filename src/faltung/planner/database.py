"""The tuning database: measured decisions, kept for later processes. It knows no algorithm.

Planning never fails because of it: trouble with the disk costs one warning, and records that could
not be written serve this process from memory. Only `import_json` and `clear` raise.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from faltung.planner import database_file
from faltung.planner.records import (
    Decision,
    Key,
    Record,
    from_entry,
    from_export,
    to_entry,
)
from faltung.system.folders import TUNING_FILE, cache_folder, report_trouble
from faltung.system.fork import no_fork

__all__ = ["Decision", "Key", "Record", "TuningDatabase", "tuning_database"]

_MOST_IN_MEMORY = 10_000  # records, of those that were read and again of those not yet written
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 30.0  # a file that stays locked must not stall every plan
_CLOCK_TICK_SECONDS = 2.0  # of the coarsest file system's timestamps


class TuningDatabase:
    """Shared by all threads. Without a folder of its own, it follows FALTUNG_CACHE_DIR."""

    def __init__(self, folder: Path | None = None) -> None:
        self._own_folder = folder
        self._view: _KnownFile | None = None

    @property
    def path(self) -> Path:
        return self._current().path

    def lookup(self, key: Key) -> Sequence[Record]:
        """The key's records, for all sizes and limits, oldest first."""
        return self._current().lookup(key)

    def save(self, record: Record) -> None:
        """Replace the record with the same key, size and workspace limit, if there is one."""
        with no_fork:
            self._current().save(record)

    def records(self) -> list[Record]:
        with no_fork:
            return self._current().read(None)

    def import_json(self, text: str) -> int:
        """Add all of an export's records or none, and return how many."""
        records = _latest(from_export(text))
        if len(records) > database_file.MOST_RECORDS:
            raise ValueError(
                f"the export has {len(records)} entries, and the database holds at most "
                f"{database_file.MOST_RECORDS}"
            )
        with no_fork:
            view = self._current()
            try:
                view.write(records)
            except OSError as error:
                raise OSError(f"cannot import into {view.path}: {error}") from error
        return len(records)

    def clear(self) -> None:
        """Remove every record, of every machine."""
        with no_fork:
            path = self.path
            try:
                if path.exists():
                    database_file.erase(path)
            except OSError as error:
                raise OSError(f"cannot clear {path}: {error}") from error
            self.reload()

    def reload(self) -> None:
        """Forget what is held in memory, as a new process would."""
        self._view = None

    def _current(self) -> _KnownFile:
        folder, view = self._own_folder or cache_folder(), self._view
        if view is None or view.folder != folder:
            with no_fork:
                view = self._view
                if view is None or view.folder != folder:
                    view = self._view = _KnownFile(folder)
        return view


class _KnownFile:
    """What this process knows of one file. Everything but a warm lookup holds `no_fork`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / TUNING_FILE
        self._known: dict[Key, tuple[Record, ...]] = {}
        self._held = 0
        self._unsaved: list[Record] = []
        self._stamp: object = None  # of the file that `_known` was read from; None if there is none
        self._poll_at = self._read_at = self._write_at = float("-inf")

    def lookup(self, key: Key) -> Sequence[Record]:
        if time.monotonic() >= self._poll_at:
            self._poll()
        if self._stamp is None and not self._unsaved:
            return ()
        records = self._known.get(key)
        if records is None:
            with no_fork:
                records = tuple(self.read(key))
                if self._held > _MOST_IN_MEMORY:
                    self._forget()
                self._known[key] = records
                self._held += 1 + len(records)
        return records

    def read(self, key: Key | None) -> list[Record]:
        if key is None or time.monotonic() >= self._read_at:
            try:
                stored = database_file.read(self.path, key) if self._look() else []
            except OSError as error:
                self._read_at = time.monotonic() + _RETRY_SECONDS
                report_trouble(self.folder, f"cannot read the tuning in {self.path}: {error}")
            else:
                return _latest(stored + _matching(self._unsaved, key))
        return _latest(_matching(self._unsaved, key))

    def save(self, record: Record) -> None:
        try:
            record = from_entry(to_entry(record))  # never write what could not be read back
        except ValueError as error:
            report_trouble(self.folder, f"cannot keep the tuning of {record.key.layer}: {error}")
            return
        self._unsaved = _latest([*self._unsaved, record])[-_MOST_IN_MEMORY:]
        self._forget()
        if time.monotonic() >= self._write_at:
            try:
                self.write([])
            except OSError as error:
                self._write_at = time.monotonic() + _RETRY_SECONDS
                message = f"cannot write {self.path}, so tuning ends with this process: {error}"
                report_trouble(self.folder, message)

    def write(self, records: list[Record]) -> None:
        database_file.write(self.path, self._unsaved + records)
        self._stamp, self._read_at = object(), float("-inf")
        self._unsaved = []
        self._forget()

    def _poll(self) -> None:
        stamp = self._look()
        retry = float("-inf") < self._read_at <= time.monotonic()
        if stamp != self._stamp or retry:
            with no_fork:
                self._stamp = stamp
                self._forget()
                if retry:
                    self._read_at = float("-inf")
        self._poll_at = time.monotonic() + _POLL_SECONDS

    def _look(self) -> object:
        """Something that changes when the file does, or None if there is no file."""
        try:
            status = self.path.stat()
        except OSError:
            return None
        if abs(time.time() - status.st_mtime) < _CLOCK_TICK_SECONDS:
            return object()  # a second write within the tick would leave the same time
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _forget(self) -> None:
        self._known, self._held = {}, 0


def _matching(records: list[Record], key: Key | None) -> list[Record]:
    return [record for record in records if key is None or record.key == key]


def _latest(records: Iterable[Record]) -> list[Record]:
    """The last record of each key, size and limit."""
    return list({record[:3]: record for record in records}.values())


tuning_database = TuningDatabase()
