"""From real numbers to bytes and back, as ONNX's QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.building.core import Tensor, checked_axis
from faltung.graph.building.logic import Logic
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.quantized import ByteOperands, Levels, quantizing
from faltung.graph.sizes import agreed, derive
from faltung.pickles import stored
from faltung.problem.dtypes import BYTES, FLOAT32, INT32, dtype_among
from faltung.problem.formula import Term, operand
from faltung.problem.quantization import Quantization


class Quantizing(Logic):
    def quantize(
        self,
        x: Any,
        scale: Any,
        zero_point: Any = 0,
        dtype: Any = None,
        *,
        axis: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """float32 x / scale, rounded half to even, plus the zero point, and saturated to `dtype`.

        `scale` and `zero_point` are numbers, or have an entry for each place on `axis`. `dtype` is
        uint8 or int8: by default the zero point's, if that is one of them, and otherwise uint8.
        """
        with self._adding("quantize", name):
            tensors, own = [self._tensor(x)], str(getattr(zero_point, "dtype", None))
            dtype_among("the dtype of x", tensors[0].dtype, ["float32"])
            usual = own if own in BYTES else "uint8"
            dtype = dtype_among("dtype", usual if dtype is None else dtype, BYTES)
            numbers = self._scale_and_zero(tensors, scale, zero_point, dtype, axis)
            return self._converted(quantizing(operand(0), *numbers, dtype), tensors, dtype)

    def dequantize(
        self, x: Any, scale: Any, zero_point: Any = 0, *, axis: int = 1, name: str | None = None
    ) -> Tensor:
        """(x - zero_point) * scale in float32, for uint8, int8 or int32. Shapes as `quantize`."""
        with self._adding("dequantize", name):
            tensors = [self._tensor(x)]
            dtype = dtype_among("the dtype of x", tensors[0].dtype, (*BYTES, "int32"))
            numbers = self._scale_and_zero(tensors, scale, zero_point, dtype, axis)
            return self._converted(Term("dequantize", (operand(0), *numbers)), tensors, FLOAT32)

    def _on_bytes(self, op: Convolution, x: Tensor, w: Tensor, x_zero: Any, w_zero: Any) -> Tensor:
        """The exact sums of a forward or linear layer, in int32."""
        x_dtype = dtype_among("the dtype of x", x.dtype, BYTES)
        w_dtype = dtype_among("the dtype of w", w.dtype, BYTES)
        if isinstance(x_zero, Tensor):
            dtype_among("the dtype of x_zero_point", x_zero.dtype, [x_dtype])
            return self._around_zero(op, x, w, self.reshape(x_zero, ()), w_zero)
        checked = Quantization(x_zero_point=x_zero, w_zero_point=w_zero)
        levels = Levels(1.0, checked._encoding.x_zero, x_dtype)
        op = replace(op, bytes=ByteOperands(levels, None, checked._w_zeros))
        shape = op.infer(x.shape, w.shape)
        op.check_bytes(w.shape, w_dtype)
        return self._append(op, (x._index, w._index), shape, INT32)

    def _around_zero(
        self, op: Convolution, x: Tensor, w: Tensor, zero: Tensor, w_zero: Any
    ) -> Tensor:
        """Σ (x - zero) w is Σ x w - zero Σ w, once x is padded with its zero point."""
        if op.kind == "forward":
            op.infer(x.shape, w.shape)
            geometry = op.geometry(w.shape)
            sizes = x.shape[2:] if geometry.keeps_size else geometry.stride
            for axis in reversed(range(2, x.ndim)):
                before, after = (
                    []
                    if n == 0
                    else [self.expand(zero, (*x.shape[:axis], n, *x.shape[axis + 1 :]))]
                    for n in (derive(_border, op, w.shape, sizes, axis - 2, end) for end in (0, 1))
                )
                x = self.concat([*before, x, *after], axis) if before or after else x
            op = replace(op, sliding=replace(op.sliding, padding=0))
        y = self._on_bytes(op, x, w, 0, w_zero)
        totals = self._cast(self._filter_sums(w, w_zero), INT32)
        shifts = self._arithmetic("mul", self._cast(zero, INT32), self._arithmetic("neg", totals))
        return self._arithmetic("add", y, self.reshape(shifts, (-1, *[1] * (w.ndim - 2))))

    def _filter_sums(self, w: Tensor, zero: Any) -> Tensor:
        """In float64, which holds them."""
        values, shift = (
            self._nodes[w._index].value,
            np.ravel(zero).astype(float) * prod(w.shape[1:]),
        )
        axes = tuple(range(1, w.ndim))
        if values is None:
            return self.sub(self.sum(self._cast(w, np.float64), axes), shift)
        return self._borrow(values.sum(axes, np.int64) - shift)

    def _converted(self, term: Term, tensors: list[Tensor], dtype: Any) -> Tensor:
        op, inputs = Map((term,)), tuple(tensor._index for tensor in tensors)
        return self._append(op, inputs, op.infer(*(t.shape for t in tensors)), np.dtype(dtype))

    def _scale_and_zero(
        self, tensors: list[Tensor], scale: Any, zero: Any, dtype: str, axis: int
    ) -> tuple[Any, Any]:
        """As arguments of a term. Those that are no single number join x among the `tensors`."""
        if isinstance(scale, Tensor):
            dtype_among("the dtype of scale", scale.dtype, ["float32"])
        else:
            scale = _checked_scales(scale)
        if isinstance(zero, Tensor):
            dtype_among("the dtype of zero_point", zero.dtype, [dtype])
        else:
            zero = _checked_zero_points(zero, dtype)
        return self._along(tensors, "scale", scale, axis), self._along(
            tensors, "zero_point", zero, axis
        )

    def _along(self, tensors: list[Tensor], what: str, values: Any, axis: int) -> Any:
        x, shape = tensors[0], list[Any]()
        if values.ndim > 1:
            raise ValueError(f"{what} must be a number or have one axis, got shape {values.shape}")
        if values.shape not in ((), (1,)):
            axis, shape = checked_axis(axis, x.ndim), [1] * x.ndim
            shape[axis] = values.shape[0]
            agreed(f"the sizes of axis {axis} of x and of {what}", (x.shape[axis], shape[axis]))
        if isinstance(values, np.ndarray) and values.size and values.min() == values.max():
            return float(values.flat[0])
        tensors.append(self.reshape(values, shape))
        return operand(len(tensors) - 1)


@stored("graph.border")
def _border(op: Convolution, w_shape: Any, sizes: Any, axis: int, end: int) -> int:
    return op.geometry(w_shape).padding_for(sizes)[axis][end]


def _checked_scales(scale: Any) -> Array:
    given = np.asarray(scale)
    if given.dtype.kind not in "iuf":
        raise TypeError(f"scale must hold real numbers, got {scale!r}")
    with np.errstate(all="ignore"):
        scales = given.astype(np.float32)
    if len(invalid := given[~((scales > 0) & np.isfinite(scales))]):
        raise ValueError(f"scale must be positive and finite in float32, got {invalid[0]}")
    return scales


def _checked_zero_points(zero: Any, dtype: str) -> Array:
    given, ends = np.asarray(zero), np.iinfo(dtype)
    if given.dtype.kind not in "iu":
        raise TypeError(f"zero_point must hold integers, got {zero!r}")
    if len(invalid := given[(given < ends.min) | (given > ends.max)]):
        raise ValueError(
            f"zero_point must be from {ends.min} to {ends.max} for {dtype}, got {invalid[0]}"
        )
    return given.astype(np.float32)
