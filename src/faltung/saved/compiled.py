"""What of a saved model runs without a compiler. Only the release that wrote it reads it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from faltung.problem.options import Options
from faltung.runtime import records
from faltung.runtime.loader import Image, load_image
from faltung.runtime.program import CompiledStep, NativeRunner
from faltung.saved import builds, routes
from faltung.saved.builds import Build, LoadedGraph, Needs
from faltung.saved.container import Block, Container
from faltung.saved.objects import read_object
from faltung.saved.routes import Choice, Means, Values

if TYPE_CHECKING:
    from faltung.ort.sessions import SessionRecord


class Compiled(NamedTuple):
    """All builds have the same graphs, under the numbers that the routes know them by."""

    routes: Choice
    sessions: Sequence[SessionRecord]
    builds: Sequence[tuple[Needs, Block]]

    def best_build(self) -> tuple[Needs, Block] | str:
        """Or else why none fits this machine."""
        objections = []
        for needs, block in sorted(self.builds, key=lambda build: build[0].merit, reverse=True):
            if not (objection := needs.objection()):
                return needs, block
            objections.append(f"its {needs.name} code {objection}")
        return ", and ".join(objections) or "it has no machine code"


class Running:
    """A build, with its code loaded and its sessions open."""

    def __init__(
        self, container: Container, compiled: Compiled, block: Block, options: Options
    ) -> None:
        self.build: Build = read_object(container, block, options)
        build, base = self.build, base_of(self.build.image)
        self._graphs = [LoadedGraph(build, record, base, options) for record in build.graphs]
        self._sessions = [record.open(options.threads) for record in compiled.sessions]
        self._routes = compiled.routes

    def run(self, values: Values, run_options: Any) -> None:
        """Add the outputs to the inputs, or raise `NotSavedError`."""
        self._routes.run(values, Means(self._graphs, self._sessions, run_options))


def layout() -> int:
    """A checksum of all records' fields, which tells apart the states between two releases."""
    ours: list[Any] = [*vars(records).values(), *vars(builds).values(), *vars(routes).values()]
    ours += [Compiled, Image, CompiledStep, NativeRunner]
    fields = [
        (kind.__module__, kind.__name__, getattr(kind, "_fields", None) or list(kind))
        for kind in ours
        if hasattr(kind, "_fields") or getattr(kind, "__module__", "") == records.__name__
    ]
    return zlib.crc32(repr(fields).encode())


_bases: dict[Any, int] = {}


def base_of(image: Image) -> int:
    """Code is never unloaded, so a model that is loaded again uses the same."""
    key = image.content, *image.links
    return _bases.get(key) or _bases.setdefault(key, load_image(image))
