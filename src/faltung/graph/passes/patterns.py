"""Functions that exporters take apart, put together again."""

from __future__ import annotations

from dataclasses import replace
from math import isclose, sqrt
from typing import Any, NamedTuple

from faltung.graph.node import Node
from faltung.graph.ops.pointwise import Map, Reduce
from faltung.graph.ops.rows import Standardise, inverse_root
from faltung.graph.passes.rewriter import Rewriter, Use, applied, applying
from faltung.problem.activation import Activation, softplus
from faltung.problem.nest import Shape

_DEEPEST_PRODUCT = 4


def recognise_activation(rewriter: Rewriter, node: Node) -> Node | None:
    """x times a gate of x, with the constant factors anywhere in the product."""
    function, arguments = applied(node)
    if function not in ("mul", "div"):
        return None
    scale, factors = _product(rewriter, function, arguments)
    for x, gate in (factors, factors[::-1]) if len(factors) == 2 else ():
        kind, expected = _gate(rewriter, x, gate)
        if kind and _close(scale, expected, node):
            return replace(applying(node, Activation(kind), x), kinds=(kind,))
    return None


class Standardising(NamedTuple):
    """`steps` are the nodes on the way, of which the last two are the variance and its root."""

    x: int
    axes: Shape
    epsilon: float
    centred: Use
    steps: tuple[Use, ...]


def standardising(rewriter: Rewriter, node: Node) -> Standardising | None:
    """(x - mean) / sqrt(mean((x - mean)²) + ε)."""
    function, arguments = applied(node)
    if function not in ("mul", "div") or not all(type(a) is Use for a in arguments):
        return None
    centred, deviation = arguments
    if function == "mul":
        one, deviation = rewriter.match(deviation, "div") or (None, None)
        if not (_is_number(one) and one == 1):
            return None
    radicand = rewriter.match(deviation, "sqrt") or [None]
    variance, epsilon = _with_number(rewriter.match(radicand[0], "add"))
    if epsilon is None or not (difference := _difference(rewriter, centred)):
        return None
    x, mean = difference
    spread, centre = rewriter.nodes[variance], rewriter.nodes[mean]
    if not (isinstance(spread.op, Reduce) and spread.op.kind == "mean" and centre.op == spread.op):
        return None
    squared = _squared(rewriter.nodes[spread.inputs[0]])
    if centre.inputs != (x,) or _difference(rewriter, squared) != difference:
        return None
    steps = mean, centred, Use(spread.inputs[0]), variance, deviation
    return Standardising(int(x), spread.op.axes, epsilon, centred, steps)


def recognise_layer_norm(rewriter: Rewriter, node: Node) -> Node | None:
    """It comes to divide once for each mean."""
    if not (found := standardising(rewriter, node)):
        return None
    x, axes, epsilon, centred, steps = found
    divides, (variance, deviation) = applied(node)[0] == "div", steps[-2:]
    kinds = ("layer_norm",) if divides else node.kinds
    if len(axes) == 1 and node.shape[axes[0]] in Standardise.LENGTHS:
        op = Standardise(axes[0] - len(node.shape), epsilon=epsilon)
        return replace(node, op=op, inputs=(x,), kinds=kinds)
    if not divides:
        return None
    rewriter.nodes[deviation] = replace(
        rewriter.nodes[deviation], op=Map(inverse_root(epsilon)), inputs=(int(variance),)
    )
    for index in steps:
        rewriter.nodes[index] = replace(rewriter.nodes[index], kinds=kinds)
    return replace(applying(node, "mul", centred, deviation), kinds=kinds)


def _difference(rewriter: Rewriter, argument: Any) -> list[Any] | None:
    """The two tensors of a subtraction."""
    function, arguments = applied(rewriter.nodes[argument]) if type(argument) is Use else (None, [])
    return arguments if function == "sub" and all(type(a) is Use for a in arguments) else None


def _squared(node: Node) -> Any:
    function, arguments = applied(node)
    is_power = function == "pow" and _is_number(arguments[1]) and arguments[1] == 2
    return (
        arguments[0] if is_power or (function == "mul" and _is(arguments, arguments[0])) else None
    )


def _product(
    rewriter: Rewriter, function: str, arguments: list[Any], depth: int = 1
) -> tuple[float, list[Any]]:
    """A product's numbers multiplied out, and its other factors."""
    first, second = arguments
    if function == "div":
        if not _is_number(second) or second == 0:
            return 1.0, []
        second = 1 / second
    scale, factors = 1.0, list[Any]()
    for argument in (first, second):
        # Only scalings are looked into: the gate and x itself stay whole.
        inner = rewriter.match(argument, "mul", "div") if depth < _DEEPEST_PRODUCT else None
        if _is_number(argument):
            scale *= argument
        elif inner and (_is_number(first) or _is_number(second) or any(map(_is_number, inner))):
            part, more = _product(rewriter, applied(rewriter.nodes[argument])[0], inner, depth + 1)
            scale, factors = scale * part, factors + (more or [argument])
        else:
            factors.append(argument)
    return scale, factors


def _gate(rewriter: Rewriter, x: Any, gate: Any) -> tuple[str | None, float]:
    """The activation that x times this gate is, if the product has this factor."""
    if type(x) is not Use:
        return None, 0.0
    node = rewriter.nodes[x]
    if _is(rewriter.match(gate, Activation("sigmoid")), x):
        return "silu", 1.0
    tangent = rewriter.match(gate, Activation("tanh")) or [None]
    if _is(rewriter.match(tangent[0], softplus()), x):
        return "mish", 1.0
    error_function, one = _with_number(rewriter.match(gate, "add"))
    if one == 1 and (inner := rewriter.match(error_function, "erf")):
        return ("gelu" if _close(_scaling(rewriter, inner[0], x), sqrt(0.5), node) else None), 0.5
    for top in (1.0, 6.0):
        inner = rewriter.match(gate, Activation("clip", (0.0, top))) or [None]
        scaled, shift = _with_number(rewriter.match(inner[0], "add"))
        if shift == top / 2 and _close(_scaling(rewriter, scaled, x), top / 6, node):
            return "hardswish", 1 / top
    return None, 0.0


def _scaling(rewriter: Rewriter, argument: Any, x: Use) -> float:
    """The number that x is multiplied by to give the argument, or 0."""
    if _is([argument], x):
        return 1.0
    if (inner := rewriter.match(argument, "div")) and _is(inner[:1], x) and _is_number(inner[1]):
        return float(inner[1] and 1 / inner[1])
    tensor, factor = _with_number(rewriter.match(argument, "mul"))
    return factor if factor and _is([tensor], x) else 0.0


def _with_number(arguments: list[Any] | None) -> tuple[Any, float | None]:
    """The tensor and the number of a commutative function that has one of each."""
    for tensor, number in (arguments, arguments[::-1]) if arguments else ():
        if type(tensor) is Use and _is_number(number):
            return tensor, number
    return None, None


def _is(arguments: list[Any] | None, x: Use) -> bool:
    return bool(arguments) and all(type(a) is Use and a == x for a in arguments or ())


def _is_number(argument: Any) -> bool:
    return type(argument) is float


def _close(value: float, expected: float, node: Node) -> bool:
    return isclose(value, expected, rel_tol=2e-7 if node.dtype.itemsize == 4 else 1e-15)
