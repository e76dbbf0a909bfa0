"""Pooling, interpolation and padding."""

from __future__ import annotations

from functools import partial
from math import floor
from typing import Any

import numpy as np

from faltung.graph.graph import Graph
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
    sizes = [derive(_checked_size, mode, *axis) for axis in axes]
    resize = partial(graph.resize, input, sizes, scales=scales)
    if mode == "nearest":
        return resize()
    if mode == "nearest-exact":
        return resize(coordinates="half_pixel", rounding="round_prefer_ceil")
    require(mode in (*_LINEAR, "bicubic"), f"the mode is {mode}")
    coordinates = "align_corners" if align_corners else "half_pixel"
    return resize(mode="linear" if mode in _LINEAR else "cubic", coordinates=coordinates)


def _checked_size(mode: str, old: int, new: int, scale: float | None) -> int:
    """PyTorch rounds positions to float32, and some of its kernels ignore a scale near 1 or 2."""
    require(new > 0, "the result is empty")
    is_shortcut = new == old or (new == 2 * old and mode == "nearest")
    require(not is_shortcut or scale in (None, new / old), "PyTorch's kernels disagree on it")
    if mode.startswith("nearest"):
        places = np.arange(new) + 0.5 * (mode == "nearest-exact")
        above, below = (old, new) if scale is None else (1, scale)
        step = above / below
        rounded = (np.float32(places * factor) for factor in (step, float(np.float32(step))))
        exact = np.floor(places * above / below)
        require(all((np.floor(r) == exact).all() for r in rounded), "PyTorch rounds it its own way")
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
