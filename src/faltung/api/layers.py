"""Convolution as a layer, which prepares its weights once."""

from __future__ import annotations

from functools import partial
from typing import Any

from faltung.api.arrays import Array, deliver, readable, writable
from faltung.api.call import Call, describe, signature
from faltung.api.dispatch import choose_call
from faltung.api.entries import entry_point
from faltung.api.packings import Packings
from faltung.api.plan import Plan
from faltung.pickles import stored
from faltung.planner.cache import plan_cache
from faltung.problem import layout
from faltung.problem.activation import ActivationLike, resolve_activation
from faltung.problem.checks import choice
from faltung.problem.dtypes import BYTES, FLOATS, dtype_among
from faltung.problem.geometry import Padding, PerAxis, check_weight_shape, make_geometry
from faltung.problem.options import current_options
from faltung.problem.quantization import Quantization, encoding_of


class _Layer:
    """A snapshot of weights, the settings that go with them, and their latest packings."""

    def __init__(
        self,
        w: Any,
        bias: Any,
        activation: ActivationLike,
        data_format: str,
        quantization: Quantization | None,
        **sliding: Any,
    ) -> None:
        self._w = readable("w", w, True).copy(order="C")
        self._bias = None if bias is None else readable("bias", bias, True).copy()
        dtype = dtype_among("the dtype of w", self._w.dtype, FLOATS + BYTES)
        check_weight_shape(self._w.shape)
        choice("data_format", data_format, layout.DATA_FORMATS)
        geometry = make_geometry(layout.as_weights(self._w.shape, data_format), **sliding)
        outputs, device = geometry.channels[1], self._w.device
        if self._bias is not None:
            _check_bias(self._bias, self._w, outputs)
        activation = resolve_activation(activation)
        self._settings = {
            **{name: getattr(geometry, name) for name in sliding},
            "activation": activation,
            "data_format": data_format,
        }
        self._table = None
        if encoding := encoding_of(quantization):
            dtype_among("the dtype of w, with a quantization,", dtype, BYTES)
            assert quantization
            self._settings["quantization"] = encoding
            self._table = quantization._table(outputs, dtype, activation)
        # Layers that differ in values alone share plans by this text, which hashes only once.
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings.items())
        self._text = f"w={dtype}{list(self._w.shape)}, bias={bias is not None}, {settings}"
        if device != "cpu":
            self._text += f", device={device}"
        self._packings = Packings(on_gpu=device != "cpu")

    @entry_point
    def __call__(self, x: Any, residual: Any = None, out: Any = None) -> Any:
        """activation(conv(x, w) + bias + residual): (N, C, *spatial) to (N, K, *spatial)."""
        image = readable("x", x, True)
        residual = None if residual is None else readable("residual", residual, True)
        target = None if out is None else writable(out, True)
        call = self._call_for(image, residual, target)
        packed = self._packings.get(call.packing, call.pack, self._w, self._table)
        y = call.run_for(x, image, packed, self._bias, residual, target, 0, self._table)
        return deliver(y, x, out)

    def plan(self, x: Any, residual: Any = None, out: Any = None) -> Plan:
        """The plan that a call on this (N, C, *spatial) runs under the current options."""
        residual = None if residual is None else readable("residual", residual, True)
        target = None if out is None else writable(out, True)
        return Plan(self._call_for(readable("x", x, True), residual, target))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._text})"

    def _call_for(self, x: Array, residual: Array | None, out: Array | None) -> Call:
        options = current_options()
        key = self._text, signature(x), signature(residual), signature(out), options
        call: Call | None = plan_cache.get(key)
        if call is None:
            if self._w.dtype.name in BYTES:
                dtype_among(f"the dtype of x, with w in {self._w.dtype},", x.dtype, BYTES)
            elif x.dtype != self._w.dtype:
                raise TypeError(f"x must have the layer's dtype, {self._w.dtype}, got {x.dtype}")
            problem = describe(x, self._w, self._bias, residual, out, packed=True, **self._settings)
            call = plan_cache.build(key, partial(choose_call, problem, options))
        return call


def _check_bias(bias: Array, w: Array, outputs: int) -> None:
    if w.dtype.name in BYTES:
        dtype_among(f"the dtype of bias, with w in {w.dtype},", bias.dtype, ["int32"])
    elif bias.dtype != w.dtype:
        raise TypeError(f"bias must have the dtype of w, {w.dtype}, got {bias.dtype}")
    if bias.device != w.device:
        raise ValueError(f"bias must be on the device of w, {w.device}, got {bias.device}")
    if bias.shape != (outputs,):
        raise ValueError(f"bias must have shape {(outputs,)}, got {bias.shape}")


@stored("Conv")
class Conv(_Layer):
    """A convolution with a snapshot of its weights, for inputs of any size.

    w is (K, C/groups, *kernel) and bias (K,); the keywords are those of `conv`. Both arrays are
    copied, so later changes to them do not reach the layer. The weights are packed for the chosen
    algorithm on first use. Options are read at each call. A layer is thread-safe, and pickles.
    """

    def __init__(
        self,
        w: Any,
        bias: Any = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        activation: ActivationLike = None,
        data_format: str = "channels_first",
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(
            w,
            bias,
            activation,
            data_format,
            quantization,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            padding_mode=padding_mode,
        )


@stored("ConvTranspose")
class ConvTranspose(_Layer):
    """As `Conv`, for `conv_transpose`: w is (C, K/groups, *kernel) and bias (K,)."""

    def __init__(
        self,
        w: Any,
        bias: Any = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        activation: ActivationLike = None,
        data_format: str = "channels_first",
        quantization: Quantization | None = None,
    ) -> None:
        super().__init__(
            w,
            bias,
            activation,
            data_format,
            quantization,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            padding_mode=padding_mode,
            transposed=True,
            output_padding=output_padding,
        )
