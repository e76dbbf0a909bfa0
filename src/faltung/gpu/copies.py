"""Launches that move a whole operand, and the dense views that they move it to."""

from __future__ import annotations

from math import prod

from faltung.gpu.arguments import CopyBox, KernelForm, hinted, is_wide, parameters_of, reach
from faltung.gpu.kernels.copies import add_up
from faltung.gpu.launch import GpuLaunch, GpuPointer
from faltung.jit.integers import ceil_div
from faltung.problem.layout import significant, strides_in_order
from faltung.problem.nest import Nest, Shape, View

_TILE = 1024  # elements


def dense(extents: Shape, order: Shape, slot: int, offset: int, dtype: str | None) -> View:
    """A view whose groups (0), channels (1) and four axes lie in this order, outermost first."""
    group, channel, *axes = significant(extents, strides_in_order(extents, order))
    return View(slot, group, channel, tuple(axes), offset, dtype)


def moved(
    extents: Shape,
    x: View,
    y: View,
    shares: int = 1,
    share_stride: int = 0,
    epilogue: Nest | None = None,
) -> GpuLaunch:
    """y = the sum of so many views like x, and the epilogue of a nest. Of none, y is cleared."""
    bias, residual, activation = (
        (epilogue.bias, epilogue.residual, epilogue.activation) if epilogue else (None,) * 3
    )
    order = _order(extents, x.strides, y.strides)

    def strides(view: View) -> Shape:
        return tuple(hinted(view.strides[axis]) for axis in order)

    sizes = tuple(hinted(extents[axis]) for axis in order)
    box = CopyBox(
        sizes,
        strides(x),
        strides(y),
        strides(bias) if bias else None,
        strides(residual) if residual else None,
        parameters_of(activation),
        shares,
        hinted(share_stride),
    )
    views = x, y, bias, residual
    furthest = max(reach(view.strides, extents) for view in views if view)
    rows = 4 if sizes[0] <= 8 else 32
    form = KernelForm(
        rows,
        _TILE // rows,
        wide=is_wide(furthest + shares * share_stride),
        bias=bool(bias),
        residual=bool(residual),
        activation=activation.kind if activation else "none",
    )
    tasks = ceil_div(sizes[0], rows) * ceil_div(prod(sizes[1:]), form.columns)
    return GpuLaunch(add_up, tasks, tuple(map(GpuPointer.to, views)), box, form, warps=4)


def _order(extents: Shape, x: Shape, y: Shape) -> list[int]:
    """The innermost axis of x, then the others as they lie in y: reads and writes both coalesce."""
    axes = [axis for axis, extent in enumerate(extents) if extent > 1] or [0]
    first = min(axes, key=lambda axis: abs(x[axis]))
    others = sorted(set(axes) - {first}, key=lambda axis: abs(y[axis]))
    return [first, *(others or [first - 1])]  # a tile's columns need an axis, even of one element
