"""The plan cache: its order and bounds, and threads that ask at once."""

import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from support.harness import run_python
from support.systems import forks

import faltung
from faltung.planner.cache import PlanCache, plan_cache


@dataclass(eq=False)
class Value:
    nbytes: int = 100


def ask(cache, key, make=Value):
    return cache.get(key) or cache.build(key, make)


def held(cache, keys):
    return "".join(key for key in keys if cache.get(key))


def slowly(calls, *failures):
    """A `make` that lasts long enough for the other threads to arrive."""

    def make():
        calls.append(None)
        time.sleep(0.05)
        if len(calls) <= len(failures):
            raise failures[len(calls) - 1]
        return Value()

    return make


def test_the_least_recently_used_goes_first():
    cache = PlanCache(3)
    for key in "abcad":
        ask(cache, key)
    assert (cache.hits, cache.misses, cache.evictions, cache.bytes) == (1, 4, 1, 300)
    assert held(cache, "abcd") == "acd"


@pytest.mark.parametrize(("limit", "size"), [(0, 20_000), (-1, 0)])
def test_no_limit_and_no_cache(limit, size):
    cache = PlanCache(limit)
    for key in range(20_000):
        ask(cache, key)
    assert (len(cache), cache.misses, cache.evictions) == (size, 20_000, 0)


@pytest.mark.parametrize("limit", [0, 100])
def test_bytes_are_bounded_too(limit):
    cache = PlanCache(limit, byte_limit=250)
    for key in "abc":
        ask(cache, key)
    assert (held(cache, "abc"), cache.bytes) == ("bc", 200)
    ask(cache, "d", lambda: Value(1000))
    assert (held(cache, "abcd"), cache.bytes) == ("d", 1000)


def test_forget_keeps_the_counters():
    cache = PlanCache(1)
    for key in "abb":
        ask(cache, key)
    cache.forget()
    assert (len(cache), cache.bytes, cache.hits, cache.misses, cache.evictions) == (0, 0, 1, 2, 1)


def test_forget_outdates_what_other_threads_are_making():
    cache = PlanCache(5)

    def forget_elsewhere():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(cache.forget).result()
        return Value()

    assert ask(cache, "a", forget_elsewhere)
    assert len(cache) == 0
    assert ask(cache, "b", lambda: cache.forget() or Value()) is cache.get("b")


def test_threads_plan_one_key_once():
    cache, calls = PlanCache(5), []
    with ThreadPoolExecutor(6) as pool:
        values = set(pool.map(lambda _: ask(cache, "a", slowly(calls)), range(6)))
    assert (len(values), len(calls), cache.misses, cache.hits) == (1, 1, 1, 5)


def test_other_keys_do_not_wait():
    cache, barrier = PlanCache(5), threading.Barrier(3, timeout=30)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda key: cache.build(key, lambda: Value(barrier.wait())), "abc"))


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_one_waiting_thread_takes_over_from_one_that_fails(failure):
    cache, calls = PlanCache(5), []
    with ThreadPoolExecutor(5) as pool:
        futures = [pool.submit(ask, cache, "a", slowly(calls, failure)) for _ in range(5)]
    assert sum(isinstance(future.exception(), failure) for future in futures) == 1
    assert len({future.result() for future in futures if not future.exception()}) == 1
    assert len(calls) == 2


def test_planning_may_ask_for_its_own_key():
    cache = PlanCache(5)
    ask(cache, "a", lambda: ask(cache, "a"))
    assert (len(cache), cache.bytes) == (1, 100)


def test_the_books_balance_under_contention():
    @dataclass(frozen=True)
    class Key:
        number: int

        def __hash__(self):
            time.sleep(0)  # lets another thread in
            return self.number % 3

    def work(seed):
        draw = random.Random(seed)
        for _ in range(200):
            size = draw.randrange(12)
            assert ask(cache, Key(size), lambda size=size: Value(size)).nbytes == size
            if draw.random() < 0.02:
                cache.forget()

    cache = PlanCache(5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    values = list(filter(None, (cache.get(Key(size)) for size in range(12))))
    assert len(values) == len(cache) <= 5
    assert cache.bytes == sum(value.nbytes for value in values)


@forks
def test_a_child_plans_what_a_thread_of_its_parent_was_planning():
    run_python("""
        import os, signal, threading
        from faltung.planner.cache import plan_cache

        started, finish = threading.Event(), threading.Event()
        make = lambda: (started.set(), finish.wait(), "parent")[2]
        thread = threading.Thread(target=plan_cache.build, args=("key", make))
        thread.start()
        started.wait()
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit(plan_cache.build("key", lambda: "child") != "child")
        status = os.waitpid(child, 0)[1]
        finish.set()
        thread.join()
        assert status == 0 and plan_cache.get("key") == "parent"
    """)


def test_eviction_frees_a_plan_that_nobody_uses():
    cache = PlanCache(1)
    value = weakref.ref(ask(cache, "a"))
    ask(cache, "b")
    assert value() is None


def test_calls_survive_the_eviction_of_their_plans(monkeypatch):
    monkeypatch.setattr(plan_cache, "limit", 1)
    w = np.ones((4, 4, 3), "f")
    plan = faltung.plan(faltung.Problem((1, 4, 50), w.shape))

    def work(turn):
        assert (faltung.conv(np.ones((1, 4, 20_000 + turn % 7), "f"), w) == 12).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(40)))
    gc.collect()
    assert faltung.cache_info().size == 1
    assert (plan(np.ones((1, 4, 50), "f"), w) == 12).all()
