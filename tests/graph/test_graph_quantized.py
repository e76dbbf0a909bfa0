"""Graphs with bytes. Scales are powers of two, so results must be exact, and ties are common."""

import pickle
from fractions import Fraction

import numpy as np
import pytest
from support.graph_harness import Reference, as_list, compile_graph, rows, run_guarded, tensor
from support.quantized_harness import random_bytes

import faltung
from faltung.graph.analysis.reach import Reach

IMAGE = (2, 12, 7, 6)
X = (1 / 16, 120, "uint8")  # a scale, a zero point and a dtype
Y = (1 / 8, 101, "uint8")
Z = (1 / 4, 0, "uint8")
SIGNED = (1 / 8, -27, "int8")


def real(g, x, levels=X):
    return g.dequantize(x, *levels[:2])


def rounded(g, x, levels):
    return real(g, g.quantize(x, *levels), levels)


def kernel(g, *shape, axis=0, zero=0, dtype="int8", seed=1):
    """Dequantised weights with a scale for each place on an axis, and those scales."""
    scales = 2.0 ** -(9 + np.arange(shape[axis]) % 3)
    return g.dequantize(random_bytes(shape, dtype, seed), scales, zero, axis=axis), scales


def conv(g, x, levels=X, shape=(12, 12, 1, 1), seed=1, **sliding):
    w, scales = kernel(g, *shape, seed=seed)
    bias = np.arange(shape[0], dtype=np.int32) * 300 - 2000
    return g.conv(x, w, g.dequantize(bias, scales * levels[0], axis=0), **sliding)


def exact(build, *shapes, dtype="uint8", declared=None, layout="channels_last"):
    """Compare with float64, and return each node that computes as (what was fused, dtypes)."""
    shapes = shapes or [IMAGE]
    compiled = compile_graph(build, *(declared or shapes), dtype=dtype)
    arrays = [random_bytes(shape, "int8", 7 + i) for i, shape in enumerate(shapes)]
    arrays = [(x / 16 if dtype == "float32" else x).astype(dtype) for x in arrays]
    results = run_guarded(compiled, arrays, layout, channels_last=layout == "channels_last")
    expected = as_list(build(Reference(), *map(tensor, arrays)))
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
        assert len(np.unique(ours)) > 2, "saturation would hide mistakes"
    table = rows(compiled, ("fused", "dtype", "plan"))
    return [(kinds, dtypes) for kinds, dtypes, plan in table if plan not in ("view", "in place")]


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 3), ("int8", -4)])
def test_quantize_divides_rounds_to_even_and_saturates(dtype, zero):
    scale, ends = np.float32(0.3), np.iinfo(dtype)
    x = np.append(np.arange(-600, 600) / 2 * scale, [np.inf, -np.inf, 1e30, -1e30, -3.8e6])
    x = x.astype(np.float32)
    compiled = compile_graph(lambda g, x: g.quantize(x, scale, np.array(zero, dtype)), x.shape)
    expected = np.clip(np.rint(x / scale) + zero, ends.min, ends.max).astype(dtype)
    np.testing.assert_array_equal(compiled(x), expected, strict=True)
    assert set(compiled(np.full_like(x, np.nan))) == {ends.min}


def test_a_scale_for_each_place_on_an_axis():
    def build(g, x):
        numbers = 2.0 ** -np.arange(7), np.arange(7) * 9 - 30
        q = g.quantize(x, *numbers, "int8", axis=-2)
        return q, g.dequantize(g.transpose(q, (0, 2, 1, 3)), *numbers)

    exact(build, dtype="float32")


def test_scales_and_zero_points_may_be_computed():
    g = faltung.Graph()
    x = g.input("x", (None,))
    low, scale = g.min(x), (g.max(x) - g.min(x)) / 255
    zero = g.quantize(-low, scale)
    q = g.quantize(x, scale, zero)
    values = np.linspace(-2, 3.1, 256, dtype=np.float32)
    levels, restored = g.compile([q, g.dequantize(q, scale, zero)])(values)
    assert levels.tolist() == list(range(256))
    np.testing.assert_allclose(restored, values, atol=1e-6)


def test_fused_formulas_keep_each_rounding_and_clamp():
    def build(g, x):
        return g.quantize(rounded(g, real(g, x) * 3, Z) - real(g, x), *Y)

    assert [dtypes for _, dtypes in exact(build)] == ["uint8"]


@pytest.mark.parametrize("residual", [X, SIGNED])
def test_a_convolution_rounds_its_sum_before_the_residual(residual):
    narrow = (1 / 32, 90, "uint8")  # so that the sum saturates too

    def build(g, x, other):
        y = rounded(g, conv(g, real(g, x, residual), residual), narrow)
        return g.quantize(g.relu(y + real(g, other, residual)), *Y)

    ((kinds, _),) = exact(build, IMAGE, IMAGE, dtype=residual[2])
    assert kinds == "conv + quantize + add + relu + quantize"


