"""Run-time addresses: of vectors in an array, and of 64-bit words in a table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir

from faltung.jit.integers import FLAG, WORD, is_known, lift, lower
from faltung.jit.vectors import INT32, Code, Mask, Vector, element_type

ADDRESS = ir.PointerType()
VOID = ir.VoidType()
WORDS = np.dtype(np.int64)
BYTES = np.dtype(np.uint8)


@dataclass(frozen=True, eq=False)
class Pointer:
    """Offsets count elements of `dtype`.

    A vector access may have a `stride` between its lanes and may stop after `count` of them,
    fewer than all. It then touches no other memory.
    """

    code: Code
    value: ir.Value
    dtype: np.dtype[Any]

    def __add__(self, offset: int) -> Pointer:
        if is_known(offset, 0):
            return self
        moved = self.code.gep(self.value, [lower(offset)], source_etype=element_type(self.dtype))
        return Pointer(self.code, moved, self.dtype)

    def cast(self, dtype: np.dtype[Any]) -> Pointer:
        return Pointer(self.code, self.value, dtype)

    @property
    def address(self) -> int:
        return lift(self.code, self.code.ptrtoint(self.value, WORD))

    @property
    def lanes(self) -> int:
        return self.code.target.lanes(self.dtype)

    def load(self, count: int | None = None, stride: int = 1) -> Vector:
        zero = Vector.zero(self.code, self.dtype)
        if count is None and is_known(stride, 1):
            return zero.holding(self.code.load(self.value, align=self._size, typ=zero.value.type))
        name, operands = self._masked("load", "gather", zero, count, stride)
        return zero.holding(self.code.external(name, zero.value.type, *operands, zero.value))

    def store(self, vector: Vector, count: int | None = None, stride: int = 1) -> None:
        if count is None and is_known(stride, 1):
            self.code.store(vector.value, self.value, align=self._size)
        elif count is not None and is_known(stride, 1) and self.code.target.isa != "avx512":
            self._store_in_halves(vector, count)
        elif count is None and self.code.target.isa != "avx512":
            # LLVM's stand-in for a scatter takes each address out of a vector too.
            for lane in range(self.lanes):
                number = self.code.extract_element(vector.value, INT32(lane))
                self.code.store(number, (self + lane * stride).value)
        else:
            name, operands = self._masked("store", "scatter", vector, count, stride)
            self.code.external(name, VOID, vector.value, *operands)

    def broadcast(self) -> Vector:
        scalar = self.code.load(self.value, typ=element_type(self.dtype))
        return Vector(self.code, self.code.splat(scalar, self.lanes), self.dtype)

    def prefetch(self) -> None:
        """Start to read a cache line. Any address will do: this never faults."""
        read, into_l2, data = INT32(0), INT32(2), INT32(1)
        self.code.external("llvm.prefetch.p0", VOID, self.value, read, into_l2, data)

    def __getitem__(self, index: int) -> int:
        return lift(self.code, self.code.load((self + index).value, typ=WORD))

    def __setitem__(self, index: int, word: int) -> None:
        self.code.store(lower(word), (self + index).value)

    def atomic_load(self) -> int:
        return lift(self.code, self.code.load_atomic(self.value, "seq_cst", 8, typ=WORD))

    def atomic_store(self, word: int) -> None:
        self.code.atomic_rmw("xchg", self.value, lower(word), "seq_cst")

    def atomic_add(self, amount: int) -> int:
        """Returns the new value."""
        before = self.code.atomic_rmw("add", self.value, lower(amount), "seq_cst")
        return lift(self.code, before) + amount

    def atomic_replace(self, expected: int, word: int) -> int:
        """Store `word` if `expected` is still there. Returns whether it was."""
        outcome = self.code.cmpxchg(self.value, lower(expected), lower(word), "seq_cst")
        return lift(self.code, self.code.extract_value(outcome, 1))

    @property
    def _size(self) -> int:
        return self.dtype.itemsize

    def _store_in_halves(self, vector: Vector, count: int) -> None:
        """One narrow store for each bit of `count`: AVX2's masked store is very slow on AMD."""
        code, place, lanes = self.code, self, self.lanes
        for width in (lanes >> shift for shift in range(1, lanes.bit_length())):
            taken = count & width
            with code.if_then(lower(taken != 0, FLAG)):
                code.store(vector.shuffle(vector, range(width)).value, place.value, self._size)
            rest = vector.shuffle(vector, range(width, width + lanes))
            vector, place = vector.where(Mask(lower(taken != 0, FLAG)), rest), place + taken

    def _masked(
        self, dense: str, strided: str, vector: Vector, count: int | None, stride: int
    ) -> tuple[str, list[ir.Value]]:
        code, lanes = self.code, self.lanes
        rest = [INT32(self._size), Mask.first(code, count, lanes).value]
        if is_known(stride, 1):
            return f"llvm.masked.{dense}.{vector.suffix}.p0", [self.value, *rest]
        steps = ir.VectorType(WORD, lanes)([lane * self._size for lane in range(lanes)])
        offsets = code.mul(code.splat(lower(stride), lanes), steps)
        addresses = code.add(code.splat(lower(self.address), lanes), offsets)
        pointers = code.inttoptr(addresses, ir.VectorType(ADDRESS, lanes))
        return f"llvm.masked.{strided}.{vector.suffix}.v{lanes}p0", [pointers, *rest]
