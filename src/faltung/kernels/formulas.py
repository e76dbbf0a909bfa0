"""A formula, on vectors."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from typing import Any

from faltung.jit.integers import Const
from faltung.jit.storage import Storage
from faltung.jit.vectors import Mask, Vector
from faltung.kernels import circular, functions, typed
from faltung.kernels.abreast import abreast
from faltung.kernels.activations import activate, is_long
from faltung.problem.activation import Activation
from faltung.problem.formula import Formula, Ref, Term, Typed


def _tested(test: Callable[[Vector, Vector], Mask], a: Vector, b: Vector) -> Vector:
    return a.like(0.0).where(test(a, b), 1.0)


_at_most = typed.COMPARISONS["less_equal"]


def _hardswish_slope(x: Vector) -> Vector:
    """x / 3 + 1 / 2 between the kinks. A NaN takes that way too."""
    below, above = _at_most(x, x.like(-3.0)), _at_most(x.like(3.0), x)
    return x.fma(1 / 3, 0.5).where(below, 0.0).where(above, 1.0)


_FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "copy": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "sqrt": Vector.sqrt,
    "maximum": functions.maximum,
    "minimum": functions.minimum,
    "pow": functions.power,
    "exp": functions.exp,
    "log": functions.log,
    "expm1": functions.expm1,
    "log1p": functions.log1p,
    "erf": functions.erf,
    "sin": circular.sin,
    "cos": circular.cos,
    "floor": circular.floor,
    "ceil": circular.ceil,
    "round": circular.nearest,
    # A boolean is 0 or 1.
    **{name: partial(_tested, test) for name, test in typed.COMPARISONS.items()},
    "cast": lambda x: x.like(1.0).where(x.equals(0.0), 0.0),
    "not": lambda x: 1.0 - x,
    "and": operator.mul,
    "or": Vector.at_least,
    "xor": lambda a, b: abs(a - b),
    "where": lambda condition, a, b: a.where(condition.equals(0.0), b),
    "binade": functions.binade,
    "prelu": lambda x, slope: x.where(x < 0.0, x * slope),
    "normalise": lambda x, centre, scale, shift: (x - centre).fma(scale, shift),
    # The gradients of activations.
    "if_above": lambda g, x, low: g.where(_at_most(x, low), 0.0),
    "if_between": lambda g, x, low, high: g.where(_at_most(x, low) | _at_most(high, x), 0.0),
    "hardswish_slope": _hardswish_slope,
    "quantize": lambda x, scale, zero, low, high: ((x / scale).rounded() + zero).clamped(low, high),
    "dequantize": lambda x, scale, zero: (x - zero) * scale,
    "float16": lambda x: _rounded(x, Storage("float16")),
    "bfloat16": lambda x: _rounded(x, Storage("bfloat16")),
}


def _rounded(x: Vector, storage: Storage) -> Vector:
    return storage.decode(x.code, storage.encode(x), x.dtype)


def specialise_formula(formula: Formula) -> Formula:
    """Its wiring selects the kernel, and its numbers are read at run time."""

    def fixed(argument: Any) -> Any:
        return (
            Ref(argument.kind, Const(argument.index)) if type(argument) is Ref else float(argument)
        )

    return tuple(Term(term.function, tuple(map(fixed, term.arguments))) for term in formula)


def evaluate(formula: Formula, operands: Sequence[Vector], zero: Vector) -> Vector:
    return evaluate_all(formula, [operands], zero)[0]


def evaluate_all(
    formula: Formula, operands: Sequence[Sequence[Vector]], zero: Vector
) -> list[Vector]:
    """For several sets of operands, which go through a long activation abreast."""
    sets = [{"operand": list(each), "term": list[Vector]()} for each in operands]
    for term in formula:
        arguments = [
            [own[a.kind][a.index] if type(a) is Ref else zero.like(a) for a in term.arguments]
            for own in sets
        ]
        results = _applied(term.function, arguments)
        for own, value in zip(sets, results, strict=True):
            own["term"].append(value)
    return results


def has_long_activation(formula: Formula) -> bool:
    return any(isinstance(t.function, Activation) and is_long(t.function) for t in formula)


def _applied(function: str | Typed | Activation, arguments: list[list[Vector]]) -> list[Vector]:
    if isinstance(function, str):
        return list(starmap(_FUNCTIONS[function], arguments))
    if isinstance(function, Typed):
        return [typed.apply(function, *each) for each in arguments]
    vectors = [each[0] for each in arguments]
    if len(vectors) > 1 and is_long(function):
        return abreast(partial(activate, activation=function), vectors)
    return [activate(x, function) for x in vectors]
