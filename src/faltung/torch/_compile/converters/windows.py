"""Pooling, interpolation and padding."""

from __future__ import annotations

from functools import partial
from math import floor
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
from faltung.graph.ops.coordinates import PYTORCH_NEAREST, Axis, as_pytorch
from faltung.graph.sizes import are_known, derive
from faltung.torch._compile.converters.table import batched, converts, per_axis, require

_LINEAR = ("linear", "bilinear", "trilinear")


def _max_pool(
    rank: int,
    graph: Graph,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    require(not return_indices, "it returns indices")
    window = _window(rank, kernel_size, stride, padding)
    window["dilation"] = per_axis(dilation, rank)
    return batched(graph, input, rank, partial(graph.max_pool, **window, ceil_mode=ceil_mode))


def _avg_pool(
    rank: int,
    graph: Graph,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    require(divisor_override is None, "the divisor is overridden")
    window = _window(rank, kernel_size, stride, padding)
    pool = partial(graph.avg_pool, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    return batched(graph, input, rank, partial(pool, **window))


def _window(rank: int, kernel: Any, stride: Any, padding: Any) -> dict[str, Any]:
    given = {"kernel": kernel, "stride": stride or kernel, "padding": padding}
    return {name: per_axis(value, rank) for name, value in given.items()}


def _adaptive_pool(
    kind: str, rank: int, graph: Graph, input: Any, output_size: Any, return_indices: bool = False
) -> Any:
    require(not return_indices, "it returns indices")
    pairs = zip(per_axis(output_size, rank), input.shape[-rank:], strict=True)
    sizes = [old if new is None else new for new, old in pairs]
    pool = getattr(graph, f"adaptive_{kind}_pool")
    return batched(graph, input, rank, partial(pool, sizes=sizes))


for _rank in (1, 2, 3):
    converts(f"max_pool{_rank}d")(partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
    for _kind in ("avg", "max"):
        converts(f"adaptive_{_kind}_pool{_rank}d")(partial(_adaptive_pool, _kind, _rank))


@converts("interpolate")
def _interpolate(
    graph: Graph,
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    require(not antialias, "it antialiases")
    rank, old = input.ndim - 2, input.shape[2:]
    scales: Any = per_axis(scale_factor, rank)
    if size is None:
        size = [derive(floor, n * scale) for n, scale in zip(old, scales, strict=True)]
    if mode == "area":
        return graph.adaptive_avg_pool(input, per_axis(size, rank))
    if scale_factor is None or recompute_scale_factor or align_corners:
        scales = None
    axes = zip(old, per_axis(size, rank), scales or [None] * rank, strict=True)
    sizes = [derive(_checked_size, mode, *axis, input.dtype.name) for axis in axes]
    resize = partial(graph._resize, input, sizes, scales, cubic_coefficient=-0.75)
    if mode in PYTORCH_NEAREST:
        return resize("nearest", *PYTORCH_NEAREST[mode], arithmetic="pytorch")
    require(mode in (*_LINEAR, "bicubic"), f"the mode is {mode}")
    return resize(
        "linear" if mode in _LINEAR else "cubic",
        "align_corners" if align_corners else "half_pixel",
        "floor",
        arithmetic="pytorch" if input.dtype == np.float32 else "float64",
    )


def _checked_size(mode: str, old: int, new: int, scale: float | None, dtype: str) -> int:
    """PyTorch chooses among its kernels by layout and size, and they do not always agree.

    Some ignore a scale near 1 or 2, and the general one finds the nearest input in its own way.
    """
    require(new > 0, "the result is empty")
    is_shortcut = new == old or (new == 2 * old and mode == "nearest")
    agree = not is_shortcut or scale in (None, new / old)
    if mode in PYTORCH_NEAREST:
        number, half = np.dtype(dtype).type, 0.5 * (mode == "nearest-exact")
        step = number(old) / number(new) if scale is None else number(1 / scale)
        index = (np.arange(new).astype(dtype) + half).astype(np.float64)
        general = np.float32((index * step - half).astype(dtype).astype(np.float64) + half)
        ours = as_pytorch(Axis(old, new, scale, *PYTORCH_NEAREST[mode]))
        agree &= np.array_equal(np.floor(general).clip(0, old - 1), ours.clip(0, old - 1))
    require(agree, "PyTorch's kernels disagree on it")
    return new


@converts("pad")
def _pad(graph: Graph, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    """Negative padding crops."""
    pairs = list(zip(pad[::2], pad[1::2], strict=True))
    for axis, (begin, end) in enumerate(pairs):
        if mode == "constant" and are_known(begin, end) and min(begin, end) < 0:
            input = graph.slice(input, -1 - axis, max(-begin, 0), end if end < 0 else None)
            pairs[axis] = max(begin, 0), max(end, 0)
    return graph.pad(input, pairs[::-1], mode, 0.0 if value is None else value)
