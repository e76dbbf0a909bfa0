"""What a saved model tells of itself."""

from __future__ import annotations

from typing import Any

from faltung.problem.text import plain
from faltung.saved.builds import Build
from faltung.saved.compiled import Compiled
from faltung.saved.container import Container


def describe(
    container: Container, compiled: Compiled | None, build: Build | None, status: str
) -> str:
    """The file, what runs where, and the plans of the build that runs."""
    manifest, size = container.manifest, container.memory.size / 2**20
    names = [needs.name for needs, _ in compiled.builds] if compiled else []
    lines = [
        f"{container.name}: {size:.1f} MiB, saved by faltung {manifest['release']}",
        *(f"Saved for {_spelled(call)}" for call in manifest["calls"]),
        *[f"Machine code for {', '.join(names)}"] * bool(names),
        f"It {'starts at once' if build else 'is compiled from its portable graph'}: {status}",
    ]
    parts = ["\n".join(map(plain, lines)), manifest["report"]]
    for number, graph in enumerate(build.graphs if build else (), 1):
        shapes = ", ".join("x".join(map(str, each.shape)) or "a scalar" for each in graph.inputs)
        parts.append(f"Graph {number}, for {shapes or 'no inputs'}\n{graph.description}")
    return "\n\n".join(filter(None, parts))


def _spelled(call: dict[str, Any]) -> str:
    inputs = [
        f"{name} {dtype}[{'x'.join(map(str, shape))}]" for name, (dtype, shape) in call.items()
    ]
    return ", ".join(inputs) or "any call"
