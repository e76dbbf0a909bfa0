"""Running a filter: by its own kernels or, if it has many taps, by `conv` and its transforms."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from faltung.algorithms.filters.arithmetic import is_whole, peak, suits_float32
from faltung.algorithms.filters.plans import (
    FilterPlan,
    condensed,
    factors_of,
    is_ordinary,
    numbered,
    plan_filter,
)
from faltung.api.arrays import Array, address
from faltung.api.functional import conv
from faltung.jit.target import host_target
from faltung.planner.cache import plan_cache
from faltung.problem import layout
from faltung.problem.checks import choice
from faltung.problem.dtypes import FLOAT32
from faltung.problem.filters import Layout, Pass, Recipe
from faltung.problem.geometry import PADDING_MODES
from faltung.problem.options import Options, current_options

_MOST_DIRECT_TAPS = {1: 128, 2: 170, 3: 250}  # by the number of axes; then transforms are quicker
_FEW_PRODUCTS = 1 << 22  # take less time than the kernel's transform
_QUICK_KEY = 1 << 14  # weights, whose bytes are hashed sooner than their route is found
_THIN = 4  # taps; transforms need more on their last axis
_WORTH_A_LOOK, _FLAT_RUN, _MOST_FLAT = 1 << 17, 4, 0.2  # elements, pixels, and their share
_SLAB = 1 << 22  # elements


def apply(recipe: Recipe, x: Array, out: Array) -> None:
    options, first, plan = current_options(), recipe.passes[0], None
    layouts = (x.shape, x.strides, x.dtype), (out.shape, out.strides, out.dtype)
    if first.weights.size < _QUICK_KEY:
        plan = plan_cache.get((recipe.key, layouts, options))
    if plan is None:
        if (dtype := _dtype_for_conv(recipe, x.dtype, out, options)) is not None:
            _check(recipe, *map(Layout._make, layouts))
            weights = first.counted_weights().astype(dtype, order="C", copy=False)
            if first.kind != "footprint" or weights.all() or _is_finite(x, recipe.cval):
                _by_conv(first._replace(weights=weights), recipe.cval, x, out)
                return
            options = options._replace(numerics="strict")  # `conv` would skip no zero
        plan = _plan(recipe, layouts, options)
    if plan.arithmetic.sums_again and x.size > _WORTH_A_LOOK and _is_often_flat(x):
        plan = _plan(recipe, layouts, options._replace(numerics="strict"))  # the same integers
    plan.program(0, address(x), address(plan.table), address(out))


def _plan(recipe: Recipe, layouts: Any, options: Options) -> FilterPlan:
    """Ordinary weights share the plan of their shape, so that new ones cost little."""

    def afresh(form: Recipe) -> FilterPlan:
        x, y = map(Layout._make, layouts)
        _check(recipe, x, y)
        return plan_filter(form, x, y, options, host_target())

    def make() -> FilterPlan:
        short = condensed(recipe, result := layouts[1][2])
        if not is_ordinary(short, result):
            return afresh(short)
        key = short.shape, layouts, options
        model = plan_cache.get(key) or plan_cache.build(key, lambda: afresh(numbered(short)))
        return model.weighted(short)

    return plan_cache.build((recipe.key, layouts, options), make)


def _dtype_for_conv(
    recipe: Recipe, x: np.dtype[Any], out: Array, options: Options
) -> np.dtype[Any] | None:
    """What `conv` sums in, if it is the one to run the filter."""
    (each, *others), y = recipe.passes, out.dtype
    most = _MOST_DIRECT_TAPS.get(len(each.axes))
    if others or recipe.magnitude or each.kind == "mean" or not most or each.weights.size <= most:
        return None
    is_free = options.algorithm is None
    if options.numerics == "strict" or (is_free and _is_quicker_directly(each, out, options)):
        return None
    if y.kind == "f":
        return FLOAT32 if suits_float32(recipe, x, y) else np.dtype(np.float64)
    if x.kind == "f" or not (is_whole(each.weights) and recipe.cval.is_integer()):
        return None
    bound = np.abs(each.weights, dtype=float).sum() * max(peak(x), abs(recipe.cval))
    return np.dtype(np.float64) if bound < 2**53 else None


def _is_quicker_directly(each: Pass, out: Array, options: Options) -> bool:
    """Transforms gain less on short lines, on scattered ones, and in float64 for integers."""
    pixels, strides = prod(layout.pick(out.shape, each.axes)), layout.pick(out.strides, each.axes)
    most = _MOST_DIRECT_TAPS[len(each.axes)] * (6 if pixels < 256 else 2 if pixels < 2048 else 1)
    most *= 1 if out.dtype.kind == "f" else 4
    if not options.deterministic:  # which lets neither the strides nor the batch decide
        most *= 2 if min(map(abs, strides)) > 4 * out.itemsize else 1
        most = max(most, min(_FEW_PRODUCTS // out.size, 8 * most))
    hopeless = sum(each.weights.shape) > most * len(each.axes)
    factors = factors_of(each, out.dtype, hopeless)
    return sum(map(np.count_nonzero, factors)) <= most * len(factors)


def _is_finite(x: Array, cval: float) -> bool:
    return bool(np.isfinite([cval, *([x.min(), x.max()] if x.dtype.kind == "f" else [])]).all())


def _is_often_flat(x: Array) -> bool:
    """By a sample. Sums of equal pixels are whole, and would all be taken twice."""
    axis = x.shape.index(max(x.shape))
    lines = x.swapaxes(axis, -1)
    spread = [slice(n // 16, None, n // 8 + 1) for n in lines.shape[:-1]]
    length = max(lines.shape[-1] - _FLAT_RUN, 0)
    first, *others = (lines[*spread, i : i + length : length // 32 + 1] for i in range(_FLAT_RUN))
    flat = np.logical_and.reduce([first != 0, *(first == each for each in others)])
    return bool(np.count_nonzero(flat) > _MOST_FLAT * flat.size)


def _by_conv(each: Pass, cval: float, x: Array, out: Array) -> None:
    """In the dtype of the weights."""
    weights, axes, before, mode, _ = each
    sizes, outputs = layout.pick(x.shape, axes), layout.pick(out.shape, axes)
    ends = [
        (first, n + taps - 1 - first - size)
        for first, n, taps, size in zip(before, outputs, weights.shape, sizes, strict=True)
    ]
    if mode == "zeros":
        pads = not cval and min(map(min, ends)) >= 0 and _is_finite(weights, 0)
    else:
        pads = all(0 <= n < size for pair, size in zip(ends, sizes, strict=True) for n in pair)
    if pads and x.dtype == out.dtype == weights.dtype:
        _conv_along(each, ends, x, out)
    else:
        _in_slabs(each, cval, x, out)


def _in_slabs(each: Pass, cval: float, x: Array, out: Array) -> None:
    """Where `conv` cannot read or write the arrays as they are, it gets padded copies of parts."""
    weights, axes = each.weights, each.axes
    halos = dict(zip(axes, (taps - 1 for taps in weights.shape), strict=True))
    padded = [n + halos.get(axis, 0) for axis, n in enumerate(out.shape)]
    cut = max(range(x.ndim), key=lambda axis: out.shape[axis] / (1 + halos.get(axis, 0)))
    thickness = max(_SLAB * padded[cut] // prod(padded), 3 * halos.get(cut, 0) + 1)
    for start in range(0, out.shape[cut], thickness):
        part = (slice(None),) * cut + (slice(start, start + thickness),)
        padded[cut] = out[part].shape[cut] + halos.get(cut, 0)
        before = tuple(at - start * (a == cut) for a, at in zip(axes, each.before, strict=True))
        copy = Pass(np.ones((1,) * len(axes)), axes, before, each.mode)
        slab = np.empty(padded, weights.dtype)
        apply(Recipe(((copy,),), cval, False), x if cut in axes else x[part], slab)
        sums = out[part] if out.dtype == slab.dtype else np.empty(out[part].shape, slab.dtype)
        _conv_along(each._replace(mode="zeros"), [(0, 0)] * len(axes), slab, sums)
        if out.dtype != slab.dtype:
            out[part] = sums if out.dtype.kind == "f" else sums.astype(np.int64)


def _conv_along(each: Pass, ends: list[tuple[int, int]], x: Array, out: Array) -> None:
    """The longest of the other axes is the batch."""
    inner = sorted(range(len(ends)), key=lambda i: each.weights.shape[i] > _THIN)
    others = sorted(set(range(x.ndim)) - set(each.axes), key=x.shape.__getitem__)
    order, batch = (*others, *layout.pick(each.axes, inner)), () if others else None
    x, out = x.transpose(order)[batch], out.transpose(order)[batch]
    w, padding = each.weights.transpose(inner)[None, None], tuple(ends[i] for i in inner)
    for index in np.ndindex(x.shape[: -1 - len(ends)]):
        images, results = x[index][:, None], out[index][:, None]
        conv(images, w, padding=padding, padding_mode=each.mode, out=results)


def _check(recipe: Recipe, x: Layout, out: Layout) -> None:
    """What machine code relies on. The front ends have said the rest in their users' terms."""
    for name, array in (("x", x), ("out", out)):
        dtype = array.dtype
        if not (dtype.isnative and (dtype.kind in "iu" or dtype in (np.float32, np.float64))):
            raise TypeError(f"{name} must hold integers, float32 or float64, got {dtype}")
    resized = recipe.passes[0].axes if len(recipe.passes) == 1 else ()
    kept = [axis for axis in range(len(x.shape)) if axis not in resized]
    if (
        0 in x.shape
        or len(x.shape) != len(out.shape)
        or layout.pick(x.shape, kept) != layout.pick(out.shape, kept)
    ):
        raise ValueError(f"this filter cannot take a shape of {x.shape} to one of {out.shape}")
    for chain in recipe.chains:
        axes = [axis for each in chain for axis in each.axes]
        if not axes or len(set(axes) & set(range(len(x.shape)))) < len(axes):
            raise ValueError(f"a chain must run along different axes of x, got {axes}")
    for each in recipe.passes:
        choice("mode", each.mode, PADDING_MODES)
        if not each.weights.size or list(each.axes) != sorted(each.axes):
            raise ValueError(f"weights of shape {each.weights.shape} do not fit axes {each.axes}")
