"""Running Python on numbers that note what is done with them, so that it can be replayed on others.

Arithmetic becomes steps on a `Tape`. So does each comparison, with its outcome as a *guard*, and
whatever else takes the plain number, as `range` and NumPy do, guards that very value. Where all
guards hold for other inputs, Python would have gone the same way, so the replay has its result.

Code needs no care to be traced correctly. `unbranched` and `settled` only spare it guards.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from numbers import Number
from typing import Any, NamedTuple, TypeVar, cast

T = TypeVar("T")
_tape = ContextVar["Tape | None"]("tape", default=None)


class UntraceableError(Exception):
    """The code does something that no guard could answer for."""


class GuardError(Exception):
    """These inputs would have led the code another way."""


def unbranched(function: Callable[..., T], *arguments: Any) -> T:
    """The result of a pure function. A replay calls it again, so its branches need no guards."""
    tape = _tape.get()
    return function(*arguments) if tape is None else cast(T, tape.apply(function, *arguments))


def settled(value: T) -> T:
    """As it is in this run, also in replays. Only for a choice among ways that are all right."""
    tape = _tape.get()
    return value if tape is None else cast(T, tape.values[tape.slot(value)])


def memoised(memos: dict[Any, Any], key: Hashable, make: Callable[[], T]) -> T:
    """The one way to hash traced numbers, since a miss changes nothing here. No value is None."""
    if (tape := _tape.get()) is not None:
        key = _MemoKey(key, tape)
    value: T | None = memos.get(key)
    if value is None:
        value = memos[key] = make()
    return value


def refuse_tracing(what: str) -> None:
    """Before anything that outlasts a run, and that a replay would leave out."""
    if _tape.get() is not None:
        raise UntraceableError(what)


class _Step(NamedTuple):
    slot: int
    function: Callable[..., Any]
    sources: tuple[int, ...]


class Tape:
    """Each input, constant and result has a slot among its `values`."""

    def __init__(self, inputs: Sequence[int]) -> None:
        self.values: list[Any] = list(inputs)
        self.inputs: list[Any] = [Traced(self, slot) for slot in range(len(inputs))]
        self.may_hash = False
        self._steps: list[_Step] = []
        self._varying = set(range(len(inputs)))
        self._slots: dict[Hashable, int] = {}  # of constants and of steps, each of which is one
        self._trees: dict[int, tuple[int, Any]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _tape.set(self)
        try:
            yield
        finally:
            _tape.reset(token)

    def apply(self, function: Callable[..., Any], *arguments: Any) -> Any:
        slot = self._step(function, tuple(map(self.slot, arguments)))
        return Traced(self, slot) if slot in self._varying else self.values[slot]

    def guard(self, slot: int) -> Any:
        self._step(_require, (slot, self.slot(self.values[slot])))
        return self.values[slot]

    def slot(self, value: Any) -> int:
        """Traced numbers are found within tuples, lists and dataclasses."""
        kind = type(value)
        if kind is Traced:
            return value.slot  # type: ignore[no-any-return]
        if kind is int:
            return self._slots.get(value) or self._add(value, value)
        if id(value) not in self._trees:
            self._trees[id(value)] = self._tree(value), value
        return self._trees[id(value)][0]

    def replay_of(self, result: Any) -> Replay:
        """The guards come first, so that a replay fails early."""
        with self.recording():
            slot = self.slot(result)
        guards = self._needed([step.slot for step in self._steps if step.function is _require])
        rest = self._needed([slot]) - guards
        steps = [step for part in (guards, rest) for step in self._steps if step.slot in part]
        return Replay(self.values, steps, slot)

    def _tree(self, value: Any) -> int:
        kind: Any = type(value)
        make: Callable[..., Any]
        if isinstance(value, tuple | list):
            children = value
            make = _tuple_of if kind is tuple else _list_of if kind is list else kind
        elif names := getattr(kind, "__dataclass_fields__", None):
            children = [getattr(value, name) for name in names]
            make = partial(_dataclass_of, kind, tuple(names))
        else:
            return self._add(None, value)
        sources = tuple(map(self.slot, children))
        if self._varying.isdisjoint(sources):
            return self._add(None, value)
        return self._step(make, sources)

    def _step(self, function: Callable[..., Any], sources: tuple[int, ...]) -> int:
        if _tape.get() is not self:
            raise UntraceableError("a size has been hidden from the tape, or has outlived it")
        key = function, sources
        if (slot := self._slots.get(key)) is None:
            token = _tape.set(None)
            try:
                slot = self._add(key, function(*map(self.values.__getitem__, sources)))
            finally:
                _tape.reset(token)
            if not self._varying.isdisjoint(sources):
                self._varying.add(slot)
                self._steps.append(_Step(slot, function, sources))
        return slot

    def _add(self, key: Hashable, value: Any) -> int:
        self.values.append(value)
        if key is not None:
            self._slots[key] = len(self.values) - 1
        return len(self.values) - 1

    def _needed(self, slots: Sequence[int]) -> set[int]:
        needed = set(slots)
        for step in reversed(self._steps):
            if step.slot in needed:
                needed.update(step.sources)
        return needed


class Replay:
    """Call it with other inputs. It raises `GuardError`, or gives the result for those."""

    def __init__(self, values: Sequence[Any], steps: Sequence[_Step], result: int) -> None:
        used = {result, *(source for step in steps for source in step.sources)}
        self._values = [value if slot in used else None for slot, value in enumerate(values)]
        self._steps = [(slot, function, _getter(sources)) for slot, function, sources in steps]
        self._result = result

    def __len__(self) -> int:
        return len(self._steps)

    def __call__(self, inputs: Sequence[int]) -> Any:
        values = [*inputs, *self._values[len(inputs) :]]
        for slot, function, arguments in self._steps:
            values[slot] = function(*arguments(values))
        return values[self._result]


def _arithmetic(function: Callable[[Any, Any], Any], neutral: int | None = None) -> Any:
    def forward(self: Traced, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        if type(other) is int and other == neutral and self.__class__ is int:
            return self
        return self.tape.apply(function, self, other)

    def backward(self: Traced, other: Any) -> Any:
        if function in (operator.add, operator.mul) or not isinstance(other, int | float):
            return forward(self, other)
        return self.tape.apply(function, other, self)

    return forward, backward


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: Traced, other: Any) -> Any:
        if type(other) is Traced and other.slot == self.slot and self.__class__ is int:
            return function(0, 0)
        if isinstance(other, Number):
            return self.tape.guard(self.tape.apply(function, self, other).slot)
        return NotImplemented

    return compare


def _unary(function: Any) -> Any:
    return lambda self: self.tape.apply(function, self)


class Traced:
    """It passes for an int or a float with `isinstance`. C code cannot read it without asking."""

    __slots__ = ("slot", "tape")

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape, self.slot = tape, slot

    __add__, __radd__ = _arithmetic(operator.add, neutral=0)
    __sub__, __rsub__ = _arithmetic(operator.sub, neutral=0)
    __mul__, __rmul__ = _arithmetic(operator.mul, neutral=1)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, neutral=1)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __neg__, __abs__, __floor__, __ceil__ = map(_unary, (operator.neg, abs, math.floor, math.ceil))

    bit_length = _unary(int.bit_length)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.tape.values[self.slot])

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> int:
        return operator.index(self.tape.guard(self.slot))

    def __int__(self) -> int:
        return int(self.tape.guard(self.tape.apply(int, self).slot))

    def __float__(self) -> float:
        return float(self.tape.guard(self.slot))

    def __hash__(self) -> int:
        """No guard would see that a set or a dictionary lacks it, and a cache would keep it."""
        if not self.tape.may_hash:
            raise UntraceableError("a size is hashed")
        return hash(self.tape.values[self.slot])

    def __repr__(self) -> str:
        return f"<traced {self.slot}>"


class _MemoKey:
    def __init__(self, key: Hashable, tape: Tape) -> None:
        tape.may_hash = True
        try:
            self._key, self._hash = key, hash(key)
        finally:
            tape.may_hash = False

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return bool(self._key == other._key)


def _require(value: Any, expected: Any) -> None:
    if value != expected:
        raise GuardError


def _tuple_of(*values: Any) -> Any:
    return values


def _list_of(*values: Any) -> Any:
    return list(values)


def _dataclass_of(kind: Any, names: Sequence[str], *values: Any) -> Any:
    made = object.__new__(kind)
    vars(made).update(zip(names, values, strict=True))
    return made


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(slots) == 1:
        return operator.itemgetter(slice(slots[0], slots[0] + 1))
    return operator.itemgetter(*slots)
