"""Our own log, as `faltung.api.log` writes it under FALTUNG_VERBOSE."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from faltung.api.log import MARKER
from faltung.bench.notations.reading import Reading
from faltung.problem.activation import ActivationLike, Clip, LeakyReLU
from faltung.problem.checks import choice
from faltung.problem.dtypes import BYTES
from faltung.problem.problem import Problem
from faltung.problem.quantization import Encoding
from faltung.system.environment import parse_flag

# Up to the key that follows the problem, so that repeated calls give equal text.
_ENTRY = re.compile(rf"{MARKER} (plan|call) (.*? (ms|origin)=|.*)")


def recognises(text: str) -> bool:
    return _ENTRY.search(text) is not None


def read(text: str, reading: Reading) -> None:
    reading.each_entry(text, MARKER, _ENTRY, partial(_add, reading))


def parse_activation(text: str) -> ActivationLike:
    """A name, leaky_relu:SLOPE or clip:LOW:HIGH."""
    match text.split(":"):
        case ["leaky_relu", slope]:
            return LeakyReLU(float(slope))
        case ["clip", low, high]:
            return Clip(float(low), float(high))
    return text


def _integers(text: str) -> list[int]:
    return [int(part) for part in text.split("x")]


def _padding(text: str) -> list[int | list[int]]:
    ends = [[int(end) for end in axis.split(":")] for axis in text.split("x")]
    return [pair[0] if len(pair) == 1 else pair for pair in ends]


def _encoding(text: str) -> Encoding:
    x, w, y, residual, y_dtype, scaled_residual, _ = text.split(":")  # only graphs set the last
    zeros = int(x), None if w == "None" else int(w), int(y), int(residual)
    y_dtype = choice("its dtype", y_dtype, ["int32", "float32", *BYTES])
    return Encoding(*zeros, y_dtype, parse_flag(scaled_residual))


_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["x_shape", "w_shape", "stride", "dilation", "output_padding"], _integers),
    **dict.fromkeys(["x_strides", "w_strides", "y_strides", "residual_strides"], _integers),
    **dict.fromkeys(["padding_mode", "direction", "dtype", "data_format", "memory_format"], str),
    **dict.fromkeys(["transposed", "bias", "residual", "packed"], parse_flag),
    **dict.fromkeys(["groups", "bias_stride"], int),
    **dict.fromkeys(["w_dtype", "residual_dtype", "device"], str),
    "quantization": _encoding,
    "padding": _padding,
    "activation": parse_activation,
}


def _add(reading: Reading, entry: str) -> None:
    if not entry.endswith((" ms=", " origin=")):
        raise ValueError("the line is cut short: ms= or origin= should follow the problem")
    _, event, *words, _ = entry.split()
    settings = {}
    for word in words:
        key, _, value = word.partition("=")
        if key not in _PARSERS:
            raise ValueError(f"unknown key {key!r}; the keys are {', '.join(_PARSERS)}")
        try:
            settings[key] = _PARSERS[key](value)
        except ValueError as error:
            raise ValueError(f"{key} is {value!r}: {error}") from None
    if missing := [key for key in ("x_shape", "w_shape") if key not in settings]:
        raise ValueError(f"the line lacks {' and '.join(missing)}")
    if "quantization" not in settings:
        settings["dtype"] = reading.types([settings.get("dtype", "float32")]).x
    reading.add(Problem(**settings), count=int(event == "call"))
