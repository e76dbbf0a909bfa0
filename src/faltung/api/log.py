"""FALTUNG_VERBOSE: a line for each plan and each call, which `faltung bench` can replay.

A line is words of the form key=value, with nothing that a shell would mangle in a paste. The
keywords of `Problem` come first, less those at their defaults.
"""

from __future__ import annotations

import sys
from dataclasses import fields
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from faltung.problem.activation import Activation
from faltung.problem.problem import Problem
from faltung.problem.quantization import Encoding
from faltung.system.environment import parse_flag, read_variable

if TYPE_CHECKING:
    from logging import Logger

MARKER = "faltung_verbose"


@cache
def is_verbose() -> bool:
    """Whether FALTUNG_VERBOSE asks for the log."""
    return read_variable("FALTUNG_VERBOSE", parse_flag, False)


def log_plan(problem: Problem, description: str, origin: str) -> None:
    _emit(f'{MARKER} plan {spell(problem)} origin={origin} plan="{description}"')


def log_call(problem: Problem, description: str, seconds: float) -> None:
    _emit(f'{MARKER} call {spell(problem)} ms={seconds * 1e3:.4f} plan="{description}"')


@lru_cache(maxsize=256)
def spell(problem: Problem) -> str:
    """The words from which an equal problem can be made."""
    plainest = _plainest(problem.rank)
    values = {field.name: getattr(problem, field.name) for field in fields(problem) if field.init}
    return " ".join(
        f"{name}={_word(value)}"
        for name, value in values.items()
        if name in ("x_shape", "w_shape") or value != getattr(plainest, name)
    )


@cache
def _plainest(rank: int) -> Problem:
    ones = (1,) * (rank + 2)
    return Problem(ones, ones)


def _word(value: object) -> str:
    match value:
        case bool():
            return str(int(value))
        case Activation(kind, parameters):
            return ":".join([kind, *map(repr, parameters)])
        case Encoding():
            return ":".join(_word(part) for part in vars(value).values())
        case ((_, _), *_) if isinstance(value, tuple):
            return "x".join(str(a) if a == b else f"{a}:{b}" for a, b in value)
        case tuple():
            return "x".join(map(str, value))
    return str(value)


def _emit(line: str) -> None:
    # Asked each time: a handler of our own would double the lines once the user adds one.
    logger = _logger()
    if logger.hasHandlers():
        logger.info(line)
    elif sys.stderr is not None:
        sys.stderr.write(f"{line}\n")


@cache
def _logger() -> Logger:
    import logging  # Only those who ask for the log pay for the import.

    logger = logging.getLogger("faltung")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    return logger
