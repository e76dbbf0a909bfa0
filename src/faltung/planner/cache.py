"""The plan cache: bounded, least recently used first, and shared by all threads."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from faltung.pickles import stored
from faltung.planner.shortages import shortages
from faltung.system.environment import read_variable
from faltung.system.fork import in_each_child
from faltung.system.pool import result_pool, scratch_pool, tape_pool

T = TypeVar("T")

_MOST_BYTES = 256 << 20
_USUAL_PLAN_BYTES = 8192


@stored("CacheInfo")
class CacheInfo(NamedTuple):
    """Counts of the plan cache, and of the kernels that this process has compiled."""

    hits: int
    misses: int
    size: int
    evictions: int
    bytes: int
    kernels_compiled: int


class _Entry:
    __slots__ = ("key", "nbytes", "value")

    def __init__(self, key: Hashable, value: Any) -> None:
        self.key, self.value = key, value
        self.nbytes: int = getattr(value, "nbytes", _USUAL_PLAN_BYTES)


class _Attempt:
    """One thread's planning of one key. It holds the lock throughout, and others wait on that."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.lock = threading.Lock()
        self.entry: _Entry | None = None
        self.outdated = False


class PlanCache:
    """A limit of 0 is none, and a negative one turns the cache off. `byte_limit` holds regardless.

    A hit takes no lock. Eviction only drops a reference, so a running call keeps its plan.
    """

    def __init__(self, limit: int, byte_limit: int = _MOST_BYTES) -> None:
        self.limit, self.byte_limit = limit, byte_limit
        self.hits = self.misses = self.evictions = self.bytes = 0
        self._entries: dict[Hashable, _Entry] = {}
        # Entries hash by identity, so reordering runs no Python code and is atomic.
        self._order: OrderedDict[_Entry, None] = OrderedDict()
        self._attempts: dict[Hashable, _Attempt] = {}
        self._lock = threading.RLock()  # a signal handler may plan too

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> Any:
        try:
            entry = self._entries[key]
            self._order.move_to_end(entry)
        except KeyError:
            return None
        self.hits += 1
        return entry.value

    def build(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make the value, or wait for the thread that is making it and take over if it fails."""
        while True:
            mine = _Attempt()
            try:
                with mine.lock:
                    with self._lock:
                        value: T | None = self.get(key)
                        if value is not None:
                            return value
                        attempt = self._attempts.setdefault(key, mine)
                    if attempt.thread == mine.thread:  # also from within its own `make`
                        value = make()
                        mine.entry = _Entry(key, value)
                        self._admit(mine.entry, mine)
                        return value
            finally:
                self._retire(key, mine)
            with attempt.lock:
                self._retire(key, attempt)  # in case that an interrupt kept its thread from it
            if attempt.entry and not attempt.outdated:
                self.hits += 1
                shared: T = attempt.entry.value
                return shared

    def forget(self) -> None:
        """Drop the entries, and those that other threads are making. The counters stay."""
        with self._lock:
            self._entries, self._order, self.bytes = {}, OrderedDict(), 0
            for attempt in list(self._attempts.values()):
                attempt.outdated |= attempt.thread != threading.get_ident()

    def clear(self) -> None:
        with self._lock:
            self.forget()
            self.hits = self.misses = self.evictions = 0

    def after_fork(self) -> None:
        """The threads that were planning, or that held the lock, do not exist in the child."""
        self._lock, self._attempts = threading.RLock(), {}
        self._reconcile()

    def _admit(self, entry: _Entry, attempt: _Attempt) -> None:
        with self._lock:
            self.misses += 1
            if self.limit < 0 or attempt.outdated:
                return
            try:
                if self._entries.setdefault(entry.key, entry) is entry:
                    self._order[entry] = None
                    self.bytes += entry.nbytes
                self._evict()
            except BaseException:  # Ctrl-C may come between any two lines
                self._reconcile()
                raise

    def _evict(self) -> None:
        """The last plan stays even if it is too large: it would be made again at every call."""
        order = self._order
        while len(order) > 1 and (0 < self.limit < len(order) or self.bytes > self.byte_limit):
            oldest, _ = order.popitem(last=False)
            self._entries.pop(oldest.key, None)
            self.bytes -= oldest.nbytes
            self.evictions += 1

    def _reconcile(self) -> None:
        """Finish a change that was cut short."""
        if len(self._entries) != len(self._order):
            self._entries = {entry.key: entry for entry in list(self._order)}
        self.bytes = sum(entry.nbytes for entry in list(self._order))

    def _retire(self, key: Hashable, attempt: _Attempt) -> None:
        with self._lock:
            if self._attempts.get(key) is attempt:
                del self._attempts[key]


plan_cache = PlanCache(read_variable("FALTUNG_PLAN_CACHE_LIMIT", int, 10_000))
in_each_child(plan_cache.after_fork)


def cache_info() -> CacheInfo:
    """Report the plan cache's hits, misses, size, evictions and bytes, and the kernels compiled."""
    cache = plan_cache
    return CacheInfo(
        cache.hits, cache.misses, len(cache), cache.evictions, cache.bytes, _kernels_compiled()
    )


def cache_clear() -> None:
    """Forget all plans and free pooled memory. Machine code and tuning stay."""
    plan_cache.clear()
    shortages.clear()
    result_pool.clear()
    scratch_pool.clear()
    tape_pool.clear()


def _kernels_compiled() -> int:
    if "faltung.jit.steps" not in sys.modules:  # asking must not load LLVM
        return 0
    from faltung.jit.steps import kernels_compiled

    return kernels_compiled()
