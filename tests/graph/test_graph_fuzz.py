"""Random graphs, fused and unfused, against PyTorch. GRAPH_SEEDS=0:500 runs other seeds."""

import math
import os
import re
from contextlib import nullcontext
from random import Random
from typing import NamedTuple

import numpy as np
import pytest
from support.graph_harness import (
    Reference,
    assert_matches,
    run_guarded,
    tensor,
    unfused,
    vectors_of,
)
from support.harness import LAYOUTS, normal

import faltung
from faltung.algorithms import sweeps
from faltung.graph import ranges, site
from faltung.graph.ops import pointwise

SEEDS = range(*map(int, os.environ.get("GRAPH_SEEDS", "0:16").split(":")))
ACTIVATIONS = ["relu", "relu", "relu6", "gelu", "silu", "sigmoid", "tanh", faltung.LeakyReLU(0.2)]
MODES = ["reflect", "replicate", "circular", "symmetric"]


class Value(NamedTuple):
    tensor: object
    expected: list  # at each size of call


class Draw(Random):
    """Each drawing method takes a shape, and gives a function of a graph and of two tensors."""

    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.choice(["float32", "float32", "float64"])

    def array(self, *shape, terms=1):
        return np.asarray(normal(shape, self.getrandbits(32), self.dtype) / math.sqrt(terms))

    def filters(self, shape):
        groups = self.choice([n for n in (1, 1, 1, 2, 3, shape[1]) if shape[1] % n == 0])
        outputs = self.choice([shape[1], shape[1], groups * self.choice([1, 2, 5])])
        w_shape = outputs, shape[1] // groups, *[self.choice([1, 3, 3, 2])] * (len(shape) - 2)
        sliding = {"stride": self.choice([1, 1, 1, 2]), "padding": w_shape[2] // 2}
        return self.array(*w_shape, terms=math.prod(w_shape[1:])), groups, sliding

    def conv(self, shape):
        w, groups, sliding = self.filters(shape)
        bias = self.choice([None, self.array(len(w))])
        return lambda g, x, _: g.conv(x, w, bias, groups=groups, **sliding)

    def transposed(self, shape):
        w, groups, sliding = self.filters(shape)
        w = self.array(shape[1], *w.shape[1:], terms=w[0].size)
        return lambda g, x, _: g.conv_transpose(x, w, groups=groups, **sliding)

    def gradient(self, shape):
        w, groups, sliding = self.filters(shape)
        sliding["padding_mode"], of_x = self.choice(["zeros", "replicate"]), self.random() < 0.6

        def build(g, x, _):
            dy = g.conv(x, w, groups=groups, **sliding)
            if of_x:
                return g.conv_dgrad(dy, w, x.shape, **sliding)
            return g.conv_wgrad(x, dy, w.shape, **sliding) * 0.01

        return build

    def linear(self, shape):
        w, bias = self.array(7, shape[-1], terms=max(shape[-1], 1)), self.array(7)
        return lambda g, x, _: g.linear(x, w, bias)

    def activation(self, shape):
        activation = self.choice(ACTIVATIONS)
        return lambda g, x, _: g.activation(x, activation)

    def binary(self, shape):
        name = self.choice(["add", "add", "add", "sub", "mul", "maximum", "minimum", "prelu"])
        step = self.choice([1, -1])
        return lambda g, *operands: getattr(g, name)(*operands[::step])

    def with_constant(self, shape):
        some = [self.choice([1, n]) for n in shape][self.randint(0, len(shape)) :]
        by_channel = [*shape[1:2], *[1] * (len(shape) - 2)]
        small = float(self.randint(1, 9))  # like the number of a node
        constant = self.choice([small, self.array(*some), self.array(*by_channel)])
        combine = self.binary(shape)
        return lambda g, x, _: combine(g, x, constant)

    def formula(self, shape):
        return self.choice(
            [
                lambda g, x, _: x * (1 + g.erf(x / math.sqrt(2))) * 0.5,
                lambda g, x, y: x * g.activation(y, "sigmoid"),
                lambda g, x, _: x * g.activation(x, "sigmoid"),
                lambda g, x, _: x * g.activation(x + 3, "relu6") / 6,
                lambda g, x, y: x / (y**2 + 1),
                lambda g, x, _: g.log(abs(x) + 1) ** 1.5 - g.exp(-x * x),
                lambda g, x, _: g.sqrt(x * x + 2) / 3,
                lambda g, x, _: x / (x.shape[-1] + 1),
            ]
        )

    def norm(self, shape):
        a, b, c, d = (self.array(shape[1]) for _ in range(4))
        axis, groups = self.randrange(len(shape)), self.choice([1, 2, 3])

        def decomposed(g, x, _):
            centred = x - g.mean(x, axis, True)
            return centred / g.sqrt(g.mean(centred**2, axis, True) + 0.5)

        return self.choice(
            [
                lambda g, x, _: g.batch_norm(x, a, b * b, c, d, 0.5),
                lambda g, x, _: g.batch_norm(x, a, b * b, eps=0.5),
                lambda g, x, _: g.group_norm(x, groups, a, b, 0.5),
                lambda g, x, _: g.instance_norm(x, eps=0.5),
                lambda g, x, _: g.layer_norm(x, axis, eps=0.5),
                lambda g, x, _: g.softmax(x, axis),
                decomposed,
            ]
        )

    def reduction(self, shape):
        axes = tuple(self.sample(range(len(shape)), self.randint(0, len(shape))))
        name, keep = self.choice(["sum", "mean", "max", "min"]), self.random() < 0.8
        return lambda g, x, _: getattr(g, name)(x, axes, keep)

    def window(self, shape):
        n, window = self.randint(1, 4), {"stride": self.randint(1, 2), "padding": 1}
        window["ceil_mode"], mode = self.random() < 0.5, self.choice(["nearest", "linear"])
        return self.choice(
            [
                lambda g, x, _: g.max_pool(x, n + 1, **window),
                lambda g, x, _: g.avg_pool(x, n + 1, **window, count_include_pad=n < 3),
                lambda g, x, _: g.adaptive_avg_pool(x, n),
                lambda g, x, _: g.resize(x, scales=2, mode=mode),
                lambda g, x, y: g.resize(x, tuple(y.shape[2:]), mode="linear"),
            ]
        )

    def pad(self, shape):
        pairs = [(self.randint(0, 3), self.randint(0, 2)) for _ in shape[self.choice([0, 2, 2]) :]]
        mode, value = self.choice(["constant", "constant", *MODES]), self.choice([0.0, 0.0, 1.5])
        return lambda g, x, _: g.pad(x, pairs, mode, value)

    def concat(self, shape):
        axis = self.choice([1, 1, self.randrange(len(shape))])
        picks = self.choices([0, 1], k=self.randint(1, 3))
        return lambda g, *tensors: g.concat([tensors[pick] for pick in picks], axis)

    def view(self, shape):
        axis, axes = self.randrange(len(shape)), self.sample(range(len(shape)), len(shape))
        bounds = [self.choice(ends) for ends in ([None, 1, -2], [None, None, -1], [1, 2, -1])]
        return self.choice(
            [
                lambda g, x, _: g.slice(x, axis, *bounds),
                lambda g, x, _: g.transpose(x, axes),
                lambda g, x, _: g.flatten(x, axis),
                lambda g, x, _: g.reshape(g.transpose(x, axes), x.shape),
                lambda g, x, y: g.expand(x, y.shape),
                lambda g, x, _: g.split(x, [1, x.shape[axis] - 1], axis)[1],
                lambda g, x, _: g.depth_to_space(x, 2) if x.ndim == 4 else x,
            ]
        )

    def block(self, shape):
        """What a rule needs several nodes for."""
        first, second, norm = self.conv(shape), self.conv(shape), self.norm(shape)
        activation, after = (
            self.activation(shape),
            self.choice([self.binary, self.activation])(shape),
        )
        ones = [1] * (len(shape) - 2)
        wide, narrow = self.array(40, shape[1], *ones), self.array(shape[1], 40, *ones, terms=40)
        bias, dead = self.array(40), self.sample(range(40), 30)
        wide[dead[: self.randint(0, 30)]], narrow[:, dead[self.randint(0, 30) :]] = 0, 0

        def split(g, x, y):
            a, b = g.split(g.conv(x, wide, bias), 2)
            return g.concat([a, b, g.relu(b)][:: 1 if dead[0] % 2 else -2])

        def shuffle(g, x, y):
            both = g.concat([x, y])
            pairs = g.reshape(both, (both.shape[0], 2, x.shape[1], *both.shape[2:]))
            return g.reshape(g.transpose(pairs, (0, 2, 1, *range(3, x.ndim + 1))), both.shape)

        return self.choice(
            [
                lambda g, x, y: after(g, g.concat([first(g, x, y), second(g, x, y)]), y),
                lambda g, x, y: first(g, g.relu(norm(g, x, y)), y),
                lambda g, x, y: first(g, x * g.max(y, (*range(2, y.ndim),), True), y),
                lambda g, x, y: g.conv(activation(g, g.conv(x, wide, bias), y), narrow),
                lambda g, x, y: activation(g, first(g, x, y), y) + y,
                split,
                shuffle,
            ]
        )

    def step(self, shape):
        often = [self.conv, self.conv, self.activation, self.binary, self.with_constant] * 2
        others = [self.transposed, self.gradient, self.linear, self.formula, self.reduction]
        rest = [self.norm, self.window, self.pad, self.view, self.view, self.concat, self.concat]
        return self.choice(often + others + rest + [self.block] * 2)(shape)


def random_graph(draw):
    """A graph, its outputs, and the arrays for each size of call."""
    graph, rank, varies = faltung.Graph(), draw.choice([1, 2, 2, 2, 3]), draw.random() < 0.6
    channels = draw.choice([1, 3, 4, 8, 12, 17, 24])
    sizes = [
        (draw.choice([1, 1, 2, 3]), channels, *(draw.randint(1, 36 // rank) for _ in range(rank)))
        for _ in range(1 + varies)
    ]
    if varies and draw.random() < 0.2:
        sizes[1] = (0, *sizes[1][1:])
    declared = ("n", channels, *"dhw"[:rank]) if varies else sizes[0]
    calls = [[draw.array(*size), draw.array(*size)] for size in sizes]
    values = [
        Value(graph.input(name, declared, draw.dtype), [tensor(call[i]) for call in calls])
        for i, name in enumerate("xy")
    ]
    constant = draw.array(1, channels, *[1] * rank)
    values.insert(0, Value(graph.constant(constant), [tensor(constant)] * len(calls)))
    while len(values) < 15:
        first, second = draw.choice([values[-1], draw.choice(values)]), draw.choice(values[-6:])
        try:
            build = draw.step(tuple(first.expected[0].shape))
            pairs = zip(first.expected, second.expected, strict=True)
            expected = [build(Reference(), *pair) for pair in pairs]
        except Exception:  # it does not fit these shapes
            continue
        if expected[0].numel() and all(
            y.numel() < 50_000 and (y.abs() < 50).all() for y in expected
        ):
            try:
                values.append(Value(build(graph, first.tensor, second.tensor), expected))
            except ValueError as error:  # PyTorch takes images without a batch, too
                if not any(word in str(error) for word in ("spatial axes", "at most 5 axes")):
                    raise
    return graph, [values[-1], *draw.choices(values, k=draw.randint(0, 3))], calls


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, monkeypatch):
    if seed % 2:  # so that small tensors have many tasks, and reductions have stages
        monkeypatch.setattr(sweeps, "TASK_ELEMENTS", 1024)
        monkeypatch.setattr(pointwise, "TASK_ELEMENTS", 16)
        monkeypatch.setattr(pointwise, "_PIECE", 3)
        monkeypatch.setattr(site, "TASK_ELEMENTS", 16)
    draw = Draw(seed)
    graph, outputs, calls = random_graph(draw)
    for context in (nullcontext(), unfused()):
        with context, faltung.options(deterministic=draw.random() < 0.2):
            compiled = graph.compile([output.tensor for output in outputs])
        for size, arrays in enumerate(calls):
            memory = draw.choice(LAYOUTS), draw.choice(["start", "end"]), draw.random() < 0.5
            with vectors_of(draw.choice([16, 64])) if seed % 8 == 7 else nullcontext():
                results = run_guarded(compiled, arrays, *memory)
            assert_matches(results, [output.expected[size] for output in outputs], steps=5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::UserWarning")
@pytest.mark.parametrize("seed", SEEDS if "GRAPH_SEEDS" in os.environ else SEEDS[:2])
def test_replayed_sizes_of_a_random_graph(seed, monkeypatch):
    """They give what lowering gives, and its errors."""
    monkeypatch.setattr(ranges, "FEWEST_LAUNCHES", 1)
    draw = Draw(seed)
    graph, outputs, calls = random_graph(draw)
    tracing, lowering = (graph.compile([output.tensor for output in outputs]) for _ in range(2))
    tracing._ranges._credit, lowering._ranges._credit = math.inf, -math.inf
    batch, channels, *image = calls[0][0].shape
    for _ in range(8 * (len(calls) - 1)):
        shape = batch, channels, *(n + draw.randint(0, 3) for n in image)
        arrays = draw.array(*shape), draw.array(*shape)
        try:
            expected = lowering(*arrays)
        except ValueError as error:
            with pytest.raises(ValueError, match=re.escape(str(error))):
                tracing(*arrays)
        else:
            for found, wanted in zip(tracing(*arrays), expected, strict=True):
                size = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
                np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4 * size)
