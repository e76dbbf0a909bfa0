"""A model's tensors as arrays, from within it or from the files beside it."""

from __future__ import annotations

from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from faltung._arrays import Array
from faltung.onnx._messages import TensorProto, numpy_dtype, package
from faltung.onnx._values import FLOATS, is_plain

_TYPED_FIELDS = {"float32": "float_data", "int64": "int64_data"}


def to_array(tensor: Any, model: Path | None) -> Array:
    """Read-only where that saves a copy. `model` is the file that it came from."""
    try:
        dtype, shape = numpy_dtype(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {shape}")
        if dtype in FLOATS and _is_external(tensor):
            return _read(tensor, model, prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
        embed(tensor, model)
        if is_plain(dtype) and tensor.HasField("raw_data"):
            return np.frombuffer(tensor.raw_data, dtype).reshape(shape)
        if dtype.name in _TYPED_FIELDS:
            return np.array(getattr(tensor, _TYPED_FIELDS[dtype.name]), dtype).reshape(shape)
        array: Array = package().numpy_helper.to_array(tensor)
    except (ValueError, TypeError) as error:
        raise ValueError(f"tensor {tensor.name!r}: {error}") from None
    return array


def densified(sparse: Any, model: Path | None) -> Array:
    values, indices = to_array(sparse.values, model), to_array(sparse.indices, model)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.put(
        indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape), values
    )
    return dense


def embed(tensor: Any, model: Path | None) -> None:
    """Move external data into the tensor, so that nothing else follows its path."""
    if _is_external(tensor):
        tensor.raw_data = _read(tensor, model, None).tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _is_external(tensor: Any) -> bool:
    return bool(tensor.data_location == TensorProto.EXTERNAL)


def _read(tensor: Any, model: Path | None, expected: int | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if model is None:
        raise ValueError(f"its data is in {location!r}, so the model must be given by its path")
    path = _within(model, location)
    try:
        offset, size = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", size - offset if expected is None else expected))
        if expected not in (None, length):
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
        raise ValueError(f"its external data {location!r} is outside the model's folder")
    if path.exists() and not path.is_file():
        raise ValueError(f"its external data {path} is not a file")
    return path
