"""Timing that compares fairly on a machine whose speed drifts."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from time import perf_counter, sleep

from faltung.system import background

Runnable = Callable[[], object]

PAUSE_SECONDS = 0.04  # The previous engine's idle workers spin for about this long.
TURN_SECONDS = 0.02
SLICES_A_TURN = 5  # Where a change of turn costs nothing, shorter ones share the drift better.


def time_interleaved(
    engines: Mapping[str, Sequence[Runnable]], rounds: int, pause: bool = True
) -> dict[str, float]:
    """Seconds for each engine's fastest way to do the job.

    All ways take turns, so that a slow spell of the machine falls on every engine alike. Engines
    that share their threads need no `pause` between turns.
    """
    entries: list[tuple[str, Runnable, list[float]]] = [
        (engine, call, []) for engine, ways in engines.items() for call in ways
    ]
    background.wait()
    slices = 1 if pause or len(entries) == 1 else SLICES_A_TURN
    for _ in range(rounds * slices):
        for _, call, samples in entries:
            if pause:
                sleep(PAUSE_SECONDS)
            samples.extend(_take_turn(call, TURN_SECONDS / slices))
    return {
        engine: min(_first_decile(samples) for name, _, samples in entries if name == engine)
        for engine in engines
    }


def _take_turn(call: Runnable, seconds: float) -> list[float]:
    call()  # Wakes the workers and fills the caches.
    marks = [perf_counter()]
    while marks[-1] - marks[0] < seconds:
        call()
        marks.append(perf_counter())
    return [end - start for start, end in pairwise(marks)]


def _first_decile(samples: list[float]) -> float:
    """Interference only ever adds time, yet the very best sample may be luck."""
    return sorted(samples)[len(samples) // 10]
