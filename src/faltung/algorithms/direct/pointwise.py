"""1 x 1 convolution: one matrix product, over as long a run of pixels as the strides allow."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from faltung.algorithms.base import Family, Request
from faltung.algorithms.direct.plain import plain_families
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Axis, Nest
from faltung.problem.values import changed


class Pointwise:
    name = "pointwise"
    kinds: tuple[str, ...] = ("forward", "wgrad")

    def families(self, nest: Nest, request: Request) -> Iterable[Family]:
        if prod(nest.kernel) > 1:
            raise UnsupportedError("the kernel has more than one tap")
        return plain_families(nest if nest.kind == "wgrad" else _flattened(nest), request)


def _flattened(nest: Nest) -> Nest:
    """Fold outer pixel axes into the last one, while they continue it in every image."""
    axes = list(nest.axes)
    images = [view for view in (nest.x, nest.y, nest.residual) if view]
    for outer in (2, 1, 0):
        pair = axes[outer], axes[3]
        length = axes[3].outputs
        if axes[outer] == Axis(1, 1):
            continue
        if any(axis != Axis(axis.size, axis.size) for axis in pair):
            break
        if any(view.axes[outer] != length * view.axes[3] for view in images):
            break
        if outer == 0 and nest.x.prologue and nest.x.prologue.sample:
            break
        length *= axes[outer].outputs
        axes[outer], axes[3] = Axis(1, 1), Axis(length, length)
    return changed(nest, axes=tuple(axes))
