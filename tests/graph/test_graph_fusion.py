"""What `compile` rewrites: that it does, as the printed graph shows, and that the result holds."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support.graph_harness import (
    Reference,
    assert_matches,
    check,
    compile_graph,
    fused,
    rows,
    run_guarded,
    tensor,
    weights,
)
from support.harness import normal, one_of_each_form

import faltung
from faltung.planner.planner import Planner

IMAGE = 1, 16, 9, 10
W, POINT = weights(16, 16, 3, 3), weights(16, 16, 1, 1)
A, B, C, D = (normal(16, seed) for seed in range(4))
ROOT = float(np.float32(math.sqrt(2)))


def conv(g, x):
    return g.conv(x, W, padding=1)


def test_a_whole_block_becomes_one_node():
    def build(g, x):
        y = g.add(g.conv(g.pad(g.relu(x), [1, 1]), W), A[:, None, None])
        return g.relu(g.batch_norm(y, A, B * B + 0.1, C, D) + x)

    assert fused(check(build, IMAGE)) == ["relu + pad + conv + add + batch_norm + add + relu"]


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular", "symmetric"])
def test_a_fused_pad_takes_every_size(mode):
    def build(g, x):
        return g.conv(g.pad(g.activation(x, "sigmoid"), [(3, 1), (2, 2)], mode), W)

    for size in (9, 2, 1, *[0] * (mode == "constant")):
        compiled = check(build, (1, 16, size, 4), declared=[(1, 16, None, 4)])
        assert fused(compiled) == ["sigmoid + pad + conv"]


@pytest.mark.parametrize(("padding", "value"), [([1, 1], 2.0), ([(1, 0), 1, 1], 0.0)])
def test_other_pads_stay(padding, value):
    w = weights(8, 14 + len(padding), 3, 3)
    compiled = check(lambda g, x: g.conv(g.pad(x, padding, value=value), w), IMAGE)
    assert fused(compiled) == ["pad", "conv"]


def test_batch_norm_folds_into_a_grouped_transposed_convolution():
    def build(g, x):
        y = g.conv_transpose(x, weights(16, 4, 2, 2), A, stride=2, groups=4)
        return g.batch_norm(y, A, B * B + 0.1, C, D)

    assert fused(check(build, IMAGE)) == ["conv_transpose + batch_norm"]


@pytest.mark.parametrize(("scale", "w"), [(math.inf, W), (1e30, 1e30 * W)])
def test_a_scale_that_overflows_the_weights_is_not_folded(scale, w):
    y = compile_graph(lambda g, x: g.conv(x, w) * scale, IMAGE)(normal(IMAGE))
    assert np.isinf(y).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_round_weights_keep_their_exact_sums(dtype):
    """Among trained filters too. A power of two rounds nothing, so it is folded."""
    mask = (normal((1, 2, 30, 30)) > -2).astype(dtype)
    w = np.stack([np.ones((2, 7, 7)), weights(2, 7, 7)]).astype(dtype)
    counts = np.lib.stride_tricks.sliding_window_view(mask[0], (2, 7, 7)).sum((3, 4, 5))
    for divisor, steps in (98, 2), (64, 1):
        compiled = compile_graph(lambda g, x, n=divisor: g.conv(x, w) / n, mask.shape, dtype=dtype)
        assert np.array_equal(compiled(mask)[:, 0], counts / divisor)
        assert len(fused(compiled)) == steps


@pytest.mark.parametrize(
    ("size", "w", "bias", "scale"),
    [(1e30, 1e-20, 0, 1e-25), (1e10, 0.3, 0, 1e30), (-1e36, 1, 1e36, 1024), (1e-30, 1e-9, 0, 1e-9)],
    ids=["weights underflow", "products overflow", "bias overflows", "all underflows"],
)
def test_a_fold_keeps_the_range(size, w, bias, scale):
    x, w = np.float32([[[size, size * (scale > 1e20)]]]), np.float32([[[w, -w]]])
    bias, scale = np.float32([bias]), np.float32(scale)
    with faltung.options(numerics="strict"):
        y = compile_graph(lambda g, x: g.conv(x, w, bias) * scale, x.shape)(x)
        expected = faltung.conv(x, w, bias) * scale
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(y, expected, 1e-6)


def test_dead_filters_do_not_keep_a_norm_from_folding():
    w, scale = W.copy(), C.copy()
    w[0], w[1], scale[0], scale[2] = 1e-25 * w[0], 0, 1e-25, 0

    def build(g, x):
        return g.batch_norm(g.conv(x, w), A, B * B + 0.1, scale, D)

    assert fused(check(build, IMAGE)) == ["conv + batch_norm"]


@pytest.mark.parametrize("tiny", [1e-33, 1e-40])
def test_a_tiny_scale_is_folded_if_its_shift_drowns_it(tiny):
    scale = C.copy()
    scale[1] = tiny

    def norm(shift):
        return lambda g, x: g.batch_norm(g.conv(x, W), A, B * B + 0.1, scale, shift)

    assert fused(check(norm(D), IMAGE)) == ["conv + batch_norm"]
    assert len(fused(check(norm(None), IMAGE))) == 2


def test_a_shared_result_is_computed_once():
    def build(g, x):
        y = conv(g, x)
        return g.relu(y), y

    assert fused(check(build, IMAGE)) == ["conv", "relu"]


@pytest.mark.parametrize(("batch", "other"), [(3, 3), (3, 1), (1, 3)])
def test_a_residual_broadcasts_either_way_at_the_call(batch, other):
    compiled = check(
        lambda g, x, r: g.relu(conv(g, x) + r),
        *[(n, *IMAGE[1:]) for n in (batch, other)],
        declared=[(None, *IMAGE[1:])] * 2,
    )
    assert fused(compiled) == ["conv + add + relu"]


LAYERS = {
    "dense": conv,
    "pointwise": lambda g, x: g.conv(x, POINT),
    "one output": lambda g, x: g.conv(x, weights(1, 16, 3, 3)),
    "one channel": lambda g, x: g.conv(x, weights(16, 1, 3, 3), padding=1),
    "transposed": lambda g, x: g.conv_transpose(x, weights(16, 2, 2, 2), stride=3, groups=16),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_input_activation_in_every_form_of_kernel(layer, monkeypatch):
    """Sigmoid tells padding from activated zeros, and an Inf makes Winograd redo its block."""

    def build(g, x):
        return LAYERS[layer](g, g.activation(x, "sigmoid"))

    x = normal((1, 1 if layer == "one channel" else 16, 9, 10))
    x[0, 0, 4, 4], x[0, 0, 0, 9] = np.nan, np.inf
    expected, forms = build(Reference(), tensor(x)), []

    def choose(planner):
        if not forms:
            drawn = one_of_each_form(planner.candidates(), seed=0)
            ways = {(e.algorithm, e.leading.family, e.description[-12:]): e for e in drawn}
            forms.extend([*ways.values(), replace(drawn[0], frugal=True)])
        return forms.pop()

    monkeypatch.setattr(Planner, "choose", choose)
    while True:
        compiled = compile_graph(build, x.shape)
        assert_matches(run_guarded(compiled, [x], "channels_last", channels_last=True), expected)
        assert fused(compiled)[0].startswith("sigmoid + conv")
        if not forms:
            break


DECOMPOSED = [
    ("gelu", lambda g, x: x * (g.erf(x / ROOT) + 1) * 0.5),
    ("gelu", lambda g, x: x * (0.5 * (g.erf(x / ROOT) + 1))),
    ("gelu", lambda g, x: (x * 0.5) * (g.erf(x * math.sqrt(0.5)) + 1)),
    ("gelu", lambda g, x: (1 + g.erf(x / ROOT)) * x / 2),
    ("silu", lambda g, x: x * g.activation(x, "sigmoid")),
    ("silu", lambda g, x: g.activation(x, "sigmoid") * x),
    ("hardswish", lambda g, x: x * g.activation(x + 3, "relu6") / 6),
    ("hardswish", lambda g, x: x * (g.activation(x + 3, "relu6") / 6)),
    ("hardswish", lambda g, x: x * g.activation(x * (1 / 6) + 0.5, faltung.Clip(0, 1))),
]


@pytest.mark.parametrize(("name", "function"), DECOMPOSED)
def test_decomposed_activations(name, function):
    assert fused(check(lambda g, x: function(g, conv(g, x)), IMAGE)) == [f"conv + {name}"]


def test_near_misses_are_not_recognised():
    def build(g, x, y):
        return x * (g.erf(x / 1.4) + 1) * 0.5, x * g.activation(y, "sigmoid")

    assert not {"gelu", "silu"} & set(" ".join(fused(check(build, (9,), (9,)))).split())


@pytest.mark.parametrize("square", [lambda x: x**2, lambda x: x * x])
def test_decomposed_layer_norm(square):
    def build(g, x):
        centred = x - g.mean(x, -1, True)
        return centred / g.sqrt(g.mean(square(centred), -1, True) + g.constant(np.float32(1e-5)))

    assert set(fused(check(build, (5, 40)))) == {"layer_norm"}


def test_constants_are_folded():
    def build(g, x):
        w = g.transpose(g.erf(g.constant(W)) * 2, (1, 0, 2, 3))
        return g.conv(x, w, g.mean(conv(g, g.constant(normal(IMAGE))), (0, 2, 3)))

    assert fused(check(build, IMAGE)) == ["conv"]


def test_weights_may_be_a_view_that_moves_with_the_size():
    def build(g, x):
        some = g.slice(weights(40, 16), 0, x.shape[0], x.shape[0] + 8)
        return g.linear(x, g.reshape(some, (8, 16)))

    compiled = compile_graph(build, (None, 16))
    for x in (normal((4, 16)), normal((5, 16))):
        assert_matches(compiled(x), build(Reference(), tensor(x)))


def test_concat_is_written_in_place():
    def build(g, x):
        inner = g.concat([conv(g, x), g.max_pool(x, 3, stride=1, padding=1)])
        return g.max_pool(g.concat([inner, g.relu(x)]), 2)

    plans = [plan for _, kinds, _, plan in rows(check(build, IMAGE)) if kinds == "concat"]
    assert plans == ["in place", "in place"]


def test_concat_copies_what_must_be_elsewhere_too():
    def build(g, x):
        y, z = g.exp(x), g.erf(x)
        whole = g.concat([y, x, y, g.slice(z, 1, 3), z])
        return g.relu(g.concat([whole, y])), z, whole, g.relu(y), z, x

    check(build, IMAGE, layouts=["contiguous", "channels_last"])


def test_memory_is_reused():
    def tower(depth):
        def build(g, x):
            for _ in range(depth):
                x = g.relu(conv(g, g.relu(conv(g, x))) * 0.1 + x)
            return g.max_pool(x, 2)

        return check(build, IMAGE)._latest.arena_bytes

    assert tower(2) == tower(6) == 2 * 4 * math.prod(IMAGE)


def test_what_a_view_still_needs_is_not_overwritten():
    def build(g, x):
        y = conv(g, x)
        flipped = g.slice(y, 3, None, None, -1)
        return g.max_pool(g.exp(y) + flipped, 2), g.max_pool(conv(g, x) + y, 2), g.sum(flipped, 1)

    check(build, IMAGE)


def test_very_deep_graphs():
    def build(g, x):
        y = x
        for _ in range(1200):
            x = x * 0.9999
            y = g.concat([y, x], 0)
        return y

    def chain(g, x):
        for _ in range(1200):
            x = x * 0.9999
        return x

    for function in (build, chain):
        check(function, (2,), dtype="float64")
