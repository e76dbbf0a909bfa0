"""A GPU, as data."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuTarget:
    """`backend`, `architecture` and `warp_size` are Triton's: "cuda" and 90, or "hip" and "gfx942".

    `shared_bytes` is the most that one task may have, and `software` names the versions of the
    compiler and the vendor's library.
    """

    device: str
    name: str
    backend: str
    architecture: int | str
    warp_size: int
    processors: int
    shared_bytes: int
    software: str = ""

    @property
    def has_tf32(self) -> bool:
        if isinstance(self.architecture, int):
            return self.architecture >= 80
        return self.architecture == "gfx942"

    def with_usual_caches(self) -> GpuTarget:
        """Nothing that is known of it varies between processes."""
        return self

    @property
    def library(self) -> str:
        return "cuDNN" if self.backend == "cuda" else "MIOpen"

    @property
    def machine(self) -> str:
        """Cards that agree in this share their tuning. A slice of a card has fewer processors."""
        architecture = f"sm_{self.architecture}" if self.backend == "cuda" else self.architecture
        return f"{self.name} {architecture} processors={self.processors} {self.software}".strip()


def is_gpu_machine(machine: str) -> bool:
    return " processors=" in machine
