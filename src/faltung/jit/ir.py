"""LLVM's types, values and instructions, written straight as the text that it parses.

llvmlite's own builder makes a tree of objects first, which takes several times as long. Nothing
is checked here, since the parser checks it all.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from itertools import chain
from math import copysign, inf
from typing import Any

_RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_FLOAT, _DOUBLE = struct.Struct(">f"), struct.Struct(">d")


class Value:
    """`name` is how an instruction refers to it: a register or a literal."""

    __slots__ = ("name", "type")

    def __init__(self, kind: Type, name: str) -> None:
        self.type, self.name = kind, name

    @property
    def typed(self) -> str:
        return f"{self.type.text} {self.name}"


class Type:
    """There is one object for each. Calling it makes a constant, and None is zero.

    `suffix` is how the names of intrinsics spell it. A vector has `count` of an `element`.
    """

    __slots__ = ("count", "element", "suffix", "text")

    def __init__(self, text: str, suffix: str, element: Type | None = None, count: int = 1) -> None:
        self.text, self.suffix, self.element, self.count = text, suffix, element or self, count

    def __call__(self, value: Any) -> Value:
        if value is None:
            return Value(self, "zeroinitializer")
        if self.element is self:
            return Value(self, self.literal(value))
        return Value(self, f"<{self.element.literals(value)}>")

    def literal(self, number: Any) -> str:
        if self.suffix[0] == "i":
            return str(int(number))
        if self is FLOAT:  # it is written as the double that has its value
            (number,) = _FLOAT.unpack(_as_float32(number))
        return f"0x{_DOUBLE.pack(number).hex()}"

    def literals(self, numbers: Sequence[Any]) -> str:
        return ", ".join([f"{self.text} {self.literal(number)}" for number in numbers])

    def repeated(self, number: Any) -> Value:
        """A constant vector."""
        entry = f"{self.element.text} {self.element.literal(number)}"
        return Value(self, f"<{', '.join([entry] * self.count)}>")


@cache
def integer(bits: int) -> Type:
    return Type(f"i{bits}", f"i{bits}")


@cache
def vector(element: Type, count: int) -> Type:
    return Type(f"<{count} x {element.text}>", f"v{count}{element.suffix}", element, count)


FLAG, INT32, WORD = integer(1), integer(32), integer(64)
HALF, BFLOAT = Type("half", "f16"), Type("bfloat", "bf16")
FLOAT, DOUBLE = Type("float", "f32"), Type("double", "f64")
ADDRESS, VOID = Type("ptr", "p0"), Type("void", "isVoid")
SYMBOL = "routine"


def _as_float32(number: float) -> bytes:
    try:
        return _FLOAT.pack(number)
    except OverflowError:
        return _FLOAT.pack(copysign(inf, number))


class Block(list[Any]):
    """Lines of text, after its label."""

    def __init__(self, number: int) -> None:
        super().__init__([f"b{number}:"])
        self.name = f"%b{number}"


class Open:
    """A phi or a switch: a line that gains entries after it is placed."""

    def __init__(self, start: str, separator: str, end: str = "") -> None:
        self.entries: list[str] = []
        self._start, self._separator, self._end = start, separator, end

    def __str__(self) -> str:
        return f"{self._start}{self._separator.join(self.entries)}{self._end}"


class Phi(Value):
    __slots__ = ("line",)

    def __init__(self, kind: Type, name: str) -> None:
        super().__init__(kind, name)
        self.line = Open(f"{name} = phi {kind.text} ", ", ")

    def add_incoming(self, value: Value, block: Block) -> None:
        self.line.entries.append(f"[{value.name}, {block.name}]")


def _binary(operation: str) -> Callable[[Function, Value, Value], Value]:
    def emit(self: Function, a: Value, b: Value) -> Value:
        return self.emit(a.type, f"{operation} {a.type.text} {a.name}, {b.name}")

    return emit


def _cast(operation: str) -> Callable[[Function, Value, Type], Value]:
    def emit(self: Function, value: Value, kind: Type) -> Value:
        if value.type is kind:
            return value
        return self.emit(kind, f"{operation} {value.typed} to {kind.text}")

    return emit


def _comparison(
    operation: str, ordering: str, equality: str
) -> Callable[[Function, str, Value, Value], Value]:
    def emit(self: Function, symbol: str, a: Value, b: Value) -> Value:
        relation, kind = _RELATIONS[symbol], a.type
        prefix = equality if symbol in ("==", "!=") else ordering
        flags = FLAG if kind.element is kind else vector(FLAG, kind.count)
        return self.emit(flags, f"{operation} {prefix}{relation} {kind.text} {a.name}, {b.name}")

    return emit


class Function:
    """A module's one function, which returns a word. Instructions go to the end of `block`."""

    def __init__(self, attributes: str = "") -> None:
        self._attributes = attributes
        self._parameters: list[Value] = []
        self._globals: dict[str, str] = {}
        self._blocks: list[Block] = []
        self._values = 0
        self._entry, self.block = self.new_block(), self.new_block()

    def __str__(self) -> str:
        parameters = ", ".join(each.typed for each in self._parameters)
        head = f"define i64 @{SYMBOL}({parameters}) nounwind {self._attributes} {{"
        body = map(str, chain.from_iterable(self._blocks[1:]))
        likelihood = '!0 = !{!"branch_weights", i32 1, i32 99}'
        lines = head, *self._entry, "br label %b1", *body, "}", *self._globals.values(), likelihood
        return "\n".join(lines)

    def parameter(self, kind: Type) -> Value:
        """One more."""
        self._parameters.append(value := Value(kind, f"%p{len(self._parameters)}"))
        return value

    def emit(self, kind: Type, instruction: str) -> Value:
        self._values += 1
        name = f"%v{self._values}"
        self.block.append(f"{name} = {instruction}")
        return Value(kind, name)

    add, sub, mul, udiv, sdiv, urem = map(_binary, ("add", "sub", "mul", "udiv", "sdiv", "urem"))
    and_, or_, xor, shl, ashr, lshr = map(_binary, ("and", "or", "xor", "shl", "ashr", "lshr"))
    fadd, fsub, fmul, fdiv = map(_binary, ("fadd", "fsub", "fmul", "fdiv"))
    trunc, zext, sext, bitcast = map(_cast, ("trunc", "zext", "sext", "bitcast"))
    fptrunc, fpext, fptosi, sitofp = map(_cast, ("fptrunc", "fpext", "fptosi", "sitofp"))
    fptoui, uitofp, ptrtoint, inttoptr = map(_cast, ("fptoui", "uitofp", "ptrtoint", "inttoptr"))
    icmp_signed, fcmp_ordered = _comparison("icmp", "s", ""), _comparison("fcmp", "o", "o")

    def fneg(self, value: Value) -> Value:
        return self.emit(value.type, f"fneg {value.typed}")

    def is_nan(self, value: Value) -> Value:
        return self.emit(vector(FLAG, value.type.count), f"fcmp uno {value.typed}, {value.name}")

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        kind = if_true.type
        choices = f"{kind.text} {if_true.name}, {kind.text} {if_false.name}"
        return self.emit(kind, f"select {condition.typed}, {choices}")

    # Vectors

    def extract_element(self, source: Value, lane: Value) -> Value:
        return self.emit(source.type.element, f"extractelement {source.typed}, {lane.typed}")

    def insert_element(self, target: Value, element: Value, lane: Value) -> Value:
        operands = f"{target.typed}, {element.typed}, {lane.typed}"
        return self.emit(target.type, f"insertelement {operands}")

    def shuffle(self, first: Value, second: Value, lanes: Sequence[int]) -> Value:
        kind, picks = vector(first.type.element, len(lanes)), _picks(*lanes)
        return self.emit(kind, f"shufflevector {first.typed}, {second.typed}, {picks}")

    def splat(self, scalar: Value, lanes: int) -> Value:
        kind = vector(scalar.type, lanes)
        first = self.emit(kind, f"insertelement {kind.text} undef, {scalar.typed}, i32 0")
        rest = f"{kind.text} undef, <{lanes} x i32> zeroinitializer"
        return self.emit(kind, f"shufflevector {kind.text} {first.name}, {rest}")

    # Memory

    def allocate(self, kind: Type, count: int | None = None, align: int | None = None) -> Value:
        """On the stack, once for the whole call."""
        name, many = f"%s{len(self._entry)}", "" if count is None else f", i32 {count}"
        self._entry.append(f"{name} = alloca {kind.text}{many}{_aligned(align)}")
        return Value(ADDRESS, name)

    def table(self, element: Type, numbers: Sequence[Any], align: int) -> Value:
        name = f"@table{len(self._globals)}"
        content = f"[{len(numbers)} x {element.text}] [{element.literals(numbers)}]"
        self._globals[name] = f"{name} = private constant {content}{_aligned(align)}"
        return Value(ADDRESS, name)

    def moved(self, place: Value, element: Type, count: Value) -> Value:
        operands = f"{element.text}, ptr {place.name}, i64 {count.name}"
        return self.emit(ADDRESS, f"getelementptr {operands}")

    def load(self, place: Value, kind: Type, align: int | None = None) -> Value:
        return self.emit(kind, f"load {kind.text}, ptr {place.name}{_aligned(align)}")

    def store(self, value: Value, place: Value, align: int | None = None) -> None:
        operands = f"{value.type.text} {value.name}, ptr {place.name}"
        self.block.append(f"store {operands}{_aligned(align)}")

    def atomic_load(self, place: Value) -> Value:
        return self.emit(WORD, f"load atomic i64, ptr {place.name} seq_cst, align 8")

    def atomic_update(self, operation: str, place: Value, word: Value) -> Value:
        """Returns the word that was there."""
        return self.emit(WORD, f"atomicrmw {operation} ptr {place.name}, {word.typed} seq_cst")

    def atomic_replace(self, place: Value, expected: Value, word: Value) -> Value:
        operands = f"ptr {place.name}, {expected.typed}, {word.typed}"
        outcome = self.emit(VOID, f"cmpxchg {operands} seq_cst seq_cst")
        return self.emit(FLAG, f"extractvalue {{i64, i1}} {outcome.name}, 1")

    # Calls

    def declared(self, name: str, result: Type, *arguments: Value) -> Value:
        """An intrinsic, a C function or another routine."""
        if (symbol := f"@{name}") not in self._globals:
            parameters = ", ".join(argument.type.text for argument in arguments)
            self._globals[symbol] = f"declare {result.text} {symbol}({parameters})"
        return Value(ADDRESS, symbol)

    def call(self, function: Value, result: Type, *arguments: Value) -> Value:
        operands = ", ".join([f"{each.type.text} {each.name}" for each in arguments])
        instruction = f"call {result.text} {function.name}({operands})"
        if result is not VOID:
            return self.emit(result, instruction)
        self.block.append(instruction)
        return Value(VOID, "")

    def external(self, name: str, result: Type, *arguments: Value) -> Value:
        return self.call(self.declared(name, result, *arguments), result, *arguments)

    def through_assembly(self, value: Value, constraints: str) -> Value:
        """An empty piece of it, which LLVM neither moves nor drops."""
        piece = Value(ADDRESS, f'asm sideeffect "", "{constraints}"')
        return self.call(piece, value.type, value)

    # Control

    def new_block(self) -> Block:
        self._blocks.append(block := Block(len(self._blocks)))
        return block

    def branch(self, block: Block) -> None:
        self.block.append(f"br label {block.name}")

    def branch_if(
        self, condition: Value, then: Block, otherwise: Block, rare: bool = False
    ) -> None:
        labels = f"label {then.name}, label {otherwise.name}"
        self.block.append(f"br i1 {condition.name}, {labels}{', !prof !0' * rare}")

    def switch(self, word: Value, default: Block) -> Callable[[Block], int]:
        """Returns a function that adds a case, and tells its number: 1, 2 and so on."""
        self.block.append(line := Open(f"switch {word.typed}, label {default.name} [", " ", "]"))

        def add_case(block: Block) -> int:
            line.entries.append(f"i64 {len(line.entries) + 1}, label {block.name}")
            return len(line.entries)

        return add_case

    def ret(self, word: Value) -> None:
        self.block.append(f"ret {word.typed}")

    def phi(self, kind: Type) -> Phi:
        self._values += 1
        self.block.append((phi := Phi(kind, f"%v{self._values}")).line)
        return phi

    @contextmanager
    def if_then(self, condition: Value, rare: bool = False) -> Iterator[None]:
        then, after = self.new_block(), self.new_block()
        self.branch_if(condition, then, after, rare)
        self.block = then
        yield
        self.branch(after)
        self.block = after


@lru_cache(maxsize=256)
def _picks(*lanes: int) -> str:
    return vector(INT32, len(lanes))(lanes).typed


def _aligned(align: int | None) -> str:
    return f", align {align}" if align else ""
