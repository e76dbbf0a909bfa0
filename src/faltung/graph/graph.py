"""The graph that users build: its convolutions, and its compilation."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from faltung.graph.building.core import Tensor, checked_extents
from faltung.graph.building.products import Products
from faltung.graph.compiled import CompiledGraph
from faltung.graph.network import Network, needed
from faltung.graph.ops.convolution import Convolution, Sliding
from faltung.graph.passes import optimise
from faltung.pickles import stored
from faltung.problem.activation import ActivationLike
from faltung.problem.checks import is_sequence
from faltung.problem.errors import AssumptionWarning
from faltung.problem.geometry import Padding, PerAxis
from faltung.problem.options import current_options


@stored("graph.Graph")
class Graph(Products):
    """A network, built node by node. Each method infers its result's shape, or names the node.

    Shapes are PyTorch's, with a batch axis. Where a method takes a tensor, an array will do.
    """

    def conv(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        residual: Any = None,
        activation: ActivationLike = None,
        name: str | None = None,
    ) -> Tensor:
        """As `faltung.conv`: x is (N, C, *spatial), w (K, C/groups, *kernel) and bias (K,)."""
        with self._adding("conv", name):
            op = Convolution(
                "forward",
                _sliding(stride, padding, dilation, groups, padding_mode),
                bias=bias is not None,
            )
            return self._with_epilogue(op, x, w, bias, residual, activation)

    def conv_transpose(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        residual: Any = None,
        activation: ActivationLike = None,
        name: str | None = None,
    ) -> Tensor:
        """As `faltung.conv_transpose`: w is (C, K/groups, *kernel)."""
        with self._adding("conv_transpose", name):
            sliding = _sliding(stride, padding, dilation, groups, "zeros")
            op = Convolution("transposed", sliding, _frozen(output_padding), bias=bias is not None)
            return self._with_epilogue(op, x, w, bias, residual, activation)

    def conv_integer(
        self,
        x: Any,
        w: Any,
        x_zero_point: Any = 0,
        w_zero_point: Any = 0,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        name: str | None = None,
    ) -> Tensor:
        """`conv` of uint8 or int8 less their zero points, exactly and in int32.

        `x_zero_point` is a number, or a tensor of one byte. `w_zero_point` is a number or has
        shape (K,).
        """
        with self._adding("conv_integer", name):
            op = Convolution("forward", _sliding(stride, padding, dilation, groups, "zeros"))
            return self._on_bytes(op, self._tensor(x), self._tensor(w), x_zero_point, w_zero_point)

    def conv_dgrad(
        self,
        dy: Any,
        w: Any,
        x_shape: Sequence[Any] | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        padding_mode: str = "zeros",
        name: str | None = None,
    ) -> Tensor:
        """As `faltung.conv_dgrad`. `x_shape` may be a tensor's `shape`, with sizes that vary."""
        with self._adding("conv_dgrad", name):
            sliding = _sliding(stride, padding, dilation, groups, padding_mode)
            return self._gradient("dgrad", dy, w, x_shape, sliding)

    def conv_wgrad(
        self,
        x: Any,
        dy: Any,
        w_shape: Sequence[int] | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int | None = None,
        padding_mode: str = "zeros",
        name: str | None = None,
    ) -> Tensor:
        """As `faltung.conv_wgrad`: x is (N, C, *spatial) and dy (N, K, *spatial)."""
        with self._adding("conv_wgrad", name):
            sliding = _sliding(stride, padding, dilation, groups, padding_mode)
            return self._gradient("wgrad", x, dy, w_shape, sliding)

    def linear(self, x: Any, w: Any, bias: Any = None, *, name: str | None = None) -> Tensor:
        """x @ w.T + bias, for x (..., C) with at most five axes, w (K, C) and bias (K,)."""
        with self._adding("linear", name):
            return self._with_epilogue(
                Convolution("linear", bias=bias is not None), x, w, bias, None, None
            )

    def compile(self, outputs: Tensor | Sequence[Tensor]) -> CompiledGraph:
        """A callable from the inputs to this tensor, or to a tuple of these.

        It keeps the options that are in force now. Kernels are compiled and weights packed at the
        first call. The graph can be added to and compiled again.
        """
        tensors = [outputs] if isinstance(outputs, Tensor) else outputs
        if not (
            is_sequence(tensors) and len(tensors) and all(isinstance(t, Tensor) for t in tensors)
        ):
            raise TypeError(
                f"outputs must be a tensor of the graph, or some in a list, got {outputs!r}"
            )
        inputs, results = list(self._inputs), [self._tensor(tensor)._index for tensor in tensors]
        written = needed(dict(enumerate(self._nodes)), inputs + results, for_sizes=True)
        network = Network(written, optimise(written, inputs, results), inputs, results)
        return CompiledGraph(network, current_options(), single=isinstance(outputs, Tensor))

    def _with_epilogue(
        self, op: Convolution, x: Any, w: Any, bias: Any, residual: Any, activation: ActivationLike
    ) -> Tensor:
        y = self._add(op, x, w, *[bias] * op.bias)
        return self.activation(y if residual is None else y + residual, activation)

    def _gradient(self, kind: str, first: Any, second: Any, shape: Any, sliding: Sliding) -> Tensor:
        first, second = self._tensor(first), self._tensor(second)
        op = Convolution(
            kind, sliding, shape=None if shape is None else checked_extents("the shape", shape)
        )
        gradient = self._add(op, first, second)
        if assumption := op.assumption(first.shape, second.shape):
            warnings.warn(f"node {gradient.name!r}: {assumption}", AssumptionWarning, stacklevel=3)
        return gradient


def _sliding(*settings: Any) -> Sliding:
    return Sliding(*map(_frozen, settings))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if is_sequence(value) else value
