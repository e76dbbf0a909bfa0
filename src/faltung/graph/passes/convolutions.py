"""What comes before and after a convolution, moved into it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np

from faltung.api.arrays import Array
from faltung.graph.node import Node
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.padding import Pad
from faltung.graph.passes.rewriter import Rewriter, Use, applied, joined
from faltung.graph.sizes import are_known
from faltung.problem.activation import Activation
from faltung.problem.derivation import derived

_CHEAP_ACTIVATIONS = ("relu", "leaky_relu", "clip")  # blocks overlap, so some inputs get it twice
_OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
_LARGEST_SCALE = 2.0**16
_NEGLIGIBLE = 2.0**-40  # of the largest weight: training has let such a filter die
_FINEST_STEP = 2.0**-8  # of weights that were written by hand, as a binomial filter's are


def fuse_padding(rewriter: Rewriter, node: Node) -> Node | None:
    op = node.op
    if not (isinstance(op, Convolution) and op.kind == "forward"):
        return None
    padded = rewriter.nodes[node.inputs[0]]
    pad, geometry = padded.op, op.geometry(rewriter.nodes[node.inputs[1]].shape)
    if not (isinstance(pad, Pad) and are_known(pad)):
        return None
    if any(map(any, pad.pairs[:2])) or geometry.keeps_size:
        return None
    own, mode = geometry.padding_for(geometry.stride), pad.mode
    if mode == "constant":
        mode = "zeros" if pad.fill == op.x_zero else ""
    if not mode or (any(map(any, own)) and not mode == geometry.padding_mode == "zeros"):
        return None
    pairs = tuple((a + c, b + d) for (a, b), (c, d) in zip(own, pad.pairs[2:], strict=True))
    fused = replace(op, sliding=replace(op.sliding, padding=pairs, padding_mode=mode))
    return joined(fused, (*padded.inputs, *node.inputs[1:]), padded, node, name=node.name)


def fuse_epilogue(rewriter: Rewriter, node: Node) -> Node | None:
    """Of two convolutions that are added, the later one takes the other as its residual."""
    function, arguments = applied(node)
    for source in sorted({a for a in arguments if type(a) is Use}, reverse=True):
        producer = rewriter.nodes[source]
        op, others = producer.op, [a for a in arguments if type(a) is not Use or a != source]
        if not isinstance(op, Convolution) or op.activation or not rewriter.is_private(source):
            continue
        if isinstance(function, Activation) and not op.is_gradient:
            return joined(replace(op, activation=function), producer.inputs, producer, node)
        if len(others) != 1 or op.residual or len(node.shape) != len(producer.shape):
            continue
        comes_first = type(arguments[0]) is Use and arguments[0] == source
        if (function in ("add", "mul") or (function in ("sub", "div") and comes_first)) and (
            fused := _with_affine(rewriter, producer, function, others[0], node)
        ):
            return fused
        if function == "add" and type(others[0]) is Use:
            return joined(
                replace(op, residual=True), (*producer.inputs, int(others[0])), producer, node
            )
    return None


def fuse_late_residual(rewriter: Rewriter, node: Node) -> Node | None:
    """An addition after a convolution's activation."""
    if applied(node)[0] != "add" or len(set(node.inputs)) != 2:
        return None
    for source, other in sorted([node.inputs, node.inputs[::-1]], reverse=True):
        producer = rewriter.nodes[source]
        op = producer.op
        if not (isinstance(op, Convolution) and op.kind in ("forward", "linear") and op.activation):
            continue
        is_free = not (op.residual or op.bytes) and rewriter.is_private(source)
        if is_free and len(node.shape) == len(producer.shape):
            fused = replace(op, residual=True, residual_last=True)
            return joined(fused, (*producer.inputs, other), producer, node)
    return None


def fuse_input_activation(rewriter: Rewriter, node: Node) -> Node | None:
    """Depthwise layers read their input in place, which is worth more than a pass over it."""
    if not _takes_activation(rewriter, node, node.inputs[0]):
        return None
    source, producer = node.inputs[0], rewriter.nodes[node.inputs[0]]
    function, _ = applied(producer)
    if not isinstance(function, Activation):
        return None
    readers = [None if r is None else rewriter.nodes[r] for r in rewriter.readers[source]]
    shared = function.kind in _CHEAP_ACTIVATIONS and all(
        reader and (source not in reader.inputs or _takes_activation(rewriter, reader, source))
        for reader in readers
    )
    if not (shared or rewriter.is_private(source)):
        return None
    assert isinstance(node.op, Convolution)
    fused = replace(node.op, input_activation=function)
    return joined(fused, (*producer.inputs, *node.inputs[1:]), producer, node, name=node.name)


