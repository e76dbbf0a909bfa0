"""From real numbers to bytes and back, as ONNX's QuantizeLinear and DequantizeLinear."""

from __future__ import annotations

from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.building.core import Tensor, checked_axis
from faltung.graph.building.logic import Logic
from faltung.graph.ops.pointwise import Map
from faltung.graph.ops.quantized import quantizing
from faltung.graph.sizes import agreed
from faltung.problem.dtypes import BYTES, FLOAT32, dtype_among
from faltung.problem.formula import Term, operand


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
