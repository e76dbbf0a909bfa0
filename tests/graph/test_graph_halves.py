"""Graphs of float16 and bfloat16, and float32 graphs that may store and multiply bfloat16."""

import pickle
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support.graph_harness import Reference, as_list, compile_graph, run_guarded, tensor, weights
from support.harness import normal

import faltung
from faltung.graph import lowering
from faltung.graph.analysis import storage
from faltung.graph.ops.stencils import Spatial
from faltung.jit.target import host_target
from faltung.problem.dtypes import HALVES, numpy_dtype
from faltung.problem.options import Options

IMAGE = 1, 16, 18, 17
W, POINT, DEPTHWISE = weights(16, 16, 3, 3), weights(16, 16, 1, 1), weights(16, 1, 3, 3)
ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8}


@pytest.fixture
def with_products():
    """Tensors are stored as on a CPU that multiplies bfloat16."""
    target = replace(host_target(), emulated_dots=("bfloat16",))
    with patch.object(lowering, "host_target", lambda: target):
        yield


def error(actual, expected):
    actual, expected = (np.asarray(each, np.float64) for each in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def rounded_nodes(build, shape=IMAGE, **options):
    """The names of those that are stored as bfloat16, after a check of the results."""
    with faltung.options(precision="bfloat16", **options):
        compiled = compile_graph(build, shape)
    x = normal(shape, 0)
    expected = as_list(build(Reference(), tensor(x)))
    for ours, theirs in zip(run_guarded(compiled, [x]), expected, strict=True):
        assert ours.dtype == np.float32
        assert error(ours, theirs) < 0.02
    return [node.name for node in compiled.profile(x).nodes if node.dtype.endswith("bfloat16")]


def block(g, x):
    first = g.relu(g.conv(x, POINT))
    second = g.relu(g.conv(g.conv(first, DEPTHWISE, padding=1, groups=16), POINT) + first)
    return g.conv(g.max_pool(second, 3, stride=1, padding=1), W)


@pytest.mark.usefixtures("with_products")
class TestWithProducts:
    def test_tensors_between_layers_are_rounded(self):
        assert rounded_nodes(block) == ["conv1", "conv2", "conv3", "max_pool1"]

    def test_strict_numerics_round_nothing(self):
        assert rounded_nodes(block, numerics="strict") == []

    def test_small_tensors_are_not_rounded(self):
        assert rounded_nodes(block, (1, 16, 6, 6)) == []

    def test_statistics_and_gates_are_not_rounded(self):
        def build(g, x):
            y = g.conv(x, POINT)
            gate = g.activation(g.conv(g.mean(y, (2, 3), keepdims=True), POINT), "sigmoid")
            return g.conv(g.instance_norm(g.conv(y * gate, POINT)), POINT)

        assert rounded_nodes(build) == ["conv1", "mul1", "conv3", "instance_norm1"]

    def test_logits_are_not_rounded(self):
        def build(g, x):
            return g.conv(g.softmax(g.conv(x, POINT), 1), POINT)

        assert set(rounded_nodes(build)) == {"softmax1"}

    def test_what_reaches_an_output_without_a_product_is_not_rounded(self):
        def build(g, x):
            scaled = x * 0.5 + 1
            boxes = g.conv(g.conv(scaled, POINT), POINT) + scaled
            return g.max_pool(boxes, 2) * 640

        assert rounded_nodes(build) == ["conv1"]

    def test_a_concatenation_is_rounded_with_all_its_parts_or_none(self):
        def parts(g, x):
            a, b = g.conv(x, POINT), g.conv(x, W, padding=1)
            return g.conv(g.concat([a, b], 1), weights(8, 32, 1, 1)), b

        assert rounded_nodes(lambda g, x: parts(g, x)[0]) == ["conv1", "conv2", "concat1"]
        assert rounded_nodes(parts) == []

    def test_a_nan_passes_through_a_pool(self):
        with faltung.options(precision="bfloat16"):
            compiled = compile_graph(block, IMAGE)
        x = normal(IMAGE, 0)
        x[0, 3, 8, 8] = np.nan
        expected = block(Reference(), tensor(x)).isnan()
        assert np.array_equal(np.isnan(compiled(x)), expected)


def test_without_bfloat16_products_the_option_changes_nothing():
    target = replace(host_target(), features="", emulated_dots=())
    compiled = compile_graph(block, IMAGE)
    options = Options(precision="bfloat16")
    assert set(storage.storage_dtypes(compiled._network, options, target).values()) == {
        np.dtype(np.float32)
    }


def in_halves(dtype):
    """Its constants, and a graph of many kinds of nodes."""
    w, point, scale = (each.astype(dtype) for each in (W, POINT, normal(16, 3) ** 2 + 1))

    def build(g, x, cast=lambda array: array):
        y = g.relu(g.batch_norm(g.conv(x, cast(w), padding=1), cast(scale), cast(scale)) + x)
        y = g.concat([g.conv(g.pad(y, [1, 1]), cast(w)), g.conv(x, cast(point))], 1)
        pooled = g.resize(g.avg_pool(x, 2), scales=2, mode="linear")
        return y, g.softmax(g.layer_norm(y, 1), 1), pooled, g.mean(x + 2, (2, 3))

    return build


@pytest.mark.parametrize("name", HALVES)
def test_a_graph_of_halves(name):
    build, x = in_halves(dtype := numpy_dtype(name)), normal(IMAGE, 0).astype(dtype)
    compiled = pickle.loads(pickle.dumps(compile_graph(build, IMAGE, dtype=name)))
    expected = build(Reference(), tensor(x.astype(np.float32)), lambda a: a.astype(np.float32))
    for ours, theirs in zip(run_guarded(compiled, [x]), expected, strict=True):
        assert ours.dtype == dtype
        assert error(ours, theirs) < 2 * ROUNDING[name]


def test_statistics_of_float16_do_not_overflow():
    compiled = compile_graph(lambda g, x: g.layer_norm(x), (2, 64), dtype="float16")
    x = (normal((2, 64), 0) * 1e4).astype(np.float16)
    expected = torch.layer_norm(tensor(x.astype(np.float32)), (64,))
    assert error(compiled(x), expected) < ROUNDING["float16"]


def test_an_operation_that_takes_no_halves_gets_copies():
    def build(g, x):
        pooled = g.max_pool(x, 2)
        return pooled, g.concat([g.max_pool(x * 2, 2), pooled], 1)

    def takes_halves(op):
        return not isinstance(op, Spatial)

    x = normal(IMAGE, 0).astype(np.float16)
    expected = compile_graph(build, IMAGE, dtype="float16")(x)
    with patch.object(lowering, "takes_halves", takes_halves):
        actual = run_guarded(compile_graph(build, IMAGE, dtype="float16"), [x])
    assert all(map(np.array_equal, actual, expected))


def test_tensors_of_bfloat16_come_back_as_such():
    x = torch.arange(6, dtype=torch.bfloat16)
    assert torch.equal(compile_graph(lambda g, x: x * x, (6,), dtype="bfloat16")(x), x * x)


def test_dtypes_do_not_mix():
    with pytest.raises(TypeError, match="one dtype, got float16 and float32"):
        compile_graph(lambda g, x: g.conv(x, W), IMAGE, dtype="float16")
    with pytest.raises(TypeError, match="must have dtype float16, got float32"):
        compile_graph(lambda g, x: -x, (3,), dtype="float16")(np.ones(3, np.float32))
