"""A model's tensors as arrays, from within it or from the files beside it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.onnx._errors import ForbiddenModelError, restated
from faltung.onnx._messages import TensorProto, package
from faltung.ort.element_types import is_plain, numpy_dtype

_TYPED_FIELDS = {"float32": "float_data", "float64": "double_data", "int64": "int64_data"}
_TYPED_FIELDS |= dict.fromkeys(("bool", "uint8", "int8", "uint16", "int16", "int32"), "int32_data")


@dataclass
class DataFolder:
    """Where external data lies: beside `model`, which need not exist."""

    model: Path
    was_read: bool = False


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
        if dtype.name in _TYPED_FIELDS:
            numbers = np.array(getattr(tensor, _TYPED_FIELDS[dtype.name]))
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
    path, expected = _within(folder.model, location), _stored_bytes(tensor)
    folder.was_read = True
    try:
        offset, size = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", 0)) or expected
        if length != expected:
            raise ValueError(f"its shape takes {expected} bytes, but its length is {length}")
        if min(offset, length) < 0 or offset + length > size:
            raise ValueError(f"{path} has {size} bytes, and so not {length} from {offset} on")
        return np.fromfile(path, np.uint8, length, offset=offset)
    except OSError as error:
        raise ValueError(f"its external data {path} cannot be read: {error.strerror}") from None


def _within(model: Path, location: str) -> Path:
    """A model that is a link, as in a download cache, may have links to files beside its target."""
    path = model.parent / location
    named_inside = (
        location and not Path(location).is_absolute() and ".." not in Path(location).parts
    )
    target = path.resolve()
    leads_inside = target.is_relative_to(model.parent.resolve())
    if not (named_inside and (leads_inside or target.parent == model.resolve().parent)):
        raise ForbiddenModelError(f"its external data {location!r} is outside the model's folder")
    if path.exists() and not path.is_file():
        raise ForbiddenModelError(f"its external data {path} is not a file")
    return path
