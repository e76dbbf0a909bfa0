"""Which schedules can be the links of a chain."""

from __future__ import annotations

from typing import NamedTuple

from faltung.algorithms.base import Schedule
from faltung.algorithms.depthwise.sliding import SlidingSchedule, strip_for
from faltung.algorithms.direct.blocking import DirectSchedule
from faltung.kernels.chain_strips import MOST_ROWS
from faltung.problem.nest import Axis, Nest
from faltung.problem.values import changed

_MOST_GAP = 4  # the strips are specialised on it


class Depthwise(NamedTuple):
    """A layer with its groups as channels, whose packed weights are in panels so wide."""

    nest: Nest
    panel: int


def as_depthwise(schedule: Schedule) -> Depthwise | None:
    """If the layer can be the middle of a chain."""
    if isinstance(schedule, SlidingSchedule):
        nest, panel = schedule.nest, schedule.lanes
    elif type(schedule) is DirectSchedule and schedule.tile.depthwise:
        nest, panel = schedule.nest, schedule.tile.width
        if schedule.tile.group != (1, 1) or schedule.raw_weights:
            return None
    else:
        return None
    _, depth, height, width = nest.axes
    suits = (
        nest.groups == nest.y.channel == 1
        and nest.padding_mode == "zeros"
        and not (nest.residual or nest.changes_inputs)
        and not nest.quantized  # bytes are too small to gain
        and depth == Axis(1, 1)
        and all(map(_reads_densely, (height, width)))
        and (width.dilation == 1 or (width.stride == 1 and width.dilation <= _MOST_GAP))
        and width.stride <= 2
        and strip_for(nest, panel).rest is None
        and height.span(1, height.taps) <= MOST_ROWS
    )
    return Depthwise(nest, panel) if suits else None


def _reads_densely(axis: Axis) -> bool:
    """No input is passed over, and no output lies wholly in the padding."""
    last, span = (axis.outputs - 1) * axis.stride - axis.before, axis.span(1, axis.taps)
    return axis.stride <= axis.taps and 0 <= axis.before < span and last < axis.size


def as_head(schedule: Schedule, middle: Nest) -> DirectSchedule | None:
    """With the axes that a 1 x 1 layer has folded into one."""
    if not (isinstance(schedule, DirectSchedule) and _is_plain(schedule)):
        return None
    axes = tuple(
        Axis(read.size, read.size) if own == Axis(own.size, own.size) else own
        for own, read in zip(schedule.nest.axes, middle.axes, strict=True)
    )
    return changed(schedule, nest=changed(schedule.nest, axes=axes))


def as_tail(schedule: Schedule, middle: Nest) -> DirectSchedule | None:
    if not (isinstance(schedule, DirectSchedule) and _is_plain(schedule)):
        return None
    if any(axis != Axis(axis.size, axis.size) for axis in schedule.nest.axes):
        return None
    axes = tuple(Axis(count, count) for count in middle.pixels)
    return changed(schedule, nest=changed(schedule.nest, axes=axes))


def _is_plain(schedule: DirectSchedule) -> bool:
    return (
        type(schedule) is DirectSchedule
        and schedule.specialised
        and not (schedule.tile.depthwise or schedule.raw_weights)
        and schedule.nest.groups == 1
        and schedule.staging in ("none", "block")
    )
