"""Convolution in any direction, and the linear layer, with all that can be fused around them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.node import Inferred, Op
from faltung.graph.ops.channels import channels_last
from faltung.graph.ops.padding import Pad
from faltung.graph.ops.quantized import ByteOperands
from faltung.graph.placed import Placed
from faltung.graph.site import Site
from faltung.graph.sizes import Extents, agreed, are_known, broadcast
from faltung.jit.integers import Const
from faltung.kernels.formulas import specialise_formula
from faltung.pickles import stored
from faltung.problem import inference
from faltung.problem.activation import Activation
from faltung.problem.dtypes import FLOAT32, summing_dtype
from faltung.problem.errors import UnsupportedError
from faltung.problem.formula import Formula, Term, operand, result
from faltung.problem.frozen import dataclass
from faltung.problem.geometry import Geometry, check_weight_shape, make_geometry
from faltung.problem.layout import significant
from faltung.problem.nest import Nest, Prologue, Shape, make_nest
from faltung.problem.precision import in_bytes, in_halves
from faltung.problem.quantization import magnitude
from faltung.problem.values import changed

_STAND_IN = 5040  # for a spatial size that is not known yet; any usual stride divides it
MOST_LINEAR_AXES = 5


@stored("graph.Sliding")
@dataclass(frozen=True)
class Sliding:
    """The keywords of the functions, as given."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    padding_mode: str = "zeros"


