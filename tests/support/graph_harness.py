"""What the graph's tests share: its nodes in PyTorch, and calls on guarded, poisoned memory."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import faltung
from faltung.api.arrays import address, element_strides
from faltung.graph import instance, passes, site
from faltung.jit.target import host_target
from support.harness import Placed, guarded_bytes, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional

TOLERANCE = {"float32": 2e-5, "float64": 1e-12}  # of the largest result, or of 1


def tensor(value):
    return None if value is None else torch.as_tensor(value, dtype=torch.float64)


def _spatial(name, x):
    return getattr(F, f"{name}{x.ndim - 2}d")


def _along(x, axis, values):
    values = tensor(values)
    return values.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if values.ndim else values


def _pointwise(function):
    return staticmethod(lambda *operands: function(*map(tensor, operands)))


def _reduction(function):
    def reduce(x, axes=None, keepdims=False):
        return tensor(function(tensor(x).numpy(), axis=axes, keepdims=keepdims))

    return staticmethod(reduce)


class Reference:
    """The methods of `Graph`, computed at once in float64."""

    add, sub, mul, div, pow, maximum, minimum, neg, abs, sqrt, exp, log, erf, relu = (
        _pointwise(getattr(torch, name))
        for name in "add sub mul div pow maximum minimum neg abs sqrt exp log erf relu".split()  # noqa: SIM905
    )
    prelu = _pointwise(lambda x, slope: torch.where(x < 0, x * slope, x))
    sum, mean, prod, max, min = map(_reduction, (np.sum, np.mean, np.prod, np.max, np.min))
    constant = staticmethod(tensor)

    def activation(self, x, activation):
        match activation:
            case faltung.Clip(low, high):
                return x.clamp(low, high)
            case faltung.LeakyReLU(slope):
                return F.leaky_relu(x, slope)
        return getattr(F, activation)(x) if activation else x

    def conv(self, x, w, bias=None, *, residual=None, activation=None, **sliding):
        if (mode := sliding.pop("padding_mode", "zeros")) != "zeros":
            x = self.pad(x, [sliding.pop("padding")] * (x.ndim - 2), mode)
        y = _spatial("conv", x)(x, tensor(w), tensor(bias), **sliding)
        return self.activation(y if residual is None else y + residual, activation)

    def conv_transpose(self, x, w, bias=None, **sliding):
        return _spatial("conv_transpose", x)(x, tensor(w), tensor(bias), **sliding)

    def conv_dgrad(self, dy, w, x_shape, **sliding):
        x = torch.zeros(x_shape, dtype=torch.float64, requires_grad=True)
        y = self.conv(x, w, groups=x_shape[1] // w.shape[1], **sliding)
        return torch.autograd.grad(y, x, dy)[0]

    def conv_wgrad(self, x, dy, w_shape, **sliding):
        w = torch.zeros(w_shape, dtype=torch.float64, requires_grad=True)
        y = self.conv(x, w, groups=x.shape[1] // w_shape[1], **sliding)
        return torch.autograd.grad(y, w, dy)[0]

    def linear(self, x, w, bias=None):
        return F.linear(x, tensor(w), tensor(bias))

    def matmul(self, a, b):
        return tensor(a) @ tensor(b)

    def einsum(self, subscripts, *operands):
        return torch.einsum(subscripts, *map(tensor, operands))

    def attention(self, q, k, v, mask=None, *, scale=None, causal=False, grouped=False):
        if grouped:
            k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
        scores = q @ k.mT * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
        scores = scores if mask is None else scores + tensor(mask)
        if causal:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1) > 0, -math.inf)
        return scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0) @ v

    def batch_norm(self, x, mean, variance, weight=None, bias=None, eps=1e-5):
        return F.batch_norm(x, *map(tensor, (mean, variance, weight, bias)), eps=eps)

    def group_norm(self, x, groups, weight=None, bias=None, eps=1e-5):
        return torch.group_norm(x.contiguous(), groups, tensor(weight), tensor(bias), eps)

    def instance_norm(self, x, weight=None, bias=None, eps=1e-5):
        return self.group_norm(x, x.shape[1], weight, bias, eps)

    def layer_norm(self, x, axis=-1, weight=None, bias=None, eps=1e-5):
        y = F.layer_norm(x.movedim(axis, -1), [x.shape[axis]], eps=eps).movedim(-1, axis)
        return y if weight is None else y * tensor(weight) + tensor(bias)

    def softmax(self, x, axis=-1):
        return x.softmax(axis)

    def max_pool(self, x, kernel, **window):
        return _spatial("max_pool", x)(x, kernel, **window)

    def avg_pool(self, x, kernel, **window):
        return _spatial("avg_pool", x)(x, kernel, **window)

    def adaptive_avg_pool(self, x, sizes=1):
        return _spatial("adaptive_avg_pool", x)(x, sizes)

    def adaptive_max_pool(self, x, sizes=1):
        return _spatial("adaptive_max_pool", x)(x, sizes)

    def resize(self, x, sizes=None, *, scales=None, mode="nearest", coordinates=None):
        corners = None if mode == "nearest" else coordinates == "align_corners"
        if mode != "nearest":
            mode = ["", "bi", "tri"][x.ndim - 3] + mode
        return F.interpolate(x, sizes, scales, mode, corners)

    def pad(self, x, padding, mode="constant", value=0.0):
        pairs = [(0, 0)] * (x.ndim - len(padding)) + [np.broadcast_to(p, 2) for p in padding]
        mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
        values = {"constant_values": value} if mode == "constant" else {}
        return tensor(np.pad(x.numpy(), pairs, mode, **values))

    def reshape(self, x, shape):
        return tensor(x).reshape(tuple(shape))

    def flatten(self, x, axis=1):
        return x.flatten(axis)

    def transpose(self, x, axes):
        return tensor(x).permute(tuple(axes))

    def expand(self, x, shape):
        return x.expand(np.broadcast_shapes(x.shape, tuple(shape)))

    def slice(self, x, axis, start=None, stop=None, step=None):
        taken = range(x.shape[axis])[start:stop:step]
        return tensor(x).index_select(axis, torch.tensor(taken, dtype=torch.int64))

    def split(self, x, sizes, axis=1):
        return x.chunk(sizes, axis) if isinstance(sizes, int) else x.split(sizes, axis)

    def concat(self, tensors, axis=1):
        return tensor(np.concatenate([tensor(each).numpy() for each in tensors], axis))

    def depth_to_space(self, x, block):
        return F.pixel_shuffle(x, block)

    def quantize(self, x, scale, zero_point=0, dtype="uint8", *, axis=1):
        x, ends = tensor(x), np.iinfo(dtype)
        levels = (x / _along(x, axis, scale)).round() + _along(x, axis, zero_point)
        return levels.clamp(ends.min, ends.max)

    def dequantize(self, x, scale, zero_point=0, *, axis=1):
        x = tensor(x)
        return (x - _along(x, axis, zero_point)) * _along(x, axis, scale)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def compile_graph(build, *shapes, dtype="float32"):
    """`build(graph, *inputs)` gives a tensor or several."""
    graph = faltung.Graph()
    inputs = [graph.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
    return graph.compile(build(graph, *inputs))


def unfused():
    return patch.object(passes, "_PASSES", ())


def vectors_of(size, **changes):
    """Generate all but the convolutions for registers of so many bytes."""
    target = replace(host_target(), vector_bytes=size, **changes)
    return patch.object(site, "host_target", lambda: target)


def run_guarded(compiled, arrays, layout="contiguous", edge="end", channels_last=False):
    """The inputs, the outputs and an arena full of poison each touch a protected page."""

    def take(size):
        memory = guarded_bytes(-(-size // 64) * 64, edge)
        return SimpleNamespace(memory=memory, address=address(memory))

    inputs = [Placed(array, layout, edge).array for array in arrays]
    ranks = [len(compiled._network.nodes[index].shape) for index in compiled._network.outputs]
    orders = [(0, *range(2, n), 1) if channels_last and n > 1 else None for n in ranks]
    made = compiled._runnable(
        [instance.Layout(x.shape, element_strides(x)) for x in inputs], tuple(orders)
    )
    outputs = [
        Placed(np.full_like(y, np.nan if y.dtype.kind == "f" else 99), kind, edge).array
        for y in (allocator.empty() for allocator in made.allocators)
        for kind in ["channels_last" if channels_last else "contiguous"]
    ]
    with patch.object(instance, "scratch_pool", SimpleNamespace(take=take, give_back=id)):
        made.run(*map(address, inputs), *map(address, outputs))
    for given, array in zip(inputs, arrays, strict=True):
        assert np.array_equal(given, array, equal_nan=True), "an input was written to"
    return outputs


def assert_matches(actual, expected, steps=1):
    """Errors may add up over so many steps."""
    for ours, theirs in zip(as_list(actual), map(np.asarray, as_list(expected)), strict=True):
        assert ours.shape == theirs.shape
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, 0, TOLERANCE[ours.dtype.name] * scale * steps)


def check(build, *shapes, declared=None, layouts=("channels_last",), dtype="float32"):
    """Compare a graph with PyTorch on seeded inputs, and return it compiled."""
    compiled = compile_graph(build, *(declared or shapes), dtype=dtype)
    arrays = [np.asarray(normal(shape, 100 + i, dtype)) for i, shape in enumerate(shapes)]
    expected = build(Reference(), *map(tensor, arrays))
    for layout in layouts:
        last = layout == "channels_last"
        assert_matches(run_guarded(compiled, arrays, layout, channels_last=last), expected)
    return compiled


def weights(*shape, seed=1):
    return normal(shape, seed) / math.sqrt(math.prod(shape[1:]))


def rows(compiled, titles=("node", "fused", "shape", "plan")):
    """Some columns of the printed table, as lists of cells."""
    heading, *lines, _ = str(compiled).splitlines()
    starts = [heading.index(title) for title in heading.split()]
    spans = dict(zip(heading.split(), map(slice, starts, [*starts[1:], None]), strict=True))
    return [[line[spans[title]].strip() for title in titles] for line in lines]


def fused(compiled):
    return [row[1] for row in rows(compiled)]
