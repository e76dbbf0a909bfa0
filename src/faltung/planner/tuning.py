"""What the tuning database is asked and told: its keys, and which sizes a measurement serves."""

from __future__ import annotations

from dataclasses import replace
from math import inf
from typing import Any

from faltung.algorithms import KERNEL_VERSION
from faltung.gpu.target import GpuTarget
from faltung.planner.database import Decision, Key, Record, tuning_database
from faltung.planner.executable import Choice
from faltung.planner.machine import machine_name
from faltung.planner.nearby import MEASUREMENT_REACH, distance
from faltung.planner.offers import Offers
from faltung.problem.nest import View


def recall(offers: Offers) -> Choice | None:
    """The decision that was measured at the nearest size, and that still holds here."""
    size, limit = offers.nest.pixels, _or_unlimited(offers.options.workspace_limit)

    def remoteness(record: Record) -> tuple[float, float]:
        return distance(record.size, size), -_or_unlimited(record.workspace_limit)

    # Under a tighter limit than this one, better plans may have been out of the race.
    usable = [
        record
        for record in tuning_database.lookup(_key(offers))
        if distance(record.size, size) <= MEASUREMENT_REACH
        and _or_unlimited(record.workspace_limit) >= limit
    ]
    for record in sorted(usable, key=remoteness):
        algorithm, configuration, math, threads, _ = record.decision
        choice = offers.recall(algorithm, configuration, threads)
        squeezed = (
            choice and choice.threads < threads and limit < _or_unlimited(record.workspace_limit)
        )
        if choice and choice.schedule.math == math and not squeezed:
            return replace(choice, origin="remembered")
    return None


def remember(offers: Offers, choice: Choice) -> None:
    math, seconds = choice.schedule.math, choice.seconds or 0.0
    decision = Decision(choice.algorithm, choice.configuration, math, choice.threads, seconds)
    limit = offers.options.workspace_limit
    tuning_database.save(Record(_key(offers), offers.nest.pixels, limit, decision))


def _key(offers: Offers) -> Key:
    nest, options = offers.nest, offers.options
    restrictions = {
        "activated_input": nest.changes_inputs,
        f"w={nest.w.dtype} y={nest.y.dtype}": nest.quantized,
        "strict": options.numerics == "strict",
        "deterministic": options.deterministic,
        f"only={options.algorithm}": options.algorithm,
    }
    if isinstance(offers.target, GpuTarget):
        restrictions |= _on_a_gpu(offers)
    elif not nest.quantized:
        restrictions["rounded"] = options.allows_bfloat16
    words = [_layer(offers), *filter(restrictions.get, restrictions)]
    return Key(" ".join(words), machine_name(offers.target), options.threads, KERNEL_VERSION)


def _on_a_gpu(offers: Offers) -> dict[str, Any]:
    """There the epilogue matters: our kernels fuse it, and the vendor's library does not."""
    nest, options = offers.nest, offers.options
    return {
        "bias": nest.bias,
        "residual": nest.residual,
        nest.activation.kind if nest.activation else "": nest.activation,
        "tf32": options.allow_tf32 and not nest.x.dtype,
    }


def _layer(offers: Offers) -> str:
    """All but the size and the epilogue, which hardly bears on what is fastest."""
    nest = offers.nest
    axes = " ".join(f"k{a.taps}s{a.stride}d{a.dilation}" for a in nest.axes[1:])
    padding = nest.padding_mode if nest.padded else "none"
    w = ("cold" if offers.surroundings.cold else "packed") if offers.packed else _innermost(nest.w)
    return (
        f"{nest.kind} {nest.x.dtype or nest.dtype.type.__name__} "
        f"{nest.groups}x{nest.inputs}>{nest.outputs} {axes} padding={padding} "
        f"x={_innermost(nest.x)} w={w} y={_innermost(nest.y)}"
    )


def _innermost(view: View) -> str:
    strides = {"channels": view.channel, "rows": view.axes[3], "outer": view.axes[0]}
    return next((name for name, stride in strides.items() if abs(stride) == 1), "strided")


def _or_unlimited(limit: int | None) -> float:
    return inf if limit is None else limit
