"""What the schedules of our own kernels share: packed weights, split sums, and padding modes."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, Self

from faltung.algorithms.base import Request, Schedule
from faltung.algorithms.costs import Work
from faltung.algorithms.parts import parts_of
from faltung.gpu import costs
from faltung.gpu.arguments import KernelForm, courses_of, layer_of, needs_wide_indices
from faltung.gpu.copies import dense, moved
from faltung.gpu.launch import GpuLaunch, GpuPointer, itemsize
from faltung.gpu.target import GpuTarget
from faltung.jit.integers import ceil_div, round_up
from faltung.problem.nest import Nest, Shape, Slot, View
from faltung.problem.values import changed
from faltung.system.caches import CACHE_LINE

# Memory orders of the groups (0), the channels (1) and the four axes, outermost first.
C_ORDER = (0, 1, 2, 3, 4, 5)
INPUTS_INNERMOST = (0, 1, 3, 4, 5, 2)  # of weights, as are the next two
OUTPUTS_INNERMOST = (3, 4, 5, 2, 0, 1)
_GROUPED_INPUTS_INNERMOST = (3, 4, 5, 1, 0, 2)
_CHANNELS_LAST, _CHANNELS_FIRST = (2, 3, 4, 5, 0, 1), (2, 0, 1, 3, 4, 5)

_FEWEST_STEPS = 4  # in a share


class GpuRequest(Request):
    target: GpuTarget  # type: ignore[assignment]


def math_of(nest: Nest, request: GpuRequest) -> str:
    """How tensor cores may form this nest's products. "ieee" leaves NVIDIA's unused."""
    if nest.x.dtype:
        return "half"
    return "tf32" if request.tf32 and request.target.has_tf32 else "ieee"


def is_planar(nest: Nest) -> bool:
    """Whether the pixels of x are nearer to each other in memory than its channels."""
    x, inputs = nest.x, nest.outputs if nest.kind == "dgrad" else nest.inputs
    channel = x.channel if inputs > 1 else x.group if nest.groups > 1 else 0
    pixel = min((abs(stride) for stride in x.axes if stride), default=None)
    return pixel is not None and not 0 < abs(channel) < pixel


def weight_order(nest: Nest, summed_innermost: bool) -> Shape:
    """With the channels that the kernel sums over innermost, or else all those that it writes."""
    if nest.kind == "dgrad":
        return (0, 2, 3, 4, 5, 1) if summed_innermost else _GROUPED_INPUTS_INNERMOST
    return INPUTS_INNERMOST if summed_innermost else OUTPUTS_INNERMOST


@dataclass(frozen=True)
class GpuSchedule(Schedule):
    """`weights` are read "raw", or in `order`: "packed" earlier, or "repacked" at each call."""

    nest: Nest
    target: GpuTarget
    math: str = field()
    weights: str

    @property
    @abstractmethod
    def order(self) -> Shape: ...

    @abstractmethod
    def cycles(self) -> float: ...

    @abstractmethod
    def launches(self, nest: Nest) -> list[Any]:
        """Compute the nest, whose weights are where they are to be read."""

    def as_measured(self) -> Self:
        """What runs once a search has chosen it, or is timing it."""
        return self

    def work(self, target: Any) -> Work:
        packing = costs.copy_cycles(self.packed_bytes, target) * (self.weights == "repacked")
        return Work(1, {}, fixed_cycles=self.cycles() + packing)

    def steps(self, slot: int, offset: int) -> list[Any]:
        if self.weights == "raw":
            return self.launches(self.nest)
        packing = []
        if self.weights == "repacked":
            slot, offset = Slot.WORKSPACE, 0
            packing = self.packing_steps(slot, offset)
        return packing + self.launches(changed(self.nest, w=self.packed_view(slot, offset)))

    @property
    def shared_bytes(self) -> int:
        return self.own_offset + self.own_bytes

    @property
    def own_offset(self) -> int:
        """Where the workspace is free for what `launches` keeps there."""
        return round_up(self.packed_bytes, CACHE_LINE) * (self.weights == "repacked")

    @property
    def own_bytes(self) -> int:
        return 0

    @property
    def packing(self) -> Hashable:
        return self.order

    @property
    def packed_bytes(self) -> int:
        return prod(self._weight_extents) * itemsize(self.nest.w) * (self.nest.kind != "wgrad")

    def packed_view(self, slot: int, offset: int) -> View:
        return dense(self._weight_extents, self.order, slot, offset, self.nest.w.dtype)

    def with_packed_weights(self) -> Self:
        return replace(self, weights="packed")

    def packing_steps(self, slot: int, offset: int) -> list[Any]:
        return [moved(self._weight_extents, self.nest.w, self.packed_view(slot, offset))]

    @property
    def _weight_extents(self) -> Shape:
        return self.nest.groups, self.nest.outputs, *self.nest.reduction


@dataclass(frozen=True)
class KernelSchedule(GpuSchedule):
    """One kernel does the sums, in `shares`.

    Several shares leave partial sums in the workspace, which a second kernel adds in their order.
    `atomic` shares add into one place as they finish.
    """

    tile: KernelForm
    shares: int = 1
    atomic: bool = False

    @property
    @abstractmethod
    def family(self) -> str: ...

    @property
    @abstractmethod
    def kernel(self) -> Any: ...

    @property
    @abstractmethod
    def steps_a_task(self) -> int:
        """If its sum is not shared."""

    @abstractmethod
    def tasks(self, nest: Nest) -> int:
        """Of each share."""

    @abstractmethod
    def task_cycles(self, steps: int) -> float: ...

    @property
    def warps(self) -> int:
        return 4

    @property
    def pipeline_stages(self) -> int:
        return 1

    @property
    def notes(self) -> tuple[str, ...]:  # type: ignore[override]
        atomic = "partial sums are added atomically, so the last bits differ from call to call"
        return *[atomic] * self.atomic, *math_notes(self.math)

    @property
    def arithmetic(self) -> Hashable:
        return self.tile, self.math, self.shares, self.atomic

    @property
    def sharing(self) -> str:
        """For a description."""
        return f", {self.shares} {'atomic ' * self.atomic}shares" * (self.shares > 1)

    def shared(self, waves: int, sums: str) -> Self | None:
        """With shares enough to give each processor so many tasks, if the sums are that long."""
        wanted = waves * self.target.processors // self.tasks(self.nest)
        shares = min(wanted, self.steps_a_task // _FEWEST_STEPS)
        if shares <= 1:
            return None if sums == "atomic" else self
        shares = ceil_div(self.steps_a_task, ceil_div(self.steps_a_task, shares))
        return replace(self, shares=shares, atomic=sums == "atomic")

    def trial_forms(self) -> list[Self]:
        """Between them, they pack weights and sum in every way."""
        plain = replace(self, weights="raw", shares=1, atomic=False)
        weights = "raw" if self.nest.kind == "wgrad" else "repacked"
        shared = replace(plain, weights=weights, shares=min(2, self.steps_a_task))
        return [plain, shared, replace(shared, atomic=shared.shares > 1)]

    @property
    def own_bytes(self) -> int:
        return 4 * self._slots * self._share_stride * (self.shares > 1)

    def cycles(self) -> float:
        each = self.task_cycles(ceil_div(self.steps_a_task, self.shares))
        busy = costs.kernel_cycles(self.tasks(self.nest) * self.shares, each, self.target)
        cycles = max(busy, costs.floor_cycles(self.nest, self.math, self.target))
        if self.shares > 1:
            cycles += costs.copy_cycles(4 * self.shares * self._share_stride, self.target)
        return cycles + costs.LAUNCH_CYCLES * (1 + self.atomic)

    def launches(self, nest: Nest) -> list[Any]:
        borders = []
        if nest.kind == "dgrad" and nest.padding_mode != "zeros":
            borders = [self._border(part) for part in _border_parts(nest)]
            nest = changed(nest, padding_mode="zeros")
        if self.shares == 1:
            return [self.launch(nest), *borders]
        extents, apart = self._result_extents, self._share_stride * (not self.atomic)
        partial = dense(extents, self._partial_order, Slot.WORKSPACE, self.own_offset // 4, None)
        bare = changed(nest, y=partial, bias=None, residual=None, activation=None)
        return [
            *[moved(extents, partial, partial, shares=0)] * self.atomic,
            self.launch(bare, apart),
            moved(extents, partial, nest.y, self._slots, apart, epilogue=nest),
            *borders,
        ]

    def launch(self, nest: Nest, share_stride: int = 0) -> GpuLaunch:
        form = replace(
            self.tile,
            backwards=nest.kind == "dgrad",
            guarded=self.guarded(nest),
            padding=nest.padding_mode,
            math=self.math,
            wide=needs_wide_indices(nest, self.shares * share_stride),
            bias=bool(nest.bias),
            residual=bool(nest.residual),
            activation=nest.activation.kind if nest.activation else "none",
            atomic=self.atomic,
        )
        return GpuLaunch(
            self.kernel,
            self.tasks(nest) * self.shares,
            tuple(map(GpuPointer.to, (nest.x, nest.w, nest.y, nest.bias, nest.residual))),
            layer_of(nest, form.run, self.shares, share_stride),
            form,
            self.warps,
            self.pipeline_stages,
        )

    def guarded(self, nest: Nest) -> tuple[bool, ...]:
        if nest.kind == "dgrad":
            return tuple(a.padded or a.taps > 1 or a.size != a.outputs for a in nest.axes[1:])
        return tuple(axis.padded for axis in nest.axes[1:])

    def _border(self, part: Nest) -> GpuLaunch:
        return replace(self, shares=1, atomic=False).launch(part)

    @property
    def _slots(self) -> int:
        return 1 if self.atomic else self.shares

    @property
    def _result_extents(self) -> Shape:
        return self.nest.operands()[2][1]

    @property
    def _share_stride(self) -> int:
        return round_up(prod(self._result_extents), CACHE_LINE // 4)

    @property
    def _partial_order(self) -> Shape:
        if self.nest.kind == "wgrad":
            return self.order
        return _CHANNELS_FIRST if self.tile.planar else _CHANNELS_LAST


def math_notes(math: str) -> tuple[str, ...]:
    return ("operands are cut to TF32, which keeps 11 significant bits",) * (math == "tf32")


def pixel_blocks(nest: Nest, rows: int, run: int = 1) -> int:
    """Of the result of a forward convolution or a data gradient, in all of its phases."""
    courses = courses_of(nest, run)
    pixels = nest.axes[0].size * prod(course.positions for course in courses)
    return ceil_div(pixels, rows) * prod(course.phases for course in courses)


def taps_a_phase(nest: Nest) -> Shape:
    """On each spatial axis, in the phase that has the most."""
    courses = courses_of(nest)
    periods = (c.stride // c.common if nest.kind == "dgrad" else 1 for c in courses)
    return tuple(ceil_div(c.taps, period) for c, period in zip(courses, periods, strict=True))


def sharing_knobs(nest: Nest, request: GpuRequest) -> dict[str, Sequence[Any]]:
    """How a sum is split depends on the batch. Atomic additions also flush denormals."""
    splits = nest.kind == "wgrad" or not request.deterministic
    atomic = not (request.deterministic or request.strict)
    return {
        "waves": (0, 1, 2, 4, 8) if splits else (0,),
        "sums": ("ordered", "atomic") if atomic else ("ordered",),
    }


def weights_knob(nest: Nest, request: GpuRequest) -> Sequence[str]:
    if nest.kind == "wgrad":
        return ("raw",)
    return ("raw", "repacked") if request.raw_weights else ("packed",)


def _border_parts(nest: Nest) -> list[Nest]:
    """Forward nests that add what the padding read to the places that it was read from."""
    parts = parts_of(nest, may_depend_on_strides=False)
    return [part for part in parts if part.residual and part.residual.slot == Slot.Y]
