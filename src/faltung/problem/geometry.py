"""Geometry, in PyTorch's axis order. Padding is resolved here and nowhere else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from faltung.pickles import stored
from faltung.problem.checks import choice, integer, is_sequence
from faltung.problem.values import changed

Shape = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

PADDING_NAMES = ("valid", "same", "same_lower", "full")
PADDING_MODES = ("zeros", "reflect", "replicate", "circular", "symmetric")
# SciPy's name for each of them
NDIMAGE_MODES = {
    "constant": "zeros",
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "replicate",
    "wrap": "circular",
    "grid-constant": "zeros",
    "grid-mirror": "symmetric",
    "grid-wrap": "circular",
}
# In elements. It leaves room for 8 bytes each, a sign, and the sum of a few offsets.
SIZE_LIMIT = 1 << 56


@stored("Geometry")
@dataclass(frozen=True)
class Geometry:
    """How weights (K, C/groups, *kernel) slide over an input of any size.

    Transposed, they are (C, K/groups, *kernel) and slide over the output.
    """

    w_shape: Shape
    stride: Shape
    padding: str | Pairs
    dilation: Shape
    groups: int
    padding_mode: str
    transposed: bool
    output_padding: Shape

    @property
    def spans(self) -> Shape:
        """The extents of the dilated kernel."""
        pairs = zip(self.w_shape[2:], self.dilation, strict=True)
        return tuple((taps - 1) * gap + 1 for taps, gap in pairs)

    @property
    def keeps_size(self) -> bool:
        """Whether the padding is whatever makes the two sizes differ by the stride alone."""
        return self.padding in ("same", "same_lower")

    @property
    def channels(self) -> tuple[int, int]:
        """Of the input and of the output."""
        counts = self.w_shape[1] * self.groups, self.w_shape[0]
        return counts[::-1] if self.transposed else counts

    def padding_for(self, sizes: Shape) -> Pairs:
        """(begin, end) for each spatial axis of an input."""
        name = self.padding
        if not isinstance(name, str):
            return name
        # Transposed "same" is the adjoint of "same" on a multiple of the stride.
        axes = zip(self.stride if self.transposed else sizes, self.spans, self.stride, strict=True)
        return tuple(_named_padding(name, *axis) for axis in axes)

    def resolved(self, sizes: Shape) -> Geometry:
        """The same geometry on an input of this size, with its padding in numbers."""
        extra = self.output_padding
        if self.transposed and self.keeps_size:
            pairs = zip(self.stride, self.spans, strict=True)
            extra = tuple(max(step - span, 0) for step, span in pairs)
        return changed(self, padding=self.padding_for(sizes), output_padding=extra)

    def sizes_read(self, positions: Shape) -> Shape:
        """What so many positions of the kernel cover, less the padding."""
        axes = zip(positions, self.stride, self.spans, self.padding_for(positions), strict=True)
        return tuple((count - 1) * step + span - sum(pair) for count, step, span, pair in axes)

    def output_shape(self, x_shape: Shape) -> Shape:
        """(N, K, *spatial) for an input (N, C, *spatial), which is checked."""
        batch, channels, sizes = x_shape[0], x_shape[1], x_shape[2:]
        inputs, outputs = self.channels
        if channels != inputs:
            raise ValueError(
                f"x has {channels} channels, but w takes {inputs // self.groups} per group, "
                f"which makes {inputs} with groups={self.groups}"
            )
        if 0 in sizes:
            raise ValueError(f"x has spatial size {sizes}, but only the batch may be empty")
        exact = self.resolved(sizes)
        results = exact._spread(sizes) if self.transposed else exact._slid(sizes)
        padded = _padded(results if self.transposed else sizes, exact.padding_for(sizes))
        if max(batch, 1) * max(inputs, outputs) * prod(padded) >= SIZE_LIMIT:
            raise ValueError(
                f"{'y' if self.transposed else 'x'} is too large for 64-bit offsets: "
                f"with padding, its size is {padded}"
            )
        return (batch, outputs, *results)

    def _slid(self, sizes: Shape) -> Shape:
        padding = self.padding_for(sizes)
        _check_reach(self.padding_mode, sizes, padding)
        padded = _padded(sizes, padding)
        if any(size < span for size, span in zip(padded, self.spans, strict=True)):
            raise ValueError(
                f"the kernel of w spans {self.spans} with dilation {self.dilation}, "
                f"which does not fit in x: its size is {sizes}, and {padded} with padding"
            )
        axes = zip(padded, self.spans, self.stride, strict=True)
        return tuple((size - span) // step + 1 for size, span, step in axes)

    def _spread(self, sizes: Shape) -> Shape:
        results = tuple(map(sum, zip(self.sizes_read(sizes), self.output_padding, strict=True)))
        if any(result < 1 for result in results):
            raise ValueError(
                f"padding {self.padding} leaves no output: "
                f"its size would be {results} for x of size {sizes}"
            )
        return results


def make_geometry(
    w_shape: Shape,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> Geometry:
    """Check all that can be checked without an input, and spell it out for each axis."""
    rank = len(w_shape) - 2
    groups = integer("groups", groups, minimum=1)
    if w_shape[0] % groups:
        side = "input" if transposed else "output"
        raise ValueError(f"groups={groups} must divide the {w_shape[0]} {side} channels of w")

    def steps(name: str, value: PerAxis, minimum: int = 1) -> Shape:
        return tuple(integer(name, step, minimum) for step in _per_axis(name, value, rank))

    geometry = Geometry(
        w_shape=w_shape,
        stride=steps("stride", stride),
        padding=choice("padding", padding, PADDING_NAMES)
        if isinstance(padding, str)
        else tuple(map(_pair, _per_axis("padding", padding, rank))),
        dilation=steps("dilation", dilation),
        groups=groups,
        padding_mode=choice("padding_mode", padding_mode, PADDING_MODES),
        transposed=transposed,
        output_padding=steps("output_padding", output_padding, minimum=0),
    )
    _check_transposition(geometry)
    return geometry


def check_weight_shape(w_shape: Shape) -> None:
    """What holds in either data format."""
    if not 3 <= len(w_shape) <= 5:
        hint = "; faltung.signal filters arrays that have no channels" * (len(w_shape) < 3)
        raise ValueError(
            f"w must have two channel axes and one to three spatial axes, got shape {w_shape}{hint}"
        )
    if 0 in w_shape:
        raise ValueError(f"w must not be empty, got shape {w_shape}")
    if prod(w_shape) >= SIZE_LIMIT:
        raise ValueError(f"w is too large for 64-bit offsets, with shape {w_shape}")


def check_ranks(name: str, shape: Shape, w_shape: Shape) -> None:
    """An image must have as many spatial axes as the weights."""
    check_weight_shape(w_shape)
    if len(w_shape) - len(shape) not in (0, 1):
        raise ValueError(
            f"{name} must have {len(w_shape)} axes to go with w of shape {w_shape}, "
            f"or {len(w_shape) - 1} without a batch, got shape {shape}"
        )


def _check_transposition(geometry: Geometry) -> None:
    extra, mode = geometry.output_padding, geometry.padding_mode
    if geometry.transposed and mode != "zeros":
        raise ValueError(f"padding_mode must be 'zeros' in a transposed convolution, got {mode!r}")
    if not any(extra):
        return
    if not geometry.transposed:
        raise ValueError(f"output_padding needs transposed=True, got {extra}")
    if geometry.keeps_size:
        raise ValueError(
            f"output_padding must be 0 with padding={geometry.padding!r}, "
            f"which fixes the output's size, got {extra}"
        )
    limits = tuple(map(max, geometry.stride, geometry.dilation))
    if any(amount >= limit for amount, limit in zip(extra, limits, strict=True)):
        raise ValueError(
            f"output_padding must be smaller than either stride or dilation, "
            f"so less than {limits}, got {extra}"
        )


def _padded(sizes: Shape, padding: Pairs) -> Shape:
    return tuple(size + sum(pair) for size, pair in zip(sizes, padding, strict=True))


def _per_axis(name: str, value: Any, rank: int) -> list[Any]:
    entries = list(value) if is_sequence(value) else [value]
    if len(entries) not in (1, rank):
        hint = "; (begin, end) pairs are nested, as in [(1, 2)]" if name == "padding" else ""
        raise ValueError(
            f"{name} must be an integer or have one entry per spatial axis, "
            f"of which there are {rank}, got {value!r}{hint}"
        )
    return entries if len(entries) == rank else entries * rank


def _pair(entry: Any) -> tuple[int, int]:
    ends = entry if is_sequence(entry) else (entry, entry)
    if len(ends) != 2:
        raise ValueError(f"padding of an axis must be an integer or (begin, end), got {entry!r}")
    return integer("padding", ends[0], minimum=0), integer("padding", ends[1], minimum=0)


def _named_padding(name: str, size: int, span: int, stride: int) -> tuple[int, int]:
    if name == "valid":
        return 0, 0
    if name == "full":
        return span - 1, span - 1
    last_start = (size - 1) // stride * stride
    total = max(last_start + span - size, 0)
    less, more = total // 2, total - total // 2
    return (less, more) if name == "same" else (more, less)


def _check_reach(mode: str, sizes: Shape, padding: Pairs) -> None:
    """Mirroring and wrapping go round once at most, as in PyTorch."""
    if mode in ("zeros", "replicate"):
        return
    limits = tuple(size - 1 if mode == "reflect" else size for size in sizes)
    if any(max(pair) > limit for pair, limit in zip(padding, limits, strict=True)):
        raise ValueError(
            f"padding_mode={mode!r} allows padding of at most {limits} "
            f"on x of size {sizes}, got {padding}"
        )
