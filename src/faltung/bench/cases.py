"""Random operands for a problem: to run faltung on, to give to peers, and to check against."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from faltung import Plan, Problem, Quantization
from faltung.api.arrays import Array
from faltung.api.reference import (
    reference_conv,
    reference_dgrad,
    reference_epilogue,
    reference_wgrad,
)
from faltung.bench.layers import image_shape, weight_shape
from faltung.bench.timing import Runnable, time_interleaved
from faltung.problem import layout
from faltung.problem.dtypes import BYTE_RANGES, BYTES, numpy_dtype
from faltung.problem.geometry import Shape

_BYTE_SPREAD = 74  # The standard deviation of uniform bytes.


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

    def time(
        self, engines: Mapping[str, Sequence[Runnable]], rounds: int, pause: bool
    ) -> dict[str, float]:
        """Seconds for each engine's fastest way to do the job."""
        return time_interleaved(engines, rounds, pause)

    def error_of(self, result: Array) -> float:
        """Relative L2, against float64."""
        return relative_error(self._canonical("out", result), self.reference())

    def reference(self) -> Array:
        problem = self.problem
        settings = _sliding(problem)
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
            return np.zeros(shape, numpy_dtype(self.problem.dtype))
        return np.ascontiguousarray(self._canonical(name, self._arrays[name]))

    def _canonical(self, name: str, array: Array) -> Array:
        problem = self.problem
        if (problem.result if name in ("out", "residual") else name) == "w":
            return array.transpose(layout.weight_axes(problem.rank, problem.data_format))
        return array.transpose(problem.image_axes)[() if problem.batched else None]


class QuantizedCase(Case):
    """Bytes over their whole range. `numbers` make a `Quantization` that spreads the results."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.numbers = _numbers(problem)
        self._quantization = Quantization(**self.numbers)

    def call(self, plan: Plan) -> Callable[[], Array]:
        x, w, bias, residual = map(self._arrays.get, ("x", "w", "bias", "residual"))
        weights = plan.pack(w, self._quantization) if self.problem.packed else w
        return partial(plan, x, weights, bias, residual=residual, quantization=self._quantization)

    def error_of(self, result: Array) -> float:
        """For bytes, the most steps that one is from the unrounded result."""
        if self.problem.dtype_of("y") not in BYTES:
            return super().error_of(result)
        return _most_steps(self._canonical("out", result), self.reference())

    def peer_error_of(self, result: Array) -> float:
        """In steps, for a result without the residual and the activation, shaped as `x` is."""
        return _most_steps(result, self._levels(self._real_sums))

    def reference(self) -> Array:
        residual = self._arrays.get("residual")
        if residual is not None:
            residual = self._centred("residual", self._canonical("residual", residual))
            residual *= self.numbers.get("residual_scale", 1)
        return self._levels(reference_epilogue(self._real_sums, residual, self.problem.activation))

    @property
    def bias(self) -> Array:
        zeros = np.zeros(self.problem.shape_of("bias"), np.int32)
        return np.ascontiguousarray(self._arrays.get("bias", zeros))

    @cached_property
    def _real_sums(self) -> Array:
        """float64 holds the integer sums exactly."""
        problem, numbers, spatial = self.problem, self.numbers, [1] * self.problem.rank
        zeros = np.broadcast_to(numbers["w_zero_point"], self.bias.shape).astype(np.float64)
        if problem.transposed:
            zeros = np.repeat(zeros.reshape(problem.groups, -1), len(self.w) // problem.groups, 0)
        sums = reference_conv(
            self._centred("x", self.x),
            self.w - zeros.reshape(len(self.w), -1, *spatial),
            self.bias,
            transposed=problem.transposed,
            output_padding=problem.output_padding,
            **_sliding(problem),
        )
        scales = np.reshape(numbers.get("w_scale", 1), (-1, *spatial))
        real: Array = sums * numbers.get("x_scale", 1) * scales
        return real

    def _centred(self, name: str, array: Array) -> Array:
        return array.astype(np.float64) - int(self.numbers.get(f"{name}_zero_point", 0))

    def _levels(self, real: Array) -> Array:
        if (ends := BYTE_RANGES.get(self.problem.dtype_of("y"))) is None:
            return real
        levels: Array = real / self.numbers["y_scale"] + self.numbers["y_zero_point"]
        return levels.clip(*ends)


def relative_error(result: Array, exact: Array) -> float:
    # Padding can hide the whole input from a strided kernel, which leaves nothing to divide by.
    return float(np.linalg.norm(result.astype(np.float64) - exact) / (np.linalg.norm(exact) or 1))


def channels_last(array: Array) -> Array:
    """The same shape and values, with the channels innermost in memory."""
    return np.moveaxis(np.moveaxis(array, 1, -1).copy(order="C"), -1, 1)


def _random(problem: Problem, name: str, generator: np.random.Generator) -> Array:
    shape, strides = problem.shape_of(name), problem.strides_of(name)
    reaches = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    values = _values(problem.dtype_of(name), sum(map(abs, reaches)) + 1, generator)
    start = -sum(reach for reach in reaches if reach < 0)
    return as_strided(values[start:], shape, [stride * values.itemsize for stride in strides])


def _values(dtype: str, count: int, generator: np.random.Generator) -> Array:
    if dtype in BYTES:
        return generator.integers(0, 256, count, np.uint8).view(dtype)
    if dtype == "int32":
        return generator.integers(-(_BYTE_SPREAD**2), _BYTE_SPREAD**2, count, np.int32)
    if dtype == "float64":
        return generator.standard_normal(count)
    return generator.standard_normal(count, np.float32).astype(numpy_dtype(dtype), copy=False)


def _numbers(problem: Problem) -> dict[str, Any]:
    """Real inputs and sums come out near one, where activations bend."""
    encoding, (channels,) = problem.quantization, problem.shape_of("bias")
    assert encoding
    places = np.arange(channels) % 8
    numbers: dict[str, Any] = {
        "x_zero_point": encoding.x_zero,
        "w_zero_point": places if encoding.w_zero is None else encoding.w_zero,
        "y_dtype": encoding.y_dtype,
    }
    if encoding.y_dtype != "int32":
        terms = max(math.prod(problem.w_shape) // max(channels, 1), 1)
        w_scale = (0.75 + places / 16) / (_BYTE_SPREAD * math.sqrt(terms))
        numbers |= {"x_scale": 1 / 128, "w_scale": w_scale.astype(np.float32)}
    if encoding.y_dtype in BYTES:
        numbers |= {"y_scale": 1 / 32, "y_zero_point": encoding.y_zero}
    if encoding.scaled_residual:
        numbers |= {"residual_scale": 1 / 128, "residual_zero_point": encoding.residual_zero}
    return numbers


def _sliding(problem: Problem) -> dict[str, Any]:
    names = "stride", "padding", "dilation", "groups", "padding_mode"
    return {name: getattr(problem, name) for name in names}


def _most_steps(result: Array, exact: Array) -> float:
    return float(abs(result - exact).max(initial=0))
