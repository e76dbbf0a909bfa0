"""One input channel a group, or a few: the lanes of a vector hold neighbouring groups."""

from __future__ import annotations

from collections.abc import Iterator

from faltung.algorithms.arithmetic import in_lanes
from faltung.algorithms.base import Family, Request
from faltung.algorithms.depthwise.bundles import bundle_family, can_bundle
from faltung.algorithms.depthwise.sliding import can_slide, sliding_family, sliding_gradients
from faltung.algorithms.direct.families import direct_families
from faltung.algorithms.wgrad.summing import summing_families
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest, View
from faltung.problem.values import changed


class Depthwise:
    name = "depthwise"
    kinds: tuple[str, ...] = ("forward", "wgrad")

    def families(self, nest: Nest, request: Request) -> Iterator[Family]:
        nest = in_lanes(nest)
        if can_bundle(nest, request):
            yield bundle_family(nest, request)
            if nest.inputs > 1:
                return
        if nest.inputs > 1:
            raise UnsupportedError(f"each group has {nest.inputs} input channels, not one")
        nest, wgrad = _groups_as_channels(nest), nest.kind == "wgrad"
        yield from (summing_families if wgrad else direct_families)(nest, request, depthwise=True)
        # Only some strides allow sliding, and it changes the bits: at least the sign of a zero.
        if can_slide(nest, request.target) and not request.deterministic:
            yield (
                sliding_gradients(nest, request) if wgrad else sliding_family(nest, request.target)
            )


def _groups_as_channels(nest: Nest) -> Nest:
    """Groups and output channels swap places: a multiplier becomes passes over the same input."""

    def swapped(view: View) -> View:
        return changed(view, group=view.channel, channel=view.group)

    prologue = nest.x.prologue and changed(nest.x.prologue, group=0)
    return changed(
        nest.with_channel_views(swapped),
        groups=nest.outputs,
        outputs=nest.groups,
        x=changed(nest.x, group=0, channel=nest.x.group, prologue=prologue),
        w=swapped(nest.w),
        y=swapped(nest.y),
        residual=nest.residual and swapped(nest.residual),
    )
