"""Run one layer on faltung and its peers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import faltung
from faltung.cli.cases import Case
from faltung.cli.console import warn
from faltung.cli.layers import Layer
from faltung.cli.peers import Peer
from faltung.cli.timing import Call, time_interleaved

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}  # The accuracy that the engine promises.


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int
    verify: bool
    peers: Mapping[str, Peer]


@dataclass(frozen=True)
class Measured:
    layer: Layer
    plan: faltung.Plan
    seconds: float
    peer_seconds: Mapping[str, float]  # Only the peers that can run the layer.
    error: float | None

    @property
    def speed_up(self) -> float:
        """Over the fastest peer, of which there must be one."""
        return min(self.peer_seconds.values()) / self.seconds

    @property
    def wrong(self) -> bool:
        tolerance = TOLERANCES[self.layer.problem.dtype]
        return self.error is not None and not self.error <= tolerance  # NaN is wrong too.


@dataclass(frozen=True)
class Total:
    """A weighted sum of layers. A peer is in it only if it ran them all."""

    count: int
    seconds: float
    flops: float
    peer_seconds: dict[str, float]
    speed_up: float | None  # Over whichever peer is fastest on each layer.

    @classmethod
    def of(cls, results: Sequence[Measured], weighted: bool = True) -> "Total":
        terms = [(result.layer.count if weighted else 1, result) for result in results]
        seconds = sum(count * result.seconds for count, result in terms)
        peer_seconds = {
            peer: sum(count * result.peer_seconds[peer] for count, result in terms)
            for peer in results[0].peer_seconds
            if all(peer in result.peer_seconds for result in results)
        }
        speed_up = None
        if all(result.peer_seconds for result in results):
            speed_up = sum(count * min(r.peer_seconds.values()) for count, r in terms) / seconds
        flops = sum(count * result.layer.flop for count, result in terms) / seconds
        return cls(sum(count for count, _ in terms), seconds, flops, peer_seconds, speed_up)


def measure(layer: Layer, settings: Settings) -> Measured:
    plan, case = faltung.plan(layer.problem), Case(layer.problem)
    call = case.call(plan)
    peers = {
        name: calls for name in settings.peers if (calls := _ways(name, layer, case, settings))
    }
    seconds = time_interleaved({"faltung": [call], **peers}, settings.rounds, pause=bool(peers))
    error = case.error_of(call()) if settings.verify else None
    return Measured(layer, plan, seconds.pop("faltung"), seconds, error)


def _ways(peer: str, layer: Layer, case: Case, settings: Settings) -> list[Call]:
    try:
        calls = settings.peers[peer](case, settings.threads)
        for call in calls:
            call()
    except Exception as error:  # Each engine has exceptions of its own for what it cannot run.
        cause = str(error).strip().partition("\n")[0]
        warn(f"{layer.name} ({layer.direction}): {peer} failed, and is left out: {cause}")
        return []
    return calls
