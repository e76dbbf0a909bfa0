"""Hardware as data: the vector unit that code is generated for, and the caches around it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from faltung.jit.host import described_host
from faltung.problem.frozen import dataclass
from faltung.problem.values import lazy
from faltung.system.arm import arm_features
from faltung.system.caches import cache_sizes
from faltung.system.features import ISA_RANK, widest_isa
from faltung.system.matrix_state import request_tile_state

# The plainest CPU of each instruction set, the bytes in a vector register, and their number.
_ISAS = {
    "sse": ("x86-64", 16, 16),
    "avx2": ("x86-64-v3", 32, 16),
    "avx512": ("x86-64-v4", 64, 32),
    "neon": ("generic", 16, 32),
}
_MATRIX_FEATURES = ("amx-tile", "amx-bf16", "amx-int8")
# The terms of the dot products that each extension of an instruction set brings.
_DOTS: dict[str, dict[str, tuple[str, ...]]] = {
    "avx2": {"avxvnni": ("int16", "uint8")},
    "avx512": {"avx512vnni": ("int16", "uint8"), "avx512bf16": ("bfloat16",)},
    "neon": {
        "dotprod": ("int8",),
        "i8mm": ("int8 squares",),
        "bf16": ("bfloat16", "bfloat16 squares"),
    },
}
_foreign: ContextVar[Target | None] = ContextVar("faltung.target", default=None)


@dataclass(frozen=True)
class Target:
    isa: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    fma: bool
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 16 << 20
    emulated_dots: tuple[str, ...] = ()  # to run another target's kernels on this one
    emulates_matrix: bool = False

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @lazy
    def system(self) -> str:
        if "-apple-" in self.triple:
            return "darwin"
        return "windows" if "-windows" in self.triple else "linux"

    @property
    def register_bytes(self) -> int:
        """`vector_bytes` may be set higher, to run a wider target's kernels on this one."""
        return _ISAS[self.isa][1]

    @property
    def real_registers(self) -> int:
        """So may `registers`."""
        return _ISAS[self.isa][2]

    @property
    def converts_float16(self) -> bool:
        return self.isa != "sse" and "-f16c" not in self.features

    @lazy
    def native_dots(self) -> tuple[str, ...]:
        """The terms whose dot product is added to a sum by one instruction."""
        features, known = self.features.split(","), _DOTS.get(self.isa, {})
        return tuple(terms for name in known if f"+{name}" in features for terms in known[name])

    @property
    def dots(self) -> tuple[str, ...]:
        return self.native_dots + self.emulated_dots

    @lazy
    def has_matrix_unit(self) -> bool:
        native = {f"+{name}" for name in _MATRIX_FEATURES} <= set(self.features.split(","))
        return native or self.emulates_matrix

    def with_usual_caches(self) -> Target:
        return replace(
            self, l1_bytes=Target.l1_bytes, l2_bytes=Target.l2_bytes, l3_bytes=Target.l3_bytes
        )

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return self.vector_bytes // dtype.itemsize


def named_target(isa: str, triple: str, **caches: Any) -> Target:
    cpu, vector_bytes, registers = _ISAS[isa]
    return Target(isa, triple, cpu, "", vector_bytes, registers, isa != "sse", **caches)


def host_target() -> Target:
    """What networks are planned and compiled for: this CPU, except within `building_for`."""
    return _foreign.get() or detected_target()


@contextmanager
def building_for(target: Target) -> Iterator[None]:
    """For a saved model. What is compiled in this block may be unable to run here."""
    token = _foreign.set(target)
    try:
        yield
    finally:
        _foreign.reset(token)


def runnable(target: Target) -> Target:
    """Within `building_for`, one whose kernels run here and lay out their results alike."""
    host = detected_target()
    if _foreign.get() is None or (
        target.x86 == host.x86 and ISA_RANK[target.isa] <= ISA_RANK[host.isa]
    ):
        return target
    isa = "sse" if host.x86 and not target.x86 else host.isa
    plain = replace(named_target(isa, host.triple), vector_bytes=target.vector_bytes)
    return replace(plain, registers=target.registers)


@cache
def detected_target() -> Target:
    _, triple, cpu, features = described_host()
    if triple.startswith(("aarch64", "arm64")):
        best = "neon"
    elif not triple.startswith("x86_64"):
        raise RuntimeError(f"faltung runs on x86-64 and AArch64, not on {triple}")
    elif all(features.get(f"avx512{part}") for part in ("f", "bw", "dq", "vl")):
        best = "avx512"
    else:
        best = "avx2" if features.get("avx2") and features.get("fma") else "sse"
    caches = {f"l{level}_bytes": size for level, size in cache_sizes().items() if level <= 3}
    cap = widest_isa()
    if ISA_RANK[cap] < ISA_RANK[best]:
        return named_target("sse" if cap == "neon" else cap, triple, **caches)
    # By its features, since LLVM misnames some of these CPUs.
    if features.get("amx-tile") and not (
        cap == "amx" and best == "avx512" and request_tile_state()
    ):
        features = features | {name: False for name in features if name.startswith("amx-")}
    listed = ",".join("-+"[is_on] + name for name, is_on in sorted(features.items()))
    plain = named_target(best, triple, **caches)
    return replace(plain, cpu=cpu, features=listed if plain.x86 else arm_features(plain.system))
