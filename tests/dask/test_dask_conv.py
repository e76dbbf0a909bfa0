"""faltung.dask.conv against the reference on the whole array."""

import pickle
import random
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import zarr
from dask.callbacks import Callback
from dask.graph_manipulation import bind, clone
from support.dask_harness import computed, random_chunks
from support.harness import assert_close, normal

import faltung
import faltung.dask
from faltung.api.reference import reference_conv
from faltung.problem.geometry import PADDING_MODES, PADDING_NAMES


def expected(x, w, **settings):
    return reference_conv(np.asarray(x, np.float64), w, **settings)


def random_layer(rng):
    rank, groups = rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 2])
    sizes = [rng.randint(9, (30, 16, 10)[rank - 1]) for _ in range(rank)]
    pairs = [(rng.randint(0, 8), rng.randint(0, 8)) for _ in range(rank)]
    settings = {
        "stride": [rng.randint(1, 4) for _ in range(rank)],
        "dilation": [rng.randint(1, 2) for _ in range(rank)],
        "padding": rng.choice([*PADDING_NAMES, 2, pairs, pairs, pairs]),
        "groups": groups,
    }
    return (2, 2 * groups, *sizes), (4, 2, *(rng.randint(1, 4) for _ in range(rank))), settings


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_any_geometry_on_any_chunks(mode):
    rng = random.Random(mode)
    for _ in range(4):
        x_shape, w_shape, settings = random_layer(rng)
        x, w = normal(x_shape), normal(w_shape, 1)
        lazy = da.from_array(x, random_chunks(rng, x_shape))
        y = faltung.dask.conv(lazy, w, padding_mode=mode, **settings)
        assert_close(computed(y), expected(x, w, padding_mode=mode, **settings))


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("chunks", [1, (0, 3, 0, 4, 0)])
def test_chunks_smaller_than_the_halo(mode, chunks):
    x, w = normal((2, 7)), normal((4, 2, 5), 1)
    settings = {"padding": [(6, 5)], "padding_mode": mode}
    y = faltung.dask.conv(da.from_array(x, (-1, chunks)), w, **settings)
    assert_close(computed(y), expected(x, w, **settings))


@pytest.mark.parametrize("residual_shape", [(2, 9, 11, 4), (11, 1), ()])
def test_channels_last_with_an_epilogue(residual_shape):
    x, w, bias = normal((2, 9, 11, 2)), normal((3, 2, 2, 4), 1), normal((4,), 2)
    residual = np.asarray(normal(residual_shape, 3))
    settings = {"padding": "same", "activation": "relu", "data_format": "channels_last"}
    y = faltung.dask.conv(
        da.from_array(x, (1, 4, 5, 1)), w, bias, residual=da.from_array(residual, 3), **settings
    )
    assert y.chunks == ((1, 1), (4, 4, 1), (5, 5, 1), (4,))
    assert_close(computed(y), faltung.conv(x, w, bias, residual=residual, **settings))


def test_a_store_of_integers_is_read_tile_by_tile():
    x = np.random.default_rng(0).integers(0, 1 << 16, (2, 20, 21), np.uint16)
    w, settings = normal((4, 2, 3, 3)), {"padding": 2, "padding_mode": "reflect", "stride": 2}
    y = faltung.dask.conv(zarr.array(x, chunks=(1, 8, 8)), w, **settings)
    assert (y.dtype, y.chunks) == (np.float32, ((4,), (4, 4, 3), (4, 4, 4)))
    assert_close(computed(y), expected(x, w, **settings))


def test_an_empty_batch():
    y = faltung.dask.conv(da.zeros((0, 2, 9), chunks=4, dtype="float32"), normal((4, 2, 3)))
    assert computed(y).shape == (0, 4, 7)


def test_weights_are_a_snapshot_and_name_the_result():
    x, w = da.from_array(normal((2, 12)), 5), normal((4, 2, 3), 1)
    first, again, wanted = faltung.dask.conv(x, w), faltung.dask.conv(x, w), expected(x, w)
    w *= 2
    second, padded = faltung.dask.conv(x, w), faltung.dask.conv(x, w, padding=1)
    assert first.name == again.name
    assert len({first.name, second.name, padded.name}) == 3
    for y, factor in zip(dask.compute(first, second, scheduler="threads"), (1, 2), strict=True):
        assert_close(y, factor * wanted)


