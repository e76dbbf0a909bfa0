"""A benchdnn command or batch file: descriptors, and options that hold for those after them."""

import os
import re
import time
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from pathlib import Path

from faltung.bench.notations.descriptor import PAIR, epilogue, memory_format, parse_descriptor
from faltung.bench.notations.reading import Reading, WorkloadError, limited, read_text, whole_number
from faltung.system.alarm import time_limit

_DIRECTIONS = {
    "FWD_B": "forward",
    "FWD_D": "forward",
    "FWD_I": "forward",
    "BWD_D": "dgrad",
    "BWD_W": "wgrad",
    "BWD_WB": "wgrad",
}
# Each of these takes a list, and benchdnn runs every combination.
_DEFAULTS = {
    "dir": "FWD_D",
    "dt": "f32",
    "mb": "0",
    "stag": "any",
    "bia-dt": "undef",
    "attr-post-ops": "",
}
# These say how benchdnn runs, checks and reports, or what faltung chooses for itself.
_IGNORED = re.compile(
    r"-v\d+|--(alg|wtag|dtag|strides|engine|verbose|canonical|summary|start|stream-kind|impl"
    r"|(attr|mode|perf|skip|global|allow|fast|fix|max|cold|ctx|cpu|mem|memory|num|repeats|check"
    r"|execution)(-[\w-]+)?)(=.*)?"
)
_START = re.compile(rf"(?<!\S)(({PAIR.pattern}){{2}}|--batch=|--(de)?conv\b)")
# Lists multiply, and so do files that each include the next one twice.
_MOST_COMBINATIONS, _MOST_FILES, _DEEPEST_FILES = 10_000, 10_000, 50
_MOST_CHARACTERS = 4 << 20  # Of a text and all that it includes.
_LONGEST_OPTION = 65_536
_MATCHING_SECONDS = 1.0  # In all. A pattern can take exponential time.


@dataclass
class _State:
    only_counts: bool = False
    transposed: bool = False
    options: dict[str, str] = field(default_factory=dict)
    open_files: list[Path] = field(default_factory=list)
    files_read: int = 0
    characters: int = 0
    matching_seconds: float = 0.0


def recognises(text: str) -> bool:
    return _START.search(text, 0, _MOST_CHARACTERS) is not None


def read(text: str, reading: Reading) -> None:
    # The first pass only counts, so that too many layers are refused before any is made.
    _read(text, Reading(reading.source, reading.folder), _State(only_counts=True))
    _read(text, reading, _State())


def _read(text: str, reading: Reading, state: _State) -> None:
    state.characters += len(text)
    if state.characters > _MOST_CHARACTERS:
        raise WorkloadError(
            f"{reading.source} is too large: the limit for benchdnn's text, "
            f"with all that it includes, is {_MOST_CHARACTERS >> 20} MiB"
        )
    for number, line in enumerate(text.split("\n"), 1):
        for word in line.partition("#")[0].split():
            if word.startswith("-"):
                with reading.line(number):
                    _take_option(limited("an option", word, _LONGEST_OPTION), reading, state)
            elif word not in ("\\", "$") and not re.fullmatch(r"(.*[/\\])?benchdnn(\.exe)?", word):
                for values in product(*_lists(state)):
                    with reading.line(number):
                        _add(word, dict(zip(_DEFAULTS, values, strict=True)), reading, state)


def _lists(state: _State) -> list[list[str]]:
    return [state.options.get(name, default).split(",") for name, default in _DEFAULTS.items()]


def _take_option(word: str, reading: Reading, state: _State) -> None:
    name, equals, value = word.removeprefix("--").partition("=")
    value = value.strip("\"'")
    if word in ("--conv", "--deconv"):
        state.transposed = word == "--deconv"
    elif word == "--reset":
        state.options.clear()
    elif name == "batch" and value:
        _include(reading.folder / value, reading, state)
    elif name in (*_DEFAULTS, "cfg", "match") and equals:
        if name == "cfg":  # The older spelling of the types, as in u8s8f32.
            name, value = "dt", re.sub(r"(?<=\d)(?=[a-z])", ":", value)
        _check(name, value)
        state.options[name] = value or _DEFAULTS.get(name, "")
        if prod(map(len, _lists(state))) > _MOST_COMBINATIONS:
            raise ValueError(
                f"with --{name}, the lists make over {_MOST_COMBINATIONS} combinations"
            )
    elif name in _DEFAULTS:
        raise ValueError(f"{word} takes its value after '=', as in {word}={_DEFAULTS[name]}")
    elif not _IGNORED.fullmatch(word):
        raise ValueError(f"{word} is an option neither of faltung nor of benchdnn's convolutions")


def _check(name: str, value: str) -> None:
    """Here, so that an error names the option's line and not that of a descriptor."""
    if name == "match":
        try:
            re.compile(value)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"--match is {value!r}: {error}") from None
    for entry in value.split(",") if value else []:
        if name == "dir" and entry.upper() not in _DIRECTIONS:
            raise ValueError(f"--dir is {entry!r}; expected one of {', '.join(_DIRECTIONS)}")
        if name == "mb":
            whole_number("--mb", entry, least=0)


def _include(path: Path, reading: Reading, state: _State) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 (Path's test raises if the name is too long)
        raise ValueError(f"--batch names {path}, which is not a file")
    if path.resolve() in state.open_files:
        raise ValueError(f"{path} includes itself")
    state.files_read += 1
    if state.files_read > _MOST_FILES or len(state.open_files) == _DEEPEST_FILES:
        raise ValueError(f"--batch reads at most {_MOST_FILES} files, {_DEEPEST_FILES} deep")
    outer = reading.source, reading.folder
    reading.source, reading.folder = str(path), path.parent
    state.open_files.append(path.resolve())
    _read(read_text(path, _MOST_CHARACTERS, "a batch file"), reading, state)
    state.open_files.pop()
    reading.source, reading.folder = outer


def _matches(word: str, state: _State) -> bool:
    if not (pattern := state.options.get("match")):
        return True

    def give_up() -> None:
        raise ValueError(f"--match={pattern} takes over {_MATCHING_SECONDS:g} s; simplify it")

    if state.matching_seconds >= _MATCHING_SECONDS:
        give_up()
    start = time.thread_time()
    try:
        with time_limit(_MATCHING_SECONDS, give_up):
            return re.search(pattern, word) is not None
    finally:
        state.matching_seconds += time.thread_time() - start


def _add(word: str, options: dict[str, str], reading: Reading, state: _State) -> None:
    if state.only_counts:
        return
    descriptor = parse_descriptor(limited("a descriptor", word).lstrip("\"'"), state.transposed)
    if not _matches(word, state):
        return
    direction = options["dir"].upper()
    problem = replace(descriptor, batch=int(options["mb"] or 0) or descriptor.batch).problem(
        reading,
        memory_format=memory_format(options["stag"]),
        bias=direction == "FWD_B" or options["bia-dt"] != "undef",
        **epilogue(options["attr-post-ops"], reading),
    )
    types = reading.types(options["dt"].split(":"))
    reading.add(problem, descriptor.name, descriptor.count, _DIRECTIONS[direction], types)
