"""Problems whose workspace could not be allocated. This process alone plans them with less."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress

from faltung.problem.nest import Nest
from faltung.problem.options import Options

_MOST_ENTRIES = 1024


class Shortages:
    def __init__(self) -> None:
        self._limits: dict[tuple[Nest, Hashable, str | None], int] = {}

    def note(self, nest: Nest, target: Hashable, options: Options, limit: int) -> None:
        self._limits[nest, target, options.algorithm] = limit
        if len(self._limits) > _MOST_ENTRIES:
            with suppress(KeyError, RuntimeError):  # another thread came between
                del self._limits[next(iter(self._limits))]

    def restrict(self, nest: Nest, target: Hashable, options: Options) -> Options:
        limit = self._limits.get((nest, target, options.algorithm)) if self._limits else None
        return options if limit is None or options.deterministic else within(options, limit)

    def clear(self) -> None:
        self._limits.clear()


def within(options: Options, limit: int) -> Options:
    """A shortage is no fact about the machine, so nothing is measured and stored under it."""
    if options.workspace_limit is not None:
        limit = min(limit, options.workspace_limit)
    return options._replace(workspace_limit=limit, search="heuristic")


shortages = Shortages()
