"""AMX's instructions in ordinary vector code, after the pseudocode of Intel's manual.

With them the tests run the matrix unit's plans on any CPU. The state is the 64 bytes of the
configuration, and then the registers. What would fault on the hardware ends the process here too,
as does a register of less than the full size, which nothing here uses.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.jit.builder import Builder
from faltung.jit.compiler import routine
from faltung.jit.dot_products import terms_of
from faltung.jit.ir import VOID
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.vectors import Vector
from faltung.problem.dtypes import FLOAT32, INT32
from faltung.problem.nest import MATRIX_SIDE

_REGISTERS, _ROW_BYTES, _RECORD_BYTES = 8, 64, 64
STATE_BYTES = _RECORD_BYTES + _REGISTERS * MATRIX_SIDE * _ROW_BYTES


@routine
def configure(builder: Builder, state: Pointer, record: Pointer) -> None:
    """`ldtilecfg`. The record has the palette, then each register's row length, then its rows."""
    words = record.cast(WORDS)
    _require(builder, words[0] == 1)
    for reserved in (1, 4, 5, 7):
        _require(builder, words[reserved] == 0)
    for i in range(_RECORD_BYTES // 8):
        state.cast(WORDS)[i] = words[i]
    for register in builder.range(_REGISTERS):
        length, rows = _shape(state, register)
        _require(builder, (length <= _ROW_BYTES) & (rows <= MATRIX_SIDE))
        _fill_with_zeros(builder, _place(state, register, INT32))


def release(builder: Builder, state: Pointer) -> None:
    state.cast(WORDS)[0] = 0


@routine
def clear(builder: Builder, state: Pointer, register: int) -> None:
    _fill_with_zeros(builder, _checked(builder, state, register, INT32))


@routine
def move(
    builder: Builder, state: Pointer, register: int, memory: Pointer, stride: int, storing: bool
) -> None:
    """`tileloadd` and `tilestored`. Every row is touched, so a wrong stride strays as it would."""
    held = _checked(builder, state, register, INT32)
    for row in builder.range(MATRIX_SIDE):
        places = (memory + row * stride).cast(WORDS), (held + row * MATRIX_SIDE).cast(WORDS)
        source, target = places[::-1] if storing else places
        for i in range(_ROW_BYTES // 8):
            target[i] = source[i]


@routine
def add_product(builder: Builder, state: Pointer, sums: int, x: int, w: int, terms: str) -> None:
    """The words' first and second terms are summed apart, from zero, and only then added up.

    Each step rounds to nearest, and takes a denormal for zero, as operand and as result.
    """
    _require(builder, (sums != x) & (sums != w) & (x != w))
    dtype = FLOAT32 if terms == "bfloat16" else INT32
    totals, rows, panel = (_checked(builder, state, each, dtype) for each in (sums, x, w))
    for m in builder.range(MATRIX_SIDE):
        for n in builder.range(MATRIX_SIDE, step=totals.lanes):
            chains = [builder.variable(builder.zero(dtype)) for _ in range(2)]
            for k in builder.range(MATRIX_SIDE):
                left = terms_of((rows + (m * MATRIX_SIDE + k)).broadcast(), terms)
                right = terms_of((panel + (k * MATRIX_SIDE + n)).load(), terms.removeprefix("u"))
                for i, (a, b) in enumerate(zip(left, right, strict=True)):
                    chain = chains[i % 2]
                    chain.value = _flushed(_flushed(a).fma(_flushed(b), chain.value))
            total, product = totals + (m * MATRIX_SIDE + n), chains[0].value + chains[1].value
            total.store(_flushed(_flushed(total.load()) + _flushed(product)))


def _flushed(value: Vector) -> Vector:
    if value.dtype.kind != "f":
        return value
    return value.where(abs(value) < float(np.finfo(value.dtype).smallest_normal), 0)


def _checked(builder: Builder, state: Pointer, register: int, dtype: np.dtype[Any]) -> Pointer:
    _require(builder, (state.cast(WORDS)[0] == 1) & (register < _REGISTERS))
    length, rows = _shape(state, register)
    _require(builder, (length == _ROW_BYTES) & (rows == MATRIX_SIDE))
    return _place(state, register, dtype)


def _shape(state: Pointer, register: int) -> tuple[int, int]:
    length, rows = state + (16 + 2 * register), state + (48 + register)
    return length.cast(WORDS)[0] & 0xFFFF, rows.cast(WORDS)[0] & 0xFF


def _place(state: Pointer, register: int, dtype: np.dtype[Any]) -> Pointer:
    return (state + (_RECORD_BYTES + register * (MATRIX_SIDE * _ROW_BYTES))).cast(dtype)


def _fill_with_zeros(builder: Builder, register: Pointer) -> None:
    for start in builder.range(MATRIX_SIDE**2, step=register.lanes):
        (register + start).store(builder.zero(register.dtype))


def _require(builder: Builder, condition: object) -> None:
    for holds in builder.branch(condition):
        if not holds:
            builder.code.external("llvm.trap", VOID)
