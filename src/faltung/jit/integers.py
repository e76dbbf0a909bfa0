"""Run-time integers.

An `Int` stands in for a Python integer while a kernel is generated: its operators emit
instructions. Kernels annotate both kinds as `int`, so one piece of geometry code can size a buffer
in Python and index it in machine code. What cannot be traced (`if`, `min`, `range`) raises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from faltung.jit import ir
from faltung.jit.ir import FLAG, WORD


class Const(int):
    """An integer that a kernel is specialised on. A plain one is passed at run time."""

    __slots__ = ()


def _operator(name: str, neutral: int | None = None, flipped: bool = False) -> Callable[..., Any]:
    emit = getattr(ir.Function, name)

    def apply(self: Int, other: int) -> Any:
        if isinstance(other, int):
            if other == neutral:
                return self
            if other == 0 and name == "mul":
                return 0
        code, a, b = self.code, self.value, lower(other, self.value.type)
        return Int(code, emit(code, b, a) if flipped else emit(code, a, b))

    return apply


def _comparison(symbol: str) -> Callable[..., Any]:
    def apply(self: Int, other: int) -> Int:
        return Int(self.code, self.code.icmp_signed(symbol, self.value, lower(other)))

    return apply


class Int:
    """A 64-bit integer or a flag. `//` and `%` take non-negative operands only."""

    __slots__ = ("code", "value")

    def __init__(self, code: ir.Function, value: ir.Value) -> None:
        self.code, self.value = code, value

    __add__ = __radd__ = _operator("add", neutral=0)
    __mul__ = __rmul__ = _operator("mul", neutral=1)
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_", neutral=0)
    __sub__, __rsub__ = _operator("sub", neutral=0), _operator("sub", flipped=True)
    __floordiv__, __rfloordiv__ = _operator("udiv", neutral=1), _operator("udiv", flipped=True)
    __mod__, __rmod__ = _operator("urem"), _operator("urem", flipped=True)
    __lshift__, __rlshift__ = _operator("shl", neutral=0), _operator("shl", flipped=True)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __neg__(self) -> Int:
        return Int(self.code, self.code.sub(self.value.type(0), self.value))

    def __bool__(self) -> bool:
        raise TypeError("a run-time integer has no truth value yet: use Builder.when or select")


def lift(code: ir.Function, value: ir.Value) -> int:
    return cast(int, Int(code, value))


def lower(number: Any, kind: ir.Type = WORD) -> ir.Value:
    return number.value if type(number) is Int else ir.Value(kind, str(int(number)))


def is_known(number: object, value: int) -> bool:
    """Whether a number has this value already while the kernel is generated."""
    return isinstance(number, int) and number == value


def select(condition: object, if_true: int, if_false: int) -> int:
    if not isinstance(condition, Int):
        return if_true if condition else if_false
    code = condition.code
    return lift(code, code.select(condition.value, lower(if_true), lower(if_false)))


def minimum(first: int, second: int) -> int:
    return select(first < second, first, second)


def maximum(first: int, second: int) -> int:
    return select(first > second, first, second)


def ceil_div(number: int, divisor: int) -> int:
    return (number + (divisor - 1)) // divisor


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def count_bits(word: Any) -> int:
    return lift(word.code, word.code.external("llvm.ctpop.i64", WORD, word.value))


def lowest_bit(word: Any) -> int:
    """The position of the lowest that is set. There must be one."""
    return lift(word.code, word.code.external("llvm.cttz.i64", WORD, word.value, FLAG(True)))


def unravel(index: int, extents: Sequence[int]) -> tuple[int, ...]:
    """The position of a flat index in an array whose last axis runs fastest."""
    position = []
    for extent in reversed(extents[1:]):
        position.append(index % extent)
        index //= extent
    return (index, *reversed(position))