def test_a_residual_block_stays_in_unsigned_bytes():
    positive = (1 / 16, -128, "int8")

    def build(g, x):
        x = rounded(g, g.max_pool(rounded(g, x, SIGNED), 2, stride=1), SIGNED)
        y = rounded(g, g.relu(conv(g, x, SIGNED, (12, 12, 3, 3), padding=1)), positive)
        y = conv(g, y, positive, (12, 1, 3, 3), padding=1, groups=12)
        y = rounded(g, g.activation(y, faltung.Clip(0, 16)), positive)
        y = rounded(g, rounded(g, conv(g, y, positive), SIGNED) + x, SIGNED)
        return conv(g, y, SIGNED)

    assert exact(build, dtype="float32") == [
        ("quantize", "float32 to uint8"),
        ("max_pool", "uint8"),
        ("conv + quantize", "uint8"),
        ("conv + quantize", "uint8"),
        ("conv + quantize + add + quantize", "uint8"),
        ("conv", "uint8 to float32"),
    ]


@pytest.mark.parametrize(
    ("activation", "levels"), [("relu", Y), ("relu6", Z), (faltung.Clip(1, 64), Z)]
)
def test_an_activation_stays_unless_saturation_implies_it(activation, levels):
    exact(lambda g, x: g.quantize(g.activation(real(g, x) * 2, activation), *levels))


def test_what_others_read_is_kept():
    def build(g, x):
        first = g.quantize(conv(g, real(g, x)), *SIGNED)
        second = conv(g, real(g, first, SIGNED), SIGNED)
        return first, second, g.quantize(second + real(g, first, SIGNED), *Y)

    assert [dtypes for _, dtypes in exact(build)][:2] == ["uint8 to int8", "int8 to float32"]


def test_linear_and_transposed_layers():
    def build(g, x):
        x, outputs = real(g, x), []
        for shape, axis, groups in [((12, 5, 2, 2), 1, 2), ((12, 1, 2, 2), 0, 12)]:
            w, _ = kernel(g, *shape, axis=axis)
            outputs.append(g.conv_transpose(x, w, stride=2, groups=groups))
        w, _ = kernel(g, 6, 9, axis=1, zero=np.arange(120, 129), dtype="uint8")
        outputs.append(g.linear(x, g.transpose(w, (1, 0))))
        return [g.quantize(y, *Y) for y in outputs]

    assert [dtypes for _, dtypes in exact(build)] == ["uint8"] * 3


def test_a_bias_between_the_levels_is_not_rounded():
    def build(g, x):
        w, _ = kernel(g, 12, 12, 1, 1)
        return g.conv(real(g, x), w, np.arange(12, dtype=np.float32) * 2.0**-17)

    assert exact(build) == [("conv", "uint8 to float32")]


def test_weights_may_be_inputs():
    def build(g, x, w):
        return g.quantize(g.conv(real(g, x), g.dequantize(w, 2.0**-9, 128)), *Y)

    assert exact(build, IMAGE, (5, 12, 1, 1)) == [("conv + quantize", "uint8")]


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.conv(real(g, x) * 2, kernel(g, 12, 12, 1, 1)[0]),
        lambda g, x: g.conv(real(g, x), kernel(g, 12, 12, 1, 1, axis=1)[0]),
        lambda g, x: conv(g, g.dequantize(x, 2.0 ** -(np.arange(12) % 2 + 4), 120)),
    ],
    ids=["weights alone", "weights by input channel", "x by channel"],
)
def test_other_patterns_convolve_floats(build):
    assert exact(build)[-1] == ("conv", "float32")


def test_a_sum_that_could_overflow_is_made_in_floats():
    def build(g, x):
        return g.linear(g.dequantize(x, 1), g.dequantize(np.full((2, 70_000), -128, np.int8), 1))

    y = compile_graph(build, (1, 70_000), dtype="uint8")(np.full((1, 70_000), 255, np.uint8))
    np.testing.assert_allclose(y, [[255 * -128 * 70_000] * 2], 1e-5)


def test_a_product_that_is_broadcast_to_its_residual():
    def build(g, x, other):
        return g.quantize(g.relu(rounded(g, conv(g, real(g, x)), Y) + real(g, other)), *Y)

    exact(build, (1, 12, 1, 6), IMAGE, declared=[(None, 12, None, 6)] * 2)


@pytest.mark.parametrize(("mode", "size"), [("constant", 7), ("reflect", 7), ("reflect", 2)])
def test_padding_moves_into_the_convolution(mode, size):
    def build(g, x):
        padded = rounded(g, g.pad(real(g, x), [2, 1], mode), X)
        return g.quantize(conv(g, padded, shape=(12, 12, 3, 3)), *Y)

    assert exact(build, (2, 12, size, 6)) == [("pad + conv + quantize", "uint8")]


