"""A table of layers, as a spreadsheet saves it or a person types it."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches

from faltung.bench.layers import DIRECTIONS, usual_problem
from faltung.bench.notations.reading import (
    Reading,
    WorkloadError,
    dtype_called,
    limited,
    whole_number,
)
from faltung.bench.notations.verbose import parse_activation
from faltung.bench.precision import Types
from faltung.problem.checks import choice
from faltung.problem.geometry import PADDING_NAMES, Padding, Shape
from faltung.problem.layout import MEMORY_FORMATS
from faltung.system.environment import parse_flag

REQUIRED = ("in_channels", "out_channels", "size", "kernel")
DEFAULTS = {
    "name": "",
    "count": "1",
    "batch": "1",
    "stride": "1",
    "padding": "0",
    "dilation": "1",
    "groups": "1",
    "transposed": "0",
    "output_padding": "0",
    "direction": "forward",
    "dtype": "float32",
    "layout": "channels_last",
    "bias": "0",
    "activation": "none",
}
_COLUMNS = {name.replace("_", ""): name for name in (*REQUIRED, *DEFAULTS)}
_DELIMITERS = ",;\t|"
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # As East Asian keyboards type.
_HEADER_WITHIN = 30  # Lines. A title and a few remarks may stand above it.
_MOST_CHARACTERS, _MOST_COLUMNS, _LONGEST_CELL = 32 << 20, 1000, 1000
_LONGEST_HEADER = 1 << 17


def recognises(text: str) -> bool:
    return _find_header(text) is not None


def read(text: str, reading: Reading) -> None:
    if len(text) > _MOST_CHARACTERS:
        raise WorkloadError(
            f"{reading.source} is too large: the limit for a table is {_MOST_CHARACTERS >> 20} MiB"
        )
    start, delimiter = _find_header(text) or (0, ",")
    rows = _rows(text, start, delimiter, reading.source)
    if not (first := next(rows, None)):
        return
    with reading.line(first[0]):
        header = _header(first[1], reading)

    def take(row: Sequence[str]) -> None:
        if not _is_header_or_total(header, row):
            _add(_cells(header, row, reading), reading)

    reading.each_distinct(rows, take)


def _column(cell: str) -> str:
    return _COLUMNS.get(re.sub(r"[\s_\"'-]+", "", cell.lower()), cell)


def _find_header(text: str) -> tuple[int, str] | None:
    """The index of the line that names most columns, and what separates them."""
    lines = text.lstrip().split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]
    skipped = text[: len(text) - len(text.lstrip())].count("\n")
    known, index, delimiter = max(
        (_known_columns(line[:_LONGEST_HEADER], delimiter), -index, delimiter)
        for index, line in enumerate(lines)
        for delimiter in _DELIMITERS
    )
    return (skipped - index, delimiter) if known >= 2 else None


def _known_columns(line: str, delimiter: str) -> int:
    return len({*map(_column, line.split(delimiter, _MOST_COLUMNS))} & {*_COLUMNS.values()})


def _rows(
    text: str, start: int, delimiter: str, source: str
) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each row that says something, with the number of its first line."""
    table = io.StringIO(text.split("\n", start)[-1])
    reader = csv.reader(table, delimiter=delimiter, skipinitialspace=True)
    number = start + 1
    try:
        for row in reader:
            if any(row[_MOST_COLUMNS:]):  # A spreadsheet may save thousands of empty ones.
                raise csv.Error(f"{len(row)} columns; the limit is {_MOST_COLUMNS}")
            used = row[:_MOST_COLUMNS] if any(row) else []
            cells = tuple([cell.strip(" \t\n\xa0\u200b") for cell in used])
            remark = cells and cells[0].startswith("#") and sum(map(bool, cells)) < len(REQUIRED)
            if any(cells) and not remark:
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise WorkloadError(f"{source}, line {number}: {error}") from None


def _header(row: Sequence[str], reading: Reading) -> list[str]:
    header = [_column(limited("a heading", cell, _LONGEST_CELL)) for cell in row]
    for column in filter(None, header):
        if column not in _COLUMNS.values():
            # A misspelt column would leave a default in force, where one of remarks does no harm.
            absent = [known for known in _COLUMNS.values() if known not in header]
            if close := get_close_matches(column.lower(), absent, 1, cutoff=0.6):
                raise ValueError(f"unknown column {column!r}; if it is {close[0]}, call it that")
            reading.note(f"unknown column {column!r} is ignored")
        elif header.count(column) > 1:
            raise ValueError(f"column {column!r} appears twice")
    if missing := [column for column in REQUIRED if column not in header]:
        raise ValueError(f"the header lacks {', '.join(missing)}")
    return header


