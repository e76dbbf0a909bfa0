"""Denormal weights, which trained networks have and which many CPUs multiply slowly."""

from __future__ import annotations

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.integers import minimum
from faltung.jit.pointers import Pointer
from faltung.jit.runner import Worker
from faltung.jit.steps import Step
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Nest

# Of its filter's largest. That leaves the contract's 2^-40 room for what a transform amplifies.
_NEGLIGIBLE = 2.0**-56


def dropping_steps(
    nest: Nest, slot: int, offset: int, size: int, depth: int, width: int
) -> list[Step]:
    """Drop the negligible ones from `size` packed elements: panels of a filter in each lane."""
    if nest.quantized or nest.terms:
        return []
    return [
        Step(_dropping_kernel, (nest.dtype, slot, offset, depth, width), size // (depth * width))
    ]


def _dropping_kernel(
    builder: Builder,
    worker: Worker,
    dtype: np.dtype[np.floating],
    slot: int,
    offset: int,
    depth: int,
    width: int,
) -> None:
    zero, tiny = builder.zero(dtype), float(np.finfo(dtype).smallest_normal)
    for panel in worker.tasks(builder):
        start = worker.operand(builder, slot, dtype) + (offset + panel * depth * width)
        found = builder.variable(0)
        for i in builder.range(depth * width, step=zero.lanes):
            size = abs((start + i).load())
            found.value |= ((size > 0) & (size < tiny)).bits()
        for k in builder.range(minimum(found.value, 1) * width, step=zero.lanes):
            largest = builder.variable(zero)
            for i in builder.range(depth * width, k, width):
                largest.value = largest.value.at_least(abs((start + i).load()))
            bound = (largest.value * _NEGLIGIBLE).at_most(tiny)
            for i in builder.range(depth * width, k, width):
                w = (start + i).load()
                (start + i).store(w.where(abs(w) < bound, 0))


@dataclass(frozen=True)
class Lifts:
    """A power of two for each filter, which brings a faint one within reach of the transforms.

    Vectors of them lie `pitch` apart. Unless `any` is set they are all 1.
    """

    start: Pointer
    pitch: int
    any: int

    def apply(
        self,
        builder: Builder,
        rows: Pointer,
        shape: tuple[int, int],
        pitch: int,
        first: int,
        undo: bool,
    ) -> None:
        """To rows of the filters or outputs from the `first` on."""
        with builder.when(self.any != 0):
            factors = self.start + first // rows.lanes * self.pitch
            _scale(builder, rows, shape, pitch, factors, self.pitch, undo)


@routine
def _scale(
    builder: Builder,
    rows: Pointer,
    shape: tuple[int, int],
    pitch: int,
    factors: Pointer,
    distance: int,
    divide: bool,
) -> None:
    for k in builder.range(shape[1], step=rows.lanes):
        factor = (factors + k // rows.lanes * distance).load()
        factor = 1 / factor if divide else factor
        for i in builder.range(shape[0] * pitch, k, pitch):
            (rows + i).store((rows + i).load() * factor)
