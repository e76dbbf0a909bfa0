"""Convolution, its transpose and its gradients as functions."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from faltung.api.arrays import Array, deliver, readable, writable
from faltung.api.call import describe, signature
from faltung.api.dispatch import choose_call
from faltung.api.entries import entry_point
from faltung.planner.cache import plan_cache
from faltung.problem import layout
from faltung.problem.activation import ActivationLike
from faltung.problem.checks import choice, flag, integer, is_sequence
from faltung.problem.dtypes import FLOATS, dtype_among
from faltung.problem.errors import AssumptionWarning
from faltung.problem.geometry import Padding, PerAxis
from faltung.problem.inference import infer
from faltung.problem.options import current_options
from faltung.problem.problem import INPUTS, Problem
from faltung.problem.quantization import Encoding, Quantization, encoding_of

_INPUTS = INPUTS | {"transposed": INPUTS["forward"]}
_SETTINGS = ("stride", "padding", "dilation", "groups", "padding_mode", "activation", "data_format")


@entry_point
def conv(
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
    out: Any = None,
    data_format: str = "channels_first",
    quantization: Quantization | None = None,
) -> Any:
    """activation(conv(x, w) + bias + residual), where conv is cross-correlation, as in PyTorch.

    Arrays are NumPy's, PyTorch's or anything with DLPack, with any strides. All are float32,
    float64, float16 or bfloat16, or else x and w are uint8 or int8. The weights are read afresh at
    each call; `Conv` prepares them once.

    x: (N, C, *spatial), with one to three spatial axes. N may be left out.
    w: (K, C/groups, *kernel).
    bias: (K,).
    stride, dilation: an integer, or one for each spatial axis.
    padding: an integer, one for each axis, (begin, end) for each axis, "valid", "full", "same"
        (the odd unit goes at the end) or "same_lower" (at the beginning).
    padding_mode: "zeros", "reflect", "replicate", "circular" or "symmetric".
    residual: anything that broadcasts to the output.
    activation: "relu", "relu6", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardswish",
        a `LeakyReLU` or a `Clip`.
    out: where to write the result. It may be `residual` itself.
    data_format: "channels_last" takes x as (N, *spatial, C) and w as (*kernel, C/groups, K).
    quantization: the scales and zero points of bytes. Without it, their result is exact, in int32.

    Returns `out`, or a new (N, K, *spatial) with the array type, format and memory order of x.
    """
    settings = stride, padding, dilation, groups, padding_mode, activation, data_format
    return _compute("forward", x, w, bias, residual, out, settings, None, quantization)


@entry_point
def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    residual: Any = None,
    activation: ActivationLike = None,
    out: Any = None,
    data_format: str = "channels_first",
    quantization: Quantization | None = None,
) -> Any:
    """The adjoint of `conv`, followed by the same epilogue. The other keywords are the same too.

    x: (N, C, *spatial). N may be left out.
    w: (C, K/groups, *kernel), or (*kernel, K/groups, C) with `data_format="channels_last"`.
    padding: what is cut from the output. "same" and "same_lower" give size * stride outputs.
    output_padding: further outputs at the end of each axis, fewer than its stride or dilation.
    padding_mode: "zeros" only.

    Returns `out`, or a new (N, K, *spatial) with the array type, format and memory order of x.
    An axis has (size - 1) * stride + (taps - 1) * dilation + 1 - padding + output_padding outputs.
    """
    settings = stride, padding, dilation, groups, padding_mode, activation, data_format
    extra = _exact("output_padding", output_padding)
    return _compute("transposed", x, w, bias, residual, out, settings, extra, quantization)


@entry_point
def conv_dgrad(
    dy: Any,
    w: Any,
    x_shape: Sequence[int] | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    padding_mode: str = "zeros",
    residual: Any = None,
    out: Any = None,
    data_format: str = "channels_first",
) -> Any:
    """The gradient of `conv` with respect to x, plus `residual`. The geometry is that of `conv`.

    dy: (N, K, *spatial), the gradient of the convolution's output. N may be left out.
    w: (K, C/groups, *kernel).
    x_shape, groups: either gives the other, and `out` gives the shape. `AssumptionWarning` says
        what was assumed when there is neither, or when a stride hides the size of x.
    residual: anything that broadcasts to dx. Pass it as `out` too, to accumulate in place.

    Returns `out`, or a new (N, C, *spatial) with the array type, format and memory order of dy.
    """
    settings = stride, padding, dilation, groups, padding_mode, None, data_format
    shape = None if x_shape is None else _exact("x_shape", x_shape)
    return _compute("dgrad", dy, w, None, residual, out, settings, shape)


@entry_point
def conv_wgrad(
    x: Any,
    dy: Any,
    w_shape: Sequence[int] | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int | None = None,
    padding_mode: str = "zeros",
    residual: Any = None,
    out: Any = None,
    data_format: str = "channels_first",
) -> Any:
    """The gradient of `conv` with respect to w, plus `residual`. The geometry is that of `conv`.

    x: (N, C, *spatial). N may be left out if the shape of w is given.
    dy: (N, K, *spatial), the gradient of the convolution's output.
    w_shape, groups: either gives the other, and `out` gives the shape. `AssumptionWarning` says
        what was assumed when there is neither, or when a stride hides the size of the kernel.
    residual: anything that broadcasts to dw. Pass it as `out` too, to accumulate in place.

    Returns `out`, or a new (K, C/groups, *kernel) with the array type and format of x. Its input
    channels are innermost in memory if those of x are; with "channels_last" it is in C order.
    """
    settings = stride, padding, dilation, groups, padding_mode, None, data_format
    shape = None if w_shape is None else _exact("w_shape", w_shape)
    return _compute("wgrad", x, dy, None, residual, out, settings, shape)


@entry_point
def conv_bgrad(
    dy: Any,
    *,
    residual: Any = None,
    out: Any = None,
    data_format: str = "channels_first",
    batched: bool = True,
) -> Any:
    """The gradient of the bias, plus `residual`: the sum of dy over all but its channels.

    dy: (N, K, *spatial), or (N, *spatial, K) with `data_format="channels_last"`.
    residual: anything that broadcasts to (K,). Pass it as `out` too, to accumulate in place.
    batched: False if dy has no N.

    Returns `out`, or a new (K,) with the array type of dy. A forced algorithm does not bind it.
    """
    image = readable("dy", dy, True)
    residual = None if residual is None else readable("residual", residual, True)
    target = None if out is None else writable(out, True)
    options = current_options()
    form = choice("data_format", data_format, layout.DATA_FORMATS), flag("batched", batched)
    key = "bgrad", signature(image), signature(residual), signature(target), form, options
    call = plan_cache.get(key)
    if call is None:
        problem = _sum_as_wgrad(image, residual, target, *form)
        call = plan_cache.build(
            key, partial(choose_call, problem, options._replace(algorithm=None))
        )
    total: Array = call.run_for(dy, _one_like(image), image, None, residual, target)
    return deliver(total if total is target else total.reshape(-1), dy, out)


def _compute(
    kind: str,
    first: Any,
    second: Any,
    bias: Any,
    residual: Any,
    out: Any,
    settings: tuple[Any, ...],
    extra: Any,
    quantization: Quantization | None = None,
) -> Any:
    """`settings` go by `_SETTINGS`. `extra` is the output padding, or the gradient's shape."""
    names = _INPUTS[kind]
    image, second = readable(names[0], first, True), readable(names[1], second, True)
    bias = None if bias is None else readable("bias", bias, True)
    residual = None if residual is None else readable("residual", residual, True)
    target = None if out is None else writable(out, True)
    stride, padding, dilation, groups, padding_mode, activation, data_format = settings
    options = current_options()
    encoding = None if quantization is None else encoding_of(quantization)
    key = (
        kind,
        signature(image),
        signature(second),
        signature(bias),
        signature(residual),
        signature(target),
        stride if type(stride) is int else _exact("stride", stride),
        padding if type(padding) is int else _exact("padding", padding),
        dilation if type(dilation) is int else _exact("dilation", dilation),
        groups if type(groups) is int or groups is None else _exact("groups", groups),
        padding_mode,
        activation,
        data_format,
        extra,
        encoding,
        options,
    )
    try:
        call = plan_cache.get(key)
    except TypeError:  # an unhashable argument, which `describe` names
        call = None
    if call is None:
        named = dict(zip(_SETTINGS, settings, strict=True))
        problem, assumption = _pose(
            kind, (image, second, bias, residual, target), extra, encoding, **named
        )
        call = plan_cache.build(key, partial(choose_call, problem, options, assumption))
    if call.assumption:
        warnings.warn(call.assumption, AssumptionWarning, stacklevel=3)
    table = None if quantization is None else call.table(quantization)
    return deliver(call.run_for(first, image, second, bias, residual, target, 0, table), first, out)


