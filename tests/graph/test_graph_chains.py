"""A depthwise layer in one task with its dense neighbours, against the same layers apart."""

from dataclasses import replace

import numpy as np
import pytest
from support.chain_harness import Block, chained, run_block
from support.graph_harness import Reference, assert_matches, compile_graph, rows, tensor, weights
from support.graph_harness import check as check_graph
from support.harness import normal

import faltung
from faltung.jit.target import host_target

PLAIN = Block(wide=6 * max(8, host_target().lanes(np.dtype(np.float32))))  # several panels


def check(block, shape, form, **how):
    x = normal(shape, 5)
    y, plans = run_block(block, x, form, **how)
    assert len(plans) == block.repeats
    assert ("3 layers" in plans[0]) == (form == "whole")
    assert_matches(y, block(Reference(), tensor(x)), 3 * block.repeats)
    return y


@pytest.mark.parametrize("form", ["slices", "bands", "whole"])
@pytest.mark.parametrize(
    "size", [(1, 1, 7), (2, 2, 5), (1, 13, 14), (3, 9, 35), (1, 41, 6)], ids=str
)
def test_a_chain_gives_the_results_of_its_layers(form, size):
    shape = size[0], PLAIN.inputs, *size[1:]
    alone, plans = run_block(PLAIN, normal(shape, 5), None)
    assert not plans
    for threads in (1, 2):  # a single thread keeps every halo
        np.testing.assert_array_equal(check(PLAIN, shape, form, threads=threads), alone)


@pytest.mark.parametrize(
    ("block", "size"),
    [
        (Block(wide=44, outputs=20, kernel=(5, 3), stride=2, activation="silu"), (23, 41)),
        (Block(kernel=(5, 3), dilation=2), (17, 27)),
        (Block(kernel=(2, 3), padding=(0, 1)), (9, 14)),
        (Block(kernel=(3,)), (70,)),
    ],
    ids=["ragged and strided", "dilated", "even", "1-D"],
)
def test_other_depthwise_layers(block, size):
    check(block, (2, block.inputs, *size), "whole")


def test_a_stem_as_the_head():
    check(Block(inputs=3, head=3), (1, 3, 15, 21), "whole", layout="contiguous")


@pytest.mark.parametrize("form", ["slices", "whole"])
def test_a_head_that_scales_each_sample_as_it_reads(form):
    check(replace(PLAIN, scaled=True), (3, PLAIN.inputs, 9, 14), form)


@pytest.mark.skipif(host_target().has_matrix_unit, reason="its layers would be no links")
def test_a_tail_that_skips_zeros():
    check(Block(wide=320, outputs=128), (1, 16, 13, 14), "whole", numerics="fast", pixels=64)


def test_a_block_does_not_overwrite_the_halos_of_its_input():
    """Apart, the last layer would write over its residual."""
    check(replace(PLAIN, repeats=4), (1, PLAIN.inputs, 20, 14), "whole")


@pytest.mark.parametrize("form", ["slices", "bands"])
def test_the_means_of_squeeze_and_excite(form):
    check(replace(PLAIN, excites=True), (2, PLAIN.inputs, 13, 21), form)


def _pooled(g, x):
    y = g.conv(x, np.ones((48, 16, 1, 1), np.float32), np.zeros(48, np.float32), activation="relu")
    w = np.zeros((48, 1, 3, 3), np.float32)
    y = g.conv(y, w, normal((48,), 1), padding=1, groups=48, activation="relu")
    return g.mean(y, (2, 3))


def test_means_that_are_returned_twice():
    def build(g, x):
        y = g.conv(x, weights(48, 16, 1, 1), activation="relu")
        y = g.conv(y, weights(48, 1, 3, 3), padding=1, groups=48)
        return [g.mean(y, (2, 3), keepdims=True)] * 2

    with chained("bands"):
        compiled = check_graph(build, (1, 16, 13, 21))
    assert compiled._latest.launches[0].links


def test_the_mean_of_equal_numbers_is_that_number():
    with chained("bands"):
        compiled = compile_graph(_pooled, (1, 16, 37, 21))
        means = compiled(normal((1, 16, 37, 21), 2))
    assert any("chain" in plan for *_, plan in rows(compiled))
    assert np.array_equal(means[0], normal((48,), 1).clip(0))


@pytest.mark.parametrize("form", ["slices", "whole"])
def test_nan_and_inf_stay_in_place(form):
    x = normal((2, PLAIN.inputs, 13, 35), 5).copy()
    x[0, 3, 0, 0], x[0, 1, 6, 13], x[1, 0, 12, 34] = np.nan, np.inf, np.nan
    y, plans = run_block(PLAIN, x, form)
    assert plans
    np.testing.assert_array_equal(y, run_block(PLAIN, x, None)[0])
    assert np.array_equal(np.isfinite(y), np.isfinite(PLAIN(Reference(), tensor(x)).numpy()))


def test_a_tensor_that_others_read_is_no_link():
    def build(g, x):
        wide = g.conv(x, weights(48, 16, 1, 1), normal((48,), 1), activation="relu")
        return g.conv(wide, weights(48, 1, 3, 3), padding=1, groups=48) * wide

    x = normal((1, 16, 9, 14), 2)
    with chained("bands"):
        compiled = compile_graph(build, x.shape)
        assert_matches(compiled(x), build(Reference(), tensor(x)), 2)
    assert "chain" not in str(compiled)


@pytest.mark.parametrize(
    ("options", "is_chain"),
    [({}, True), ({"deterministic": True}, False), ({"workspace_limit": 0}, False)],
    ids=str,
)
def test_the_cost_model_joins_a_large_block_where_the_options_allow(options, is_chain):
    block, x = Block(wide=96), normal((1, 16, 112, 112), 2)
    with faltung.options(threads=2, numerics="strict", **options):
        compiled = compile_graph(block, x.shape)
    profile = compiled.profile(x, repeats=1)
    assert any("chain of" in node.plan for node in profile.nodes) == is_chain
    assert sum(node.flops for node in profile.nodes) == 2 * 112 * 112 * 96 * (16 + 9 + 16)
