"""A command's work on each layer in turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

import faltung
from faltung.bench.layers import Layer
from faltung.cli.console import fail, warn
from faltung.cli.status import doing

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
    """Yield each layer, and name it in the status line meanwhile."""
    for number, layer in enumerate(layers, 1):
        with doing(f"{number} of {len(layers)}, {name(layer)}"):
            yield layer
