"""What is known of a value while a model is imported."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.building import core
from faltung.graph.building.core import Tensor
from faltung.graph.sizes import Extents, Size, are_known, derive
from faltung.onnx._messages import package
from faltung.ort.element_types import is_plain, numpy_dtype
from faltung.ort.feeds import admits
from faltung.pickles import stored
from faltung.problem import dtypes

FLOATS = np.dtype(np.float32), np.dtype(np.float64)
BYTES = np.dtype(np.uint8), np.dtype(np.int8)
INTEGERS = tuple(map(np.dtype, core.INTEGERS))
BOOL = np.dtype(bool)
NUMBERS = FLOATS + INTEGERS
DTYPES = *NUMBERS, BOOL  # those that a graph computes on
MOST_ENTRIES = 64  # of an array with sizes, each of which Python computes
MOST_PARAMETERS = 10  # the pads of a volume


class _Stored:
    """Those and the halves, which it moves and casts. Naming bfloat16 would import ml_dtypes."""

    def __contains__(self, dtype: Any) -> bool:
        return dtype is not None and (dtype in DTYPES or dtype.name in dtypes.HALVES)


STORED = _Stored()


@stored("onnx.Info")
class Info(NamedTuple):
    """The type of a value that is computed elsewhere. None is what is not known."""

    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str | None, ...] | None = None

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(type(n) is int for n in self.shape)

    @property
    def is_small(self) -> bool:
        """Whether it could be axes, pads, a shape or scales."""
        shape: Any = self.shape
        return self.is_fixed and len(shape) <= 1 and sum(shape) <= MOST_PARAMETERS

    @property
    def is_whole_and_small(self) -> bool:
        """Whether it could be a shape, whose length is a rank."""
        return self.is_small and is_plain(self.dtype) and np.dtype(self.dtype).kind != "f"

    def has_rank_of(self, other: Info) -> bool:
        """And its dtype."""
        return self.dtype is not None and self.without_sizes() == other.without_sizes()

    def admits(self, shape: tuple[int, ...]) -> bool:
        return admits(self.shape, shape)

    def without_sizes(self) -> Info:
        return self._replace(shape=self.shape and (None,) * len(self.shape))


class Symbolic(NamedTuple):
    """A small array of numbers and `Size`s, such as a shape."""

    entries: Array  # of objects
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.entries.shape)

    @property
    def array(self) -> Any:
        return derive(_array, tuple(self.entries.flat), self.shape, self.dtype)


class Tabulated(NamedTuple):
    """An array of any length that depends only on sizes. It is evaluated once for each of those."""

    array: Size
    dtype: np.dtype[Any]
    shape: Extents


Value = Tensor | Array | Symbolic | Tabulated | Info


@stored("onnx.array")
def _array(entries: Any, shape: Any, dtype: np.dtype[Any]) -> Array:
    return np.array(entries, dtype).reshape(shape)


def settled(entries: Any, dtype: np.dtype[Any]) -> Array | Symbolic:
    """A constant, unless some entry is a size."""
    array = np.asarray(entries)
    if array.dtype != object or are_known(*array.flat):
        return array.astype(dtype, copy=False)
    return Symbolic(array, dtype)


def info_of(value: Value) -> Info:
    if isinstance(value, Info):
        return value
    return Info(value.dtype, tuple(n if type(n) is int else None for n in value.shape))


def declared(type_proto: Any) -> Info:
    """Nothing is known of a sequence, a map or an optional."""
    tensor = type_proto.tensor_type
    if not tensor.elem_type:
        return Info()
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Info(numpy_dtype(tensor.elem_type), shape if tensor.HasField("shape") else None)


def declaration(name: str, info: Info) -> Any:
    assert info.dtype is not None
    helper = package().helper
    code = helper.np_dtype_to_tensor_dtype(info.dtype)
    return helper.make_tensor_value_info(name, code, info.shape)
