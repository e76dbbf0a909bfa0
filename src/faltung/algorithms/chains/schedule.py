"""A chain's blocks, and where its tensors lie in scratch."""

from __future__ import annotations

from math import prod
from operator import eq

from faltung.algorithms.chains.links import Depthwise
from faltung.algorithms.depthwise.sliding import strip_for
from faltung.algorithms.direct.blocking import DirectSchedule
from faltung.jit.integers import Const, ceil_div, round_up
from faltung.jit.steps import Step
from faltung.jit.tracing import unbranched
from faltung.kernels.chain import Chain, Link, chain_kernel, kept_view
from faltung.kernels.operands import specialise_images
from faltung.kernels.panels import Reduction, panels_view
from faltung.kernels.sliding import Strip
from faltung.problem.frozen import dataclass
from faltung.problem.nest import Shape, Slot, View
from faltung.problem.values import changed, lazy
from faltung.system.caches import CACHE_LINE, lay_out, odd_lines


@dataclass(frozen=True)
class ChainSchedule:
    """A task is a `block` of the depthwise layer's pixels by a `chunk` of its channels, which it
    takes in slices of this `width`."""

    head: DirectSchedule
    middle: Depthwise
    tail: DirectSchedule | None
    block: Shape
    chunk: int
    width: int

    @property
    def description(self) -> str:
        layers, rows = 2 + bool(self.tail), self.block[2]
        return f"chain of {layers} layers, {rows} rows by {self.chunk} channels"

    @property
    def scratch_bytes(self) -> int:
        return self._layout[1]

    @property
    def blocks(self) -> int:
        """Of each sample."""
        return prod(map(ceil_div, self.middle.nest.pixels[1:], self.block[1:]))

    @property
    def tasks(self) -> int:
        nest = self.middle.nest
        return nest.pixels[0] * self.blocks * ceil_div(nest.outputs, self.chunk)

    def step(self, with_sums: bool) -> Step:
        """It takes the operands of each layer in turn.

        In place of a tail's, it may take dense sums of shape (N, 2, blocks, C), as `Chain` has.
        """
        (nest, panel), size = self.middle, self.middle.nest.itemsize(self.middle.nest.x)
        head_at, tail_at, window_at, halos_at, band_at = self._layout[0]
        head, blocks = self._head.arguments(Slot.W, 0)
        x = kept_view(nest.x, window_at // size, self._line, Const(self.width))
        first = Link(changed(head, y=changed(head.y, offset=x.offset)), blocks, head_at)
        order = Reduction(nest.reduction, nest.reduction, channel_major=False)
        row = changed(nest.axes[3], dilation=Const(nest.axes[3].dilation))
        w = panels_view(nest, order, panel, Slot.W)
        own = changed(specialise_images(nest), axes=(*nest.axes[:3], row), x=x, w=w)
        last, tail, sums = nest, None, None
        if self._tail:
            last, blocks = self._tail.arguments(Slot.W, 0)
            band = changed(last.x, offset=band_at // last.itemsize(last.x))
            tail = Link(changed(last, x=band), blocks, tail_at)
            own = changed(own, y=kept_view(nest.y, band.offset, *band.axes[2:]))
        if with_sums:
            low, across = self.blocks * nest.outputs, ceil_div(nest.pixels[3], self.block[3])
            sums = View(Slot.X, 0, Const(1), (2 * low, low, across * nest.outputs, nest.outputs))
        is_dense = (last.y.channel == 1) * unbranched(eq, self.block[3], nest.pixels[3])
        ahead = last.y.axes[2] * is_dense * (self.chunk >= nest.outputs)
        halos = (halos_at - window_at) // size if self.halo_rows else 0
        chain = Chain(
            first, own, tail, sums, self.strip, Const(panel), self.block, self.chunk,
            *self._window, halos, ahead,
        )  # fmt: skip
        return Step(chain_kernel, (chain,), self.tasks, self.scratch_bytes)

    @lazy
    def strip(self) -> Strip:
        return strip_for(self.middle.nest, self.head.tile.lanes)

    @lazy
    def _window(self) -> tuple[int, int]:
        """The last strips may read beyond the outputs' own columns."""
        height, width = self.middle.nest.axes[2:]
        outputs = round_up(self.block[3], self.strip.outputs * width.dilation)
        return height.span(self.block[2], height.taps), width.span(outputs, width.taps)

    @property
    def _line(self) -> int:
        """Whole cache lines, even of bytes."""
        return round_up(self._window[1] * self.width, CACHE_LINE)

    @property
    def halo_rows(self) -> int:
        height = self.middle.nest.axes[2]
        return height.span(1, height.taps) - height.stride if self.block[2] < height.outputs else 0

    @lazy
    def _head(self) -> DirectSchedule:
        nest, sizes = self.head.nest, (axis.size for axis in self.middle.nest.axes[2:])
        y = kept_view(nest.y, 0, self._line, self.width)
        block = 1, 1, *(unbranched(min, *pair) for pair in zip(self._window, sizes, strict=True))
        return changed(self.head, nest=changed(nest, y=y), block=block, chunk=self.width)

    @lazy
    def _tail(self) -> DirectSchedule | None:
        if self.tail is None:
            return None
        nest = self.tail.nest
        pitch = odd_lines(nest.inputs, nest.dtype)
        nest = changed(nest, x=kept_view(nest.x, 0, self.block[3] * pitch, pitch))
        chunk = round_up(nest.outputs, self.tail.tile.width)
        return changed(self.tail, nest=nest, block=self.block, chunk=chunk)

    @lazy
    def _layout(self) -> tuple[Shape, int]:
        nest, tail = self.middle.nest, self._tail
        line = nest.itemsize(nest.x) * self._line
        return lay_out(
            self._head.scratch_bytes,
            tail.scratch_bytes if tail else 0,
            line * self._window[0],
            line * self.halo_rows * (self.chunk // self.width),
            nest.itemsize(nest.y) * self.block[2] * tail.nest.x.axes[2] if tail else 0,
        )
