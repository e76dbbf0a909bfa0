"""Options: the environment, overridden by `configure`, overridden by `options`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypedDict, Unpack

from faltung.pickles import stored
from faltung.problem.checks import choice, flag, integer
from faltung.system.cores import usable_cores
from faltung.system.environment import parse_flag, read_variable

MAX_THREADS = 1024


@stored("Options")
class Options(NamedTuple):
    """Everything besides the problem that decides a plan."""

    search: str = "heuristic"
    numerics: str = "fast"
    deterministic: bool = False
    workspace_limit: int | None = None
    algorithm: str | None = None
    threads: int = 1
    allow_tf32: bool = False
    precision: str = "float32"

    @property
    def allows_bfloat16(self) -> bool:
        """Whether float32 factors may be rounded to it."""
        return self.precision == "bfloat16" and self.numerics != "strict"


class Changes(TypedDict, total=False):
    search: str
    numerics: str
    deterministic: bool
    workspace_limit: int | None
    algorithm: str | None
    threads: int | None
    allow_tf32: bool
    precision: str


@contextmanager
def options(**changes: Unpack[Changes]) -> Iterator[Options]:
    """Override some options within a `with` block, for this thread or task alone.

    search: "heuristic" ranks plans by a cost model, and "measure" times the promising ones.
    numerics: "fast", or "strict" for direct summation with full products.
    deterministic: a sample's bits depend on neither the threads nor the rest of the batch.
    workspace_limit: the most scratch memory that a plan may book, in bytes; None for no limit.
    algorithm: a name to force; a call raises where it does not apply. None lets the planner pick.
    threads: how many to run on; None for all usable cores.
    allow_tf32: a GPU may cut float32 operands to 11 significant bits, for its tensor cores.
    precision: "bfloat16" lets a CPU round float32 factors to it, where that is faster.
    """
    outer = _scope.get()
    token = _scope.set(_Scope((outer.changes if outer else {}) | _checked(changes)))
    try:
        yield current_options()
    finally:
        _scope.reset(token)


def configure(**changes: Unpack[Changes]) -> None:
    """Set the defaults of the process, which all threads see. Takes what `options` takes."""
    global _defaults, _threads_configured
    checked = _checked(changes)
    _defaults = default_options()._replace(**checked)
    if "threads" in changes:
        _threads_configured = changes["threads"] is not None


def default_options() -> Options:
    """Those of the process, outside any `with` block."""
    global _defaults
    if _defaults is None:
        _defaults = _from_environment()
        _unchosen_threads()  # now, since Dask for one changes OMP_NUM_THREADS later
    return _defaults


def current_options() -> Options:
    """The options that a call made here and now runs under."""
    defaults, scope = _defaults or default_options(), _scope.get()
    return defaults if scope is None else scope.over(defaults)


def threads_were_chosen(current: Options) -> bool:
    scope = _scope.get()
    in_scope = scope is not None and "threads" in scope.changes
    return in_scope or _threads_configured or current.threads != _unchosen_threads()


def process_threads() -> int:
    """How many all calls together may run on, unless one alone asks for more."""
    return min(_unchosen_threads() or _from_environment().threads, MAX_THREADS)


@cache
def _unchosen_threads() -> int | None:
    """Their number if nobody has asked for any."""
    return None if os.environ.get("FALTUNG_NUM_THREADS") else usable_cores()


class _Scope:
    def __init__(self, changes: dict[str, Any]) -> None:
        self.changes = changes
        self._latest = Options(), Options()._replace(**changes)

    def over(self, defaults: Options) -> Options:
        seen, merged = self._latest
        if seen is not defaults:
            merged = defaults._replace(**self.changes)
            self._latest = defaults, merged
        return merged


def _algorithm(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    raise TypeError(f"algorithm must be a name or None, got {value!r}")


def _workspace_limit(value: object) -> int | None:
    return None if value is None else integer("workspace_limit", value, minimum=0)


def _threads(value: object) -> int:
    count = usable_cores() if value is None else integer("threads", value, minimum=1)
    return min(count, MAX_THREADS)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "search": lambda value: choice("search", value, ["heuristic", "measure"]),
    "numerics": lambda value: choice("numerics", value, ["fast", "strict"]),
    "deterministic": lambda value: flag("deterministic", value),
    "workspace_limit": _workspace_limit,
    "algorithm": _algorithm,
    "threads": _threads,
    "allow_tf32": lambda value: flag("allow_tf32", value),
    "precision": lambda value: choice("precision", value, ["float32", "bfloat16"]),
}


def _checked(changes: Mapping[str, Any]) -> dict[str, Any]:
    for name in changes.keys() - _CHECKS.keys():
        raise TypeError(f"unknown option {name!r}; the options are {', '.join(_CHECKS)}")
    return {name: _CHECKS[name](value) for name, value in changes.items()}


def _from_environment() -> Options:
    def read(variable: str, option: str, parse: Callable[[str], Any]) -> Any:
        default = Options._field_defaults[option]
        return read_variable(variable, lambda text: _CHECKS[option](parse(text)), default)

    threads = read_variable("FALTUNG_NUM_THREADS", lambda text: _threads(int(text)), None)
    return Options(
        search=read("FALTUNG_SEARCH", "search", str.lower),
        numerics=read("FALTUNG_NUMERICS", "numerics", str.lower),
        deterministic=read("FALTUNG_DETERMINISTIC", "deterministic", parse_flag),
        workspace_limit=read("FALTUNG_WORKSPACE_LIMIT", "workspace_limit", int),
        threads=_threads(threads),
        allow_tf32=read("FALTUNG_ALLOW_TF32", "allow_tf32", parse_flag),
        precision=read("FALTUNG_PRECISION", "precision", str.lower),
    )


_defaults: Options | None = None  # read on first use, so the environment may be set after import
_threads_configured = False
_scope: ContextVar[_Scope | None] = ContextVar("faltung.options", default=None)