@pytest.mark.parametrize(
    ("move", "shape", "levels"),
    [
        (lambda g, x: g.max_pool(x, 3, stride=2, padding=1), IMAGE, X),
        (lambda g, x: g.avg_pool(x, 2, padding=1), IMAGE, Y),
        (lambda g, x: g.avg_pool(x, 2, padding=1), (1, 3, 8, 21), Y),
        (lambda g, x: g.flatten(g.adaptive_avg_pool(x)), (2, 12, 4, 4), Y),
        (lambda g, x: g.resize(x, scales=2), IMAGE, X),
        (lambda g, x: g.resize(x, scales=2, mode="linear"), IMAGE, Y),
        (lambda g, x: g.pad(x, [(1, 2)], value=0.7), IMAGE, X),
        (lambda g, x: g.concat([x, rounded(g, conv(g, x), Z), x]), IMAGE, Y),
        (lambda g, x: g.flatten(g.slice(g.depth_to_space(x, 2), 2, 1, 9, 2)), IMAGE, X),
    ],
    ids=["max", "mean", "few channels", "global", "nearest", "linear", "pad", "concat", "views"],
)
def test_no_floats_lie_between_bytes(move, shape, levels):
    nodes = exact(lambda g, x: g.quantize(move(g, real(g, x)), *levels), shape)
    assert {dtypes for _, dtypes in nodes} == {"uint8"}


def test_bytes_are_arranged_and_pooled_as_they_are():
    def build(g, x):
        y = g.concat([g.max_pool(x, 2), g.pad(g.max(x, (2, 3), True), [1, 1], value=-5)])
        return g.transpose(y, (0, 3, 1, 2))

    exact(build, dtype="int8", layout="contiguous")


def test_integer_sums_keep_every_bit():
    x, w = np.full((1, 600, 3), 255, np.uint8), np.full((2, 600, 2), 127, np.int8)
    x[0, 0] = 2
    g = faltung.Graph()
    sums = g.conv_integer(g.input("x", x.shape, "uint8"), w, 1, [0, -128], padding=1)
    y, floats = g.compile([g.flatten(g.transpose(sums, (0, 2, 1))), g.dequantize(sums, 1)])(x)
    expected = np.outer([1, 2, 2, 1], [127, 255]).astype(np.int32) * (599 * 254 + 1)
    np.testing.assert_array_equal(y, expected.reshape(1, -1), strict=True)
    np.testing.assert_array_equal(floats[0], expected.T.astype(np.float32), strict=True)


def test_it_pickles_and_its_reach_is_known():
    def build(g, x):
        y = rounded(g, conv(g, real(g, x), shape=(12, 12, 3, 3), padding=1), Y)
        return g.quantize(g.avg_pool(y, 2), *Y)

    compiled = compile_graph(build, (None, 12, None, None), dtype="uint8")
    x = random_bytes(IMAGE, "uint8")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(compiled))(x), compiled(x))
    (trace,) = Reach(compiled._network, (1, 12, 32, 32), 2).outputs
    assert (trace.scale, trace.wrong) == (Fraction(1, 2), (1, 1))


@pytest.mark.parametrize(
    ("error", "message", "build"),
    [
        (ValueError, "positive and finite", lambda g, x, q: g.quantize(x, 0)),
        (ValueError, "positive and finite", lambda g, x, q: g.dequantize(q, [1, 1e39, 1])),
        (TypeError, "real numbers", lambda g, x, q: g.quantize(x, None)),
        (ValueError, "from 0 to 255", lambda g, x, q: g.quantize(x, 1, -1)),
        (TypeError, "hold integers", lambda g, x, q: g.dequantize(q, 1, 0.5)),
        (ValueError, "axis 1 of x and of scale", lambda g, x, q: g.quantize(x, [1, 1])),
        (ValueError, "one axis", lambda g, x, q: g.quantize(x, [[1, 2, 3]])),
        (TypeError, "uint8 or int8, got int16", lambda g, x, q: g.quantize(x, 1, 0, "int16")),
        (TypeError, "float32, got uint8", lambda g, x, q: g.quantize(q, 1)),
        (TypeError, "int32, got float32", lambda g, x, q: g.dequantize(x, 1)),
        (TypeError, "dequantised first", lambda g, x, q: q + q),
        (TypeError, "dequantised first", lambda g, x, q: g.avg_pool(q, 2)),
        (TypeError, "dequantised first", lambda g, x, q: g.conv(q, q)),
        (ValueError, "uint8 holds", lambda g, x, q: g.pad(q, [1], value=256)),
        (ValueError, "x_zero_point", lambda g, x, q: g.conv_integer(q, q, 256)),
        (ValueError, "w_zero_point", lambda g, x, q: g.conv_integer(q, q, 0, [1, 2, 3])),
        (faltung.UnsupportedError, "overflow", lambda g, x, q: g.conv_integer(q, q)),
    ],
)
def test_errors_name_the_node_and_the_cause(error, message, build):
    g, shape = faltung.Graph(), (2, 3, 20_000)
    with pytest.raises(error, match=f"node .*{message}"):
        build(g, g.input("x", shape), g.input("q", shape, "uint8"))
