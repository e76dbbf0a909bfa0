"""The prices in force: those that were fitted on this kind of machine, or else the shipped ones."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from math import inf

from faltung.algorithms import KERNEL_VERSION
from faltung.algorithms.prices import FIXED, Prices, shipped_prices
from faltung.gpu.target import GpuTarget
from faltung.jit.target import Target
from faltung.planner.cache import plan_cache
from faltung.planner.database import Decision, Key, Record, tuning_database
from faltung.planner.machine import machine_name
from faltung.problem.options import Options


def prices_for(target: Target | GpuTarget, options: Options) -> Prices:
    if options.deterministic or isinstance(target, GpuTarget):
        return FIXED
    records = tuning_database.lookup(_key(target))
    return _read(records[-1].decision.configuration, target) if records else shipped_prices(target)


def store_prices(target: Target, prices: Prices, seconds: float) -> None:
    """They take the place of a configuration, in a record of their own."""
    text = " ".join(f"{name}={price:g}" for name, price in prices.items())
    decision = Decision("calibration", text, "ieee", 1, seconds)
    tuning_database.save(Record(_key(target), (), None, decision))
    plan_cache.forget()


def _key(target: Target) -> Key:
    return Key("prices", machine_name(target), 1, KERNEL_VERSION)


@lru_cache(maxsize=16)
def _read(text: str, target: Target) -> Prices:
    """An export may have been edited. What is missing or makes no sense stays as shipped."""
    prices = dict(shipped_prices(target))
    for name, _, number in (word.partition("=") for word in text.split()):
        with suppress(ValueError):
            if name in prices and 0 < float(number) < inf:
                prices[name] = float(number)
    return prices
