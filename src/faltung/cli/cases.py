"""Random operands for a problem: to run faltung on, to give to peers, and to check against."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from faltung import Plan, Problem
from faltung._arrays import Array
from faltung._reference import reference_conv, reference_dgrad, reference_wgrad
from faltung.cli.layers import image_shape, weight_shape
from faltung.problem import layout
from faltung.problem.geometry import Shape


class Case:
    """`x`, `w` and `dy` are the operands as PyTorch shapes them, batched and contiguous."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        names = [*problem.inputs, *["bias"] * problem.bias, *["residual"] * problem.residual]
        generator = np.random.default_rng(0)
        self._arrays = {name: _random(problem, name, generator) for name in names}

    def call(self, plan: Plan) -> Callable[[], Array]:
        """One call on arrays with the problem's own strides, which allocates its result."""
        first, second = (self._arrays[name] for name in self.problem.inputs)
        weights = plan.pack(second) if self.problem.packed else second
        bias, residual = self._arrays.get("bias"), self._arrays.get("residual")
        return partial(plan, first, weights, bias, residual=residual)

    def error_of(self, result: Array) -> float:
        """Relative L2, against float64."""
        exact = self.reference()
        # Padding can hide the whole input from a strided kernel, which leaves nothing to divide by.
        scale = np.linalg.norm(exact) or 1
        return float(np.linalg.norm(self._canonical("out", result) - exact) / scale)

    def reference(self) -> Array:
        problem = self.problem
        names = "stride", "padding", "dilation", "groups", "padding_mode"
        settings: dict[str, Any] = {name: getattr(problem, name) for name in names}
        if problem.residual:
            settings["residual"] = self._canonical("residual", self._arrays["residual"])
        if problem.direction == "dgrad":
            return reference_dgrad(self.dy, self.w, image_shape(problem, "x"), **settings)
        if problem.direction == "wgrad":
            return reference_wgrad(self.x, self.dy, weight_shape(problem), **settings)
        return reference_conv(
            self.x,
            self.w,
            self._arrays.get("bias"),
            activation=problem.activation,
            transposed=problem.transposed,
            output_padding=problem.output_padding,
            **settings,
        )

    @cached_property
    def x(self) -> Array:
        return self._contiguous("x", image_shape(self.problem, "x"))

    @cached_property
    def w(self) -> Array:
        return self._contiguous("w", weight_shape(self.problem))

    @cached_property
    def dy(self) -> Array:
        return self._contiguous("dy", image_shape(self.problem, "y"))

    def _contiguous(self, name: str, shape: Shape) -> Array:
        """Zeros stand for the operand that is computed."""
        if name not in self._arrays:
            return np.zeros(shape, self.problem.dtype)
        return np.ascontiguousarray(self._canonical(name, self._arrays[name]))

    def _canonical(self, name: str, array: Array) -> Array:
        problem = self.problem
        if (problem.result if name in ("out", "residual") else name) == "w":
            return array.transpose(layout.weight_axes(problem.rank, problem.data_format))
        return array.transpose(problem.image_axes)[() if problem.batched else None]


def channels_last(array: Array) -> Array:
    """The same shape and values, with the channels innermost in memory."""
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(order="C"), -1, 1)


def _random(problem: Problem, name: str, generator: np.random.Generator) -> Array:
    shape, strides = problem.shape_of(name), problem.strides_of(name)
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    values: Array = np.empty(sum(map(abs, reaches)) + 1, problem.dtype)
    generator.standard_normal(out=values, dtype=values.dtype)
    start = -sum(reach for reach in reaches if reach < 0)
    return as_strided(values[start:], shape, [stride * values.itemsize for stride in strides])
