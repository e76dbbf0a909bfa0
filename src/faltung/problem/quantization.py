"""What the integers of an int8 convolution stand for: real = scale * (integer - zero_point)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np

from faltung.pickles import stored
from faltung.problem.activation import Activation
from faltung.problem.checks import integer
from faltung.problem.dtypes import BYTE_RANGES, BYTES, dtype_among

Numbers = np.ndarray[Any, np.dtype[Any]]
_SCALE_FREE = ("relu", "leaky_relu")  # f(a * x) = a * f(x), for a positive a


class Factor(IntEnum):
    """The float32 words of the table that kernels read."""

    RESULT = 0
    RESIDUAL = 1
    SUM = 2
    CHANNELS = 16  # a factor for each output channel, and then its weights' zero point, as int32


@stored("Encoding")
@dataclass(frozen=True)
class Encoding:
    """All of a quantisation but its scales, which a plan does not depend on.

    `w_zero` is None where it differs between channels, and `y_dtype` where it is that of x. With
    `sum_levels`, the scaled sum is rounded to an integer between them before the residual is added.
    """

    x_zero: int = 0
    w_zero: int | None = 0
    y_zero: int = 0
    residual_zero: int = 0
    y_dtype: str | None = "int32"
    scaled_residual: bool = False
    sum_levels: tuple[int, int] | None = None

    @property
    def has_table(self) -> bool:
        return self.y_dtype != "int32" or self.w_zero is None

    def checked(
        self, x: str, w: str, residual: str | None, activation: Activation | None
    ) -> Encoding:
        """For arrays of these dtypes."""
        y = self.y_dtype or x
        for name, zero, dtype in (
            ("x", self.x_zero, x),
            ("w", self.w_zero, w),
            ("y", self.y_zero, y),
            ("residual", self.residual_zero, residual),
        ):
            if zero is not None and dtype in BYTES:
                _check_zero_points(name, zero, zero, dtype)
        if y == "int32" and activation and activation.kind != "relu":
            raise ValueError(
                "activation must be 'relu' or None for a result in int32; "
                "give x_scale and w_scale for the others"
            )
        return replace(self, y_dtype=y)

    def checked_residual(self, dtype: Any) -> str:
        if self.scaled_residual:
            return dtype_among("the dtype of residual, with a residual_scale,", dtype, BYTES)
        wide = "int32" if self.y_dtype == "int32" else "float32"
        return dtype_among("the dtype of residual, without a residual_scale,", dtype, [wide])


@stored("Quantization")
class Quantization:
    """The scales and zero points of a convolution of uint8 or int8 arrays.

    Each array stands for scale * (array - zero_point), so padding holds `x_zero_point`. The bias is
    int32, in units of x_scale * w_scale. `w_scale` and `w_zero_point` are numbers, or have shape
    (K,), with an entry for each output channel. What is given decides the result:

    no scales: int32, the exact sum plus the bias and an int32 residual.
    x_scale and w_scale: float32, activation(real sum + residual).
    y_scale too: that, over y_scale, rounded half to even, plus `y_zero_point`, and saturated to
        `y_dtype`, which is uint8 or int8 and by default the dtype of x.

    With scales, a residual is float32, or else uint8 or int8 with its `residual_scale`. The values
    are copied, so later changes to the arguments do not reach it.
    """

    def __init__(
        self,
        *,
        x_scale: float | None = None,
        x_zero_point: int = 0,
        w_scale: Any = None,
        w_zero_point: Any = 0,
        y_scale: float | None = None,
        y_zero_point: int = 0,
        y_dtype: Any = None,
        residual_scale: float | None = None,
        residual_zero_point: int = 0,
    ) -> None:
        given = {"x": x_scale, "w": w_scale, "y": y_scale, "residual": residual_scale}
        self._scales = {name: _scale(name, s) for name, s in given.items() if s is not None}
        if self._scales and (missing := sorted({"x", "w"} - self._scales.keys())):
            raise ValueError(f"{next(iter(self._scales))}_scale needs {missing[-1]}_scale too")
        self._w_zeros = zeros = _numbers("w_zero_point", w_zero_point, "iu", "integers", True)
        y_zero, residual_zero = (
            _zero_point("y", y_zero_point),
            _zero_point("residual", residual_zero_point),
        )
        for name, zero in (("y", y_zero), ("residual", residual_zero)):
            if zero and name not in self._scales:
                raise ValueError(f"{name}_zero_point needs {name}_scale")
        self._encoding = Encoding(
            _zero_point("x", x_zero_point),
            int(zeros[0]) if (zeros == zeros[0]).all() else None,
            y_zero,
            residual_zero,
            self._result_dtype(y_dtype),
            "residual" in self._scales,
        )
        self._latest: tuple[object, Numbers | None] = None, None

    def __repr__(self) -> str:
        encoding = self._encoding
        zeros = {"x": encoding.x_zero, "y": encoding.y_zero, "residual": encoding.residual_zero}
        numbers: dict[str, Any] = {f"{name}_scale": s for name, s in self._scales.items()}
        numbers |= {
            f"{n}_zero_point": np.ravel(z) for n, z in (zeros | {"w": self._w_zeros}).items()
        }
        words = [
            f"{name}={values[0]:.7g}" if len(values) == 1 else f"{name}=<{len(values)} channels>"
            for name, values in sorted(numbers.items())
            if values.any()
        ]
        return f"Quantization({', '.join([*words, f'y_dtype={encoding.y_dtype!r}'])})"

    def _result_dtype(self, given: Any) -> str | None:
        if "y" in self._scales:
            return None if given is None else dtype_among("y_dtype, with a y_scale,", given, BYTES)
        implied, reason = ("float32", "no y_scale") if self._scales else ("int32", "no scales")
        return dtype_among(
            f"y_dtype, with {reason},", implied if given is None else given, [implied]
        )

    def _rounding_its_sum(self, scale: float, zero_point: int, dtype: str) -> Quantization:
        """As in a model that quantises a convolution's result before it adds the residual."""
        copy, (low, high) = object.__new__(Quantization), BYTE_RANGES[dtype]
        levels = low - zero_point, high - zero_point
        copy._scales = self._scales | {"sum": _scale("sum", scale)}
        copy._encoding = replace(self._encoding, sum_levels=levels)
        copy._w_zeros, copy._latest = self._w_zeros, (None, None)
        return copy

    def _table(self, channels: int, w_dtype: str, activation: Activation | None) -> Numbers | None:
        """What kernels read as they run, laid out as `Factor` says."""
        key, table = self._latest
        if key != (wanted := (channels, w_dtype, activation)):
            table = self._make_table(*wanted)
            self._latest = wanted, table
        return table

    def _make_table(
        self, channels: int, w_dtype: str, activation: Activation | None
    ) -> Numbers | None:
        def scale(name: str) -> Numbers:
            return self._scales.get(name, np.ones(1, np.float32))

        zeros = self._w_zeros
        for name, values in (("w_scale", scale("w")), ("w_zero_point", zeros)):
            if len(values) not in (1, channels):
                raise ValueError(
                    f"{name} must be a number or have shape {(channels,)}, got {values.shape}"
                )
        _check_zero_points("w", zeros.min(), zeros.max(), w_dtype)
        if not self._encoding.has_table:
            return None
        table, end = (
            np.zeros(Factor.CHANNELS + 2 * channels, np.float32),
            Factor.CHANNELS + channels,
        )
        unit = scale("y") if rescales_first(activation) else np.ones(1, np.float32)
        with np.errstate(all="ignore"):
            table[: Factor.SUM + 1] = np.concatenate(
                [unit / scale("y"), scale("residual") / unit, self._scales.get("sum", unit) / unit]
            )
            table[Factor.CHANNELS : end] = scale("x") * scale("w") / self._scales.get("sum", unit)
        if not np.isfinite(table).all():
            raise ValueError(f"the ratios of the scales must be finite in float32, got {self}")
        table[end:].view(np.int32)[:] = zeros
        return table


