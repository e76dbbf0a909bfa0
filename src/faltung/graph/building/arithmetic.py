"""Pointwise nodes, reductions, and the normalisations that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from faltung.api.arrays import Array
from faltung.graph.building.arranging import Arranging
from faltung.graph.building.core import Tensor, checked_axis
from faltung.graph.node import naming
from faltung.graph.ops.pointwise import Reduce
from faltung.graph.sizes import agreed, are_known
from faltung.problem.activation import ActivationLike, resolve_activation
from faltung.problem.checks import integer, is_sequence

Axes = int | Sequence[int] | None
_NEAR = 16  # deviations


def _unary(function: str, formula: str) -> Callable[..., Tensor]:
    def add(self: Arithmetic, x: Any, *, name: str | None = None) -> Tensor:
        return self._pointwise(function, name, x)

    add.__name__, add.__doc__ = function, f"{formula}, at each element."
    return add


def _binary(function: str, formula: str) -> Callable[..., Tensor]:
    def add(self: Arithmetic, a: Any, b: Any, *, name: str | None = None) -> Tensor:
        return self._pointwise(function, name, a, b)

    add.__name__, add.__doc__ = function, f"{formula}, with broadcasting. Either may be a number."
    return add


def _reduction(kind: str) -> Callable[..., Tensor]:
    def add(
        self: Arithmetic,
        x: Any,
        axes: Axes = None,
        keepdims: bool = False,
        *,
        name: str | None = None,
    ) -> Tensor:
        with self._adding(kind, name):
            x = self._tensor(x)
            over = _checked_axes(axes, x.ndim)
            kept = self._add(Reduce(kind, over), x)
            rest = [n for axis, n in enumerate(x.shape) if axis not in over]
            return kept if keepdims else self.reshape(kept, rest)

    add.__name__, add.__doc__ = kind, f"The {kind} over some axes, or all for None, as in NumPy."
    return add


class Arithmetic(Arranging):
    add, sub = _binary("add", "a + b"), _binary("sub", "a - b")
    mul, div, pow = _binary("mul", "a * b"), _binary("div", "a / b"), _binary("pow", "a ** b")
    maximum, minimum = _binary("maximum", "The greater"), _binary("minimum", "The lesser")
    prelu = _binary("prelu", "a where it is positive, and a * b elsewhere")
    neg, abs, sqrt = _unary("neg", "-x"), _unary("abs", "|x|"), _unary("sqrt", "√x")
    exp, log = _unary("exp", "e ** x"), _unary("log", "ln x")
    expm1, log1p = _unary("expm1", "e ** x - 1"), _unary("log1p", "ln(1 + x)")
    sin, cos = _unary("sin", "sin x"), _unary("cos", "cos x")
    floor, ceil = _unary("floor", "x rounded down"), _unary("ceil", "x rounded up")
    round = _unary("round", "x rounded half to even")
    erf = _unary("erf", "The error function")
    sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))

    def activation(self, x: Any, activation: ActivationLike, *, name: str | None = None) -> Tensor:
        """At each element, any that `conv` takes: a name such as "gelu", `LeakyReLU` or `Clip`."""
        with nullcontext() if self._current else naming(name or "activation", "activation"):
            resolved = resolve_activation(activation)
        return self._pointwise(resolved, name, x) if resolved else self._tensor(x)

    def relu(self, x: Any, *, name: str | None = None) -> Tensor:
        """max(x, 0), at each element."""
        return self.activation(x, "relu", name=name)

    def softmax(self, x: Any, axis: Axes = -1, *, name: str | None = None) -> Tensor:
        """exp(x), scaled to add up to 1 over an axis, or over several."""
        with self._adding("softmax", name):
            x = self._tensor(x)
            powers = self.exp(x - self.max(x, axis, keepdims=True))
            return self._pointwise("mul", None, powers, 1 / self.sum(powers, axis, keepdims=True))

    def batch_norm(
        self,
        x: Any,
        mean: Any,
        variance: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> Tensor:
        """With given statistics. x is (N, C, ...), and the others are (C,)."""
        with self._adding("batch_norm", name):
            x = self._tensor(x)
            mean, variance = self._tensor(mean), self._tensor(variance)
            centre = self._by_channel("mean", mean, x)
            weight, shift = self._by_channels(x, weight, bias)
            scale = 1.0 if weight is None else weight
            scale = scale / self.sqrt(self._by_channel("variance", variance, x) + eps)
            means, variances = (self._nodes[each._index].value for each in (mean, variance))
            if _are_near_zero(means, variances, eps):  # which saves a subtraction at each element
                return self.add(x * scale, (0.0 if shift is None else shift) - centre * scale)
            y = self.mul(x - centre, scale)
            return y if shift is None else self.add(y, shift)

    def group_norm(
        self,
        x: Any,
        groups: int,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> Tensor:
        """Over each group of channels of each sample. x is (N, C, ...), the others (C,)."""
        with self._adding("group_norm", name):
            x, groups = self._tensor(x), integer("groups", groups, minimum=1)
            batch, channels, *sizes = _with_channels(x)
            if are_known(channels) and channels % groups:
                raise ValueError(f"groups={groups} must divide the {channels} channels")
            grouped = self.reshape(x, (batch, groups, channels // groups, *sizes))
            y = self._standardised(grouped, range(2, x.ndim + 1), eps)
            return _affine(self.reshape(y, x.shape), *self._by_channels(x, weight, bias))

    def instance_norm(
        self,
        x: Any,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> Tensor:
        """Over each channel of each sample. x is (N, C, *spatial); weight and bias are (C,)."""
        with self._adding("instance_norm", name):
            x = self._tensor(x)
            y = self._standardised(x, range(2, len(_with_channels(x))), eps)
            return _affine(y, *self._by_channels(x, weight, bias))

    def layer_norm(
        self,
        x: Any,
        axes: Axes = -1,
        weight: Any = None,
        bias: Any = None,
        eps: float = 1e-5,
        *,
        name: str | None = None,
    ) -> Tensor:
        """Over some axes. The weight and the bias broadcast with x."""
        with self._adding("layer_norm", name):
            return _affine(self._standardised(self._tensor(x), axes, eps), weight, bias)

    def _standardised(self, x: Tensor, axes: Axes, eps: float) -> Tensor:
        """The variance takes a pass of its own: E[x²] - E[x]² would cancel."""
        mean = self.mean(x, axes, keepdims=True)
        variance = self.mean((x - mean) ** 2, axes, keepdims=True)
        return self.mul(x - mean, 1 / self.sqrt(variance + eps))

    def _unit(self, x: Tensor, axes: Axes) -> Tensor:
        """A power of two near the largest |x|. In that unit, no square overflows or underflows."""
        return self._pointwise("binade", None, self.max(abs(x), axes, keepdims=True))

    def _by_channels(self, x: Tensor, weight: Any, bias: Any) -> list[Any]:
        given = {"weight": weight, "bias": bias}
        return [None if v is None else self._by_channel(what, v, x) for what, v in given.items()]

    def _by_channel(self, what: str, values: Any, x: Tensor) -> Any:
        values, channels = self._tensor(values), _with_channels(x)[1]
        if values.ndim != 1:
            raise ValueError(f"{what} must have shape {(channels,)}, got {values.shape}")
        agreed(f"the channels of x and of {what}", (channels, values.shape[0]))
        return self.reshape(values, (*values.shape, *[1] * (x.ndim - 2)))


def _affine(y: Tensor, weight: Any, bias: Any) -> Tensor:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _are_near_zero(means: Array | None, variances: Array | None, eps: float) -> bool:
    """Whether constant statistics leave a batch norm little to cancel."""
    if means is None or variances is None or not are_known(eps):
        return False
    return bool((abs(means) / _NEAR <= abs(variances + eps) ** 0.5).all())


def _with_channels(x: Tensor) -> tuple[Any, ...]:
    if x.ndim < 2:
        raise ValueError(f"x must be (N, C, ...), got shape {x.shape}")
    return x.shape


def _checked_axes(axes: Any, rank: int) -> tuple[int, ...]:
    given = range(rank) if axes is None else axes if is_sequence(axes) else [axes]
    checked = sorted(checked_axis(axis, rank) for axis in given)
    if len(set(checked)) < len(checked):
        raise ValueError(f"axes must differ, got {axes}")
    return tuple(checked)
