"""The filters' own kernels beside ndimage, in any layout and across the edges of blocks."""

import tracemalloc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy import ndimage, signal
from support.filter_cases import check, image, random_chain, random_pass
from support.harness import assert_close, normal

import faltung
from faltung.algorithms.filters import blocks
from faltung.algorithms.filters.arithmetic import suits_float32
from faltung.algorithms.filters.factors import factors
from faltung.api import filter_calls
from faltung.api.filters import Filter, Pass, new_result
from faltung.jit.target import host_target

FLOAT32 = np.dtype("float32")


def bell(radius, sigma):
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return weights / weights.sum()


def lines(weights, axes, mode="symmetric", kind="line"):
    return [Pass(np.asarray(weights, float), (a,), (len(weights) // 2,), mode, kind) for a in axes]


def centred(weights, mode="symmetric", kind="footprint"):
    middle = tuple(n // 2 for n in weights.shape)
    return Pass(weights, tuple(range(weights.ndim)), middle, mode, kind)


def filtered(each, x, shape=None):
    out = new_result(x, shape or x.shape, x.dtype)
    Filter([[each]])(x, out)
    return out


def workspace_bytes(used, x, out, options):
    layouts = tuple((array.shape, array.strides, array.dtype) for array in (x, out))
    return filter_calls._plan(used._recipe, layouts, options).program.workspace_bytes


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_CACHE_SHARE", 1e-3)
    blocks.blockings.cache_clear()
    yield
    blocks.blockings.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("shape", [(3000,), (45, 301), (33, 70, 3), (2, 9, 5, 67), (2, 1)], ids=str)
def test_drawn_filters(shape, dtype, small_blocks):
    generator = np.random.default_rng(shape)
    for cval in (0, -1.5, 3):
        chain = random_chain(len(shape), cval == 3, generator)
        check([chain], image(shape, dtype, generator), dtype, generator, cval, dense=cval != 0)


@pytest.mark.parametrize(
    ("source", "result"), [("u2", "u2"), ("u1", "i2"), ("i2", "f4"), ("f8", "i4"), ("i8", "u8")]
)
def test_other_types(source, result):
    generator = np.random.default_rng(0)
    x = image((20, 150), source, generator)
    check([[random_pass([0, 1], "footprint", True, generator)]], x, result, generator, dense=True)


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
@pytest.mark.parametrize("magnitude", [False, True])
def test_chains_are_added_in_the_results_type(dtype, magnitude, small_blocks):
    generator = np.random.default_rng(0)
    chains = [lines([1, -2, 1], [0], "zeros"), lines([1, -2, 1], [1], "circular")]
    check(chains, image((40, 150), dtype, generator), dtype, generator, 2, magnitude, dense=True)


@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_other_vector_widths(vector_bytes, monkeypatch):
    target, generator = replace(host_target(), vector_bytes=vector_bytes), np.random.default_rng(0)
    monkeypatch.setattr(filter_calls, "host_target", lambda: target)
    x = generator.integers(0, 256, (30, 200 + vector_bytes), np.uint8)
    check([lines(bell(20, 5), [0, 1])], x, "uint8", generator, dense=True)


@pytest.mark.parametrize("shape", [(50, 77), (21, 3, 40)], ids=str)
def test_fortran_order_into_c_order(shape, small_blocks):
    x, out = np.asfortranarray(normal(shape)), np.empty(shape, np.float32)
    Filter([lines(bell(4, 1), range(x.ndim), "zeros")])(x, out)
    assert_close(out, ndimage.gaussian_filter(x, 1, mode="constant"))


@pytest.mark.parametrize("shape", [(5000,), (40, 777), (13, 300, 3), (6, 1, 530)], ids=str)
def test_short_sums_read_the_middle_of_an_image_in_place(shape, small_blocks):
    generator = np.random.default_rng(shape)
    x, axes = normal(shape), range(len(shape) - (shape[-1] == 3))
    for _ in range(4):
        each = random_pass(axes, "footprint", False, generator, longest=3)
        check([[each]], x, "float32", generator, cval=2, dense=True)
    check([lines([1, 1, 1], axes, kind="mean")], x, "float32", generator, dense=True)


def test_every_grey_level_is_truncated_as_ndimage_does():
    x = np.arange(256, dtype=np.uint8).repeat(11)[None].repeat(5, 0)
    for chain in (lines(bell(4, 1), [0, 1]), [centred(np.full((3, 3), 1 / 9))]):
        check([chain], x, "uint8", np.random.default_rng(0), dense=True)


@pytest.mark.parametrize("flat_rows", [10, 200])
def test_bytes_summed_in_float32_are_still_those_of_ndimage(flat_rows):
    generator = np.random.default_rng(0)
    x = generator.integers(0, 256, (300, 500), np.uint8)
    x[:flat_rows], x[-20:] = generator.integers(0, 256, 10).repeat(50), np.arange(500) // 2
    slope = bell(6, 1.5) * np.arange(-6, 7)
    for chain in (lines(bell(6, 1.5), [0, 1]), lines(slope, [0]) + lines(bell(6, 1.5), [1])):
        check([chain], x, "uint8", generator, dense=True)


def test_halos_too_large_for_a_block_take_several_trips():
    generator = np.random.default_rng(0)
    x, chain = image((70, 80, 90), "float32", generator), lines(bell(50, 12), [0, 1, 2], "zeros")
    check([chain], x, "float32", generator, cval=2, dense=True)


@pytest.mark.parametrize("size", [12, 31, 200, 503])
def test_a_long_mean_keeps_a_nan_in_place(size):
    x = normal((4, 1500))
    x[1, 300] = np.nan
    expected = ndimage.correlate1d(x, np.full(size, 1 / size))
    result = filtered(lines(np.ones(size), [1], kind="mean")[0], x)
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_means_of_bytes_are_divided_exactly():
    generator = np.random.default_rng(0)
    x = np.stack([np.arange(512) // 2, 255 - (generator.random(512) < 0.02)]).astype(np.uint8)
    for size in (*range(1, 12), 64, 97, 127, 128, 129):
        check([lines(np.ones(size), [1], kind="mean")], x, "uint8", generator, dense=True)


def test_derivatives_of_flat_data_are_zero():
    x, sobel = np.full((9, 80), 0.1, np.float32), np.outer([1, 2, 1], [-1, 0, 1]) / 3
    assert not filtered(centred(sobel), x).any()


@pytest.mark.parametrize("kind", ["footprint", "dense"])
@pytest.mark.parametrize("taps", [7, 21], ids=["rank one", "transformed"])
def test_nan_and_inf_stay_in_place(kind, taps):
    w = np.outer(normal(taps, 1), normal(taps, 2)) + (taps > 7) * normal((taps, taps))
    x = normal((60, 190))
    w[2], x[20, 20], x[40, 60], x[42, 61] = 0, np.nan, np.inf, -np.inf
    if kind == "dense":
        expected = signal.correlate2d(x, w, "same", "symm")
    else:
        expected = ndimage.correlate(x, w)
    np.testing.assert_allclose(filtered(centred(w, kind=kind), x), expected, atol=2e-4)


def test_only_true_outer_products_are_split():
    line = bell(7, 2).astype(np.float32)
    cube = np.einsum("i,j,k", line, line, line)
    assert [f.shape for f in factors(cube, FLOAT32)] == [(15, 1, 1), (1, 15, 1), (1, 1, 15)]
    assert [f.size for f in factors(line[:, None, None] * normal((6, 6)), FLOAT32)] == [15, 36]
    assert len(factors(cube, np.dtype("float64"))) == 1  # its roundings then matter
    for corner in (0, cube[0, 0, 0] * 1.001, np.nan):
        cube[0, 0, 0] = corner
        assert len(factors(cube, FLOAT32)) == 1


@pytest.mark.parametrize(("kind", "narrow"), [("footprint", True), ("dense", False)])
def test_only_faint_weights_that_count_need_float64(kind, narrow):
    recipe = Filter([[centred(np.array([1e-60, 1, 2]), kind=kind)]])._recipe
    assert suits_float32(recipe, FLOAT32, FLOAT32) == narrow


def test_a_whole_kernel_of_rank_one_is_exact():
    w = np.outer([6, 15, -21, 9, 3], [7, 0, 11, 13, 5]).astype(np.float32)
    x = np.random.default_rng(0).integers(-4000, 4000, (20, 70)).astype(np.float32)
    assert len(factors(w, FLOAT32)) == 2
    result = filtered(Pass(w, (0, 1), (4, 4)), x, (24, 74))
    np.testing.assert_array_equal(result, signal.correlate2d(x.astype(int), w.astype(int)))


def test_new_weights_of_one_shape_are_not_stale():
    x, w = normal((20, 70)), np.empty((4, 5))
    for seed in range(3):
        w[...] = normal(w.shape, seed)
        assert_close(filtered(centred(w), x), ndimage.correlate(x, w))
        chain = lines(w[0], [0]) + lines(w[1], [1])
        check([chain], x, "float32", np.random.default_rng(0), dense=True)


def only_copies(plan, recipe, *rest):
    assert recipe.passes[0].weights.size == 1
    return plan(recipe, *rest)


@pytest.mark.parametrize(
    ("source", "result", "mode", "cval"),
    [("f4", "f4", "symmetric", 0), ("u1", "f4", "zeros", 2), ("u1", "i4", "circular", 0)],
)
def test_many_taps_go_to_conv(source, result, mode, cval, monkeypatch):
    monkeypatch.setattr(filter_calls, "_SLAB", 2000)
    monkeypatch.setattr(filter_calls, "_plan", partial(only_copies, filter_calls._plan))
    generator = np.random.default_rng(0)
    each = Pass(generator.integers(1, 9, (39, 40)).astype(float), (0, 1), (5, 9), mode, "footprint")
    check([[each]], image((200, 41, 2), source, generator), result, generator, cval, dense=True)


def test_the_result_may_overlap_the_input():
    x = normal((30, 70))
    expected = ndimage.correlate(x[1:], np.ones((3, 3)))
    Filter([[centred(np.ones((3, 3)))]])(x[1:], x[:-1])
    assert_close(x[:-1], expected)


def test_bits_do_not_depend_on_the_threads():
    x, each = normal((300, 400)), centred(normal((5, 5)))
    with faltung.options(threads=1):
        expected = filtered(each, x)
    with faltung.options(threads=3):
        np.testing.assert_array_equal(filtered(each, x), expected)


@pytest.mark.parametrize("rows", [300, 3000])
def test_bytes_are_filtered_with_bounded_scratch(rows):
    x = np.zeros((rows, 1000, 3), np.uint8)
    blur, out = Filter([lines(bell(4, 1), [0, 1])]), np.empty_like(x)
    with faltung.options(threads=2) as options:
        blur(x, out)
        tracemalloc.start()
        blur(x, out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak + workspace_bytes(blur, x, out, options) < 2 << 20


def test_a_workspace_limit_is_kept():
    x, blur = normal((200, 600)), Filter([lines(bell(4, 1), [0, 1])])
    with faltung.options(workspace_limit=0) as options:
        blur(x, out := np.empty_like(x))
        assert workspace_bytes(blur, x, out, options) == 0
    assert_close(out, ndimage.gaussian_filter(x, 1))


@pytest.mark.parametrize(
    ("chain", "out", "words"),
    [
        (lines([1, 2], [0]), np.empty((4, 6)), "shape"),
        (lines([1, 2], [0, 1]), np.empty((5, 5)), "shape"),
        (lines([1, 2], [1, 1]), np.empty((4, 5)), "different axes"),
        (lines([1, 2], [2]), np.empty((4, 5)), "different axes"),
        (lines([1, 2], [0]), np.empty((4, 5), complex), "complex128"),
    ],
)
def test_what_the_kernels_rely_on_is_checked(chain, out, words):
    with pytest.raises((ValueError, TypeError), match=words):
        Filter([chain])(np.zeros((4, 5)), out)
