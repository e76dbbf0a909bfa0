"""Dot products within the lanes of a vector, each of which is a 32-bit word of several terms.

    terms       x              w           sums
    int16       2 x int16      the same    int32
    uint8       4 x uint8      4 x int8    int32
    int8        4 x int8       the same    int32
    bfloat16    2 x bfloat16   the same    float32

None saturates: integer sums are exact, modulo 2**32.
"""

from __future__ import annotations

from faltung.jit import ir
from faltung.jit.vectors import Vector
from faltung.problem.dtypes import INT32, bit_dtype

_INSTRUCTIONS = {  # by whether the target is x86
    True: {
        "int16": "x86.avx512.vpdpwssd.{bits}",
        "uint8": "x86.avx512.vpdpbusd.{bits}",
        "bfloat16": "x86.avx512bf16.dpbf16ps.{bits}",
    },
    False: {
        "int8": "aarch64.neon.sdot.v4i32.v16i8",
        "bfloat16": "aarch64.neon.bfdot.v4f32.v8bf16",
    },
}
_SQUARES = {
    "int8": ("smmla.v4i32.v16i8", ir.vector(ir.integer(8), 16)),
    "bfloat16": ("bfmmla", ir.vector(ir.BFLOAT, 8)),
}
_PAIR_PRODUCTS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


def add_dot(total: Vector, x: Vector, w: Vector, terms: str) -> Vector:
    """total + Σ x * w, over the terms of each word."""
    code, target, kind = total.code, total.code.target, total.value.type
    fits = target.vector_bytes == target.register_bytes

    def call(name: str, element: ir.Type, count: int, *sums: ir.Value) -> Vector:
        split = ir.vector(element, count * total.lanes)
        factors = (code.bitcast(factor.value, split) for factor in (x, w))
        return total.holding(code.external(f"llvm.{name}", kind, *sums, *factors))

    if fits and terms in target.native_dots:
        name = _INSTRUCTIONS[target.x86][terms].format(bits=8 * target.vector_bytes)
        if terms == "bfloat16":
            return call(name, ir.BFLOAT, 2, total.value)
        # On x86 the factors go as words, which LLVM 22 still accepts and earlier releases require.
        return call(name, *((kind.element, 1) if target.x86 else (ir.integer(8), 4)), total.value)
    if fits and terms == "int16" and target.x86:
        return total + call(f"x86.{_PAIR_PRODUCTS[target.vector_bytes]}", ir.integer(16), 2)
    for a, b in zip(terms_of(x, terms), terms_of(w, terms.removeprefix("u")), strict=True):
        total = a.fma(b, total)
    return total


def add_square(total: Vector, x: Vector, w: Vector, terms: str) -> Vector:
    """Arm's product of two rows of x and two columns of w, each two words deep, on four lanes:
    total[2i + j] += x[2i] · w[2j] + x[2i + 1] · w[2j + 1]."""
    code, kind = total.code, total.value.type
    if f"{terms} squares" in code.target.native_dots:
        name, split = _SQUARES[terms]
        factors = (code.bitcast(factor.value, split) for factor in (x, w))
        return total.holding(
            code.external(f"llvm.aarch64.neon.{name}", kind, total.value, *factors)
        )
    for d in (0, 1):
        rows, columns = x.shuffle(x, [d, d, 2 + d, 2 + d]), w.shuffle(w, [d, 2 + d, d, 2 + d])
        total = add_dot(total, rows, columns, terms)
    return total


def terms_of(words: Vector, terms: str) -> list[Vector]:
    bits, width = words.as_bits_of(INT32), 8 * bit_dtype(terms).itemsize
    if terms == "bfloat16":
        return [half.as_bits_of(words.dtype) for half in (bits << 16, bits & -(1 << 16))]
    signed = [bits << 32 - end >> 32 - width for end in range(width, 33, width)]
    return [term & 0xFF for term in signed] if terms == "uint8" else signed
