"""What tuning remembers, and its JSON form, which the database and its exports share."""

from __future__ import annotations

import json
import reprlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

# Raise it only for a change that an earlier release would misread. Readers skip unknown fields.
FORMAT_VERSION = 1
_FORMAT_NAME = "faltung-tuning"
_LONGEST_TEXT = 1000
_MOST_AXES = 16


class Decision(NamedTuple):
    algorithm: str
    configuration: str
    math: str
    threads: int
    seconds: float


class Key(NamedTuple):
    layer: str
    machine: str
    threads: int
    kernel_version: int


class Record(NamedTuple):
    key: Key
    size: tuple[int, ...]
    workspace_limit: int | None
    decision: Decision


def to_entry(record: Record) -> str:
    """One line of ASCII."""
    place = {"size": record.size, "workspace_limit": record.workspace_limit}
    entry = record.key._asdict() | place | {"decision": record.decision._asdict()}
    return json.dumps(entry, default=int)  # for NumPy's integers


def from_entry(text: str | bytes) -> Record:
    return _record(_parse(text))


def to_export(records: Iterable[Record]) -> str:
    """One entry a line, so that exports can be compared and edited."""
    entries = ",".join(f"\n  {to_entry(record)}" for record in records)
    return (
        f'{{"format": "{_FORMAT_NAME}", "version": {FORMAT_VERSION}, "entries": [{entries}\n]}}\n'
    )


def from_export(text: str) -> list[Record]:
    document = _parse(text.removeprefix("\ufeff"))
    if not isinstance(document, dict) or document.get("format") != _FORMAT_NAME:
        raise ValueError(f'not a tuning export: expected an object with "format": "{_FORMAT_NAME}"')
    version = _integer(document, "version", 1)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"the export has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade faltung"
        )
    entries = _field(document, "entries")
    _require(isinstance(entries, list), "entries", "a list", entries)
    records = []
    for number, entry in enumerate(entries, 1):
        try:
            records.append(_record(entry))
        except ValueError as error:
            layer = entry.get("layer") if isinstance(entry, dict) else None
            name = f" ({layer[:120]!r})" if isinstance(layer, str) else ""
            raise ValueError(f"entry {number}{name}: {error}") from None
    return records


def _parse(text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _record(entry: Any) -> Record:
    _require(isinstance(entry, dict), "the entry", "an object", entry)
    key = Key(
        _text(entry, "layer"),
        _text(entry, "machine"),
        _integer(entry, "threads", 1),
        _integer(entry, "kernel_version", 0),
    )
    size, limit = _field(entry, "size"), _field(entry, "workspace_limit")
    fits = isinstance(size, list) and len(size) <= _MOST_AXES
    fits = fits and all(type(extent) is int and 0 <= extent < 1 << 63 for extent in size)
    _require(fits, "size", f"a list of up to {_MOST_AXES} integers, none negative", size)
    fits = limit is None or (type(limit) is int and limit >= 0)
    _require(fits, "workspace_limit", "null or a number of bytes", limit)
    return Record(key, tuple(size), limit, _decision(_field(entry, "decision")))


def _decision(fields: Any) -> Decision:
    _require(isinstance(fields, dict), "decision", "an object", fields)
    seconds = _field(fields, "seconds")
    fits = type(seconds) in (int, float) and 0 <= seconds <= sys.float_info.max
    _require(fits, "seconds", "a finite number, not negative", seconds)
    return Decision(
        _text(fields, "algorithm"),
        _text(fields, "configuration"),
        _text(fields, "math"),
        _integer(fields, "threads", 1),
        float(seconds),
    )


def _text(fields: dict[str, Any], name: str) -> str:
    value: str = _field(fields, name)
    fits = isinstance(value, str) and len(value) <= _LONGEST_TEXT and value.isprintable()
    _require(fits, name, f"printable text of up to {_LONGEST_TEXT} characters", value)
    return value


def _integer(fields: dict[str, Any], name: str, least: int) -> int:
    value: int = _field(fields, name)
    fits = type(value) is int and least <= value < 1 << 63
    _require(fits, name, f"a 64-bit integer of at least {least}", value)
    return value


def _field(fields: dict[str, Any], name: str) -> Any:
    if name not in fields:
        raise ValueError(f"{name} is missing")
    return fields[name]


def _require(holds: bool, name: str, expected: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")
