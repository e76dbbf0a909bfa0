"""A problem: all that is known of a convolution without its values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import mul
from typing import Any

from faltung.pickles import stored
from faltung.problem import layout
from faltung.problem.activation import Activation, ActivationLike, resolve_activation
from faltung.problem.checks import choice, device_name, flag, integer, integers
from faltung.problem.dtypes import BYTES, FLOATS, HALVES, dtype_among, summing_dtype
from faltung.problem.geometry import (
    SIZE_LIMIT,
    Padding,
    Pairs,
    PerAxis,
    Shape,
    check_ranks,
    make_geometry,
)
from faltung.problem.nest import Nest, make_nest
from faltung.problem.precision import in_bytes, in_halves
from faltung.problem.quantization import Encoding, Quantization, encoding_of
from faltung.problem.values import changed

# What each direction calls its two inputs, and which of x, w and y its result stands for.
INPUTS = {"forward": ("x", "w"), "dgrad": ("dy", "w"), "wgrad": ("x", "dy")}
_RESULTS = {"forward": "y", "dgrad": "x", "wgrad": "w"}


@stored("Problem")
@dataclass(frozen=True, init=False)
class Problem:
    """y = activation(conv(x, w) + bias + residual), or a gradient of it, as a hashable value.

    x_shape is (N, C, *spatial) and w_shape (K, C/groups, *kernel); with
    `data_format="channels_last"` they are (N, *spatial, C) and (*kernel, C/groups, K). N may be
    left out. The geometry is spelled as for `conv`, and reads back with one entry per axis.

    direction: "forward", "dgrad" for the gradient of x, or "wgrad" for that of w. In each, x, w
        and y are those of the convolution, and also stand for dx, dw and dy.
    transposed, output_padding: a `conv_transpose`, where w_shape is (C, K/groups, *kernel).
    bias, residual: whether the call has them.
    packed: whether the weights will come from `plan.pack`, so that packing costs a call nothing.
    memory_format: the memory order of x and y. "contiguous" is C order, and "channels_last" has
        the channels innermost. Weights and bias are in C order. A residual goes with the result.
    x_strides, w_strides, y_strides, residual_strides, bias_stride: any other layout, in elements.
        The residual's go with the shape of the result, and are zero where it is broadcast.
    dtype: that of all arrays, or "uint8" or "int8" for that of x in a quantised convolution.
    w_dtype, residual_dtype, quantization: for the latter. They default to "int8", the dtype of y,
        and exact sums in int32. The problem keeps no scales: a plan is given them at each call.
        Beside halves on a CPU, `w_dtype` may be "float32", and is then that of the bias too.
    device: where the arrays are: "cpu", or a GPU such as "cuda:1". "cuda" is the first.
    """

    x_shape: Shape
    w_shape: Shape
    y_shape: Shape = field(init=False)
    stride: Shape
    padding: Pairs
    dilation: Shape
    groups: int
    padding_mode: str
    transposed: bool
    output_padding: Shape
    direction: str
    dtype: str
    data_format: str
    memory_format: str
    bias: bool
    residual: bool
    activation: Activation | None
    packed: bool
    x_strides: Shape | None
    w_strides: Shape | None
    y_strides: Shape | None
    residual_strides: Shape | None
    bias_stride: int
    w_dtype: str | None
    residual_dtype: str | None
    quantization: Encoding | None
    device: str

    def __init__(
        self,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        transposed: bool = False,
        output_padding: PerAxis = 0,
        direction: str = "forward",
        dtype: Any = "float32",
        data_format: str = "channels_first",
        memory_format: str = "contiguous",
        bias: bool = False,
        residual: bool = False,
        activation: ActivationLike = None,
        packed: bool = False,
        x_strides: Sequence[int] | None = None,
        w_strides: Sequence[int] | None = None,
        y_strides: Sequence[int] | None = None,
        residual_strides: Sequence[int] | None = None,
        bias_stride: int = 1,
        w_dtype: Any = None,
        residual_dtype: Any = None,
        quantization: Quantization | Encoding | None = None,
        device: Any = "cpu",
    ) -> None:
        x_shape, w_shape = integers("x_shape", x_shape, 0), integers("w_shape", w_shape, 0)
        check_ranks("x", x_shape, w_shape)
        store = vars(self).update  # the way round being frozen
        store(
            x_shape=x_shape,
            w_shape=w_shape,
            transposed=flag("transposed", transposed),
            direction=choice("direction", direction, INPUTS),
            dtype=dtype_among("dtype", dtype, FLOATS + BYTES),
            data_format=choice("data_format", data_format, layout.DATA_FORMATS),
            memory_format=choice("memory_format", memory_format, layout.MEMORY_FORMATS),
            bias=flag("bias", bias),
            residual=flag("residual", residual),
            activation=resolve_activation(activation),
            packed=flag("packed", packed),
            bias_stride=integer("bias_stride", bias_stride),
            device=device_name(device),
        )
        if self.device != "cpu":
            dtype_among(f"the dtype, on {self.device},", self.dtype, ("float32", *HALVES))
        self._check_direction()
        encoding = quantization if isinstance(quantization, Encoding) else encoding_of(quantization)
        store(self._byte_settings(w_dtype, residual_dtype, encoding))
        weights, image = self._as_weights(w_shape), self._as_image(x_shape, batch=1)
        geometry = make_geometry(
            weights, stride, padding, dilation, groups, padding_mode, transposed, output_padding
        )
        y_shape = layout.place(geometry.output_shape(image)[not self.batched :], self.image_axes)
        geometry = geometry.resolved(image[2:])
        store(
            y_shape=y_shape,
            stride=geometry.stride,
            padding=geometry.padding,
            output_padding=geometry.output_padding,
            dilation=geometry.dilation,
            groups=geometry.groups,
            padding_mode=geometry.padding_mode,
            x_strides=_strides("x_strides", x_strides, x_shape),
            w_strides=_strides("w_strides", w_strides, w_shape),
            y_strides=_strides("y_strides", y_strides, y_shape),
        )
        store(residual_strides=_strides("residual_strides", residual_strides, self.result_shape))
        self._check_layouts()

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.w_shape) - 2

    @property
    def batched(self) -> bool:
        """Whether x and y have a batch axis."""
        return len(self.x_shape) == len(self.w_shape)

    @property
    def image_axes(self) -> Shape:
        """Where (N, C, *spatial) stand in x and y."""
        return layout.image_axes(self.rank, self.batched, self.data_format)

    @property
    def inputs(self) -> tuple[str, str]:
        """The names of the two arrays that are read, in the order that a call takes them."""
        return INPUTS[self.direction]

    @property
    def result(self) -> str:
        """Which of "x", "w" and "y" has the shape and strides of what is computed."""
        return _RESULTS[self.direction]

    @property
    def result_shape(self) -> Shape:
        """The shape of y, dx or dw."""
        return self.shape_of(self.result)

    def operand_of(self, argument: str) -> str:
        """What the problem calls an argument: "dy" is "y", and "out" is the result."""
        return {"dy": "y", "out": self.result}.get(argument, argument)

    def shape_of(self, argument: str) -> Shape:
        """The shape of "x", "w", "y", "dy", "bias", "residual" or "out"."""
        if argument == "bias":
            return self._as_image(self.y_shape)[1:2]
        operand = self.result if argument == "residual" else self.operand_of(argument)
        return {"x": self.x_shape, "w": self.w_shape, "y": self.y_shape}[operand]

    def dtype_of(self, argument: str) -> str:
        """The dtype of "x", "w", "y", "dy", "bias", "residual" or "out"."""
        if self.quantization is None:
            is_learnt = argument == "bias" or self._is_weights(self.operand_of(argument))
            return (self.w_dtype if is_learnt else None) or self.dtype
        y = self.quantization.y_dtype
        dtypes = {"w": self.w_dtype, "y": y, "bias": "int32", "residual": self.residual_dtype or y}
        return dtypes.get(self.operand_of(argument)) or self.dtype

    def strides_of(self, argument: str) -> Shape:
        """The strides of "x", "w", "y", "dy", "bias", "residual" or "out", in elements."""
        operand, shape = self.operand_of(argument), self.shape_of(argument)
        given = (self.bias_stride,) if operand == "bias" else getattr(self, f"{operand}_strides")
        if given is not None:
            return tuple(given)
        if self._is_weights(operand) or self.memory_format == "contiguous":
            return layout.strides_in_order(shape, range(len(shape)))
        order = layout.channels_innermost(self.image_axes, self.batched)
        return layout.strides_in_order(shape, order)

    def laid_out(self, strides: Mapping[str, Shape]) -> Problem:
        """With these strides for x, w and y, and with a bias and a residual if they have some."""
        problem = changed(
            self,
            bias="bias" in strides,
            residual="residual" in strides,
            bias_stride=strides.get("bias", (1,))[0],
            **{f"{name}_strides": strides.get(name) for name in ("x", "w", "y", "residual")},
        )
        problem._check_layouts()
        return problem

    def nest(self) -> Nest:
        """The canonical form, which is all that algorithms see."""
        # A transposed convolution is the data gradient of the one that takes its y to its x.
        x, y = ("y", "x") if self.transposed else ("x", "y")
        nest = make_nest(
            dtype=summing_dtype(self.dtype),
            x_shape=self._as_image(self.shape_of(x), batch=1),
            w_shape=self._as_weights(self.w_shape),
            y_shape=self._as_image(self.shape_of(y), batch=1),
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            padding_mode=self.padding_mode,
            activation=self.activation,
            x_strides=self._ordered_steps(x),
            w_strides=self._ordered_steps("w"),
            y_strides=self._ordered_steps(y),
            bias_stride=self._steps("bias")[0] if self.bias else None,
            residual_strides=self._ordered_steps("residual") if self.residual else None,
            direction="dgrad" if self.transposed else self.direction,
        )
        if self.quantization:
            return in_bytes(nest, self.quantization, *map(self.dtype_of, ("x", "w", "residual")))
        if self.dtype not in HALVES:
            return nest
        return in_halves(nest, *map(self.dtype_of, (*self.inputs, "out", "bias", "residual")))

    def _byte_settings(self, w: Any, residual: Any, encoding: Encoding | None) -> dict[str, Any]:
        if self.dtype not in BYTES:
            settings = {"w_dtype": w, "residual_dtype": residual, "quantization": encoding}
            given = [name for name, value in settings.items() if value is not None]
            if given == ["w_dtype"] and self.dtype in HALVES and self.device == "cpu":
                return settings | {"w_dtype": dtype_among("w_dtype", w, ["float32"])}
            for name in given:
                raise TypeError(f"{name} is for uint8 and int8, but the dtype is {self.dtype}")
            return settings
        if self.direction != "forward":
            raise TypeError(f"gradients take floating-point arrays, got {self.dtype}")
        encoding = encoding or Encoding()
        w = dtype_among(
            f"the dtype of w, with x in {self.dtype},", "int8" if w is None else w, BYTES
        )
        if residual is None and self.residual:
            residual = encoding.y_dtype or self.dtype
        if residual is not None:
            residual = encoding.checked_residual(residual)
        encoding = encoding.checked(self.dtype, w, residual, self.activation)
        return {"w_dtype": w, "residual_dtype": residual, "quantization": encoding}

    def _is_weights(self, operand: str) -> bool:
        return (self.result if operand == "residual" else operand) == "w"

    def _steps(self, operand: str) -> Shape:
        return layout.significant(self.shape_of(operand), self.strides_of(operand))

    def _ordered_steps(self, operand: str) -> Shape:
        steps = self._steps(operand)
        return self._as_weights(steps) if self._is_weights(operand) else self._as_image(steps)

    def _as_image(self, values: Shape, batch: int = 0) -> Shape:
        return layout.as_image(values, self.rank, self.data_format, batch)

    def _as_weights(self, values: Shape) -> Shape:
        return layout.as_weights(values, self.data_format)

    def _check_direction(self) -> None:
        for name in ("transposed", "bias", "activation"):
            if getattr(self, name) and self.direction != "forward":
                raise ValueError(f"{name} needs direction='forward', got {self.direction!r}")
        if self.packed and self.direction == "wgrad":
            raise ValueError("packed must be False with direction='wgrad', which reads no weights")

    def _check_layouts(self) -> None:
        if self.residual_strides is not None and not self.residual:
            raise ValueError("residual_strides needs residual=True")
        result = self.result
        strides = getattr(self, f"{result}_strides")
        if strides and layout.may_overlap_itself(self.result_shape, strides):
            raise ValueError(
                f"{result}_strides {strides} make elements of {result} overlap, "
                f"at shape {self.result_shape}"
            )
        backwards = self.transposed or self.direction == "dgrad"
        for operand in ("x", "w", "y", "bias", "residual"):
            given = self.bias if operand == "bias" else getattr(self, f"{operand}_strides")
            if not (given or (backwards and operand in ("x", "y"))):
                continue  # the geometry has checked dense sizes
            steps, extents = self._steps(operand), self._extents(operand)
            if self.device != "cpu" and min(steps) < 0:
                raise ValueError(f"the strides of {operand} must not be negative on a GPU: {steps}")
            if sum(map(mul, extents, map(abs, steps))) > SIZE_LIMIT:
                raise ValueError(
                    f"the strides of {operand} are too large for 64-bit offsets: {steps}"
                )

    def _extents(self, operand: str) -> list[int]:
        """Kernels form the addresses of padding too, around the image that they slide over."""
        extents = list(self.shape_of(operand))
        if operand == self.operand_of(self.inputs[0]):
            backwards = self.transposed or self.direction == "dgrad"
            kernel = self._as_weights(self.w_shape)[2:]
            for axis, pair, taps, gap in zip(
                self.image_axes[-self.rank :], self.padding, kernel, self.dilation, strict=True
            ):
                extents[axis] += sum(pair) + backwards * 2 * (taps - 1) * gap
        return extents


def _strides(name: str, strides: Sequence[int] | None, shape: Shape) -> Shape | None:
    if strides is None:
        return None
    checked = integers(name, strides)
    if len(checked) != len(shape):
        raise ValueError(f"{name} must have one entry per axis of shape {shape}, got {checked}")
    return checked
