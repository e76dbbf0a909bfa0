"""1 x 1 convolution: one matrix product, over as long a run of pixels as the strides allow."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from faltung.algorithms.base import Family, Request, Surroundings
from faltung.algorithms.direct.plain import plain_families
from faltung.algorithms.wgrad.summing import summing_families
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Axis, Nest, View
from faltung.problem.values import changed


class Pointwise:
    name = "pointwise"
    kinds: tuple[str, ...] = ("forward", "wgrad")

    def families(self, nest: Nest, request: Request) -> Iterable[Family]:
        if prod(nest.kernel) > 1:
            raise UnsupportedError("the kernel has more than one tap")
        if nest.kind == "forward":
            return plain_families(_flattened(nest), request)
        if request.deterministic:  # its blocks must not depend on the strides
            return plain_families(nest, request)
        nest = _flattened(nest)
        families = plain_families(nest, request)
        if _gains_by_swapping(nest, request):
            of_dy = changed(request, surroundings=Surroundings(in_graph=True))  # expect no zeros
            families.append(summing_families(_swapped(nest), of_dy)[0]._replace(name="swapped"))
        return families


def _gains_by_swapping(nest: Nest, request: Request) -> bool:
    """A weight gradient copies all of dy, and may read x in place. So dy should be the smaller."""
    is_symmetric = all(axis == Axis(axis.size, axis.size) for axis in nest.axes)
    return is_symmetric and nest.outputs > nest.inputs >= request.target.lanes(nest.dtype)


def _swapped(nest: Nest) -> Nest:
    """The weight gradient in which x and dy have changed places."""

    def transposed(view: View) -> View:
        return changed(view, channel=view.axes[0], axes=(view.channel, *view.axes[1:]))

    return changed(
        nest,
        inputs=nest.outputs,
        outputs=nest.inputs,
        x=nest.w,
        w=nest.x,
        y=transposed(nest.y),
        residual=nest.residual and transposed(nest.residual),
    )


def _flattened(nest: Nest) -> Nest:
    """Fold outer pixel axes into the last one, while they continue it in every image."""
    axes = list(nest.axes)
    others = [nest.w] if nest.kind == "wgrad" else [nest.y, nest.residual]
    images = [view for view in (nest.x, *others) if view]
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
