"""Where layers come from: a built-in list, a file, standard input, or the arguments themselves."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from itertools import islice
from pathlib import Path

from faltung.bench import notations
from faltung.bench.layers import Layer
from faltung.bench.notations.reading import Reading, WorkloadError, decode, read_text, whole_number
from faltung.bench.random_layers import random_layers

BUILT_IN = {
    file.name.removesuffix(".csv"): file
    for file in sorted((resources.files("faltung.bench") / "data").iterdir(), key=str)
}
PASTED = "pasted text"
RANDOM = "random"
NAMES = ", ".join([*BUILT_IN, f"{RANDOM}:SEED:COUNT"])
_RANDOM_COUNT, _MOST_RANDOM = 300, 10_000


@dataclass(frozen=True)
class Workload:
    name: str
    layers: list[Layer]
    notes: list[str]  # On what was changed or left out.

    @property
    def device(self) -> str:
        """Of its first layer. `select` sees to it that the others agree."""
        return self.layers[0].problem.device


def load_workload(words: Sequence[str], dtype: str | None = None) -> Workload:
    """The layers of the sources that the words name, or else those that they spell."""
    pasted: str | None
    if _names_source(words[0]) and not _is_program(words[0]):
        sources = list(words)
        for word in sources:
            if not _names_source(word):
                raise WorkloadError(_unknown(word))
        pasted = None
    else:
        pasted = decode(os.fsencode(" ".join(words)), PASTED)
        if "\n" not in pasted and not notations.recognises(pasted):
            raise WorkloadError(_unknown(words[0]))
        sources = [PASTED]

    reading, names = Reading("", dtype=dtype), []
    for source in sources:
        reading.source = "standard input" if source == "-" else source
        reading.folder = Path(source).parent
        if _is_random(source):
            _add_random(source, reading)
        else:
            notations.read(_text_of(source) if pasted is None else pasted, reading)
        names.append(reading.source)
    name = ", ".join(names)
    if not reading.layers:
        raise WorkloadError("\n".join(reading.notes) or f"{name}: no layers")
    return Workload(name, reading.layers, reading.notes)


def _names_source(word: str) -> bool:
    # Unlike Path's, this test takes a paste that is too long for a file name.
    return word == "-" or word in BUILT_IN or _is_random(word) or os.path.exists(word)  # noqa: PTH110


def _is_random(word: str) -> bool:
    return word.partition(":")[0] == RANDOM


def _add_random(word: str, reading: Reading) -> None:
    _, *given = word.split(":")
    try:
        if len(given) > 2:
            raise ValueError(f"expected {RANDOM}:SEED:COUNT")
        seed = whole_number("SEED", given[0], least=0) if given else 0
        count = whole_number("COUNT", given[1]) if given[1:] else _RANDOM_COUNT
        if count > _MOST_RANDOM:
            raise ValueError(f"COUNT is {count}; expected at most {_MOST_RANDOM}")
    except ValueError as error:
        raise WorkloadError(f"{word}: {error}") from None
    for layer in islice(random_layers(seed), count):
        reading.add(layer.problem, layer.name)


def _is_program(word: str) -> bool:
    """A pasted command starts with its program, which may well exist here."""
    return Path(word).name.removesuffix(".exe") in ("benchdnn", "MIOpenDriver")


def _text_of(source: str) -> str:
    if source == "-":
        return read_text(None)
    return BUILT_IN[source].read_text("utf-8") if source in BUILT_IN else read_text(Path(source))


def _unknown(word: str) -> str:
    if word.startswith("-"):
        return f"no such option: {word}"
    return (
        f"{word} is neither a file nor a built-in workload ({NAMES}), "
        "nor in a notation that faltung reads"
    )
