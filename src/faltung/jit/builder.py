"""The builder that kernels are written with: control flow, variables and stack memory.

Python's own loops and calls unroll and inline. Only `Builder.range`, `loop` and `when` reach the
machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Generic, TypeVar

import numpy as np

from faltung.jit import ir
from faltung.jit.integers import Int, is_known, lift, lower
from faltung.jit.ir import ADDRESS, FLAG, INT32, VOID, WORD
from faltung.jit.pointers import WORDS, Pointer
from faltung.jit.target import Target
from faltung.jit.vectors import Code, Vector, element_type
from faltung.system.caches import CACHE_LINE

T = TypeVar("T", int, Vector, Pointer)


class Variable(Generic[T]):
    """A value that changes across loops and branches. It ends up in a register."""

    def __init__(self, builder: Builder, initial: T) -> None:
        self._code = builder.code
        self._initial: T = initial
        self._type = self._lower(initial).type
        self._cell = builder.code.allocate(self._type)
        self.value = initial

    @property
    def value(self) -> T:
        loaded = self._code.load(self._cell, self._type)
        if isinstance(self._initial, Vector | Pointer):
            return self._initial.holding(loaded)
        return lift(self._code, loaded)

    @value.setter
    def value(self, new: T) -> None:
        self._code.store(self._lower(new), self._cell)

    @staticmethod
    def _lower(value: object) -> ir.Value:
        return value.value if isinstance(value, Vector | Pointer) else lower(value)


class Builder:
    def __init__(self, target: Target) -> None:
        self.target, self.code = target, Code(target)
        self.callees: dict[Any, str] = {}  # the name of each in this code

    def finish(self, result: int | None) -> None:
        self.code.ret(lower(0 if result is None else result))

    def stack(self, count: int, dtype: np.dtype[Any] = WORDS) -> Pointer:
        return Pointer(self.code, self.code.allocate(element_type(dtype), count, CACHE_LINE), dtype)

    def constants(self, values: np.ndarray[Any, Any]) -> Pointer:
        """A read-only table in the code."""
        table = self.code.table(element_type(values.dtype), values.ravel().tolist(), CACHE_LINE)
        return self.pointer(lift(self.code, self.code.ptrtoint(table, WORD)), values.dtype)

    def pointer(self, address: int, dtype: np.dtype[Any] = WORDS) -> Pointer:
        return Pointer(self.code, self.code.inttoptr(lower(address), ADDRESS), dtype)

    def zero(self, dtype: np.dtype[Any]) -> Vector:
        return Vector.zero(self.code, dtype)

    def variable(self, initial: T) -> Variable[T]:
        return Variable(self, initial)

    @contextmanager
    def when(self, condition: object) -> Iterator[None]:
        with nullcontext() if condition is True else self.code.if_then(lower(condition, FLAG)):
            yield

    def branch(self, condition: object) -> Iterator[bool]:
        """`for taken in branch(condition)` generates its body once for each outcome."""
        if not isinstance(condition, Int):
            yield bool(condition)
            return
        code = self.code
        then, otherwise, after = code.new_block(), code.new_block(), code.new_block()
        code.branch_if(condition.value, then, otherwise)
        for taken, arm in ((True, then), (False, otherwise)):
            code.block = arm
            yield taken
            code.branch(after)
        code.block = after

    @contextmanager
    def loop(self) -> Iterator[Callable[[object], None]]:
        """Repeat the body. It is given `leave_if(condition)`."""
        code = self.code
        head, after = code.new_block(), code.new_block()

        def leave_if(condition: object) -> None:
            rest = code.new_block()
            code.branch_if(lower(condition, FLAG), after, rest)
            code.block = rest

        code.branch(head)
        code.block = head
        yield leave_if
        code.branch(head)
        code.block = after

    @contextmanager
    def resumable(self, mark: Pointer) -> Iterator[Callable[[], None]]:
        """The body is given `suspend()`, which returns 0 from the routine.

        The word at `mark` says where the next call goes on, and 0 is the start. Only memory outside
        the stack, and values from before the body, last across a suspension.
        """
        code, start = self.code, self.code.new_block()
        add_case = code.switch(lower(mark[0]), start)

        def suspend() -> None:
            following = code.new_block()
            mark[0] = add_case(following)
            code.ret(lower(0))
            code.block = following

        code.block = start
        yield suspend

    def range(self, stop: int, start: int = 0, step: int = 1) -> Iterator[int]:
        """A run-time loop, for use in a `for` statement. The step is positive."""
        if is_known(start, 0) and is_known(stop, 1):
            yield 0
            return
        code = self.code
        before, body, after = code.block, code.new_block(), code.new_block()
        code.branch_if(lower(start < stop, FLAG), body, after)
        code.block = body
        phi = code.phi(WORD)
        index = lift(code, phi)
        yield index
        following = index + step
        phi.add_incoming(lower(start), before)
        phi.add_incoming(lower(following), code.block)
        code.branch_if(lower(following < stop), body, after)
        code.block = after

    def grid(self, extents: Sequence[int]) -> Iterator[tuple[int, ...]]:
        """Nested run-time loops, the last axis innermost."""
        if not extents:
            yield ()
            return
        for index in self.range(extents[0]):
            for rest in self.grid(extents[1:]):
                yield (index, *rest)

    def vectors(self, count: int, lanes: int) -> Iterator[tuple[int, int | None]]:
        """Cover `count` elements: (start, None) for whole vectors, then (start, lanes left)."""
        whole = count // lanes * lanes
        for start in self.range(whole, step=lanes):
            yield start, None
        with self.when(whole < count):
            yield whole, count - whole

    def call_address(self, address: int, *words: int) -> int:
        """Call a function of integers and addresses. Its result counts only if it has 64 bits."""
        function = self.code.inttoptr(lower(address), ADDRESS)
        return lift(self.code, self.code.call(function, WORD, *map(lower, words)))

    def call_c(self, name: str, *words: int) -> None:
        """Call a function of the C library."""
        self.code.external(name, INT32, *map(lower, words))

    def relax(self) -> None:
        """Tell the core that this is a waiting loop."""
        if self.target.x86:
            self.code.external("llvm.x86.sse2.pause", VOID)
        else:
            self.code.external("llvm.aarch64.hint", VOID, INT32(1))

    def swap_float_control(self, control: int) -> int:
        """Set this thread's floating-point control register, and return what it held."""
        code = self.code
        if not self.target.x86:
            before = code.external("llvm.aarch64.get.fpcr", WORD)
            code.external("llvm.aarch64.set.fpcr", VOID, lower(control))
            return lift(code, before)
        cell = self.stack(1)
        cell[0] = 0
        code.external("llvm.x86.sse.stmxcsr", VOID, cell.value)
        held = cell[0]
        cell[0] = control
        code.external("llvm.x86.sse.ldmxcsr", VOID, cell.value)
        return held
