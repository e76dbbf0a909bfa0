"""Convolution and its gradients by definition, in float64: what all else is tested against."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from faltung.api.arrays import Array, view
from faltung.problem.activation import ActivationLike, resolve_activation
from faltung.problem.geometry import Geometry, Padding, PerAxis, Shape, make_geometry

_NUMPY_MODES: dict[str, Any] = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "relu": lambda y: np.maximum(y, 0),
    "clip": np.clip,
    "leaky_relu": lambda y, slope: np.where(y > 0, y, slope * y),
    "gelu": lambda y: y * np.vectorize(math.erfc, [float])(-y / math.sqrt(2)) / 2,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "sigmoid": lambda y: 1 / (1 + np.exp(-y)),
    "tanh": np.tanh,
    "hardswish": lambda y: y * np.clip(y + 3, 0, 6) / 6,
    "gelu_tanh": lambda y: y / (1 + np.exp(-math.sqrt(8 / math.pi) * (y + 0.044715 * y**3))),
    "mish": lambda y: y * np.tanh(np.logaddexp(0, y)),
    "softplus": lambda y, beta, most: np.where(
        beta * y > most, y, np.logaddexp(0, beta * y) / beta
    ),
    "silu_slope": lambda y: (1 + y / (1 + np.exp(y))) / (1 + np.exp(-y)),
}


@np.errstate(all="ignore")
def reference_conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    residual: Any = None,
    activation: ActivationLike = None,
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Array:
    """As `conv` or `conv_transpose`, for channels-first x with or without a batch axis."""
    x, w = _float64(x), _float64(w)
    batched = x.ndim == w.ndim
    x = x if batched else x[None]
    geometry = make_geometry(
        w.shape, stride, padding, dilation, groups, padding_mode, transposed, output_padding
    )
    shape, exact = geometry.output_shape(x.shape), geometry.resolved(x.shape[2:])
    y = _scatter(x, w, shape, exact) if transposed else _gather(x, w, shape, exact)
    if bias is not None:
        y += _float64(bias).reshape(-1, *[1] * (w.ndim - 2))
    return reference_epilogue(y if batched else y[0], residual, activation)


@np.errstate(all="ignore")
def reference_epilogue(y: Array, residual: Any, activation: ActivationLike) -> Array:
    y, last = _plus(y, residual), resolve_activation(activation)
    return y if last is None else _ACTIVATIONS[last.kind](y, *last.parameters)


@np.errstate(all="ignore")
def reference_dgrad(dy: Any, w: Any, x_shape: Shape, residual: Any = None, **sliding: Any) -> Array:
    """As `conv_dgrad`, for dy (N, K, *spatial) and w (K, C/groups, *kernel). Takes groups."""
    return _plus(
        _scatter(_float64(dy), _float64(w), x_shape, make_geometry(w.shape, **sliding)), residual
    )


@np.errstate(all="ignore")
def reference_wgrad(x: Any, dy: Any, w_shape: Shape, residual: Any = None, **sliding: Any) -> Array:
    """As `conv_wgrad`, for x (N, C, *spatial) and dy (N, K, *spatial). Takes groups."""
    geometry, dw = make_geometry(w_shape, **sliding), np.zeros(w_shape)
    padded, rows = _pad(_float64(x), geometry), _by_group(_float64(dy), geometry)
    for tap, seen in _taps(geometry, dy.shape):
        products = rows @ _by_group(padded[seen], geometry).swapaxes(2, 3)
        dw[tap] = products.sum(axis=0).reshape(w_shape[:2])
    return _plus(dw, residual)


def _gather(x: Array, w: Array, y_shape: Shape, geometry: Geometry) -> Array:
    padded, y = _pad(x, geometry), np.zeros(y_shape)
    for tap, seen in _taps(geometry, y_shape):
        y += (_matrices(w[tap], geometry) @ _by_group(padded[seen], geometry)).reshape(y_shape)
    return y


def _scatter(dy: Array, w: Array, x_shape: Shape, geometry: Geometry) -> Array:
    """The adjoint of `_gather`."""
    padded, rows = _pad(np.zeros(x_shape), geometry), _by_group(dy, geometry)
    for tap, seen in _taps(geometry, dy.shape):
        padded[seen] += (_matrices(w[tap], geometry).swapaxes(1, 2) @ rows).reshape(
            padded[seen].shape
        )
    # Number the elements from 1 and pad the numbers: 0 collects what went to zero padding.
    sources = _pad(np.arange(1, math.prod(x_shape) + 1).reshape(x_shape), geometry)
    sums = np.bincount(sources.ravel(), padded.ravel(), math.prod(x_shape) + 1)
    return sums[1:].reshape(x_shape).astype(np.float64)


def _taps(geometry: Geometry, y_shape: Shape) -> Iterator[tuple[Any, Any]]:
    """The index of each tap in w, and of what it sees in the padded x."""
    for tap in np.ndindex(geometry.w_shape[2:]):
        axes = zip(tap, geometry.dilation, geometry.stride, y_shape[2:], strict=True)
        yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))


def _pad(x: Array, geometry: Geometry) -> Array:
    pairs = [(0, 0), (0, 0), *geometry.padding_for(x.shape[2:])]
    return np.pad(x, pairs, _NUMPY_MODES[geometry.padding_mode])


def _by_group(image: Array, geometry: Geometry) -> Array:
    """(N, groups, channels of one, pixels)."""
    batch, channels, *sizes = image.shape
    return image.reshape(batch, geometry.groups, channels // geometry.groups, math.prod(sizes))


def _matrices(tap: Array, geometry: Geometry) -> Array:
    return np.ascontiguousarray(tap).reshape(geometry.groups, -1, tap.shape[1])


def _float64(array: Any) -> Array:
    return view("an operand", array).astype(np.float64)


def _plus(result: Array, residual: Any) -> Array:
    return result if residual is None else result + _float64(residual)
