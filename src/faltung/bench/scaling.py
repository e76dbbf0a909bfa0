"""The same work on several numbers of threads."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from faltung.bench.errors import Warn
from faltung.bench.layers import Layer
from faltung.bench.measure import BASELINE, Measured, Settings, Total, measure
from faltung.bench.models import LoadedModel
from faltung.bench.whole_model import race
from faltung.problem.options import options

OURS = "faltung"


@dataclass(frozen=True)
class Scaling:
    """For each number of threads, in rising order, the seconds of each engine."""

    title: str
    seconds: Mapping[int, Mapping[str, float]]

    @property
    def engines(self) -> list[str]:
        """Those that ran on every number."""
        first, *others = self.seconds.values()
        return [name for name in first if name != BASELINE and all(name in row for row in others)]

    def speed_up(self, engine: str, threads: int) -> float:
        """Over the same engine on the fewest threads."""
        return self.seconds[min(self.seconds)][engine] / self.seconds[threads][engine]

    def efficiency(self, threads: int) -> float:
        return self.speed_up(OURS, threads) * min(self.seconds) / threads


@dataclass(frozen=True)
class Scaled:
    layer: Layer
    by_threads: Mapping[int, Measured]


def scale_layer(layer: Layer, counts: Sequence[int], settings: Settings) -> Scaled:
    """All counts in a row, so that the machine's speed drifts little between them."""
    by_threads = {}
    for threads in counts:
        with options(threads=threads):
            by_threads[threads] = measure(layer, replace(settings, threads=threads))
    return Scaled(layer, by_threads)


def summed(title: str, layers: Sequence[Scaled]) -> Scaling:
    totals = {n: Total.of([each.by_threads[n] for each in layers]) for n in layers[0].by_threads}
    return Scaling(title, {n: {OURS: t.seconds} | t.peer_seconds for n, t in totals.items()})


def scale_model(
    load: Callable[[], LoadedModel],
    threads: int,
    rounds: int,
    packages: Collection[str],
    warn: Warn,
) -> dict[str, float]:
    """A session keeps the threads that it was made under, so each count loads its own."""
    with options(threads=threads):
        return race(load(), threads, rounds, packages, warn).seconds
