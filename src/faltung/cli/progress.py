"""A command's work on each layer in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

import faltung
from faltung.bench.layers import Layer
from faltung.cli.console import fail, warn

T = TypeVar("T")


@dataclass(frozen=True)
class Skipped:
    layer: Layer
    reason: str


def run_each(layers: Sequence[Layer], work: Callable[[Layer], T]) -> list[T | Skipped]:
    """One layer that cannot run does not cost the others their turn."""
    results: list[T | Skipped] = []
    for layer in with_progress(layers, attrgetter("name")):
        try:
            results.append(work(layer))
        except faltung.UnsupportedError as refusal:
            results.append(Skipped(layer, str(refusal)))
        except MemoryError as error:
            results.append(Skipped(layer, f"out of memory: {error}"))
    return results


def report_skipped(results: Sequence[object]) -> None:
    """Say what was left out, and fail if that is everything."""
    skipped = [result for result in results if isinstance(result, Skipped)]
    for result in skipped:
        warn(f"{result.layer.name} ({result.layer.direction}): {result.reason}")
    if len(skipped) == len(results):
        fail("no layer could run")


def with_progress(layers: Sequence[T], name: Callable[[T], str]) -> Iterator[T]:
    """Yield each layer under a progress bar, which is shown on a terminal only."""
    console = Console(stderr=True)
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,  # A drawing thread would compete with the code being timed.
        transient=True,
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=len(layers))
        for done, layer in enumerate(layers):
            progress.update(task, completed=done, description=name(layer), refresh=True)
            yield layer