def _pose(
    kind: str,
    arrays: tuple[Array, Array, Array | None, Array | None, Array | None],
    extra: Any,
    encoding: Encoding | None,
    **settings: Any,
) -> tuple[Problem, str | None]:
    """The problem, and what had to be assumed of it."""
    if kind == "transposed":
        settings |= {"transposed": True, "output_padding": extra}
    if kind in ("forward", "transposed"):
        return describe(*arrays, quantization=encoding, **settings), None
    first, second, *_, out = arrays
    del settings["activation"]
    given = out.shape if extra is None and out is not None else extra
    shape, settings["groups"], doubt = infer(kind, first.shape, second.shape, given, **settings)
    return describe(*arrays, shape, direction=kind, **settings), doubt


def _sum_as_wgrad(
    dy: Array, residual: Array | None, out: Array | None, data_format: str, batched: bool
) -> Problem:
    """A bias is the weights of one tap on an image of ones, which is one element in memory."""
    dtype_among("the dtype of dy", dy.dtype, FLOATS)
    rank = dy.ndim - 1 - batched
    if not 1 <= rank <= 3:
        raise ValueError(
            f"dy must have {'a batch, ' * batched}channels and one to three spatial axes "
            f"with batched={batched}, got shape {dy.shape}"
        )
    dy = dy.transpose(layout.image_axes(rank, batched, data_format))[() if batched else None]
    batch, channels, *sizes = dy.shape
    if 0 in dy.shape[1:]:
        raise ValueError(f"dy has {channels} channels of size {sizes}, but only N may be zero")
    if out is not None and out.shape != (channels,):
        raise ValueError(f"out must have shape {(channels,)}, got {out.shape}")
    if residual is not None and residual.shape not in ((), (1,), (channels,)):
        raise ValueError(f"residual must broadcast to {(channels,)}, got {residual.shape}")
    unit = (1,) * (1 + rank)
    residual, out = (None if a is None else a.reshape(-1, *unit) for a in (residual, out))
    ones = np.broadcast_to(_one_like(dy), (batch, 1, *sizes))
    return describe(ones, dy, None, residual, out, (channels, *unit), direction="wgrad")


def _one_like(array: Any) -> Any:
    return _one(array.dtype) if array.device == "cpu" else array.ones()


@cache
def _one(dtype: np.dtype[Any]) -> Array:
    return np.ones((), dtype)


def _exact(name: str, value: Any) -> Hashable:
    """A geometry argument as a key: lists do not hash, and 1.0 or True would pass for 1."""
    if type(value) is tuple:
        for entry in value:
            if type(entry) is not int:
                break
        else:
            return value
    elif isinstance(value, str):
        return value
    elif type(value) is not list and not is_sequence(value):
        return integer(name, value)
    return tuple([entry if type(entry) is int else _exact(name, entry) for entry in value])