def _takes_activation(rewriter: Rewriter, node: Node, source: int) -> bool:
    op = node.op
    if not isinstance(op, Convolution) or op.is_gradient or source in node.inputs[1:]:
        return False
    w_shape = rewriter.nodes[node.inputs[1]].shape
    return op.sliding.groups == 1 or w_shape[1] != 1


def _with_affine(
    rewriter: Rewriter, conv: Node, function: str, other: Any, node: Node
) -> Node | None:
    """A constant for each channel goes into the weights and the bias."""
    op, (x, w, *rest) = conv.op, conv.inputs
    assert isinstance(op, Convolution)
    amounts = None if op.is_gradient or op.bytes else _by_channel(rewriter, other, conv, op)
    weights, bias = rewriter.nodes[w].value, rewriter.nodes[rest[0]].value if rest else None
    if amounts is None or (rest and bias is None):
        return None
    apply = _OPERATORS[function]
    with np.errstate(all="ignore"):
        if function in ("add", "sub"):
            bias = derived(apply, 0 if bias is None else bias, amounts)
        elif weights is None:
            return None
        else:
            bias = None if bias is None else derived(apply, bias, amounts)
            shifts = np.zeros_like(amounts) if bias is None else bias
            shifts = shifts + _next_shift(rewriter, conv, op)
            amounts, shifts = (_spread(each, weights, op) for each in (amounts, shifts))
            if not _may_scale(weights, amounts, shifts, apply):
                return None
            w = rewriter.constant(derived(apply, weights, amounts), conv)
    if bias is not None and not np.isfinite(bias).all():
        return None
    inputs = (x, w) if bias is None else (x, w, rewriter.constant(bias, conv))
    return joined(replace(op, bias=bias is not None), inputs, conv, node)


def _by_channel(rewriter: Rewriter, argument: Any, conv: Node, op: Convolution) -> Array | None:
    value = rewriter.nodes[argument].value if type(argument) is Use else argument
    if not isinstance(value, float | np.ndarray):
        return None
    axis, rank = -1 if op.kind == "linear" else 1, len(conv.shape)
    value = np.array(value, conv.dtype, copy=None, ndmin=rank)
    if value.size != value.shape[axis] or value.size not in (1, conv.shape[axis]):
        return None
    return derived(np.full, conv.shape[axis], value.reshape(-1))


def _next_shift(rewriter: Rewriter, conv: Node, op: Convolution) -> Array | float:
    """What the only reader of the current node adds to each channel, as a batch norm does."""
    index, shifts = rewriter.current, None
    if rewriter.is_private(index):
        function, arguments = applied(rewriter.nodes[cast(int, rewriter.readers[index][0])])
        others = [a for a in arguments if type(a) is not Use or a != index]
        if function == "add" and others:
            shifts = _by_channel(rewriter, others[0], conv, op)
    return 0.0 if shifts is None else shifts


def _spread(amounts: Array, w: Array, op: Convolution) -> Array:
    """One for each output channel, so that they broadcast with the weights."""
    if op.kind == "transposed":  # w is (C, K/groups, *kernel)
        groups = op.sliding.groups
        amounts = derived(np.repeat, amounts.reshape(groups, -1), len(w) // groups, 0)
    return amounts.reshape(amounts.shape + (1,) * (w.ndim - amounts.ndim))


def _may_scale(w: Array, amounts: Array, shifts: Array, apply: Callable[..., Array]) -> bool:
    """Whether scaling the weights costs no more than a rounding that they have had before."""
    info, filters = np.finfo(w.dtype), tuple(a for a, n in enumerate(amounts.shape) if n == 1)
    largest = np.maximum(*(abs(end(filters, keepdims=True, initial=0)) for end in (w.max, w.min)))
    scales, scaled = abs(apply(1, amounts)), abs(apply(largest, amounts))
    if not (scales.max() <= _LARGEST_SCALE and np.isfinite(scaled).all()):
        return False  # products that would have cancelled could overflow
    is_alive = (largest > _NEGLIGIBLE * largest.max()) & (scales > 0)
    is_alive &= ~(abs(shifts) > _NEGLIGIBLE)  # which drowns whatever an underflow loses
    if (is_alive & (scaled < info.smallest_normal / info.eps) & (scaled < largest)).any():
        return False  # weights would underflow
    rounds = (largest > 0) & (abs(np.frexp(amounts)[0]) > 0.5)  # as no power of two does
    corner = w[tuple(slice(1) if axis in filters else slice(None) for axis in range(w.ndim))]
    rounds &= _is_round(corner).all(filters, keepdims=True)  # which is enough for trained weights
    return not (rounds.any() and (rounds & _is_round(w).all(filters, keepdims=True)).any())


def _is_round(w: Array) -> Array:
    """Such weights give exact sums on whole numbers."""
    steps = w / _FINEST_STEP
    return np.asarray(steps == np.rint(steps))
