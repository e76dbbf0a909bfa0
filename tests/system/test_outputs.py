"""The pool that recycles the memory of large results."""

import numpy as np
import pytest

import faltung
from faltung.system.pool import BufferPool, result_memory, result_pool

MIB = 1 << 20
X, W = np.ones((1, 1, MIB // 2), "f"), np.ones((1, 1, 1), "f")


@pytest.fixture(autouse=True)
def _own_pool(monkeypatch):
    monkeypatch.setattr(result_pool, "_idle", [])


def idle_bytes():
    return sum(block.size for block in result_pool._idle)


VIEWS = {
    "slice": lambda y: y[..., 5:][..., ::2].T,
    "bytes": lambda y: y.view(np.uint8).view(np.float32),
    "memoryview": memoryview,
    "dlpack": np.from_dlpack,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_memory_is_recycled_only_after_the_last_view_is_gone(view):
    y = faltung.conv(X, W)
    address, kept = y.ctypes.data, view(y)
    del y
    assert idle_bytes() == 0
    other = faltung.conv(X, 2 * W)
    assert (np.asarray(kept) == 1).all()
    del kept
    assert idle_bytes() >= other.nbytes
    assert faltung.conv(X, W).ctypes.data == address


def test_a_block_is_lent_once_and_only_where_it_fits_closely():
    address = result_memory(4 * MIB).ctypes.data
    held = [result_memory(size) for size in (2 * MIB, 5 * MIB, 4 * MIB - 9, 4 * MIB - 9)]
    assert [memory.ctypes.data == address for memory in held] == [False, False, True, False]


def test_the_pool_is_bounded_and_keeps_the_latest():
    held = [result_memory(30 * MIB) for _ in range(10)]
    last = held[0].ctypes.data
    while held:
        held.pop()
        assert 0 < idle_bytes() <= 128 * MIB
    assert result_memory(30 * MIB).ctypes.data == last


@pytest.mark.parametrize("size", [0, MIB - 1, 128 * MIB + 1])
def test_small_and_huge_blocks_are_left_to_the_allocator(size):
    assert result_memory(size).size == size
    assert idle_bytes() == 0


def test_cache_clear_frees_idle_memory_only():
    kept = faltung.conv(X, W)
    faltung.conv(X, W)
    assert idle_bytes() > 0
    faltung.cache_clear()
    assert idle_bytes() == 0
    assert (kept == 1).all()


def test_scratch_takes_any_buffer_that_is_large_enough_and_replaces_one_that_is_not():
    pool = BufferPool("scratch", most_bytes=1000, most_buffers=2)
    pool.give_back(first := pool.take(100))
    assert pool.take(0) is first
    pool.give_back(first)
    pool.give_back(larger := pool.take(101))
    pool.give_back(pool.take(1001))
    assert (larger.size, pool._idle) == (101, [])
    held = [pool.take(10) for _ in range(3)]
    for buffer in held:
        pool.give_back(buffer)
    assert pool._idle == held[1:]
