"""A job: one of a convolution's three tensors, computed from the other two.

<y, conv(x, w)> is linear in each of x, w and y, and its derivative by any one of them is a job:

    y from x and w    a convolution
    x from y and w    its data gradient, which is also a transposed convolution
    w from x and y    its weight gradient

So the derivatives of a job, to any order, are jobs with the same geometry.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from faltung.problem.geometry import Pairs, Shape
from faltung.problem.options import Options
from faltung.problem.values import lazy

OPERANDS = {"y": "xw", "x": "yw", "w": "xy"}


@dataclass(frozen=True)
class Job:
    """The orders list the axes of x and y, and of w, from outermost in memory to innermost.

    Under autocast, w and the bias may stay in a `weight_dtype` of their own. Packing converts them.
    """

    result: str
    shape: Shape
    image_order: Shape
    weight_order: Shape
    stride: Shape
    padding: Pairs
    dilation: Shape
    groups: int
    options: Options
    weight_dtype: torch.dtype | None = None

    def __hash__(self) -> int:
        return self._hash

    @lazy
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def gradient(self, operand: str, shape: Shape) -> Job:
        return replace(self, result=operand, shape=tuple(shape))

    def empty(self, like: Tensor) -> Tensor:
        """PyTorch allocates results, so that they can be resized and its profiler counts them."""
        order, dtype = self.image_order, like.dtype
        if self.result == "w":
            order, dtype = self.weight_order, self.weight_dtype or dtype
        return torch.empty_permuted(self.shape, order, dtype=dtype, device=like.device)

    def positions(self, w_shape: Shape) -> Shape:
        """How many times the kernel fits along each axis of x, as the result."""
        return tuple(steps + 1 for steps, _ in self._strides_across(w_shape))

    def output_padding(self, w_shape: Shape) -> Shape:
        """How far x, as the result, reaches past the kernel's last position."""
        return tuple(rest for _, rest in self._strides_across(w_shape))

    def _strides_across(self, w_shape: Shape) -> Iterator[tuple[int, int]]:
        axes = self.shape[2:], w_shape[2:], self.stride, self.padding, self.dilation
        for size, taps, step, ends, gap in zip(*axes, strict=True):
            room = size + sum(ends) - (taps - 1) * gap - 1
            yield room // step, room % step
