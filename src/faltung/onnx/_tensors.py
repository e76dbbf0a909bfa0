"""A model's tensors as arrays, from within it or from the files beside it."""

from __future__ import annotations

import re
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._errors import restated
from faltung.onnx._files import DataFolder, Piece
from faltung.onnx._messages import TensorProto, package
from faltung.ort.element_types import is_plain, numpy_dtype
from faltung.problem.dtypes import name_of

_TYPED_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_TYPED_FIELDS |= dict.fromkeys(("bool", "uint8", "int8", "uint16", "int16", "int32"), "int32_data")


def to_array(tensor: Any, folder: DataFolder | None) -> Array:
    """Read-only where that saves a copy."""
    try:
        dtype, shape = numpy_dtype(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
        if is_plain(dtype) and _is_external(tensor):
            return _read(tensor, folder).view(dtype).reshape(shape)
        embed(tensor, folder)
        if is_plain(dtype) and tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype).reshape(shape)
        if field := _TYPED_FIELDS.get(name_of(dtype)):
            numbers = np.array(getattr(tensor, field))
            return numbers.astype(dtype, copy=False).reshape(shape)
        array: Array = package().numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise restated(error, f"tensor {tensor.name!r}") from None
    return array


def densified(sparse: Any, folder: DataFolder | None) -> Array:
    values, indices = to_array(sparse.values, folder), to_array(sparse.indices, folder)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.put(
        indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape), values
    )
    return dense


def embed(tensor: Any, folder: DataFolder | None) -> None:
    """Move external data into the tensor, so that nothing else follows its path."""
    if _is_external(tensor):
        tensor.raw_data = _read(tensor, folder).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def _stored_bytes(tensor: Any) -> int:
    """Types such as int4 are packed."""
    dtype = numpy_dtype(tensor.data_type)
    narrow = re.match(r"(?:u?int|float)([246])(?!\d)", dtype.name)
    bits: int = prod(tensor.dims) * (int(narrow[1]) if narrow else 8 * dtype.itemsize)
    return -(-bits // 8)


def _read(tensor: Any, folder: DataFolder | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if folder is None:
        raise ValueError(f"its data is in {location!r}, so the model must be given by its path")
    folder.path(location)  # where it may not be is the graver fault
    expected, offset = _stored_bytes(tensor), int(entries.get("offset", 0))
    if (length := int(entries.get("length", 0)) or expected) != expected:
        raise ValueError(f"its shape takes {expected} bytes, but its length is {length}")
    return folder.read(Piece(location, offset, length))
