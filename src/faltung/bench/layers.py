"""A layer of a workload, and the variants of it that can be asked for."""

import math
from dataclasses import dataclass, replace
from typing import Any

from faltung.problem import layout
from faltung.problem.geometry import Pairs, Shape
from faltung.problem.problem import INPUTS, Problem

DIRECTIONS = tuple(INPUTS)


@dataclass(frozen=True)
class Layer:
    """A problem that a network poses `count` times."""

    name: str
    count: int
    problem: Problem
    adjoint: bool = False  # The problem is a forward one, but a transposed layer's data gradient.

    @property
    def direction(self) -> str:
        return "dgrad" if self.adjoint else self.problem.direction

    @property
    def flop(self) -> int:
        """Operations by the direct formula, whichever algorithm runs."""
        problem = self.problem
        batch, _, *positions = image_shape(problem, "x" if problem.transposed else "y")
        return 2 * batch * math.prod(problem.w_shape) * math.prod(positions)

    def towards(self, direction: str) -> "Layer":
        """The same layer in another direction, with packed weights only if that is forward."""
        if direction == self.direction:
            return self
        problem = replace(_dense(self.problem), bias=False, residual=False, activation=None)
        adjoint = problem.transposed and direction == "dgrad"
        if problem.transposed:
            problem = _untransposed(problem)
        problem = replace(
            problem, direction="forward" if adjoint else direction, packed=direction == "forward"
        )
        return Layer(self.name, self.count, _with_gradient_order(problem), adjoint)

    def but(
        self,
        batch: int | None = None,
        memory_format: str | None = None,
        packed: bool | None = None,
    ) -> "Layer":
        """The layer with whichever of these are given. A new batch or order makes it dense."""
        problem = self.problem
        if batch not in (None, image_shape(problem, "x")[0]) or memory_format is not None:
            problem = _dense(problem)
            problem = replace(
                problem,
                x_shape=(batch or problem.x_shape[0], *problem.x_shape[1:]),
                memory_format=memory_format or problem.memory_format,
            )
            problem = _with_gradient_order(problem)
        if packed is not None and problem.direction != "wgrad":
            problem = replace(problem, packed=packed)
        return replace(self, problem=problem)


def usual_problem(
    batch: int,
    channels: tuple[int, int],
    size: Shape,
    kernel: Shape,
    *,
    groups: int = 1,
    transposed: bool = False,
    memory_format: str | None = None,
    **settings: Any,
) -> Problem:
    """A forward problem as `Conv` poses it, from the input and output channels of all groups."""
    if groups < 1 or any(count % groups for count in channels):
        raise ValueError(
            f"groups is {groups}, which must divide both the {channels[0]} input "
            f"and the {channels[1]} output channels"
        )
    outer, inner = channels if transposed else channels[::-1]
    return Problem(
        (batch, channels[0], *size),
        (outer, inner // groups, *kernel),
        groups=groups,
        transposed=transposed,
        memory_format=memory_format or "channels_last",
        packed=True,
        **settings,
    )


def image_shape(problem: Problem, operand: str) -> Shape:
    """(N, C, *spatial) of "x" or "y", whatever the data format."""
    return layout.as_image(problem.shape_of(operand), problem.rank, problem.data_format, batch=1)


def weight_shape(problem: Problem) -> Shape:
    """In PyTorch's order, whatever the data format."""
    return layout.as_weights(problem.w_shape, problem.data_format)


def memory_format_of(problem: Problem) -> str:
    """The one that x is nearest to, as (N, C, *spatial)."""
    axes, batched = problem.image_axes, problem.batched
    order = layout.memory_order(problem.x_shape, problem.strides_of("x"), axes, batched)
    return "channels_last" if order[-1] == axes[batched] else "contiguous"


def label(problem: Problem) -> str:
    """A name for a layer that came without one, as in 3to64_224x224_k7_s2."""

    def axes(values: Shape) -> str:
        return "x".join(map(str, values if len(set(values)) > 1 else values[:1]))

    (_, inputs, *size), outputs = image_shape(problem, "x"), image_shape(problem, "y")[1]
    words = [
        f"{inputs}to{outputs}",
        "x".join(map(str, size)),
        f"k{axes(weight_shape(problem)[2:])}",
    ]
    extras = {"s": problem.stride, "d": problem.dilation, "g": (problem.groups,)}
    words += [key + axes(values) for key, values in extras.items() if max(values) > 1]
    return "_".join(words + ["transposed"] * problem.transposed)


def _dense(problem: Problem) -> Problem:
    """Batched and shaped channels-first, with no strides of its own."""
    stated = problem.x_strides is None and problem.data_format == "channels_first"
    return replace(
        problem,
        x_shape=image_shape(problem, "x"),
        w_shape=weight_shape(problem),
        data_format="channels_first",
        memory_format=problem.memory_format if stated else memory_format_of(problem),
        x_strides=None,
        w_strides=None,
        y_strides=None,
        residual_strides=None,
        bias_stride=1,
    )


def _with_gradient_order(problem: Problem) -> Problem:
    """`conv_wgrad` makes its result in the memory order of x."""
    if problem.direction != "wgrad" or problem.memory_format != "channels_last":
        return problem
    order = layout.channels_innermost(tuple(range(problem.rank + 2)), batched=True)
    return replace(problem, w_strides=layout.strides_in_order(problem.w_shape, order))


def _untransposed(problem: Problem) -> Problem:
    """The convolution that takes a transposed one's y to its x."""
    sizes: list[int] = []
    padding: Pairs = ()
    axes = problem.y_shape[2:], problem.padding, problem.output_padding, problem.stride
    for size, (begin, end), extra, stride in zip(*axes, strict=True):
        # Output padding of a stride or more would give the kernel further positions.
        surplus = max(extra - stride + 1, 0)
        sizes.append(size - max(surplus - end, 0))
        padding += ((begin, max(end - surplus, 0)),)
    x_shape = (*problem.y_shape[:2], *sizes)
    return replace(problem, x_shape=x_shape, padding=padding, transposed=False, output_padding=(0,))
