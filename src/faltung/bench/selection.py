"""The layers of a workload that were asked for, in the form that was asked for."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from faltung.bench.errors import UsageError, Warn
from faltung.bench.layers import DIRECTIONS, Layer
from faltung.bench.precision import NO_GRADIENTS
from faltung.bench.workloads import Workload, load_workload
from faltung.planner.backends import backend_of, target_of
from faltung.planner.planner import check_known
from faltung.problem.options import current_options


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
    warn: Warn = warnings.warn,
) -> Workload:
    """Its layers are grouped by direction. What is None stays as the source has it."""
    if plain:
        layout, packed = layout or "contiguous", bool(packed)
    workload = (
        source if isinstance(source, Workload) else load_workload(source, dtype and str(dtype))
    )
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
        raise UsageError(f"{workload.name}: {error}") from None
    if not chosen:
        raise UsageError(f"{NO_GRADIENTS}; use --direction forward, or a floating-point --dtype")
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
        raise UsageError(f"{error} (see --device)") from None
    return layers


def _matching(workload: Workload, patterns: Sequence[str] | None) -> list[Layer]:
    names = dict.fromkeys(layer.name for layer in workload.layers)
    for pattern in patterns or []:
        if not any(_matches(name, [pattern]) for name in names):
            raise UsageError(
                f"no layer matches {pattern!r}; {workload.name} has {', '.join(names)}"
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
