"""The arguments that several subcommands take, and the engine's options that they set."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

import faltung
from faltung.algorithms import ALGORITHMS
from faltung.bench.workloads import NAMES
from faltung.cli.console import USAGE_STATUS, fail
from faltung.problem.options import Options

ALGORITHM_NAMES = [algorithm.name for algorithm in ALGORITHMS]
_ON_ANY_DEVICE = [*ALGORITHM_NAMES, "vendor"]
_LAYERS, _ENGINE = "Layers", "Engine"


class DirectionChoice(StrEnum):
    FORWARD = "forward"
    DGRAD = "dgrad"
    WGRAD = "wgrad"
    ALL = "all"


class LayoutChoice(StrEnum):
    CHANNELS_LAST = "channels_last"
    CONTIGUOUS = "contiguous"


class DtypeChoice(StrEnum):
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"


class NumericsChoice(StrEnum):
    FAST = "fast"
    STRICT = "strict"


class PrecisionChoice(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"


def _layer_option(*names: str, **settings: Any) -> Any:
    return Option(*names, rich_help_panel=_LAYERS, **settings)


def _engine_option(*names: str, **settings: Any) -> Any:
    return Option(*names, rich_help_panel=_ENGINE, **settings)


WorkloadWords = Annotated[
    list[str],
    Argument(
        metavar="PROBLEM",
        show_default=False,
        help="A file, - for standard input, or pasted text: a benchdnn descriptor, ONEDNN_VERBOSE "
        "or FALTUNG_VERBOSE lines, an MIOpenDriver command, or a CSV of layers. "
        "Or an ONNX or a saved model, followed by any inputs as for run. "
        f"Or one of: {NAMES}.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else on standard output.")]

Patterns = Annotated[
    list[str] | None,
    _layer_option(
        "--layer", help="Only layers of this name, which may have wildcards. May be repeated."
    ),
]
Directions = Annotated[
    list[DirectionChoice] | None,
    _layer_option("--direction", help="May be repeated.", show_default="as written, or forward"),
]
Batch = Annotated[
    int | None, _layer_option(min=1, help="Samples in each call.", show_default="as written, or 1")
]
Layout = Annotated[
    LayoutChoice | None,
    _layer_option(help="Memory order of the images.", show_default="as written, or channels_last"),
]
Packed = Annotated[
    bool | None,
    _layer_option(
        "--packed/--unpacked",
        help="Weights prepared once, or read at each call.",
        show_default="packed if forward",
    ),
]
Plain = Annotated[bool, _layer_option("--plain", help="Short for --layout contiguous --unpacked.")]
Dtype = Annotated[
    DtypeChoice | None,
    _layer_option(help="Of every layer.", show_default="as written, or float32"),
]
Device = Annotated[
    str | None,
    _layer_option(help="cpu, cuda, or one such as cuda:1.", show_default="as written, or cpu"),
]

Threads = Annotated[
    int | None, _engine_option(min=1, help="Threads to run on.", show_default="usable cores")
]
ThreadCounts = Annotated[
    str | None,
    _engine_option(
        metavar="N[,N...]",
        help="Threads to run on. Several counts show the scaling.",
        show_default="usable cores",
    ),
]
Algorithm = Annotated[
    str | None, _engine_option(help=f"Force one of: {', '.join(_ON_ANY_DEVICE)}.")
]
Numerics = Annotated[
    NumericsChoice | None, _engine_option(help="strict allows direct summation only.")
]
Precision = Annotated[
    PrecisionChoice | None, _engine_option(help="bfloat16 lets float32 be rounded to it.")
]
Deterministic = Annotated[
    bool,
    _engine_option("--deterministic", help="Bits that depend on neither threads nor the batch."),
]
WorkspaceLimit = Annotated[
    str | None, _engine_option(metavar="BYTES", help="The most scratch memory, as in 0 or 64M.")
]


def engine_options(
    threads: int | None,
    algorithm: str | None,
    numerics: str | None,
    precision: str | None,
    deterministic: bool,
    workspace_limit: str | None,
) -> AbstractContextManager[Options]:
    """A flag that is left out leaves the environment's setting in force."""
    if algorithm is not None and algorithm not in _ON_ANY_DEVICE:
        fail(f"no algorithm is called {algorithm!r}; use {', '.join(_ON_ANY_DEVICE)}", USAGE_STATUS)
    given: dict[str, Any] = {
        "threads": threads,
        "algorithm": algorithm,
        "numerics": numerics and str(numerics),
        "precision": precision and str(precision),
        "deterministic": deterministic or None,
        "workspace_limit": None if workspace_limit is None else _byte_count(workspace_limit),
    }
    return faltung.options(**{name: value for name, value in given.items() if value is not None})


def _byte_count(text: str) -> int:
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *(?:([KMG])I?)?B?", text.strip().upper())
    if size is None:
        fail(f"--workspace-limit is {text!r}; expected bytes, as in 0, 512K or 64M", USAGE_STATUS)
    return int(float(size[1]) * (1 << 10 * " KMG".index(size[2] or " ")))


def reject_layer_flags(
    command: str,
    patterns: Sequence[str] | None,
    directions: Sequence[str] | None,
    layout: str | None,
    packed: bool | None,
    plain: bool,
    dtype: str | None,
    device: str | None,
) -> None:
    """They come in the order that `select` takes them."""
    given: dict[str, object]
    given = {"layer": patterns, "direction": directions, "layout": layout, "packed": packed}
    given |= {"plain": plain or None, "device": device}
    if dtype not in (None, "int8"):
        fail(f"{command} takes a model as a whole, and so no --dtype but int8", USAGE_STATUS)
    if names := [f"--{name}" for name, value in given.items() if value is not None]:
        fail(f"{command} takes a model as a whole, and so no {' or '.join(names)}", USAGE_STATUS)