@stored("graph.Convolution")
@dataclass(frozen=True)
class Convolution(Op):
    """activation(product(input_activation(x), w) + bias + residual). Absent inputs are left out.

    `kind` is "forward", "transposed", "dgrad", "wgrad" or "linear". A gradient has its operands in
    the places of x and w, and may be given its `shape`. With `bytes`, x and w are bytes and the
    bias is int32. A `prologue` takes the place of the input's activation: it is a formula of x and
    of the rows of a table of shape (N or 1, rows * C, 1, ...), which follows the bias.
    `in_bfloat16`, x and w may be rounded to that whatever the options.
    """

    kind: str
    sliding: Sliding = Sliding()
    output_padding: Any = 0
    shape: Extents | None = None
    bias: bool = False
    residual: bool = False
    activation: Activation | None = None
    input_activation: Activation | None = None
    bytes: ByteOperands | None = None
    in_bfloat16: bool = False
    residual_last: bool = False  # after the activation
    prologue: Formula | None = None

    @property
    def is_gradient(self) -> bool:
        return self.kind in ("dgrad", "wgrad")

    @property
    def x_zero(self) -> float:
        """What its padding holds."""
        return float(self.bytes.x.zero) if self.bytes else 0.0

    def geometry(self, w_shape: Any) -> Geometry:
        return _geometry(self.sliding, w_shape, self.kind, self.output_padding)

    def infer(self, *shapes: Extents) -> Inferred:
        own: Any = self.product_shape(*shapes)
        return broadcast(own, shapes[-1]) if self.residual else own

    def product_shape(self, *shapes: Extents) -> Inferred:
        """Before it is broadcast with the residual."""
        x, w = shapes[:2]
        if self.kind != "wgrad" and not are_known(w):
            raise ValueError(f"w must have a fixed shape, got {w}")
        if self.kind == "linear":
            if len(w) != 2 or not 1 <= len(x) <= MOST_LINEAR_AXES:
                raise ValueError(
                    f"x must be (..., C) with at most 5 axes and w (K, C), got {x} and {w}"
                )
            check_weight_shape((*w, 1))  # type: ignore[arg-type]
            agreed("the features of x and of w", (x[-1], w[1]))
            own: Any = [*x[:-1], w[0]]
            channels = w[0]
        elif len(x) != len(w):
            raise ValueError(f"both operands must have a batch and as many axes, got {x} and {w}")
        else:
            own = list(self._gradient_shape(x, w) if self.is_gradient else self._output_shape(x, w))
            channels = own[1]
        if self.bias and shapes[2] != (channels,):
            raise ValueError(f"bias must have shape {(channels,)}, got {shapes[2]}")
        return tuple(own)

    def products(self, shape: Shape, *shapes: Shape) -> int:
        x, w = shapes[:2]
        outputs, weights = {"transposed": (x, w), "dgrad": (x, w), "wgrad": (w, shape)}.get(
            self.kind, (shape, w)
        )
        return prod(outputs) * prod(weights[1:])

    def check_bytes(self, w_shape: Any, w_dtype: str) -> None:
        """Raise now what would be raised at any size."""
        assert self.bytes
        x, encoding = self.bytes.x, self.bytes.quantization._encoding
        encoding.checked(x.dtype, w_dtype, None, self.activation)
        self._table(w_shape, w_dtype)
        terms = prod(w_shape) // self._channels(w_shape)
        if terms * magnitude(x.dtype, x.zero) * magnitude(w_dtype, encoding.w_zero) >= 1 << 31:
            raise UnsupportedError(
                f"a sum of {terms} products could overflow int32; split the input channels"
            )

    def assumption(self, first: Extents, second: Extents) -> str | None:
        """What a gradient's shape rests on, as far as it can be told."""
        return None if self.shape is not None else self._solve(*map(_stand_ins, (first, second)))[2]

    def lower(self, site: Site, *inputs: Placed) -> Placed:
        x, w, *rest = inputs
        if self.kind == "forward" and (pad := self._impossible_padding(x.shape, w.shape)):
            padded = site.temporary(tuple(pad.infer(x.shape)), x.order, x.dtype)  # type: ignore[arg-type]
            sliding = replace(self.sliding, padding=0, padding_mode="zeros")
            op = replace(self, sliding=sliding)
            if 0 in x.shape:  # zeros must stay zeros
                op = replace(op, input_activation=None, prologue=None)
            return op.lower(site, pad.write(site, x, padded), w, *rest)
        if self.residual and (own := self._own_shape(site, inputs)) != site.shape:
            return self._lower_apart(site, own, inputs)
        order = tuple(range(len(site.shape)))
        if self.kind not in ("linear", "wgrad"):
            order = channels_last(site.shape)
        y = site.result(order, reusable=[len(inputs) - 1] if self.residual else [])
        self._launch(site, x, w, rest, y)
        return y

    def _impossible_padding(self, x: Shape, w: Shape) -> Pad | None:
        """A pad that was fused may find an image that is too small for a convolution to pad."""
        mode = self.sliding.padding_mode
        if mode == "zeros" and 0 not in x[2:]:
            return None
        pairs = self.geometry(w).padding_for(x[2:])
        if all(max(pair) < size for pair, size in zip(pairs, x[2:], strict=True)):
            return None
        return Pad(((0, 0), (0, 0), *pairs), "constant" if mode == "zeros" else mode, self.x_zero)

    def _channels(self, w_shape: Shape) -> int:
        return w_shape[0] if self.kind == "linear" else self.geometry(w_shape).channels[1]

    def _table(self, w_shape: Shape, w_dtype: str) -> Array | None:
        if not self.bytes:
            return None
        return self.bytes.quantization._table(self._channels(w_shape), w_dtype, self.activation)

    def _own_shape(self, site: Site, inputs: tuple[Placed, ...]) -> Shape:
        shapes = tuple(each.shape for each in inputs[:-1])
        return site.memo((self, shapes), lambda: tuple(self.product_shape(*shapes)))  # type: ignore[arg-type]

    def _lower_apart(self, site: Site, own: Shape, inputs: tuple[Placed, ...]) -> Placed:
        """At this size, it is the product that is broadcast to the residual."""
        given = self.bytes
        product = site.temporary(own, tuple(range(len(own))), FLOAT32 if given else None)
        in_floats = given and replace(given, residual=None, y=None)
        before, after = (self.activation, None) if self.residual_last else (None, self.activation)
        bare = replace(
            self, residual=False, residual_last=False, activation=before, bytes=in_floats
        )
        bare._launch(site, inputs[0], inputs[1], list(inputs[2:-1]), product)
        first, last = Term("copy", (operand(1),)), Term("copy", (result(2),))
        terms = (
            given.residual.dequantizing(operand(1)) if given and given.residual else first,
            Term("add", (operand(0), result(0))),
            Term(after or "copy", (result(1),)),
            given.y.quantizing(result(2)) if given and given.y else last,
        )
        y = site.result(inputs[-1].broadcast(site.shape).order)
        site.map(terms, [each.broadcast(site.shape) for each in (product, inputs[-1])], y)
        return y

    def _launch(self, site: Site, x: Placed, w: Placed, rest: list[Placed], y: Placed) -> None:
        bias = rest[0] if self.bias else None
        residual = rest[-1].broadcast(y.shape) if self.residual else None
        if 0 in y.shape:
            return
        table = self._table(w.shape, w.dtype.name)
        numbers = None if table is None else site.constant(table)
        if self.prologue:
            x, numbers = (
                _by_channel(site, x, x.dtype),
                _by_channel(site, rest[self.bias], site.dtype),
            )
        if self.kind == "linear":
            x, y, residual = _as_image(x), _as_image(y), residual and _as_image(residual)
            w = w._replace(shape=(*w.shape, 1, 1, 1), strides=(*w.strides, 0, 0, 0))
        operands = x, w, y, bias, residual, numbers
        # Layers that differ only in their scales share a plan.
        encoding = self.bytes and self.bytes.quantization._encoding
        key: Hashable = changed(self, bytes=encoding), *(each and each[1:4] for each in operands)
        nest = site.memo((key, y.flushes), lambda: self._nest(*operands))
        if self.in_bfloat16:
            site = replace(site, options=site.options._replace(precision="bfloat16"))
        site.convolve(nest, operands, table)

    def _nest(
        self,
        x: Placed,
        w: Placed,
        y: Placed,
        bias: Placed | None,
        residual: Placed | None,
        table: Placed | None,
    ) -> Nest:
        """Shape inference has checked all that `Problem` would."""
        direction = {"transposed": "dgrad", "linear": "forward"}.get(self.kind, self.kind)
        roles = {"forward": (x, w, y), "dgrad": (y, w, x), "wgrad": (x, y, w)}
        image, weights, outputs = roles[direction]
        groups = image.shape[1] // weights.shape[1]
        geometry = _geometry(
            changed(self.sliding, groups=groups), weights.shape, self.kind, self.output_padding
        )
        nest = make_nest(
            dtype=summing_dtype(x.dtype.name),
            x_shape=image.shape,
            w_shape=weights.shape,
            y_shape=outputs.shape,
            stride=geometry.stride,
            padding=geometry.padding_for(image.shape[2:]),
            dilation=geometry.dilation,
            groups=groups,
            padding_mode=geometry.padding_mode,
            activation=self.activation,
            x_strides=_steps(image),
            w_strides=_steps(weights),
            y_strides=_steps(outputs),
            bias_stride=_steps(bias)[0] if bias else None,
            residual_strides=_steps(residual) if residual else None,
            direction=direction,
        )
        if self.bytes:
            dtypes = x.dtype.name, w.dtype.name, residual.dtype.name if residual else None
            return in_bytes(nest, self.bytes.quantization._encoding, *dtypes)
        nest = in_halves(nest, *(each and each.dtype.name for each in (x, w, y, bias, residual)))
        if self.prologue and table:
            formula, rows = specialise_formula(self.prologue), Const(table.shape[1] // x.shape[1])
            prologue = Prologue(formula, rows, x.shape[1], _steps(table)[0], nest.inputs)
            nest = changed(nest, x=changed(nest.x, prologue=prologue))
        result = changed(nest.y, flushes=y.flushes)
        return changed(
            nest, input_activation=self.input_activation, y=result, residual_last=self.residual_last
        )

    def _output_shape(self, x: Extents, w: Extents) -> Inferred:
        geometry = self.geometry(w)
        reach = [max(_STAND_IN, span) for span in geometry.spans]
        image = [
            n if isinstance(n, int) else m
            for n, m in zip(x, [1, geometry.channels[0], *reach], strict=True)
        ]
        return _unknown_where(x, geometry.output_shape(tuple(image)))

    def _gradient_shape(self, first: Extents, second: Extents) -> Inferred:
        if self.shape is not None and len(self.shape) != len(first):
            raise ValueError(f"the gradient must have {len(first)} axes, got shape {self.shape}")
        if self.shape is not None and not are_known(self.shape, first, second):
            return self.shape
        if self.kind == "wgrad" and not are_known(first[1:], second[1:]):
            raise ValueError("w_shape must be given where the sizes of x and dy vary")
        a, b = _stand_ins(first), _stand_ins(second)
        shape, groups, _ = self._solve(a, b)
        x, w, dy = (shape, b, a) if self.kind == "dgrad" else (a, shape, b)
        grouped = replace(self, sliding=replace(self.sliding, groups=groups))
        expected = grouped.geometry(w).output_shape(x)
        known = are_known(first[0], second[0])
        if expected[not known :] != dy[not known :]:
            raise ValueError(f"dy must have shape {expected}, got {dy}")
        return _unknown_where(first, shape) if self.kind == "dgrad" else shape

    def _solve(self, first: Shape, second: Shape) -> inference.Inferred:
        given = vars(self.sliding)
        return inference.infer(
            self.kind, first, second, self.shape, data_format="channels_first", **given
        )


@lru_cache(maxsize=1024)
def _geometry(sliding: Sliding, w_shape: Shape, kind: str, output_padding: Any) -> Geometry:
    check_weight_shape(w_shape)
    return make_geometry(
        w_shape, **vars(sliding), transposed=kind == "transposed", output_padding=output_padding
    )


def _by_channel(site: Site, x: Placed, dtype: np.dtype[Any]) -> Placed:
    """With contiguous channels of this dtype, if need be by a copy."""
    if (x.strides[1], x.dtype) == (1, dtype):
        return x
    return site.copy(x, site.temporary(x.shape, channels_last(x.shape), dtype))


def _steps(placed: Placed) -> Shape:
    return significant(placed.shape, placed.strides)


def _stand_ins(shape: Extents) -> Shape:
    return tuple(
        n if isinstance(n, int) else _STAND_IN if axis else 1 for axis, n in enumerate(shape)
    )


def _unknown_where(x: Extents, shape: Shape) -> Inferred:
    sizes = zip(x[2:], shape[2:], strict=True)
    return [x[0], shape[1], *(n if isinstance(size, int) else None for size, n in sizes)]


def _as_image(features: Placed) -> Placed:
    """(N, ..., C) as (N, C, *spatial), with three spatial axes."""
    batch, missing = int(len(features.shape) > 1), MOST_LINEAR_AXES - len(features.shape)
    shape, strides = (
        (*values[:batch], *[unit] * missing, *values[batch:])
        for values, unit in ((features.shape, 1), (features.strides, 0))
    )
    return features._replace(shape=shape, strides=strides).transposed((0, 4, 1, 2, 3))
