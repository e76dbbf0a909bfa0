"""What all readers share: text from bytes, the place of an error, and the layers found so far."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from faltung.bench.errors import UsageError
from faltung.bench.layers import Layer, label
from faltung.bench.precision import NO_GRADIENTS, Types, dtype_name, in_types
from faltung.problem.dtypes import BYTES, HALVES
from faltung.problem.problem import Problem
from faltung.problem.text import plain
from faltung.system.files import read_bytes, read_stream

T = TypeVar("T", bound=Hashable)

# Each is checked before the work that it bounds.
_MOST_BYTES, _MOST_LINES = 128 << 20, 2_000_000  # Of one text.
_MOST_ENTRIES = 20_000  # Of a workload. Those of a table or a log that are equal count once.
LONGEST_ENTRY = 4096  # Characters.

_DTYPES = {
    "f32": "float32",
    "fp32": "float32",
    "f64": "float64",
    "fp64": "float64",
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "bfp16": "bfloat16",
    "s8": "int8",
    "u8": "uint8",
    "s32": "int32",
}
_OTHER_DTYPE = re.compile(r"(b?float|u?int|[su]|b?fp?)\d\w*")
_NOT_UTF8 = (
    'not a text file in UTF-8; save it as "CSV UTF-8" from a spreadsheet, as UTF-8 from an editor, '
    "or with Out-File -Encoding utf8 in PowerShell"
)
# A terminal's colours, and the fences of a block that was copied from Markdown.
_COLOUR, _FENCE = re.compile(r"\x1b\[[0-9;]*m"), re.compile(r"```(?<![^\n]```)\w*$", re.MULTILINE)


class WorkloadError(UsageError):
    """A workload cannot be read. The message says where and why."""


class _MissingDtypeError(Exception):
    """A line is in order, but faltung cannot run it."""


class Reading:
    """Gathers the layers of one workload, and notes on whatever was changed or left out."""

    def __init__(self, source: str, folder: Path = Path(), dtype: str | None = None) -> None:
        self.source = source
        self.folder = folder  # Where the files lie that the text names.
        self._dtype = dtype
        self._place, self._repeats, self._entries = source, 1, 0
        self._counts: dict[Layer, int] = {}
        self._noted: Counter[str] = Counter()
        self._first_noted: dict[str, str] = {}

    @contextmanager
    def line(self, number: int, repeats: int = 1) -> Iterator[None]:
        """Errors and notes from within belong to this line, which stands for `repeats` lines."""
        self._place, self._repeats = f"{self.source}, line {number}", repeats
        place = self._place
        self._check_entries(1)
        self._entries += 1
        try:
            yield
        except _MissingDtypeError as missing:
            self.note(str(missing))
        except WorkloadError:
            raise
        except (ValueError, TypeError) as error:
            raise WorkloadError(plain(f"{place}: {error}")) from None

    def each_distinct(self, entries: Iterable[tuple[int, T]], parse: Callable[[T], None]) -> None:
        """Parse each entry once, however often it is repeated. They come with their lines."""
        first: dict[T, int] = {}
        repeats: Counter[T] = Counter()
        for number, entry in entries:
            if first.setdefault(entry, number) == number:
                self._check_entries(len(first))
            repeats[entry] += 1
        for entry, number in first.items():
            with self.line(number, repeats[entry]):
                parse(entry)

    def each_entry(
        self, text: str, keyword: str, entry: re.Pattern[str], parse: Callable[[str], None]
    ) -> None:
        """Parse what `entry` finds in the lines of a log. It always holds the `keyword`."""

        def found() -> Iterator[tuple[int, str]]:
            for number, line in enumerate(text.split("\n"), 1):
                if keyword in line and not line.startswith("#"):
                    for match in entry.finditer(line):
                        yield number, match[0]

        self.each_distinct(found(), lambda each: parse(limited("the entry", each)))

    def add(
        self,
        problem: Problem,
        name: str = "",
        count: int = 1,
        direction: str = "",
        types: Types | None = None,
    ) -> None:
        """With a count of 0, the layer counts once unless some other line counts it."""
        direction = direction or problem.direction
        if self._dtype:
            types = None if self._dtype == dtype_name(problem) else Types.named(self._dtype)
        if types and types.x in BYTES and direction != "forward":
            raise _MissingDtypeError(f"a gradient is left out, because {NO_GRADIENTS}")
        problem = in_types(problem, types) if types else problem
        layer = Layer(plain(name) or label(problem), 0, problem).towards(direction)
        self._counts[layer] = self._counts.get(layer, 0) + count * self._repeats

    def _check_entries(self, more: int) -> None:
        if self._entries + more > _MOST_ENTRIES:
            raise WorkloadError(
                f"{self.source}: too many layers; the limit is {_MOST_ENTRIES} entries that differ"
            )

    def note(self, message: str) -> None:
        message = plain(message)
        self._first_noted.setdefault(message, self._place)
        self._noted[message] += self._repeats

    def types(self, written: Sequence[str]) -> Types:
        """Ours, for one type or those of x, w and y. The line is left out if there are none."""
        names = [dtype_called(name) for name in written]
        if len(names) not in (1, 3):
            raise ValueError(f"{':'.join(written)} is neither one type nor three")
        types = Types(*names * (3 // len(names)))
        if types.exist or self._dtype:
            return types
        for half in HALVES:
            if set(types) == {half, "float32"}:
                self.note(f"{half} with float32 runs as {half} throughout")
                return Types.named(half)
        raise _MissingDtypeError(
            f"left out, because faltung has no {' with '.join(dict.fromkeys(names))}; "
            "--dtype float32 takes the shapes all the same"
        )

    @property
    def layers(self) -> list[Layer]:
        """In order of appearance. Two that would share a name and a direction are numbered."""
        seen: Counter[tuple[str, str]] = Counter()
        layers = []
        for layer, count in self._counts.items():
            key = layer.name, layer.direction
            seen[key] += 1
            name = layer.name if seen[key] == 1 else f"{layer.name}.{seen[key]}"
            layers.append(replace(layer, name=name, count=max(count, 1)))
        return layers

    @property
    def notes(self) -> list[str]:
        return [
            f"{self._first_noted[message]}{f' and {lines - 1} more' * (lines > 1)}: {message}"
            for message, lines in self._noted.items()
        ]


def dtype_called(text: str) -> str:
    name = _DTYPES.get(text.lower(), text.lower())
    if not _OTHER_DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is not a data type")
    return name


def limited(what: str, text: str, longest: int = LONGEST_ENTRY) -> str:
    if len(text) > longest:
        raise ValueError(f"{what} has {len(text)} characters; the limit is {longest}")
    return text


def read_text(path: Path | None, most: int = _MOST_BYTES, what: str = "a text") -> str:
    """From a file, or for None from standard input."""
    source = "standard input" if path is None else str(path)
    try:
        if path is None:
            return decode(read_stream(sys.stdin.buffer, source, most, what), source)
        return decode(read_bytes(path, most, what), source)
    except OSError as error:
        raise WorkloadError(f"{source}: {error.strerror}") from None
    except ValueError as error:
        raise WorkloadError(str(error)) from None


def decode(data: bytes, source: str) -> str:
    """Text with plain line ends and no colours."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise WorkloadError(f"{source}, line {line}: {_NOT_UTF8}") from None
    if "\0" in text[:1024]:
        raise WorkloadError(f"{source}: {_NOT_UTF8}")
    # Files that were joined have a byte order mark at each seam.
    text = text.replace("\ufeff", "").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > _MOST_LINES:
        raise WorkloadError(f"{source}: too many lines; the limit is {_MOST_LINES}")
    return _FENCE.sub("", _COLOUR.sub("", text))


def has_marked_line(text: str, marker: re.Pattern[str]) -> bool:
    """Whether the marker is in a line that is no comment."""
    start = 0
    while found := marker.search(text, start):
        if not text.startswith("#", text.rfind("\n", 0, found.start()) + 1):
            return True
        start = text.find("\n", found.end()) + 1 or len(text)
    return False


def whole_number(name: str, text: str, least: int = 1) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise ValueError(f"{name} is {text!r}; expected an integer from {least} up")
    return int(text)
