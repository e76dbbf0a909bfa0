"""Each converter against eager PyTorch. Cases share a graph, since tracing is the slow part."""

from functools import partial

import pytest
import torch
from support.dynamo_harness import assert_native, check, compiled, fresh_dynamo  # noqa: F401
from support.ulps import arguments, assert_accurate
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import faltung.torch


def arithmetic(x, v):
    c, y = v[:, None, None], x.abs() + 0.5
    z = x * 2
    z -= c
    z /= y
    return (
        (z.mul_(c).add_(x, alpha=3), torch.sub(x, c, alpha=2), 1 - x, 2 / y, -x, x**2, y**c),
        (y.sqrt() + y.rsqrt() + y.log() + y.reciprocal() + x.exp() + x.erf() + x.square()),
        (torch.maximum(x, c), x.min(c), x.clamp(min=c), torch.addcmul(c, x, y, value=2)),
    )


def activations(x, v):
    simple = F.relu, F.relu6, F.silu, F.hardswish, F.hardsigmoid, F.mish, F.elu, F.leaky_relu
    return (
        [function(x * 4, inplace=True) for function in simple],
        (x.sigmoid(), torch.tanh(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.glu(x, 1)),
        (F.leaky_relu(x, 0.3), F.hardtanh(x, -0.2, 0.7), x.clamp(max=0.1), x.clamp_min(0.2)),
        (F.prelu(x, v), F.prelu(x, v[:1]), F.softplus(x * 30, 2), F.elu(x, 0.4)),
        (F.softplus(x, threshold=1), x.expm1(), x.abs().log1p()),
    )


def norms(x, v):
    last, mean = x.permute(0, 2, 3, 1), v.detach()
    return (
        F.batch_norm(x, mean, mean * mean + 1, v, v, eps=0.1),
        F.batch_norm(x, None, None, v, None, training=True),
        F.instance_norm(x, weight=v, bias=v),
        F.instance_norm(x, mean, mean * mean + 1, use_input_stats=False),
        F.group_norm(x, 2, v, v),
        F.layer_norm(last, (4,), v, v, 1e-6),
        F.rms_norm(last, (4,), v),
        F.normalize(x),
    )


def reductions(x, v):
    return (
        (x.mean((2, 3), keepdim=True), x.sum(1), x.abs().mean(), x.amax((0, 2)), x.min()),
        (torch.max(x, dim=1, keepdim=True)[0], x.var(1), x.std((2, 3), unbiased=False)),
        (x.norm(2, dim=(2, 3), keepdim=True), x.softmax(1), F.log_softmax(x, -1)),
    )


def products(x, v):
    q, k, rows = x * 0.5, x[:, :2], x[0]
    attend = F.scaled_dot_product_attention
    return (
        (x @ x.mT, torch.bmm(rows, rows.mT), x.permute(0, 2, 3, 1) @ v, torch.mv(x[0, :, 0].T, v)),
        torch.baddbmm(rows @ rows.mT, rows, rows.mT, beta=0.5, alpha=2),
        torch.einsum("bchw,bdhw->bcd", x, q),
        (attend(q, x, x), attend(q, x, x, x @ q.mT, scale=0.3), attend(q, x, x, is_causal=True)),
        (attend(q, k, k, enable_gqa=True), (q @ x.mT * 0.2).softmax(-1) @ x),
    )


def pools(x, v):
    line, volume = x.flatten(2), x[:, None]
    return (
        (F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, dilation=2, ceil_mode=True)),
        (F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, (3, 2), 1, 1, count_include_pad=False)),
        (F.max_pool1d(line.contiguous(), 4), F.avg_pool1d(line, 3, 2), F.max_pool3d(volume, 2)),
        (F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (None, 4))),
        (F.adaptive_max_pool2d(x, (2, 3)), F.max_pool2d(x[0], 2)),
    )


