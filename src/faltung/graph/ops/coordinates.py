"""Where the outputs of a resize lie in its input.

A tie falls on another pixel in another precision or order, and far along an axis the weights
change too. So each host's arithmetic is here, step by step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from faltung.api.arrays import Array

COORDINATES = (
    "half_pixel",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
    "align_corners",
    "asymmetric",
)
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
}
# The coordinates and the rounding of PyTorch's modes.
PYTORCH_NEAREST = {
    "nearest": ("asymmetric", "floor"),
    "nearest-exact": ("half_pixel", "round_prefer_ceil"),
}
_TIE = np.float32(1e-6)  # ONNX Runtime takes a fraction this near to a half for one
_SINGLE = np.float32


class Axis(NamedTuple):
    """`rounding` is None unless the nearest input is wanted."""

    size: int
    outputs: int
    scale: float | None
    coordinates: str
    rounding: str | None


def in_float64(axis: Axis) -> Array:
    """Dividing last keeps whole numbers whole."""
    size, outputs, scale, coordinates, rounding = axis
    index = np.arange(outputs, dtype=np.float64)
    old, new = (size, outputs) if scale is None else (1, scale)
    if coordinates == "asymmetric":
        places = index * old / new
    elif coordinates == "align_corners" or (coordinates == "pytorch_half_pixel" and outputs == 1):
        places = index * (size - 1) / max(outputs - 1, 1)
    else:
        shift = (size - outputs * old / new) / 2 * (coordinates == "half_pixel_symmetric")
        places = (index + 0.5) * old / new - 0.5 + shift
    return ROUNDINGS[rounding](places) if rounding else places


def as_onnxruntime(axis: Axis) -> Array:
    """It divides by the scale, in float32."""
    size, outputs = _SINGLE(axis.size), _SINGLE(axis.outputs)
    index = np.arange(axis.outputs).astype(_SINGLE)
    scale = outputs / size if axis.scale is None else _SINGLE(axis.scale)
    if scale == 1:
        return np.arange(axis.outputs, dtype=np.float64)
    if axis.coordinates == "asymmetric":
        places = index / scale
    elif axis.coordinates == "half_pixel_symmetric":
        shift = size / 2 * (1 - outputs / (scale * size))
        places = (shift + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(_SINGLE)
    elif axis.coordinates != "half_pixel" and outputs == 1:
        places = index
    elif axis.coordinates == "align_corners":
        places = index * (size - 1) / (outputs - 1)
    else:
        places = (index + 0.5) / scale - 0.5
    if axis.rounding and axis.rounding.startswith("round"):
        middle = np.floor(places) + _SINGLE(0.5)
        places = np.where(abs(places - middle) <= _TIE, middle, places)
    places = places.astype(np.float64)
    return ROUNDINGS[axis.rounding](places) if axis.rounding else places


def as_pytorch(axis: Axis) -> Array:
    """It multiplies by the inverse of the scale, in float32."""
    size, outputs, scale, coordinates, rounding = axis
    index = np.arange(outputs, dtype=np.float64)
    if coordinates == "align_corners":
        step = _SINGLE(size - 1) / _SINGLE(max(outputs - 1, 1))
    else:
        step = _SINGLE(size) / _SINGLE(outputs) if scale is None else _SINGLE(1 / scale)
    if coordinates != "half_pixel":
        places = index.astype(_SINGLE) * step
    elif rounding:
        places = ((index + 0.5) * step).astype(_SINGLE)
    else:  # by a fused multiply and add
        places = ((index.astype(_SINGLE) + 0.5).astype(np.float64) * step - 0.5).astype(_SINGLE)
    return (np.floor(places) if rounding else places).astype(np.float64)


ARITHMETICS = {"float64": in_float64, "onnxruntime": as_onnxruntime, "pytorch": as_pytorch}
