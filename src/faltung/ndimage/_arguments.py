"""The arguments that the filters share. Errors have SciPy's types, and begin with its words."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from faltung.api.arrays import Array
from faltung.problem.geometry import NDIMAGE_MODES

T = TypeVar("T")
PerAxis: TypeAlias = T | Sequence[T]
Axes: TypeAlias = int | Iterable[int] | None
Output: TypeAlias = Array | DTypeLike | None


class ArgumentError(ValueError, RuntimeError):
    """A bad value, for which SciPy raises `RuntimeError`."""


class DtypeError(TypeError, RuntimeError):
    """A bad dtype, for which SciPy raises `RuntimeError`."""


def chosen_axes(axes: Axes, ndim: int) -> Sequence[int]:
    """Not negative, and in the order given."""
    if axes is None:
        return range(ndim)
    given = [whole("each of axes", axis) for axis in (axes if np.iterable(axes) else [axes])]
    if not all(-ndim <= axis < ndim for axis in given):
        raise np.exceptions.AxisError(f"axes={axes!r} is out of range for an input of {ndim} axes")
    chosen = [axis % ndim for axis in given]
    if len(set(chosen)) < len(chosen):
        raise ValueError(f"axes must be unique, got {axes!r}")
    return chosen


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    if not _is_many(value):
        return [value] * count
    values = list(value)
    if len(values) != count:
        raise ArgumentError(
            "sequence argument must have length equal to input rank: "
            f"{name} has {len(values)} entries for {count} axes"
        )
    return values


def whole(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an integer, and {value!r} cannot be interpreted as an integer"
        ) from None


def padding_mode(mode: object) -> str:
    if isinstance(mode, str) and mode in NDIMAGE_MODES:
        return NDIMAGE_MODES[mode]
    raise ArgumentError(f"mode must be one of {', '.join(map(repr, NDIMAGE_MODES))}, got {mode!r}")


def centre(taps: int, origin: int) -> int:
    """The tap that lies on the output's own position."""
    tap = taps // 2 + whole("origin", origin)
    if not 0 <= tap < taps:
        raise ValueError(
            f"origin must be from {-(taps // 2)} to {(taps - 1) // 2} for {taps} weights, "
            f"got {origin}"
        )
    return tap


def _is_many(value: Any) -> bool:
    return not isinstance(value, int | float | str | None) and np.iterable(value)
