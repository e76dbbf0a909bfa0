"""The builder that kernels are written with: control flow, variables and stack memory.

Python's own loops and calls unroll and inline. Only `Builder.range`, `loop` and `when` reach the
machine code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
from llvmlite import ir

from faltung.jit.integers import FLAG, WORD, Int, is_known, lift, lower
from faltung.jit.pointers import ADDRESS, VOID, WORDS, Pointer
from faltung.jit.target import Target
from faltung.jit.vectors import INT32, Code, Vector, element_type
from faltung.system.caches import CACHE_LINE

T = TypeVar("T", int, Vector, Pointer)


class Variable(Generic[T]):
    """A value that changes across loops and branches. It ends up in a register."""

    def __init__(self, builder: Builder, initial: T) -> None:
        self._code = builder.code
        self._initial: T = initial
        self._type = self._lower(initial).type
        self._cell = builder.allocate(self._type)
        self.value = initial

    @property
    def value(self) -> T:
        loaded = self._code.load(self._cell, typ=self._type)
        if isinstance(self._initial, Vector | Pointer):
            return replace(self._initial, value=loaded)
        return lift(self._code, loaded)

    @value.setter
    def value(self, new: T) -> None:
        self._code.store(self._lower(new), self._cell)

    @staticmethod
    def _lower(value: object) -> ir.Value:
        return value.value if isinstance(value, Vector | Pointer) else lower(value)


class Builder:
    def __init__(self, function: ir.Function, target: Target) -> None:
        self.target = target
        self.callees: dict[str, int] = {}
        self._entry = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self.code = Code(self._body, target)

    def finish(self, result: int | None) -> None:
        self._entry.branch(self._body)
        self.code.ret(lower(0 if result is None else result))

    def allocate(self, kind: ir.Type, count: int | None = None) -> ir.Value:
        cell = self._entry.alloca(kind, count)
        cell.type = ADDRESS
        return cell

    def stack(self, count: int, dtype: np.dtype[Any] = WORDS) -> Pointer:
        memory = self.allocate(element_type(dtype), count)
        memory.align = CACHE_LINE
        return Pointer(self.code, memory, dtype)

    def constants(self, values: np.ndarray[Any, Any]) -> Pointer:
        """A read-only table in the code."""
        module, kind = self.code.module, ir.ArrayType(element_type(values.dtype), values.size)
        table = ir.GlobalVariable(module, kind, module.get_unique_name("table"))
        table.linkage, table.global_constant, table.align = "private", True, CACHE_LINE
        table.initializer = kind(values.ravel().tolist())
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
        with self.code.if_else(condition.value) as arms:
            for taken, arm in zip((True, False), arms, strict=True):
                with arm:
                    yield taken

    @contextmanager
    def loop(self) -> Iterator[Callable[[object], None]]:
        """Repeat the body. It is given `leave_if(condition)`."""
        code = self.code
        head, after = code.append_basic_block(), code.append_basic_block()

        def leave_if(condition: object) -> None:
            rest = code.append_basic_block()
            code.cbranch(lower(condition, FLAG), after, rest)
            code.position_at_end(rest)

        code.branch(head)
        code.position_at_end(head)
        yield leave_if
        code.branch(head)
        code.position_at_end(after)

    @contextmanager
    def resumable(self, mark: Pointer) -> Iterator[Callable[[], None]]:
        """The body is given `suspend()`, which returns 0 from the routine.

        The word at `mark` says where the next call goes on, and 0 is the start. Only memory outside
        the stack, and values from before the body, last across a suspension.
        """
        code, start = self.code, self.code.append_basic_block()
        switch = code.switch(lower(mark[0]), start)

        def suspend() -> None:
            mark[0] = number = len(switch.cases) + 1
            code.ret(lower(0))
            code.position_at_end(following := code.append_basic_block())
            switch.add_case(lower(number), following)

        code.position_at_end(start)
        yield suspend

    def range(self, stop: int, start: int = 0, step: int = 1) -> Iterator[int]:
        """A run-time loop, for use in a `for` statement. The step is positive."""
        if is_known(start, 0) and is_known(stop, 1):
            yield 0
            return
        code = self.code
        before, body, after = code.block, code.append_basic_block(), code.append_basic_block()
        code.cbranch(lower(start < stop, FLAG), body, after)
        code.position_at_end(body)
        phi = code.phi(WORD)
        index = lift(code, phi)
        yield index
        following = index + step
        phi.add_incoming(lower(start), before)
        phi.add_incoming(lower(following), code.block)
        code.cbranch(lower(following < stop), body, after)
        code.position_at_end(after)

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
        signature = ir.FunctionType(WORD, [WORD] * len(words))
        function = self.code.inttoptr(lower(address), signature.as_pointer())
        return lift(self.code, self.code.call(function, [lower(word) for word in words]))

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