def _is_header_or_total(header: list[str], row: Sequence[str]) -> bool:
    """The header again, where files were joined, or a row of totals."""
    kernel = dict(zip(header, row, strict=False)).get("kernel", "")
    is_total = row[0].lower().startswith(("total", "sum")) and not kernel
    return is_total or (_column(kernel) == "kernel" and [_column(cell) for cell in row] == header)


def _cells(header: list[str], row: Sequence[str], reading: Reading) -> dict[str, str]:
    width = max(index for index, column in enumerate(header, 1) if column)
    if any(row[width:]):
        raise ValueError(f"{len(row)} cells, but the header has {width}")
    if len(row) < width:
        reading.note("fewer cells than the header has; the last columns take their defaults")
    cells = DEFAULTS | {
        column: limited(column, cell, _LONGEST_CELL).translate(
            {} if column == "name" else _FULL_WIDTH
        )
        for column, cell in zip(header, row, strict=False)
        if cell and (column in DEFAULTS or column in REQUIRED)
    }
    if empty := [column for column in REQUIRED if column not in cells]:
        raise ValueError(f"{empty[0]} is empty")
    return cells


def _add(cells: Mapping[str, str], reading: Reading) -> None:
    rank = len(_split(cells["size"]))
    if rank > 3:
        raise ValueError(f"size is {cells['size']!r}; expected one to three axes")

    def per_axis(column: str) -> list[str]:
        parts = _split(cells[column])
        if len(parts) not in (1, rank):
            raise ValueError(f"{column} has {len(parts)} axes, but size has {rank}")
        return parts * (rank // len(parts))

    def axes(column: str, least: int = 1) -> Shape:
        return tuple(_integer(column, part, least) for part in per_axis(column))

    def padding() -> Padding:
        if cells["padding"].lower() in PADDING_NAMES:
            return cells["padding"].lower()
        ends = [part.split(":", 1) for part in per_axis("padding")]
        return [[_integer("padding", pair[end], 0) for end in (0, -1)] for pair in ends]

    def integer(column: str) -> int:
        return _integer(column, cells[column], 1)

    def flag(column: str) -> bool:
        try:
            return parse_flag(re.sub(r"[.,]0+$", "", cells[column]))
        except ValueError as error:
            raise ValueError(f"{column} is {cells[column]!r}; {error}") from None

    direction = choice("direction", cells["direction"].lower(), [*DIRECTIONS, "all"])
    activation = cells["activation"].lower()
    problem = usual_problem(
        integer("batch"),
        (integer("in_channels"), integer("out_channels")),
        axes("size"),
        axes("kernel"),
        groups=integer("groups"),
        transposed=flag("transposed"),
        stride=axes("stride"),
        padding=padding(),
        dilation=axes("dilation"),
        output_padding=axes("output_padding", least=0),
        bias=flag("bias"),
        activation=None if activation == "none" else parse_activation(activation),
        memory_format=choice(
            "layout", re.sub("[ -]", "_", cells["layout"].lower()), MEMORY_FORMATS
        ),
    )
    types = reading.types(Types.named(dtype_called(cells["dtype"])))
    for each in DIRECTIONS if direction == "all" else [direction]:
        reading.add(problem, cells["name"], integer("count"), each, types)


def _split(cell: str) -> list[str]:
    return [part.strip() for part in re.split(r"[xX\u00d7]", cell)]


def _integer(column: str, text: str, least: int) -> int:
    """Number formats add decimals or an exponent, or group the digits. 16.000 could be two."""
    if scientific := re.fullmatch(r"(\d)(?:[.,](\d+))?[eE]\+?(\d\d?)", text):
        digits, length = scientific[1] + (scientific[2] or ""), 1 + int(scientific[3])
        if len(digits) < length:
            raise ValueError(f"{column} is {text!r}, which may be rounded; write all its digits")
        text = text if digits[length:].strip("0") else digits[:length]
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
        raise ValueError(
            f"{column} is {text!r}, which could be {text[:-4]} or {text[:-4]}000; "
            "write it with no separator"
        )
    if formatted := re.fullmatch(r"([1-9]\d{0,2}(?:[.,'\u2019\s]\d{3})+|\d+)(?:[.,]0+)?", text):
        text = re.sub(r"\D", "", formatted[1])
    return whole_number(column, text, least)
