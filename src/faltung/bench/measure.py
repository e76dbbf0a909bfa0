"""Run one layer on faltung and its peers."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

import faltung
from faltung.bench.cases import Case, QuantizedCase
from faltung.bench.errors import UsageError, Warn
from faltung.bench.layers import Layer
from faltung.bench.peers import Peer, chosen_peers, installed_peers
from faltung.bench.precision import TOLERANCES, Types, in_types, is_narrow, may_round
from faltung.bench.timing import Runnable
from faltung.bench.workloads import Workload
from faltung.gpu import devices
from faltung.planner.peak import measure_peak_flops

BASELINE = "float32"  # faltung's own, beside a narrower type.
TF32_TOLERANCE = 2.0**-9


@dataclass(frozen=True)
class Settings:
    threads: int
    rounds: int
    verify: bool
    peers: Mapping[str, Peer]
    warn: Warn = warnings.warn


@dataclass(frozen=True)
class Measured:
    layer: Layer
    plan: faltung.Plan
    seconds: float
    peer_seconds: Mapping[str, float]  # Only the peers that can run the layer.
    error: float | None
    float32_seconds: float | None = None
    peer_errors: Mapping[str, float] = field(default_factory=dict)  # In int8, where sums saturate.

    @property
    def speed_up(self) -> float:
        """Over the fastest peer, of which there must be one."""
        return min(self.peer_seconds.values()) / self.seconds

    @property
    def tolerance(self) -> float:
        if self.plan.math == "tf32":
            return TF32_TOLERANCE
        if self.plan.math == "bfloat16":
            return TOLERANCES["bfloat16"]
        return TOLERANCES[self.layer.problem.dtype_of("out")]

    @property
    def wrong(self) -> bool:
        return self.error is not None and not self.error <= self.tolerance  # NaN is wrong too.


@dataclass(frozen=True)
class Total:
    """A weighted sum of layers. A peer is in it only if it ran them all."""

    count: int
    seconds: float
    flops: float
    peer_seconds: dict[str, float]
    speed_up: float | None  # Over whichever peer is fastest on each layer.
    float32_seconds: float | None = None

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
        wide = [count * r.float32_seconds for count, r in terms if r.float32_seconds is not None]
        baseline = sum(wide) if len(wide) == len(terms) else None
        return cls(sum(n for n, _ in terms), seconds, flops, peer_seconds, speed_up, baseline)


def case_for(problem: faltung.Problem) -> Case:
    if problem.device != "cpu":
        from faltung.bench.gpu import GpuCase  # It loads PyTorch.

        return GpuCase(problem)
    return QuantizedCase(problem) if problem.quantization else Case(problem)


def peers_for(workload: Workload, packages: list[str] | None, warn: Warn) -> dict[str, Peer]:
    if workload.device == "cpu":
        problems = [layer.problem for layer in workload.layers]
        return (
            chosen_peers(packages, problems, warn) if packages else installed_peers(problems, warn)
        )
    from faltung.bench.gpu import library_calls  # It loads PyTorch.

    if set(packages or ()) - {"torch"}:
        raise UsageError("on a GPU the only peer is torch, with the vendor's library")
    return {devices.gpu(workload.device).target.library: library_calls}


def peak_flops_for(workload: Workload, threads: int) -> float:
    if workload.device == "cpu":
        return measure_peak_flops(threads)
    from faltung.bench import gpu

    return gpu.measure_peak_flops(workload.layers[0].problem)


def measure(layer: Layer, settings: Settings) -> Measured:
    plan, case = faltung.plan(layer.problem), case_for(layer.problem)
    call = case.call(plan)
    peers = {
        name: calls for name in settings.peers if (calls := _ways(name, layer, case, settings))
    }
    engines: dict[str, list[Runnable]] = {"faltung": [call], **_baseline(layer.problem), **peers}
    seconds = case.time(engines, settings.rounds, pause=bool(peers))
    ours, baseline = seconds.pop("faltung"), seconds.pop(BASELINE, None)
    error = case.error_of(call()) if settings.verify else None
    return Measured(layer, plan, ours, seconds, error, baseline, _peer_errors(case, peers))


def _baseline(problem: faltung.Problem) -> dict[str, list[Runnable]]:
    if not (is_narrow(problem) or may_round(problem)) or problem.device != "cpu":
        return {}
    wide = in_types(problem, Types.named(BASELINE))
    try:
        with faltung.options(precision=BASELINE):
            return {BASELINE: [Case(wide).call(faltung.plan(wide))]}
    except faltung.UnsupportedError:  # A forced algorithm may serve the one type alone.
        return {}


def _peer_errors(case: Case, peers: Mapping[str, list[Runnable]]) -> dict[str, float]:
    if not isinstance(case, QuantizedCase):
        return {}
    return {
        name: max(case.peer_error_of(np.asarray(call())) for call in calls)
        for name, calls in peers.items()
    }


def _ways(peer: str, layer: Layer, case: Case, settings: Settings) -> list[Runnable]:
    try:
        calls = settings.peers[peer](case, settings.threads)
        for call in calls:
            call()
    except Exception as error:  # Each engine has exceptions of its own for what it cannot run.
        cause = str(error).strip().partition("\n")[0]
        settings.warn(f"{layer.name} ({layer.direction}): {peer} failed, and is left out: {cause}")
        return []
    return calls
