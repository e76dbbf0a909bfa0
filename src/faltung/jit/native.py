"""Generated functions on their way to an address: emitted in batches, stored and linked.

Code is never unloaded, since a worker may still be running it.
"""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from faltung.jit.host import keep_description
from faltung.jit.target import Target
from faltung.problem.values import lazy
from faltung.runtime.code_cache import Routine, code_cache
from faltung.runtime.elf import relocatable
from faltung.runtime.loader import load
from faltung.system import background
from faltung.system.fork import no_fork
from faltung.system.source import source_is_unchanged

if TYPE_CHECKING:
    from faltung.jit.llvm import Emission

_SECONDS_PER_CHARACTER = 1e-6  # that LLVM takes for a function's final code, roughly
_emissions: dict[tuple[bytes, Target, bool], Emission] = {}
_batch = ContextVar["Batch | None"]("batch", default=None)


class NativeFunction:
    """`operator.index` gives the address of its final code, and waits for that if need be.

    It is made from its `source`, or from the object code that was stored under its `key`.
    """

    def __init__(
        self,
        source: str | bytes,
        callees: Sequence[NativeFunction],
        target: Target,
        name: Callable[[], str],
    ) -> None:
        self._callees, self._target, self._name = callees, target, name
        self._source, self._stored = (source, b"") if isinstance(source, str) else ("", source)
        self._address = self._draft_address = 0
        self._draft: Emission | None = None
        self._final: Emission | None = None
        if self._stored:
            return
        batch = _batch.get()
        if batch and batch.drafts:
            self._draft = self._emission(draft=True)
        else:
            self.start()
        if batch:
            batch.functions.append(self)

    @lazy
    def key(self) -> str:
        """Its name on disk, if it and all that it calls have one."""
        return self._name() if all(callee.key for callee in self._callees) else ""

    def __index__(self) -> int:
        if not self._address:
            with no_fork:
                self._address = self._address or self._finish()
                self._source = ""
        return self._address

    def start(self) -> None:
        """Have its final code emitted."""
        with no_fork:
            if self._source and not self._final:
                self._final = self._emission(draft=False)

    def soonest(self) -> int:
        """The address of code that computes the same, but may be slower."""
        with no_fork:
            if self._address or not self._draft:
                return int(self)
            if not self._draft_address:
                callees = [callee.soonest() for callee in self._callees]
                self._draft_address = _link(self._draft.code, callees)
            return self._draft_address

    def _finish(self) -> int:
        self.start()
        callees = list(map(int, self._callees))
        if not self._final:
            return _link(self._stored, callees)
        if self.key and source_is_unchanged():
            keys = tuple(callee.key for callee in self._callees)
            code_cache.store(self.key, Routine(self._final.code, keys))
            keep_description()
        return _link(self._final.code, callees)

    def _emission(self, draft: bool) -> Emission:
        """Callers that differ only in their callees share one."""
        from faltung.jit.llvm import Emission

        key = hashlib.sha256(self._source.encode()).digest(), self._target, draft
        if key not in _emissions:
            _emissions[key] = Emission(self._source, self._target, draft)
        return _emissions[key]


class Batch:
    """The functions that are generated within `collecting`. Nobody waits for them meanwhile.

    With `drafts`, their final code is not even begun before `finish`.
    """

    def __init__(self, drafts: bool = False) -> None:
        self.drafts = drafts
        self.functions: list[NativeFunction] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        token = _batch.set(self)
        try:
            yield
        finally:
            _batch.reset(token)

    @property
    def seconds_left(self) -> float:
        """On one thread, until all are finished."""
        return _SECONDS_PER_CHARACTER * sum(len(each._source) for each in self.functions)

    def finish(self) -> None:
        for function in (functions := self.functions):
            function.start()
        for function in functions:
            int(function)
        self.functions = []

    def finish_in_background(self) -> None:
        """The process outlives that, if the code can be kept for the next."""

        def work() -> None:
            keeps = code_cache.refusal() is None
            for step in (NativeFunction.start, int):
                for function in self.functions:
                    if keeps or threading.main_thread().is_alive():
                        step(function)

        background.start(work)


@contextmanager
def batched() -> Iterator[None]:
    """What is generated within is finished at the end, unless it belongs to a larger batch."""
    if _batch.get():
        yield
        return
    with (batch := Batch()).collecting():
        yield
    batch.finish()


def callee_name(position: int) -> str:
    return f"callee{position}"


def _link(code: bytes, callees: Sequence[int]) -> int:
    named = {callee_name(position): address for position, address in enumerate(callees)}
    return load(relocatable(code), named)
