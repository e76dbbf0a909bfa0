"""Nodes for front ends, on integers and booleans too: comparisons, casts, choices and indexing."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf
from typing import Any

import numpy as np

from faltung.graph.building.core import Tensor
from faltung.graph.building.windows import Windows
from faltung.graph.ops.lookups import Gather
from faltung.graph.ops.pointwise import Map
from faltung.graph.sizes import derive
from faltung.pickles import stored
from faltung.problem.dtypes import BYTES, FLOAT32, HALVES
from faltung.problem.formula import Term, Typed, operand

_BOOL, _INT64, _FLOAT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
MOST_POSITIONS = 1 << 24  # that float32 tells apart


class Logic(Windows):
    """On float32 and booleans they are plain terms, which fuse with others. The rest are typed.

    A number or a size in a tensor's place takes the dtype of the tensor beside it.
    """

    def _arithmetic(self, function: str, *operands: Any) -> Tensor:
        """Integers wrap. Their quotient is rounded towards zero, and a divisor of 0 gives 0."""
        if (dtype := _shared_dtype(operands)).kind == "f":
            return self._pointwise(function, None, *operands)
        return self._term(function, operands, dtype, dtype)

    def _test(self, function: str, *operands: Any) -> Tensor:
        """By "equal", "less" or "less_equal", or on booleans by "and", "or", "xor" or "not".

        An int64 is "outside" a size if it is no index for that, from either end.
        """
        return self._term(function, operands, _shared_dtype(operands), _BOOL)

    def _where(self, condition: Tensor, a: Any, b: Any) -> Tensor:
        dtype = _shared_dtype((a, b))
        return self._term("where", (condition, a, b), dtype, dtype)

    def _cast(self, x: Tensor, dtype: Any) -> Tensor:
        """As in C. A float that no integer holds becomes the least one, which may then wrap."""
        target = np.dtype(dtype)
        if x.dtype == target:
            return x
        if x.dtype.name in HALVES:
            return self._cast(self._redeclared(x, FLOAT32), target)
        if target.name in HALVES:
            return self._redeclared(
                self._pointwise(target.name, None, self._cast(x, FLOAT32)), target
            )
        if x.dtype.name in (*BYTES, "int32") and target == FLOAT32:
            with self._adding("cast", None):
                term = Term("dequantize", (operand(0), 1.0, 0.0))
                return self._append(Map((term,)), (x._index,), x.shape, target)
        return self._term("cast", (x,), x.dtype, target)

    def _as_float(self, x: Tensor) -> Tensor:
        """Without rounding."""
        if x.dtype == _INT64:
            raise TypeError("no float holds every int64")
        return self._cast(x, FLOAT32 if np.can_cast(x.dtype, FLOAT32) else _FLOAT64)

    def _position_of_max(self, x: Tensor, axis: int, last: bool) -> Tensor:
        """In int64, with the axis kept. It passes over a NaN, unless that comes first."""
        with self._adding("argmax", None):
            shape = (x.shape[axis], *[1] * (x.ndim - axis - 1))
            places = self._table(derive(_positions, shape, x.dtype), shape, x.dtype)
            top = self.max(self._where(self._test("equal", x, x), x, -inf), axis, keepdims=True)
            found = self._where(self._test("equal", x, top), places, -inf if last else inf)
            place = (self.max if last else self.min)(found, axis, keepdims=True)
            first = self.slice(x, axis, 0, 1)
            return self._cast(self._where(self._test("equal", first, first), place, 0), _INT64)

    def _gather(self, x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
        """As `Gather`, with the indices by axis."""
        with self._adding("gather", None):
            op, inputs = (
                Gather(tuple(indices)),
                [x, *(self._cast(i, _INT64) for i in indices.values())],
            )
            shape = op.infer(*(each.shape for each in inputs))
            return self._append(op, tuple(each._index for each in inputs), shape, x.dtype)

    def _term(
        self, function: str, operands: tuple[Any, ...], source: np.dtype[Any], target: np.dtype[Any]
    ) -> Tensor:
        with self._adding(function, None):
            is_plain = {source, target} <= {FLOAT32, _BOOL}
            given = [each if is_plain else self._scalar(each, source) for each in operands]
            tensors = [each for each in given if isinstance(each, Tensor)]
            wired = tuple(
                operand(tensors.index(each)) if isinstance(each, Tensor) else derive(float, each)
                for each in given
            )
            op = Map(
                (Term(function if is_plain else Typed(function, source.name, target.name), wired),)
            )
            shape = op.infer(*(each.shape for each in tensors))
            return self._append(op, tuple(each._index for each in tensors), shape, target)

    def _scalar(self, value: Any, dtype: np.dtype[Any]) -> Tensor:
        if isinstance(value, Tensor):
            return value
        return self._table(derive(np.array, value, dtype), (), dtype)


def _shared_dtype(operands: tuple[Any, ...]) -> np.dtype[Any]:
    dtypes = {each.dtype for each in operands if isinstance(each, Tensor)}
    if len(dtypes) != 1:
        names = " and ".join(sorted(dtype.name for dtype in dtypes))
        raise TypeError(f"all operands must have one dtype, got {names}")
    return dtypes.pop()


@stored("graph.positions")
def _positions(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    if not 0 < shape[0] <= MOST_POSITIONS:
        raise ValueError(f"the axis must have 1 to {MOST_POSITIONS} elements, got {shape[0]}")
    return np.arange(shape[0], dtype=dtype).reshape(shape)
