"""Intel's AMX: eight tile registers of 16 rows by 16 words, and their products.

    sums[m, n] += Σ_k x[m, k] · w[k, n]

where · is the dot product of two words' terms, as in `dot_products.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from faltung.jit import ir
from faltung.jit import matrix_emulation as emulation
from faltung.jit.builder import Builder
from faltung.jit.integers import lower
from faltung.jit.pointers import BYTES, Pointer
from faltung.problem.frozen import dataclass
from faltung.problem.nest import MATRIX_SIDE

_REGISTER = ir.integer(8)
_PRODUCTS = {"bfloat16": "tdpbf16ps", "uint8": "tdpbusd"}


def configuration() -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
    """What `ldtilecfg` reads: palette 1, and each register at its full size."""
    record = np.zeros(64, np.uint8)
    record[0], record[16:32:2], record[48:56] = 1, 4 * MATRIX_SIDE, MATRIX_SIDE
    return record


@dataclass(frozen=True)
class MatrixUnit:
    """A configured unit. Registers go by their numbers, and pitches count elements."""

    emulated: Pointer | None = None  # its state, on a target that has none

    def clear(self, builder: Builder, register: int) -> None:
        if self.emulated:
            emulation.clear(builder, self.emulated, register)
        else:
            _emit(builder, "tilezero", _REGISTER(register))

    def load(self, builder: Builder, register: int, start: Pointer, pitch: int) -> None:
        self._move(builder, register, start, pitch, storing=False)

    def store(self, builder: Builder, register: int, start: Pointer, pitch: int) -> None:
        self._move(builder, register, start, pitch, storing=True)

    def add_product(self, builder: Builder, sums: int, x: int, w: int, terms: str) -> None:
        if self.emulated:
            emulation.add_product(builder, self.emulated, sums, x, w, terms)
        else:
            _emit(builder, _PRODUCTS[terms], *map(_REGISTER, (sums, x, w)))

    def _move(
        self, builder: Builder, register: int, start: Pointer, pitch: int, storing: bool
    ) -> None:
        stride = pitch * start.itemsize
        if self.emulated:
            emulation.move(builder, self.emulated, register, start.cast(BYTES), stride, storing)
        else:
            name = "tilestored64" if storing else "tileloadd64"
            _emit(builder, name, _REGISTER(register), start.value, lower(stride))


@contextmanager
def configured(builder: Builder) -> Iterator[MatrixUnit]:
    """Other libraries configure the unit too, on the same threads, so no setting is left behind."""
    record = builder.constants(configuration())
    if builder.target.emulates_matrix:
        state = builder.stack(emulation.STATE_BYTES, BYTES)
        emulation.configure(builder, state, record)
        yield MatrixUnit(state)
        emulation.release(builder, state)
    else:
        _emit(builder, "ldtilecfg", record.value)
        yield MatrixUnit()
        _emit(builder, "tilerelease")


def _emit(builder: Builder, instruction: str, *operands: ir.Value) -> None:
    builder.code.external(f"llvm.x86.{instruction}", ir.VOID, *operands)