def resizing(x, v):
    height, width = x.shape[2:]
    return (
        [F.interpolate(x, scale_factor=2, mode=m) for m in ("nearest", "bilinear", "bicubic")],
        F.interpolate(x, (height + 3, width - 2), mode="bilinear", align_corners=True),
        F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        F.interpolate(x, scale_factor=1.7, mode="bilinear", recompute_scale_factor=True),
        F.interpolate(x, scale_factor=0.5, mode="nearest-exact"),
        F.interpolate(x, (3, 4), mode="area"),
        F.interpolate(x[:, :, 0], scale_factor=3, mode="linear"),
        F.interpolate(x[:, None], scale_factor=(1, 2, 2), mode="trilinear"),
    )


def padding(x, v):
    modes = "constant", "reflect", "replicate", "circular"
    padded = [F.pad(x, (1, 2, 3, 0), mode) for mode in modes]
    return padded, F.pad(x, (-1, 2, 1, -2, 0, 1), value=1.5), F.pad(x, (0, x.shape[3] % 4))


def arranging(x, v):
    first, second = x.chunk(2, 1)
    batch, _, height, width = x.size()
    views = (
        (x.reshape(batch, 2, -1, height * width), x.flatten(1, 2), x.unflatten(1, (2, 2))),
        (x.transpose(1, -1), x.movedim(1, 3), x[..., 1:-1, ::2], x[-1, None, :, 2]),
        (x.narrow(2, -3, 2), x[:, :1].squeeze(1), v.view(1, -1, 1, 1).expand_as(x)),
        (*x.split(3, 1), *x.split([1, 3], 1), *x.chunk(3, 1), x.unbind(1)[2]),
    )
    return (
        [view * 2 for group in views for view in group],
        (torch.cat([second, first, x], 1), torch.stack([first, second], -1), x.repeat(1, 2, 1, 1)),
        (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., :6, :4], 2)),
        F.channel_shuffle(x.contiguous(), 2),
        (x.repeat_interleave(2, dim=2), F.dropout(x, 0.5, False).float().permute(0, 2, 3, 1) + 1),
        (x.transpose(2, 3).contiguous(), x.clone()),
    )


FAMILIES = arithmetic, activations, norms, reductions, products, pools, resizing, padding, arranging


@pytest.mark.parametrize("function", FAMILIES)
def test_operations_are_native(function):
    assert_native(check(compiled(function), function, torch.randn(2, 4, 7, 9), torch.randn(4)))


@pytest.mark.parametrize("function", FAMILIES)
def test_gradients(function, monkeypatch):
    """What has no gradient in faltung stays with PyTorch, between regions."""
    monkeypatch.setattr("faltung.torch._compile.choosing._gain", lambda _: 1e10)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 4, 7, 9), (4,)]]
    wide, results = [x.detach().double().requires_grad_() for x in inputs], []
    with torch.enable_grad():
        fast = compiled(function)
        assert faltung.torch.explain(lambda: results.extend(tree_leaves(fast(*inputs)))).regions
        expected = tree_leaves(function(*wide))
    seeds = [torch.randn_like(y) for y in results]
    gradients = (
        torch.autograd.grad(ends, starts, seeds, allow_unused=True)
        for ends, starts in [(results, inputs), (expected, wide)]
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4, check_dtype=False)