def test_a_store_is_neither_read_nor_hashed(tmp_path):
    class Lazy:
        shape, dtype = (2, 12), np.dtype(np.float32)

        def _refuse(self, *_):
            pytest.fail("it was read")

        __getitem__ = __array__ = __reduce_ex__ = __dask_tokenize__ = _refuse

    w = normal((4, 2, 3))
    assert faltung.dask.conv(Lazy(), w).shape == (4, 10)
    mapped = np.memmap(tmp_path / "x", np.float32, "w+", shape=(2, 1 << 24))
    before = psutil.Process().memory_info().rss
    first = faltung.dask.conv(mapped, w)
    assert psutil.Process().memory_info().rss - before < mapped.nbytes / 4
    assert first.name != faltung.dask.conv(mapped, w).name  # it may have been written to


@pytest.mark.parametrize("is_store", [False, True])
def test_results_can_be_cloned_and_bound(is_store):
    x, w, order = normal((2, 12)), normal((4, 2, 3), 1), []
    source = x if is_store else da.ones(x.shape, chunks=5, dtype=x.dtype) * 2
    wanted, y = expected(np.asarray(source), w), faltung.dask.conv(source, w)
    twice = clone(clone(y))
    assert not twice.dask.keys() & y.dask.keys()
    assert_close(computed(twice), wanted)
    assert_close(computed(clone(y, omit=None if is_store else source)), wanted)

    bound = bind(y, dask.delayed(order.append)("parent"), omit=None if is_store else source)
    with Callback(pretask=lambda key, *_: order.extend(["tile"] * ("conv-tile" in str(key)))):
        assert_close(bound.compute(scheduler="sync", optimize_graph=False), wanted)
    assert order[:2] == ["parent", "tile"]


def test_query_planning(monkeypatch):
    script = """
import numpy as np, dask.array as da, faltung.dask
x, w = np.arange(24, dtype="float32").reshape(2, 12), np.ones((2, 2, 3), "float32")
once = faltung.conv(x, w, padding=1)
for source in (x, da.from_array(x, 5), da.from_array(x, 5).rechunk(4)[:, ::-1][:, ::-1]):
    y = faltung.dask.conv(source, w, padding=1)
    z = faltung.dask.conv(abs(y), w, padding=1, residual=y)
    assert type(z) is da.Array and hasattr(z, "expr")
    assert np.array_equal(z[:, 2:].compute(), (faltung.conv(once, w, padding=1) + once)[:, 2:])
    assert y.persist().sum().compute() == once.sum()
"""
    monkeypatch.setenv("DASK_ARRAY__QUERY_PLANNING", "True")
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_graph_of_a_million_chunks_is_small_and_a_slice_reads_little():
    reads = []

    class Ones:
        shape, dtype, chunks = (2, 8000, 8000), np.dtype(np.uint8), (2, 8, 8)

        def __getitem__(self, index):
            reads.append(index)
            return np.ones([part.stop - part.start for part in index], self.dtype)

        def __reduce__(self):
            return int, ()

    w = normal((4, 2, 3, 3))
    y = faltung.dask.conv(Ones(), w, padding=1)
    assert (y.npartitions, reads) == (1_000_000, [])
    assert len(y.dask) == 2 * y.npartitions + 2
    assert len(pickle.dumps(y.dask)) < 200_000

    corner = dask.get(y.dask.cull({(y.name, 0, 1, 2)}), (y.name, 0, 1, 2))
    assert reads == [(slice(0, 2), slice(7, 17), slice(15, 25))]
    assert_close(corner, expected(np.ones((2, 10, 10)), w))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a Dask array"),
        ({"x": da.ones((2, 9))}, TypeError, "no wider than the weights' float32, got float64"),
        ({"x": da.ones((3, 9))}, ValueError, "x has 3 channels"),
        ({"x": da.ones(9)}, ValueError, "x must have 3 axes"),
        ({"x": da.ones((2, 9))[da.ones(2) > 0]}, ValueError, "compute_chunk_sizes"),
        ({"w": np.ones((4, 2, 3), np.int8)}, TypeError, "float32 or float64"),
        ({"bias": normal((3,))}, ValueError, r"bias must have shape \(4,\)"),
        ({"residual": normal((4, 9))}, ValueError, r"must broadcast to .* \(4, 7\)"),
        ({"padding": 9, "padding_mode": "reflect"}, ValueError, "padding of at most"),
        ({"threads": 0}, ValueError, "threads must be at least 1"),
    ],
)
def test_bad_arguments_are_refused_at_once(changes, error, message):
    arguments = {"x": da.ones((2, 9), dtype="float32"), "w": normal((4, 2, 3))} | changes
    with pytest.raises(error, match=message):
        faltung.dask.conv(**arguments)
