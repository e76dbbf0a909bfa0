"""What each unit of work costs on a CPU, in cycles of its FMA units.

`faltung tune --calibrate` fits such a set, and prints it. A CPU that is not listed takes the set
with its vector width: its caches enter through the counts of bytes that miss them.
"""

from __future__ import annotations

from collections.abc import Mapping

from faltung.jit.target import Target

Prices = Mapping[str, float]

ZEN_3: Prices = {
    "fma_cycle": 1.0,  # of the register tile, at its peak
    "stall": 0.8,  # waiting for weights
    "plane": 10.0,  # touching another channel of a channels-first image
    "tile": 20.0,  # setting up and storing one register tile
    "product": 80.0,  # a call of the tile's routine
    "task": 200.0,
    "row": 12.0,  # starting a run of a copy
    "copy": 2.5,  # a vector, as are the next three
    "transpose": 3.6,
    "gather": 10.0,
    "transform": 1.3,  # loaded or stored by a transform
    "share": 10.0,  # of a weight gradient's partial sums, written and added up
    "line": 1.5,  # of x, that a weight gradient's tile does not find in L1
    "strip": 40.0,  # the calls that transform one
    "l2_byte": 0.003,  # bytes that come from each level: what prefetching does not hide
    "l3_byte": 0.017,
    "memory_byte": 0.03,
    "transform_l2_byte": 0.003,  # the same for a transform's own loads and stores
    "transform_l3_byte": 0.017,
    "transform_memory_byte": 0.03,
    "cold_byte": 0.2,  # of weights that other layers have pushed out of the caches
    "launch": 4000.0,  # waking a team and waiting for it
}
ZEN_5: Prices = {  # with AVX-512
    "fma_cycle": 1.0,
    "stall": 0.39,
    "plane": 6.8,
    "tile": 52.0,
    "product": 41.0,
    "task": 240.0,
    "row": 3.6,
    "copy": 6.3,
    "transpose": 8.4,
    "gather": 10.0,
    "transform": 1.0,
    "share": 28.0,
    "line": 0.42,
    "strip": 30.0,
    "l2_byte": 0.0048,
    "l3_byte": 0.0044,
    "memory_byte": 0.041,
    "transform_l2_byte": 0.0014,
    "transform_l3_byte": 0.011,
    "transform_memory_byte": 0.052,
    "cold_byte": 0.19,
    "launch": 6800.0,
}

FIXED = ZEN_3  # for choices that must be the same on every machine


def shipped_prices(target: Target) -> Prices:
    return ZEN_5 if target.vector_bytes >= 64 else ZEN_3
