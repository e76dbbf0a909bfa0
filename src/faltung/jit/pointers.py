"""Run-time addresses: of vectors in an array, and of 64-bit words in a table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from faltung.jit import ir
from faltung.jit.integers import is_known, lift, lower
from faltung.jit.ir import ADDRESS, FLAG, INT32, VOID, WORD
from faltung.jit.storage import Storage
from faltung.jit.vectors import Code, Mask, Vector, element_type

WORDS = np.dtype(np.int64)
BYTES = np.dtype(np.uint8)


@dataclass(eq=False, slots=True)
class Pointer:
    """To vectors of `dtype`, which memory may hold in another `storage`. Offsets count elements.

    A vector access may have a `stride` between its lanes and may stop after `count` of them,
    fewer than all. It then touches no other memory.
    """

    code: Code
    value: ir.Value
    dtype: np.dtype[Any]
    storage: Storage | None = None

    def __add__(self, offset: int) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        moved = self.code.moved(self.value, self._element, lower(offset))
        return Pointer(self.code, moved, self.dtype, self.storage)

    def holding(self, value: ir.Value) -> Pointer:
        return Pointer(self.code, value, self.dtype, self.storage)

    def cast(self, dtype: np.dtype[Any], storage: Storage | None = None) -> Pointer:
        return Pointer(self.code, self.value, dtype, storage)

    @property
    def itemsize(self) -> int:
        return (self.storage.bits if self.storage else self.dtype).itemsize

    @property
    def address(self) -> int:
        return lift(self.code, self.code.ptrtoint(self.value, WORD))

    @property
    def lanes(self) -> int:
        return self.code.target.lanes(self.dtype)

    @property
    def planes(self) -> list[Pointer]:
        """Of the high and the low parts, if numbers are split."""
        if self.storage is None or self.storage.low is None:
            return [self]
        high = self.cast(self.dtype, replace(self.storage, low=None))
        return [high, high + self.storage.low]

    def load(self, count: int | None = None, stride: int = 1) -> Vector:
        kind = ir.vector(self._element, self.lanes)
        if count is None and is_known(stride, 1):
            return self._decoded(self.code.load(self.value, kind, self.itemsize))
        if count is None and self.code.target.isa != "avx512":
            return self._decoded(self._load_lane_by_lane(kind, stride))
        if is_known(stride, 1) and self.itemsize < 4 and self.code.target.isa != "avx512":
            return self._decoded(self._load_in_halves(kind, cast(int, count)))
        name, operands = self._masked("load", "gather", kind, count, stride)
        return self._decoded(self.code.external(name, kind, *operands, kind(None)))

    def store(self, vector: Vector, count: int | None = None, stride: int = 1) -> None:
        if self.storage and self.storage.low is not None:
            for place, part in zip(self.planes, self.storage.split(vector), strict=True):
                place.store(part, count, stride)
            return
        code, stored = self.code, self.storage.encode(vector) if self.storage else vector.value
        if count is None and is_known(stride, 1):
            code.store(stored, self.value, align=self.itemsize)
        elif count is not None and is_known(stride, 1) and code.target.isa != "avx512":
            self._store_in_halves(stored, count)
        elif count is None and code.target.isa != "avx512":
            for lane in range(self.lanes):  # for the same reason as a load
                code.store(code.extract_element(stored, INT32(lane)), (self + lane * stride).value)
        else:
            name, operands = self._masked("store", "scatter", stored.type, count, stride)
            code.external(name, VOID, stored, *operands)

    def store_all(self, vectors: Sequence[Vector]) -> None:
        """One after another."""
        if self.storage and self.storage.low is not None:
            highs, lows = zip(*map(self.storage.split, vectors), strict=True)
            for place, parts in zip(self.planes, (highs, lows), strict=True):
                place.store_all(parts)
            return
        step = 2 if self.storage else 1
        for first in range(0, len(vectors), step):
            some, place = vectors[first : first + step], self + first * self.lanes
            stored = self.storage.encode(*some) if self.storage else some[0].value
            self.code.store(stored, place.value, align=self.itemsize)

    def broadcast(self) -> Vector:
        scalar = self.code.load(self.value, self._element, 1)  # a word of bytes, too
        return self._decoded(self.code.splat(scalar, self.lanes))

    def pairs(self, other: Pointer) -> Vector:
        """Two elements from here and two from there, on four lanes."""
        kind = ir.vector(self._element, 2)
        first, second = (self.code.load(each.value, kind, 1) for each in (self, other))
        return self._decoded(self.code.shuffle(first, second, range(4)))

    def prefetch(self) -> None:
        """Start to read a cache line. Any address will do: this never faults."""
        read, into_l2, data = INT32(0), INT32(2), INT32(1)
        self.code.external("llvm.prefetch.p0", VOID, self.value, read, into_l2, data)

    def __getitem__(self, index: int) -> int:
        return lift(self.code, self.code.load((self + index).value, WORD))

    def __setitem__(self, index: int, word: int) -> None:
        self.code.store(lower(word), (self + index).value)

    def atomic_load(self) -> int:
        return lift(self.code, self.code.atomic_load(self.value))

    def atomic_store(self, word: int) -> None:
        self.code.atomic_update("xchg", self.value, lower(word))

    def atomic_add(self, amount: int) -> int:
        """Returns the new value."""
        before = self.code.atomic_update("add", self.value, lower(amount))
        return lift(self.code, before) + amount

    def atomic_replace(self, expected: int, word: int) -> int:
        """Store `word` if `expected` is still there. Returns whether it was."""
        return lift(self.code, self.code.atomic_replace(self.value, lower(expected), lower(word)))

    def atomic_set_bit(self, number: int) -> object:
        """In the bitmap that starts here. Returns whether it was clear."""
        word, bit = self + number // 64, 1 << number % 64
        return lift(self.code, self.code.atomic_update("or", word.value, lower(bit))) & bit == 0

    def atomic_clear_bit(self, number: int) -> None:
        self.code.atomic_update("and", (self + number // 64).value, lower(-1 - (1 << number % 64)))

    @property
    def _element(self) -> ir.Type:
        return element_type(self.storage.bits if self.storage else self.dtype)

    def _decoded(self, stored: ir.Value) -> Vector:
        if self.storage:
            return self.storage.decode(self.code, stored, self.dtype)
        return Vector(self.code, stored, self.dtype)

    def _load_lane_by_lane(self, kind: ir.Type, stride: int) -> ir.Value:
        """LLVM's stand-in for a gather takes each address out of a vector."""
        code, loaded = self.code, kind(None)
        for lane in range(self.lanes):
            scalar = code.load((self + lane * stride).value, kind.element, self.itemsize)
            loaded = code.insert_element(loaded, scalar, INT32(lane))
        return loaded

    def _load_in_halves(self, kind: ir.Type, count: int) -> ir.Value:
        """One load for each bit of `count`, from the end on: LLVM would take one for each lane."""
        code, lanes, loaded = self.code, self.lanes, kind(None)
        for width in (1 << bit for bit in range(lanes.bit_length() - 1)):
            before = code.block
            with code.if_then(lower(count & width != 0, FLAG)):
                place, part = self + (count & -2 * width), ir.vector(kind.element, width)
                front = code.load(place.value, part, self.itemsize)
                front = code.shuffle(front, front, [i % width for i in range(lanes)])
                joined = code.shuffle(
                    front, loaded, [*range(width), *range(lanes, 2 * lanes - width)]
                )
                outcomes = (loaded, before), (joined, code.block)
            loaded = code.phi(kind)
            for outcome in outcomes:
                loaded.add_incoming(*outcome)
        return loaded

    def _store_in_halves(self, stored: ir.Value, count: int) -> None:
        """One narrow store for each bit of `count`: AVX2's masked store is very slow on AMD."""
        code, place, lanes = self.code, self, self.lanes
        for width in (lanes >> shift for shift in range(1, lanes.bit_length())):
            taken = count & width
            with code.if_then(lower(taken != 0, FLAG)):
                code.store(code.shuffle(stored, stored, range(width)), place.value, self.itemsize)
            rest = code.shuffle(stored, stored, range(width, width + lanes))
            stored, place = code.select(lower(taken != 0, FLAG), rest, stored), place + taken

    def _masked(
        self, dense: str, strided: str, kind: ir.Type, count: int | None, stride: int
    ) -> tuple[str, list[ir.Value]]:
        code, lanes = self.code, self.lanes
        rest = [INT32(self.itemsize), Mask.first(code, count, lanes).value]
        if is_known(stride, 1):
            return f"llvm.masked.{dense}.{kind.suffix}.p0", [self.value, *rest]
        steps = ir.vector(WORD, lanes)([lane * self.itemsize for lane in range(lanes)])
        offsets = code.mul(code.splat(lower(stride), lanes), steps)
        addresses = code.add(code.splat(lower(self.address), lanes), offsets)
        pointers = code.inttoptr(addresses, ir.vector(ADDRESS, lanes))
        return f"llvm.masked.{strided}.{kind.suffix}.v{lanes}p0", [pointers, *rest]
