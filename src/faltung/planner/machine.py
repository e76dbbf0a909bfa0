"""The name under which a machine's measurements are stored."""

from __future__ import annotations

from functools import cache

from faltung.gpu.target import GpuTarget
from faltung.jit.target import Target, host_target


@cache
def machine_name(target: Target | GpuTarget | None = None) -> str:
    """Machines that agree in this share their tuning."""
    if isinstance(target, GpuTarget):
        return target.machine
    target = target or host_target()
    caches = f"L1={target.l1_bytes >> 10}K L2={target.l2_bytes >> 10}K"
    return f"{target.cpu} {'amx' if target.has_matrix_unit else target.isa} {caches}"
