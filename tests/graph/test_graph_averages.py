"""Means, norms, pools and resizing on flat, offset and long data, and the memory that they keep."""

import math
import tracemalloc

import numpy as np
import pytest
from support.graph_harness import (
    F,
    Reference,
    check,
    compile_graph,
    fused,
    run_guarded,
    tensor,
    torch,
    vectors_of,
)
from support.harness import normal

import faltung
from faltung.graph import compiled

FLAT = [-9999.0, 101325.3, 0.1, 1e-41, 1e30]
# Along the vectors and across them, at once and in each kind of stages.
REDUCTIONS = [
    ((19, 251), 1),
    ((251, 19), 0),
    ((3, 70_001), 1),
    ((70_001, 3), 0),
    ((2, 8, 61, 67), (0, 2, 3)),
]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "axes"), REDUCTIONS)
def test_means(shape, axes, dtype):
    mean = compile_graph(lambda g, x: g.mean(x, axes), shape, dtype=dtype)
    for value in np.array([*FLAT, np.inf], dtype):
        assert (mean(np.full(shape, value)) == value).all()
    mask = (normal(shape) > 0).astype(dtype)
    assert np.array_equal(mean(mask), mask.mean(axes, float).astype(dtype))
    x = normal(shape, dtype=dtype) + 1e5
    summed = np.moveaxis(x, axes, np.arange(np.size(axes))).reshape(-1, mean(x).size)
    exact = [math.fsum(column) / len(column) for column in summed.T.tolist()]
    np.testing.assert_allclose(mean(x), exact, 1.5 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("size", "fma"), [(16, False), (64, True)])
def test_the_mean_of_any_number_of_equal_terms(size, fma):
    with vectors_of(size, fma=fma):
        mean = compile_graph(lambda g, x: g.mean(x, 1), (21, None))
        values = normal((21, 1))
        for count in range(1, 100):
            assert np.array_equal(mean(values.repeat(count, 1)), values[:, 0])
        assert np.isnan(mean(np.ones((21, 0), "float32"))).all()


def norms(g, x):
    return g.group_norm(x, 2), g.instance_norm(x), g.layer_norm(x, 1), g.layer_norm(x, 3)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_norms_of_flat_and_offset_data(layout, deterministic):
    shape = 1, 14, 50, 90
    with faltung.options(deterministic=deterministic):
        model = compile_graph(norms, shape)
    for value in FLAT:
        assert not np.any(run_guarded(model, [np.full(shape, value, "float32")], layout))
    board = np.indices(shape).sum(0) % 2 * 2  # whose deviation is 1 along every axis
    x = (1e4 + board + normal(shape) / 10).astype("float32")
    for ours, exact in zip(
        run_guarded(model, [x], layout), norms(Reference(), tensor(x)), strict=True
    ):
        np.testing.assert_allclose(ours, exact, 0, 1.5 * np.spacing(np.float32(1e4)))


def test_batch_norm_far_from_zero():
    x, mean, small = normal((4, 9)) + 1e6, np.full(9, 1e6, "float32"), abs(normal(9))

    def build(g, x):
        return g.batch_norm(x, mean, small + 1, small, small)

    np.testing.assert_allclose(
        compile_graph(build, x.shape)(x), build(Reference(), tensor(x)), 0, 1e-6
    )


@pytest.mark.parametrize("shape", [(1, 1, 200), (1, 3, 20, 30), (1, 9, 20, 30), (1, 1, 9, 9, 9)])
def test_averages_of_whole_numbers_are_correctly_rounded(shape):
    def build(g, x):
        cut = g.avg_pool(x, 7, stride=2, padding=3, ceil_mode=True, count_include_pad=False)
        return g.avg_pool(x, 7, stride=1, padding=2), cut, g.adaptive_avg_pool(x, 7)

    model, x = compile_graph(build, shape), np.rint(50 * normal(shape))
    assert np.array_equal(model(x)[0], build(Reference(), tensor(x))[0].float())
    assert all((y == 1).all() for y in model(np.ones_like(x))[1:])


@pytest.mark.parametrize("channels", [1, 9])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resizing_a_constant(mode, channels):
    shape = 1, channels, 7, 9
    model = compile_graph(lambda g, x: g.resize(x, (23, 27), mode=mode), shape)
    for value in np.float32([*FLAT[:3], *normal(50), 1, 3e38, -np.inf]):
        assert (model(np.full(shape, value)) == value).all()


def test_nearest_resizing_picks_pytorchs_pixels():
    scales, x = [0.1, 0.2, 1 / 3, 0.7, 0.8, 1.1, 1.2, 1.6], normal((1, 1, 330))
    model = compile_graph(lambda g, x: [g.resize(x, scales=s) for s in scales], x.shape)
    for y, scale in zip(model(x), scales, strict=True):
        assert np.array_equal(y, F.interpolate(torch.from_numpy(x), scale_factor=scale))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [9, 13, 20_000])
def test_pools_along_a_signal(channels, size):
    def build(g, x):
        return (
            g.max_pool(x, 5, stride=1, padding=2, dilation=3),
            g.avg_pool(x, 9, stride=4, padding=3, ceil_mode=True),
        )

    check(build, (1, channels, size), layouts=["contiguous", "channels_last"])


def test_memory_follows_the_tensors(monkeypatch):
    monkeypatch.setattr(compiled, "_MOST_BYTES", 4 << 20)
    x = normal((1, 1, 100_000))
    pool = compile_graph(lambda g, x: g.max_pool(x, 101, stride=1), (1, 1, None))
    resize = compile_graph(lambda g, x: g.resize(x, scales=1.1, mode="cubic"), (1, 1, None))
    pool(x[..., :999]), resize(x[..., :999])
    tracemalloc.start()
    try:
        pool(x)
        assert tracemalloc.get_traced_memory()[1] < 2 * x.nbytes
        for cut in range(20):
            resize(x[..., cut:])
        assert tracemalloc.get_traced_memory()[0] < 6 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 70, 37), 2), ((2, 96, 5, 7), 1), ((4096,), 0)])
def test_a_layer_norm_and_what_follows_it_are_one_node(shape, axis, dtype):
    def build(g, x, other):
        return g.relu(g.layer_norm(x, axis) * 2 + other)

    layouts = "contiguous", "channels_last"
    compiled = check(build, shape, shape, layouts=layouts[: len(shape)], dtype=dtype)
    assert fused(compiled) == ["layer_norm + mul + add + relu"]


def test_a_layer_norm_holds_on_any_row():
    x = np.tile(normal(100, 0), (8, 1))
    x[1] += 1e6
    x[2], x[3], x[4, 0], x[5, 99], x[6, 7] = 101325.3, 1e30, 1e4, np.nan, np.inf
    (y,) = run_guarded(compile_graph(lambda g, x: g.layer_norm(x), x.shape), [x])
    np.testing.assert_allclose(y, Reference().layer_norm(tensor(x)), 1e-6, 1e-6)
    assert not y[2:4].any()


@pytest.mark.parametrize(("length", "deterministic"), [(7, True), (70_000, False)])
def test_statistics_in_stages_stay_in_float64(length, deterministic):
    def build(g, x):
        return g.softmax(x, 1), g.group_norm(g.transpose(x, (0, 2, 1)), 1)

    with faltung.options(deterministic=deterministic):
        check(build, (1, length, 2), layouts=["contiguous"], dtype="float64")
