"""The size of rounding errors after a transform has amplified them."""

from __future__ import annotations

from functools import lru_cache
from math import sqrt
from typing import Any

import numpy as np

from faltung.algorithms.accuracy import OUTPUT_TOLERANCES
from faltung.algorithms.transformed.toom_cook import Filtering
from faltung.kernels.transformed.transforms import Matrix
from faltung.problem.nest import Axis

_DEVIATIONS = 10.0  # of the estimated noise, which an error is taken never to exceed
_TRANSFORM_TERMS = 8  # what the transforms' own roundings weigh, where sums are short


def rounding_variance(terms: int, rank: int) -> float:
    """In squared units of roundoff: of running sums of so many terms, and of the transforms."""
    return 0.09 * terms + 0.5 * rank


def trust_ratio(terms: int, rank: int, dtype: np.dtype[Any]) -> float:
    """The least conv(|x|, |w|) that holds the contract, in units of the data behind the noise."""
    variance = rounding_variance(terms + _TRANSFORM_TERMS, rank)
    noise = float(np.finfo(dtype).epsneg) * sqrt(variance)
    return _DEVIATIONS * noise / OUTPUT_TOLERANCES[dtype.itemsize]


@lru_cache(maxsize=256)
def gradient_gain(inputs: Matrix, weights: Matrix, outputs: Matrix) -> float:
    """The noise in a weight gradient's worst tap, for each unit of energy in both of its tiles."""
    bt, g, at = (np.square(matrix.coefficients.rows) for matrix in (inputs, weights, outputs))
    return float(((bt.mean(axis=1) * at.mean(axis=0)) @ g).max())


@lru_cache(maxsize=1024)
def error_gain(form: Filtering, axis: Axis, zero_padding: bool) -> float:
    """The factor on the relative variance of rounding errors.

    Every weight adds to a tile's error, but only taps outside the padding add to its results.
    """
    if axis.dilation > 1:
        lines = {0, min(axis.dilation, axis.outputs) - 1}
        return max(error_gain(form, axis.interleaved(line)[0], zero_padding) for line in lines)
    outputs = form.outputs.height
    distance, span = outputs * axis.stride, axis.span(outputs, axis.taps)
    tile, end, whole_end = 0, -(-axis.outputs // outputs), axis.outputs // outputs
    if zero_padding:
        tile = max(0, (axis.before - span) // distance)
        end = min(end, (axis.before + axis.size) // distance + 1)
        whole_end = min(whole_end, (axis.before + axis.size - span) // distance + 1)
    error = signal = 0.0
    while tile < end:
        start = tile * distance - axis.before
        real = range(max(0, -start), min(span, axis.size - start)) if zero_padding else range(span)
        used = min(outputs, axis.outputs - tile * outputs)
        # Away from both edges, all tiles are alike.
        alike = max(1, whole_end - tile) if len(real) == span else 1
        tile_error, tile_signal = _variances(form, axis.stride, real, used)
        error, signal, tile = error + alike * tile_error, signal + alike * tile_signal, tile + alike
    if not signal:
        return np.inf if error else 1.0  # only direct summation gives exact zeros
    return error / signal


@lru_cache(maxsize=4096)
def _variances(form: Filtering, stride: int, real: range, used: int) -> tuple[float, float]:
    """Of the errors and of the results in a tile's first outputs, if only these inputs are real."""
    taps = form.weights.width
    bt, g, at = (np.square(m.coefficients.rows) for m in (form.inputs, form.weights, form.outputs))
    present = np.array([position in real for position in range(bt.shape[1])])
    error = at[:used].sum(axis=0) @ (g.sum(axis=1) * (bt @ present))
    return float(error), float(sum(present[i * stride :][:taps].sum() for i in range(used)))
