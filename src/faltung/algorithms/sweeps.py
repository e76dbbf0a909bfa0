"""Steps for what surrounds convolutions in a network. There is one way to do each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from faltung.algorithms.shapes import even_part
from faltung.jit.integers import Const, ceil_div, round_up
from faltung.jit.steps import Step
from faltung.jit.storage import Storage
from faltung.jit.tracing import unbranched
from faltung.kernels.formulas import specialise_formula
from faltung.kernels.maps import MOST_TRANSPOSED, SQUARE, Sweep, map_kernel
from faltung.kernels.reductions import Reduced, reduce_across_kernel, reduce_along_kernel
from faltung.kernels.stencil import Interpolation, Pooling, Stencil, stencil_kernel
from faltung.kernels.stencil_rows import Rows, pool_rows_kernel, resize_rows_kernel
from faltung.kernels.typed import LANE, lane_storage
from faltung.problem.dtypes import FLOAT32, INT32, WIDE_FLOATS
from faltung.problem.formula import Formula, is_typed
from faltung.problem.nest import Shape

Dtypes = Sequence[np.dtype[Any]]
TASK_ELEMENTS = 1 << 13
_MOST_TOTALS = 1024  # of a reduction, on the stack
_WIDEST_VECTOR = 16
_USUAL_WINDOW = 16  # a stencil that reads more has fewer outputs in a task
_PREFETCHED = 512  # elements
SHORT = 4  # along so few elements, a vector loses to gathering its lanes along another axis


class _SweptAxis(NamedTuple):
    extent: int
    strides: Shape  # in each array


class RowWay(NamedTuple):
    """How a stencil goes along rows: the most `columns` in a task, and the rest as in `Rows`."""

    columns: int
    sources: int
    is_narrow: bool = False


def map_step(dtypes: Dtypes, formula: Formula, shape: Shape, strides: Sequence[Shape]) -> Step:
    """`dtypes` and `strides` are the result's and then each operand's, all for its shape."""
    axes = _at_least(4, _merged(_axes(shape, strides, range(len(shape))), by=0), len(strides))
    if axes[-1].extent <= SHORT:
        long = [i for i, axis in enumerate(axes) if axis.extent >= _WIDEST_VECTOR]
        axes.append(axes.pop(long[-1] if long else -1))
    crosswise = [i for i, step in enumerate(axes[-1].strides) if i and step not in (0, 1)]
    rows = next((a for a in axes[:-1] for i in crosswise if a.strides[i] == 1 < a.extent), None)
    transposed = []
    if rows:
        axes.remove(rows)
        axes.insert(-1, rows)
        if rows.extent > SHORT:
            transposed = [i for i in crosswise if rows.strides[i] == 1][:MOST_TRANSPOSED]
    # Short rows may share their cache lines, so they stay in one task.
    widest = SQUARE if transposed else TASK_ELEMENTS // min(axes[-2].extent, SHORT**2)
    columns = min(axes[-1].extent, widest)
    height = even_part(axes[-2].extent, SQUARE if transposed else TASK_ELEMENTS // columns)
    block = even_part(axes[-3].extent, TASK_ELEMENTS // (height * columns)), height, columns
    by_array = tuple(
        (*steps[:-2], Const(1) if i in transposed else steps[-2], steps[-1])
        for i, steps in enumerate(_vector_strides(axes))
    )
    vectors = _mapping(dtypes, formula)
    sweep = Sweep(*vectors, specialise_formula(formula), _extents(axes), block, by_array)
    return Step(map_kernel, (sweep,), prod(sweep.grid))


def reduce_step(
    dtypes: Dtypes,
    formulas: tuple[Formula, Formula],
    shape: Shape,
    strides: Sequence[Shape],
    kind: str,
    over: Sequence[int],
    divisor: int,
    low: int | None,
    paired: bool,
) -> Step:
    """As `map_step`. The result is the reduction over some axes, on which its strides are 0.

    The `formulas` come before the reduction, and after the division. `Reduced` has the rest.
    """
    arrays, rest = len(strides), [axis for axis in range(len(shape)) if axis not in over]
    leader = max(range(1, arrays), key=lambda i: sum(map(bool, strides[i])))
    kept, summed = (_merged(_axes(shape, strides, some), leader) for some in (rest, over))
    terms = prod(_extents(summed))
    along = terms > SHORT and not (
        kept and abs(kept[-1].strides[leader]) <= abs(summed[-1].strides[leader])
    )
    kept, summed = _at_least(3, kept, arrays), _at_least(2, summed, arrays)
    columns = ceil_div(TASK_ELEMENTS, max(terms, 1))
    if not along:
        columns = unbranched(min, round_up(columns, _WIDEST_VECTOR), _MOST_TOTALS)
    elif columns > SHORT:
        columns = round_up(columns, _WIDEST_VECTOR)
    kept_strides = _strides(kept) if along else _vector_strides(kept)
    summed_strides = _vector_strides(summed) if along else _strides(summed)
    before, after = map(specialise_formula, formulas)
    sweep = Sweep(*_computing(dtypes), before, _extents(kept), (columns,), kept_strides)
    high = unbranched(_rounded, divisor, sweep.dtype)
    parts = high, divisor - high
    reduced = Reduced(kind, _extents(summed), summed_strides[1:], parts, after, low, paired)
    kernel = reduce_along_kernel if along else reduce_across_kernel
    return Step(kernel, (sweep, reduced), prod(sweep.grid))


def stencil_step(
    dtypes: Dtypes,
    method: Pooling | Interpolation,
    formulas: tuple[Formula, Formula],
    over: Sequence[int],
    shape: Shape,
    strides: tuple[Shape, Shape],
) -> Step:
    """`dtypes` and `strides` are y's and x's. The `formulas` come before and after the method."""
    plain = _merged(_axes(shape, strides, (a for a in range(len(shape)) if a not in over)), by=1)
    *plain, channels = _at_least(2, plain, 2)
    if channels.extent <= SHORT and plain[-1].extent >= _WIDEST_VECTOR:
        channels, plain[-1] = plain[-1], channels
    axes = [*plain, *(_SweptAxis(shape[a], (strides[0][a], strides[1][a])) for a in over)]
    (y_strides, x_strides), ((y_step,), (x_step,)) = _strides(axes), _vector_strides([channels])
    elements = ceil_div(TASK_ELEMENTS, ceil_div(method.taps, _USUAL_WINDOW))
    panel = min(channels.extent, round_up(elements, 4 * _WIDEST_VECTOR))
    (dtype, storages), (before, after) = _computing(dtypes), map(specialise_formula, formulas)
    stencil = Stencil(
        dtype,
        storages,
        method,
        before,
        after,
        _extents(axes),
        (even_part(axes[-1].extent, ceil_div(elements, panel)), panel),
        x_strides,
        y_strides,
        Const(len(plain)),
        channels.extent,
        (y_step, x_step),
        isinstance(method, Pooling) and method.reads_once,
    )
    return Step(stencil_kernel, (stencil,), prod(stencil.grid))


def rows_step(
    dtypes: Dtypes,
    method: Pooling | Interpolation,
    formulas: tuple[Formula, Formula],
    shape: Shape,
    strides: tuple[Shape, Shape],
    way: RowWay,
) -> Step:
    """As `stencil_step` over all spatial axes, of which the last is contiguous."""
    plain = _at_least(2, _merged(_axes(shape, strides, (0, 1)), by=1), 2)
    axes = [*plain, *map(_SweptAxis, shape[2:], zip(*(s[2:] for s in strides), strict=True))]
    elements = ceil_div(4 * TASK_ELEMENTS, ceil_div(method.taps, _USUAL_WINDOW))
    most = max(min(way.columns, elements) // _WIDEST_VECTOR, 1)
    columns = even_part(ceil_div(shape[-1], _WIDEST_VECTOR), most) * _WIDEST_VECTOR
    block = even_part(axes[-2].extent, ceil_div(elements, columns)), columns
    (y_strides, x_strides), (before, after) = _strides(axes[:-1]), map(specialise_formula, formulas)
    rows = Rows(
        *_computing(dtypes),
        method,
        before,
        after,
        _extents(axes),
        block,
        x_strides,
        y_strides,
        Const(len(plain)),
        Const(way.sources),
        way.is_narrow,
        (_ahead(y_strides[-1], columns, len(shape)), _ahead(x_strides[-1], columns, len(shape))),
    )
    kernel = pool_rows_kernel if isinstance(method, Pooling) else resize_rows_kernel
    return Step(kernel, (rows,), prod(rows.grid))


def _rounded(number: int, dtype: np.dtype[Any]) -> float:
    return float(dtype.type(number))


def _ahead(row_stride: int, columns: int, rank: int) -> int:
    """Where a task will soon be: some rows further down, or further along a signal."""
    return _PREFETCHED if rank == 3 else ceil_div(_PREFETCHED, columns) * row_stride


def _computing(dtypes: Dtypes) -> tuple[np.dtype[Any], tuple[Storage | None, ...]]:
    """The type of the vectors, and how each array differs. Integers are computed on as float32."""
    dtypes = [np.dtype(np.uint8) if dtype.kind == "b" else dtype for dtype in dtypes]
    if dtypes[0] == INT32:  # only copies have this result, and they must keep every bit
        return FLOAT32, (None,) * len(dtypes)
    storages = tuple(None if dtype.name in WIDE_FLOATS else Storage(dtype.name) for dtype in dtypes)
    return FLOAT32 if storages[0] else dtypes[0], storages


def _mapping(dtypes: Dtypes, formula: Formula) -> tuple[np.dtype[Any], tuple[Storage | None, ...]]:
    """As `_computing`, but for typed formulas, and copies of the integers that only they take."""
    if is_typed(formula) or dtypes[0].name in ("int16", "uint16", "uint32", "int64"):
        return LANE, tuple(map(lane_storage, dtypes))
    return _computing(dtypes)


def _axes(shape: Shape, strides: Sequence[Shape], some: Iterable[int]) -> list[_SweptAxis]:
    return [
        _SweptAxis(shape[a], tuple(steps[a] for steps in strides)) for a in some if shape[a] != 1
    ]


def _merged(axes: list[_SweptAxis], by: int) -> list[_SweptAxis]:
    """In one array's memory order, with each axis that continues the next in all joined to it."""
    merged: list[_SweptAxis] = []
    for axis in sorted(axes, key=lambda axis: -abs(axis.strides[by])):
        if merged and merged[-1].strides == tuple(axis.extent * step for step in axis.strides):
            axis = _SweptAxis(merged.pop().extent * axis.extent, axis.strides)
        merged.append(axis)
    return merged


def _at_least(count: int, axes: list[_SweptAxis], arrays: int) -> list[_SweptAxis]:
    """Most steps have no more axes than this, and so share their kernels."""
    return [_SweptAxis(1, (1,) * arrays)] * (count - len(axes)) + axes


def _extents(axes: Sequence[_SweptAxis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def _strides(axes: Sequence[_SweptAxis]) -> tuple[Shape, ...]:
    return tuple(zip(*(axis.strides for axis in axes), strict=True))


def _vector_strides(axes: Sequence[_SweptAxis]) -> tuple[Shape, ...]:
    """Specialised on the arrays that are contiguous or broadcast along the last axis."""
    return tuple((*s[:-1], Const(s[-1]) if s[-1] in (0, 1) else s[-1]) for s in _strides(axes))