def test_arranging_with_dynamic_sizes_and_channels_last():
    fast, v = compiled(arranging), torch.randn(4)
    for shape in (3, 4, 8, 11), (2, 4, 12, 15):
        x = torch.randn(shape).to(memory_format=torch.channels_last)
        ours = x.clone()
        for axis in (0, 2, 3):
            torch._dynamo.maybe_mark_dynamic(ours, axis)
        fast(ours, v)
        assert_native(check(fast, arranging, x, v))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_in_float64():
    def function(x, w, b):
        line, taps, last = x[:, :, 0], w[:, :, 0], x.permute(0, 2, 3, 1)
        return (
            F.conv2d(x, w, b, (2, 1), [1], 2),
            F.conv2d(input=x[0], weight=w, padding="same"),
            F.conv1d(line, taps[:, :2], groups=2, padding="valid"),
            F.conv3d(x[:, :, None], w[:, :, None], b),
            F.conv_transpose2d(x, w, b, 2, 1, (1, 0)),
            F.conv_transpose1d(line, torch._weight_norm(taps, b[:, None, None], 0), stride=3),
            faltung.torch.conv2d(x, w, b, padding=1),
            (F.linear(last, w[:, :, 0, 0], b), last @ w[:, :, 1, 1]),
        )

    inputs = (
        torch.randn(shape, dtype=torch.float64) for shape in [(2, 4, 7, 9), (4, 4, 3, 2), (4,)]
    )
    assert_native(check(compiled(function), function, *inputs, tolerance=1e-12))


def test_what_cannot_be_honoured_stays_in_pytorch():
    def function(x):
        return (
            F.avg_pool2d(x, 2, divisor_override=3),
            F.max_pool2d(x, 2, return_indices=True),
            F.interpolate(x, (4, 4), mode="bilinear", antialias=True),
            F.interpolate(x, scale_factor=1.05, mode="bilinear"),
            torch.div(x, 0.3, rounding_mode="floor"),
            F.elu_(torch.cumsum(x, 1), 1.0, 2.0),
            x.max(1),
            x.sum(1, dtype=torch.float64),
            x[:, [1, 0]],
            x.clamp(1, -1),
            torch.add(x, 1, out=torch.empty_like(x)),
            x[:0] + 1,
        )

    explanation = check(compiled(function), function, torch.randn(2, 4, 14, 14))
    reasons = {reason for _, reason in explanation.fallbacks}
    assert not explanation.regions
    assert "no gain is predicted" not in reasons, explanation
    assert {"the divisor is overridden", "it antialiases", "it gathers"} <= reasons


def test_a_size_on_which_pytorchs_kernels_disagree_goes_to_it_at_run_time():
    def function(x):
        return F.interpolate(x, scale_factor=2.0625)

    fast = compiled(function, dynamic=True)
    assert_native(check(fast, function, torch.randn(2, 3, 40)))
    assert "disagree" in check(fast, function, torch.randn(2, 3, 15)).fallbacks[0][1]


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_interpolation_takes_pytorchs_places(mode):
    """Far along an axis, float32 moves even the weights."""

    def function(x):
        scaled = [F.interpolate(x, None, s, mode) for s in (0.1, 0.2, 1 / 3, 0.7, 0.8, 1.1, 1.6)]
        return scaled, F.interpolate(x, (22, 1300), mode=mode)

    assert_native(check(compiled(function), function, torch.randn(1, 5, 26, 900), tolerance=2e-6))


def test_functions_hold_over_all_exponents():
    functions = {
        "elu": F.elu,
        "softplus": F.softplus,
        "mish": F.mish,
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
        "expm1": torch.expm1,
        "log1p": torch.log1p,
    }
    x, results = torch.from_numpy(arguments("float32", 100)), {}
    fast = compiled(lambda x: {name: function(x) for name, function in functions.items()})
    assert_native(faltung.torch.explain(lambda: results.update(fast(x))))
    for name, y in results.items():
        assert_accurate(name, x.numpy(), y.numpy())


def test_variances_hold_on_any_data():
    def function(x):
        return x.var(1), x.std(-1, keepdim=True)

    noise = torch.randn(1000)
    rows = [noise + 1e6, noise * 1e18, noise * 1e36, noise * 1e-30, noise * 0 + 101325.3]
    x, fast = torch.stack(rows), compiled(function)
    assert_native(faltung.torch.explain(lambda: fast(x)))
    for ours, exact in zip(fast(x), function(x.double()), strict=True):
        torch.testing.assert_close(ours, exact.float(), rtol=3e-7, atol=0)
