"""The vendor's library as one more algorithm: cuDNN, or MIOpen on ROCm."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

from faltung.algorithms.base import Family
from faltung.gpu import costs
from faltung.gpu.schedule import (
    C_ORDER,
    INPUTS_INNERMOST,
    GpuRequest,
    GpuSchedule,
    is_planar,
    math_notes,
    math_of,
    weights_knob,
)
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Axis, Nest, Shape, View

_MOST = 1 << 31  # of a stride, a dilation or a padding


@dataclass(frozen=True)
class LibraryCall:
    """In PyTorch's terms. With `benchmark`, the library times its own algorithms at first use."""

    nest: Nest
    channels_last: bool
    stride: Shape
    padding: Shape
    dilation: Shape
    output_padding: Shape
    tf32: bool
    benchmark: bool


@dataclass(frozen=True)
class LibraryCopy:
    """Packing by PyTorch, so that the library's plans depend on no kernel of ours."""

    extents: Shape
    source: View
    destination: View


@dataclass(frozen=True)
class VendorSchedule(GpuSchedule):
    benchmark: bool = False

    @property
    def description(self) -> str:
        return self.target.library + ", in benchmark mode" * self.benchmark

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        library = self.target.library
        return (
            f"{library} picks the algorithm, and with it the accuracy and the reach of a NaN",
            f"{library} takes a workspace and a result from PyTorch's allocator",
            *math_notes(self.math),
        )

    @property
    def arithmetic(self) -> Hashable:
        return self.math

    @property
    def order(self) -> Shape:
        return C_ORDER if is_planar(self.nest) else INPUTS_INNERMOST

    def as_measured(self) -> Self:
        return replace(self, benchmark=True)

    def cycles(self) -> float:
        """A bound that none of our kernels is expected to reach, until timings say otherwise."""
        return costs.floor_cycles(self.nest, self.math, self.target) + costs.LAUNCH_CYCLES - 1

    def packing_steps(self, slot: int, offset: int) -> list[Any]:
        return [LibraryCopy(self._weight_extents, self.nest.w, self.packed_view(slot, offset))]

    def launches(self, nest: Nest) -> list[Any]:
        axes = nest.axes[2 if nest.axes[1] == Axis(1, 1) else 1 :]  # a signal is an image of a row
        stride = tuple(map(_stride, axes))
        return [
            LibraryCall(
                nest,
                not is_planar(nest),
                stride,
                tuple(axis.before for axis in axes),
                tuple(axis.dilation for axis in axes),
                tuple(_unread(axis) * (nest.kind == "dgrad") for axis in axes),
                self.math == "tf32",
                self.benchmark,
            )
        ]


class Vendor:
    name = "vendor"
    kinds: tuple[str, ...] = ("forward", "dgrad", "wgrad")

    def families(self, nest: Nest, request: GpuRequest) -> Iterator[Family]:
        if reason := _refusal(nest, request):
            raise UnsupportedError(f"{request.target.library} {reason}")
        weights = weights_knob(nest, request)[0]
        schedule = VendorSchedule(nest, request.target, math_of(nest, request), weights)
        yield Family("library", lambda: schedule, {}, [()])


def _refusal(nest: Nest, request: GpuRequest) -> str | None:
    if request.deterministic:
        return "picks its algorithm by the batch, which deterministic=True rules out"
    if request.strict:
        return "may use Winograd's algorithm or an FFT, which numerics='strict' rules out"
    if request.limits_workspace:
        return "does not state its workspace, so it cannot keep to a workspace_limit"
    if nest.padding_mode != "zeros":
        return "pads with zeros only"
    if not all(0 <= _unread(axis) < _stride(axis) for axis in nest.axes[1:]):
        return "pads both ends of an axis alike"
    if any(max(_stride(a), a.dilation, a.before) >= _MOST for a in nest.axes[1:]):
        return "takes strides, dilations and padding of 32 bits"
    if prod(nest.pixels) == 0:
        return "takes no empty batch"
    return None


def _unread(axis: Axis) -> int:
    """What the last output leaves of the input, if that were padded alike at both ends."""
    return axis.size + 2 * axis.before - axis.span(axis.outputs, axis.taps)


def _stride(axis: Axis) -> int:
    """A nest drops a stride that is never taken. This is the shortest such."""
    return axis.stride if axis.outputs > 1 else max(_unread(axis), 0) + 1
