"""Pools and resizes whose vectors lie along the rows: few channels, or channels-first edges."""

from unittest.mock import patch

import numpy as np
import pytest
from support.graph_harness import (
    Reference,
    assert_matches,
    compile_graph,
    run_guarded,
    tensor,
    vectors_of,
)
from support.harness import normal

from faltung.graph.ops import stencils


@pytest.fixture(params=[32, 64])
def _vector_bytes(request):
    with vectors_of(request.param):
        yield


def check_rows(build, x, layout="contiguous"):
    with patch.object(stencils, "rows_step", wraps=stencils.rows_step) as step:
        compiled = compile_graph(build, x.shape, dtype=x.dtype.name)
        for edge in ("start", "end"):
            assert_matches(run_guarded(compiled, [x], layout, edge), build(Reference(), tensor(x)))
    assert step.called


def random_pool(random, rank):
    kernel, stride = (random.integers(1, 7, rank).tolist() for _ in range(2))
    window = {"stride": stride, "padding": [int(random.integers(k // 2 + 1)) for k in kernel]}
    window["ceil_mode"] = bool(random.integers(2))
    if random.integers(2):
        window["dilation"] = random.integers(1, 3, rank).tolist()
        return lambda g, x: g.max_pool(x, kernel, **window)
    window["count_include_pad"] = bool(random.integers(2))
    return lambda g, x: g.avg_pool(x, kernel, **window)


@pytest.mark.usefixtures("_vector_bytes")
@pytest.mark.parametrize(
    "shape", [(2, 1, 7001), (1, 3, 37, 131), (1, 1, 12, 3000), (2, 5, 11, 12, 61)]
)
def test_random_pools(shape):
    random, x = np.random.default_rng(len(shape)), normal(shape)
    x.flat[random.integers(x.size, size=4)] = np.nan, np.inf, np.nan, np.inf
    for _ in range(4):
        check_rows(random_pool(random, len(shape) - 2), x)


@pytest.mark.usefixtures("_vector_bytes")
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        ((1, 3, 20, 70), (40, 140)),
        ((2, 6, 5, 7), (33, 59)),
        ((1, 2, 30, 200), (11, 71)),
        ((1, 1, 3, 2500), (7, 5000)),
    ],
)
def test_resizes(shape, sizes, mode):
    check_rows(lambda g, x: g.resize(x, sizes, mode=mode), normal(shape))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("shape", "sizes"), [((2, 1, 999), (2500,)), ((1, 2, 3, 4, 20), (7, 9, 33))]
)
def test_resizes_of_signals_and_volumes(shape, sizes, mode):
    check_rows(lambda g, x: g.resize(x, sizes, mode=mode), normal(shape))


@pytest.mark.parametrize("channels", [3, 21])
def test_an_image_is_made_channels_first_before_it_grows(channels):
    x = normal((1, channels, 9, 17))
    check_rows(lambda g, x: g.resize(g.relu(x), scales=4, mode="linear"), x, "channels_last")


def test_doubles_are_pooled():
    check_rows(lambda g, x: g.avg_pool(x, 3, stride=2), normal((1, 2, 9, 50), dtype="float64"))


def test_bytes_are_pooled_and_resized():
    x = np.random.default_rng(0).integers(-128, 128, (1, 2, 6, 54), np.int8)
    compiled = compile_graph(
        lambda g, x: (g.max_pool(x, 2), g.resize(x, scales=2)), x.shape, dtype="int8"
    )
    pooled, resized = run_guarded(compiled, [x])
    assert np.array_equal(pooled, x.reshape(1, 2, 3, 2, 27, 2).max((3, 5)))
    assert np.array_equal(resized, x.repeat(2, 2).repeat(2, 3))
