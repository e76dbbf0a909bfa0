"""Fitting the cost model's prices to this CPU, from timings of rival schedules on a few layers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from faltung.algorithms.base import Surroundings
from faltung.algorithms.costs import Work
from faltung.algorithms.prices import Prices, shipped_prices
from faltung.jit.target import host_target
from faltung.planner.executable import works_of
from faltung.planner.planner import Planner
from faltung.problem.options import Options
from faltung.problem.problem import Problem

_RIVALS = 8
_ROUNDS = 12
_PULL = 0.12  # towards the shipped prices: a factor of e weighs as much as this error in one timing
_SCALE_WEIGHT = 0.3  # of a layer's common error, which changes no choice within it


class Sample(NamedTuple):
    """A layer, and how it is called: "cold", "packed", or with "raw" weights."""

    inputs: int
    outputs: int
    side: int
    kernel: int
    weights: str
    direction: str = "forward"
    batch: int = 1
    stride: int = 1
    depthwise: bool = False
    memory_format: str = "channels_last"


# The most telling first, in case time runs out.
SAMPLES = (
    Sample(96, 128, 40, 3, "packed"),
    Sample(320, 320, 12, 3, "cold"),
    Sample(384, 384, 8, 3, "raw", batch=6),
    Sample(640, 192, 20, 1, "cold"),
    Sample(128, 128, 24, 3, "raw", "wgrad", batch=6),
    Sample(48, 192, 64, 1, "packed"),
    Sample(192, 192, 36, 3, "packed", depthwise=True),
    Sample(64, 64, 120, 3, "packed"),
    Sample(192, 192, 32, 3, "cold", stride=2),
    Sample(192, 320, 24, 1, "raw", "wgrad", batch=6),
    Sample(192, 192, 16, 3, "raw", batch=6),
    Sample(448, 448, 8, 3, "cold"),
    Sample(64, 64, 48, 3, "raw", batch=2, memory_format="contiguous"),
    Sample(128, 256, 32, 1, "raw", batch=4, memory_format="contiguous"),
    Sample(128, 32, 24, 3, "packed"),
    Sample(3, 32, 192, 3, "packed", stride=2),
)


class Timing(NamedTuple):
    """One schedule's: its steps' work, and how they ran."""

    works: Sequence[Work]
    threads: int
    cold: bool
    seconds: float

    def cycles(self, prices: Prices) -> float:
        costs = [work.at(prices) for work in self.works]
        cycles = sum(cost.cycles(self.threads) for cost in costs)
        return cycles + self.cold * costs[0].cold_cycles(self.threads)


class Calibration(NamedTuple):
    """A regret is the time of the model's choices over that of the best, on the sampled layers."""

    prices: Prices
    layers: int
    regret_before: float
    regret_after: float


def calibrate(samples: Iterable[Sample], options: Options, seconds: float) -> Calibration:
    """No layer is begun after so many seconds, unless it is among the first three."""
    layers, deadline = [], perf_counter() + seconds
    for timings in time_samples(samples, options):
        layers.append(timings)
        if len(layers) >= 3 and perf_counter() > deadline:
            break
    shipped = shipped_prices(host_target())
    fitted = fit(layers, shipped)
    before, after = regret(layers, shipped), regret(layers, fitted)
    if after > before:
        fitted, after = shipped, before
    return Calibration(fitted, len(layers), before, after)


def time_samples(samples: Iterable[Sample], options: Options) -> Iterator[list[Timing]]:
    for sample in samples:
        cold, packed = sample.weights == "cold", sample.weights != "raw"
        planner = Planner(_problem(sample).nest(), options, packed, None, Surroundings(True, cold))
        yield [
            Timing(
                works_of(c.schedule, c.packs_ahead, host_target()), c.threads, cold, c.seconds or 0
            )
            for c in planner.race_rivals(_RIVALS)
        ]


def fit(layers: Sequence[Sequence[Timing]], start: Prices) -> Prices:
    """Least squares on the logarithms of times and of prices, by Gauss and Newton's method."""
    names = [name for name in start if name != "fma_cycle"]

    def prices(logs: Any) -> Prices:
        return {**start, **{n: start[n] * f for n, f in zip(names, np.exp(logs), strict=True)}}

    def residuals(logs: Any) -> Any:
        tried = prices(logs)
        errors = [np.log([t.cycles(tried) / t.seconds for t in timings]) for timings in layers]
        scale = np.mean([each.mean() for each in errors])
        within = [e - e.mean() + _SCALE_WEIGHT * (e.mean() - scale) for e in errors]
        return np.concatenate([*within, _PULL * logs])

    logs, step = np.zeros(len(names)), 1e-3
    for _ in range(_ROUNDS):
        now = residuals(logs)
        slopes = [(residuals(logs + step * unit) - now) / step for unit in np.eye(len(names))]
        logs -= np.linalg.lstsq(np.transpose(slopes), now)[0].clip(-0.5, 0.5)
    return {name: float(f"{price:.3g}") for name, price in prices(logs).items()}


def regret(layers: Sequence[Sequence[Timing]], prices: Prices) -> float:
    chosen = (min(timings, key=lambda timing: timing.cycles(prices)) for timings in layers)
    best = (min(timing.seconds for timing in timings) for timings in layers)
    return float(
        np.exp(np.mean([np.log(c.seconds / b) for c, b in zip(chosen, best, strict=True)]))
    )


def _problem(sample: Sample) -> Problem:
    groups = sample.inputs if sample.depthwise else 1
    return Problem(
        (sample.batch, sample.inputs, sample.side, sample.side),
        (sample.outputs, sample.inputs // groups, sample.kernel, sample.kernel),
        stride=sample.stride,
        padding=sample.kernel // 2,
        groups=groups,
        direction=sample.direction,
        memory_format=sample.memory_format,
    )