def encoding_of(quantization: object) -> Encoding | None:
    if isinstance(quantization, Quantization):
        return quantization._encoding
    if quantization is None:
        return None
    raise TypeError(
        f"quantization must be a faltung.Quantization or None, got {type(quantization).__name__}"
    )


def channel_zero_points(quantization: Quantization | None) -> bytes | None:
    """Those of the weights, as a key, if they differ between channels: `Encoding` then has none."""
    if quantization is None or quantization._encoding.w_zero is not None:
        return None
    return quantization._w_zeros.astype(np.int32).tobytes()


def rescales_first(activation: Activation | None) -> bool:
    """Whether the channels' factors take in y_scale too, which saves a multiplication."""
    return activation is None or activation.kind in _SCALE_FREE


def magnitude(dtype: str, zero: int | None) -> int:
    """The most that a byte can differ from its zero point. None stands for any zero point."""
    low, high = BYTE_RANGES[dtype]
    return high - low if zero is None else max(high - zero, zero - low)


def _numbers(name: str, value: Any, kinds: str, what: str, by_channel: bool) -> Numbers:
    try:
        values = np.asarray(value).copy()
    except (TypeError, ValueError, RuntimeError):
        values = np.array(None)
    if values.dtype.kind not in kinds:
        raise TypeError(f"{name} must hold {what}, got {value!r}")
    if values.size != 1 and not (by_channel and values.ndim == 1 and values.size):
        shapes = "a number or have shape (K,)" if by_channel else "a single number"
        raise ValueError(f"{name} must be {shapes}, got shape {values.shape}")
    return values.reshape(-1)


def _scale(operand: str, value: Any) -> Numbers:
    given = _numbers(f"{operand}_scale", value, "iuf", "real numbers", operand == "w")
    with np.errstate(all="ignore"):
        scales = given.astype(np.float32)
    if len(invalid := given[~((scales > 0) & np.isfinite(scales))]):
        raise ValueError(
            f"{operand}_scale must be positive and finite in float32, got {invalid[0]}"
        )
    return scales


def _zero_point(operand: str, value: Any) -> int:
    name = f"{operand}_zero_point"
    return integer(name, _numbers(name, value, "iu", "an integer", False)[0])


def _check_zero_points(operand: str, least: int, most: int, dtype: str) -> None:
    low, high = BYTE_RANGES[dtype]
    if least < low or most > high:
        raise ValueError(
            f"{operand}_zero_point must be from {low} to {high} for {dtype}, "
            f"got {least if least < low else most}"
        )
