"""Inverted residual blocks, and ways to run them as every kind of chain or as none."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

import faltung
from faltung.algorithms.chains import choice
from support.graph_harness import compile_graph, run_guarded, weights
from support.harness import normal


@dataclass(frozen=True)
class Block:
    inputs: int = 16
    wide: int = 48
    outputs: int = 16
    kernel: tuple = (3, 3)
    stride: int = 1
    dilation: int = 1
    padding: object = None
    activation: object = "relu"
    head: int = 1  # taps on each axis
    excites: bool = False
    repeats: int = 1
    scaled: bool = False  # x is, by its own means

    def __call__(self, g, x):
        for seed in range(self.repeats):
            x = self._once(g, x, 10 * seed, x.dtype if isinstance(x.dtype, np.dtype) else "float64")
        return x

    def _once(self, g, x, seed, dtype):
        def conv(x, outputs, inputs, kernel, number, **rest):
            w, bias = weights(outputs, inputs, *kernel, seed=number), normal((outputs,), number)
            return g.conv(x, w.astype(dtype), bias.astype(dtype), **rest)

        wide, rank, then = self.wide, len(self.kernel), {"activation": self.activation}
        padding = self.padding or tuple(taps // 2 * self.dilation for taps in self.kernel)
        y = x * g.mean(x, tuple(range(2, 2 + rank)), keepdims=True) if self.scaled else x
        y = conv(
            y, wide, self.inputs, (self.head,) * rank, seed + 1, padding=self.head // 2, **then
        )
        sliding = {"stride": self.stride, "dilation": self.dilation, "padding": padding}
        y = conv(y, wide, 1, self.kernel, seed + 2, groups=wide, **sliding, **then)
        if self.excites:
            y = y * g.activation(g.mean(y, tuple(range(2, 2 + rank)), keepdims=True), "sigmoid")
        y = conv(y, self.outputs, wide, (1,) * rank, seed + 3)
        keeps_shape = self.inputs == self.outputs and self.stride == 1 and not self.padding
        return y + x if keeps_shape and all(taps % 2 for taps in self.kernel) else y


@contextmanager
def chained(form, pixels=24, columns=16, numerics="strict"):
    """Whatever it costs: "slices", "bands" or, with the last layer, "whole" bands. Or None.

    Under "strict", every CPU sums the dense layers directly, so that they can be links.
    """

    def joined(_, chain, threads):
        is_sliced = chain.chunk == chain.width < chain.middle.nest.outputs
        own = "whole" if chain.tail else "slices" if is_sliced else "bands"
        return math.inf if form is None else -threads - 100 * (own == form)

    with (
        faltung.options(numerics=numerics),
        patch.object(choice._Costs, "joined", joined),
        patch.multiple(choice, _BAND_PIXELS=pixels, _WIDEST_BAND=columns),
    ):
        yield


def run_block(block, x, form, threads=2, layout="channels_last", **how):
    """Its result on guarded memory, and the plans of its chains."""
    with faltung.options(threads=threads), chained(form, **how):
        compiled = compile_graph(block, x.shape, dtype=x.dtype.name)
        (y,) = run_guarded(compiled, [x], layout, channels_last=True)
    return y, [launch.plan for launch in compiled._latest.launches if launch.links]
