"""From a subcommand's arguments to the layers that it works on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TypeVar

import faltung
from faltung.cli.console import USAGE_STATUS, fail, warn, with_progress
from faltung.cli.layers import DIRECTIONS, Layer
from faltung.cli.notations.reading import WorkloadError
from faltung.cli.precision import NO_GRADIENTS
from faltung.cli.workloads import Workload, load_workload
from faltung.planner.backends import backend_of, target_of
from faltung.planner.planner import check_known
from faltung.problem.options import current_options

T = TypeVar("T")


@dataclass(frozen=True)
class Skipped:
    layer: Layer
    reason: str


def select(
    source: Sequence[str] | Workload,
    patterns: Sequence[str] | None,
    directions: Sequence[str] | None,
    batch: int | None,
    layout: str | None,
    packed: bool | None,
    plain: bool,
    dtype: str | None,
    device: str | None = None,
) -> Workload:
    """Its layers are grouped by direction. What is None stays as the source has it."""
    if plain:
        layout, packed = layout or "contiguous", bool(packed)
    try:
        workload = (
            source if isinstance(source, Workload) else load_workload(source, dtype and str(dtype))
        )
    except WorkloadError as error:
        fail(str(error), USAGE_STATUS)
    for note in workload.notes:
        warn(note)

    layers = _matching(workload, patterns)
    asked = directions or [layer.direction for layer in layers]
    try:
        chosen = [
            layer.but(batch, layout and str(layout), packed)
            for direction in DIRECTIONS
            if direction in asked or "all" in asked
            for layer in _towards(layers, direction)
        ]
    except ValueError as error:
        fail(f"{workload.name}: {error}", USAGE_STATUS)
    if not chosen:
        fail(f"{NO_GRADIENTS}; use --direction forward, or a floating-point --dtype", USAGE_STATUS)
    if set(directions or ()) - {"forward"} and any(layer.problem.quantization for layer in layers):
        warn(f"{NO_GRADIENTS}, so its layers run forward only")
    return replace(workload, layers=_on_device(chosen, device))


def _on_device(layers: list[Layer], device: str | None) -> list[Layer]:
    """All on one device, which exists and has the algorithm that is forced, if one is."""
    try:
        if device is not None:
            layers = [
                replace(each, problem=replace(each.problem, device=device)) for each in layers
            ]
        if len(devices := {layer.problem.device for layer in layers}) > 1:
            raise ValueError(f"the layers are on {' and '.join(sorted(devices))}; choose one")
        check_known(current_options().algorithm, backend_of(target_of(*devices)))
    except (ImportError, TypeError, ValueError) as error:
        fail(f"{error} (see --device)", USAGE_STATUS)
    return layers


def run_each(layers: Sequence[Layer], work: Callable[[Layer], T]) -> list[T | Skipped]:
    """One layer that cannot run does not cost the others their turn."""
    results: list[T | Skipped] = []
    for layer in with_progress(layers):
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


def _matching(workload: Workload, patterns: Sequence[str] | None) -> list[Layer]:
    names = dict.fromkeys(layer.name for layer in workload.layers)
    for pattern in patterns or []:
        if not any(_matches(name, [pattern]) for name in names):
            fail(
                f"no layer matches {pattern!r}; {workload.name} has {', '.join(names)}",
                USAGE_STATUS,
            )
    return [layer for layer in workload.layers if _matches(layer.name, patterns or ["*"])]


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _towards(layers: list[Layer], direction: str) -> list[Layer]:
    """Those written in this direction. If none are, those of the first direction that has some."""
    written = {layer.direction for layer in layers}
    origin = next(other for other in (direction, *DIRECTIONS) if other in written)
    return [
        layer.towards(direction)
        for layer in layers
        if layer.direction == origin and (direction == "forward" or not layer.problem.quantization)
    ]
