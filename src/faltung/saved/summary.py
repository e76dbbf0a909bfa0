"""What a saved model tells of itself."""

from __future__ import annotations

from typing import Any, NamedTuple

from faltung.problem.text import plain
from faltung.saved.builds import Build, GraphRecord
from faltung.saved.compiled import Compiled
from faltung.saved.container import Container


class Summary(NamedTuple):
    """`calls` are those that it was saved for, and `graphs` have the plans that run here."""

    size: int
    release: str
    calls: list[str]
    builds: list[str]
    starts_at_once: bool
    status: str
    report: str
    graphs: list[str]

    def __str__(self) -> str:
        start = "starts at once" if self.starts_at_once else "is compiled from its portable graph"
        lines = [
            f"{self.size / 2**20:.1f} MiB, saved by faltung {self.release}",
            *(f"Saved for {call}" for call in self.calls),
            *[f"Machine code for {', '.join(self.builds)}"] * bool(self.builds),
            f"It {start}: {self.status}",
        ]
        return "\n\n".join(filter(None, ["\n".join(map(plain, lines)), self.report, *self.graphs]))


def summarise(
    container: Container, compiled: Compiled | None, build: Build | None, status: str
) -> Summary:
    manifest = container.manifest
    return Summary(
        container.memory.size,
        manifest["release"],
        list(map(_call, manifest["calls"])),
        [needs.name for needs, _ in compiled.builds] if compiled else [],
        build is not None,
        status,
        manifest["report"],
        [_graph(*each) for each in enumerate(build.graphs if build else (), 1)],
    )


def _call(inputs: dict[str, Any]) -> str:
    spelled = (f"{name} {dtype}[{_shape(shape)}]" for name, (dtype, shape) in inputs.items())
    return ", ".join(spelled) or "any call"


def _graph(number: int, record: GraphRecord) -> str:
    shapes = ", ".join(_shape(each.shape) or "a scalar" for each in record.inputs)
    return f"Graph {number}, for {shapes or 'no inputs'}\n{record.description}"


def _shape(shape: Any) -> str:
    return "x".join(map(str, shape))
