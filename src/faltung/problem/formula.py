"""Pointwise arithmetic as a value: a list of terms, each computed from those before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from faltung.pickles import stored
from faltung.problem.activation import Activation
from faltung.problem.frozen import dataclass


@stored("graph.Ref")
@dataclass(frozen=True)
class Ref:
    """One of the formula's operands, or the result of one of its terms."""

    kind: str
    index: int


@stored("graph.Typed")
@dataclass(frozen=True)
class Typed:
    """A function from one dtype to another, which is exact for any integer. It takes no numbers.

    In a formula, either all terms are typed or none is.
    """

    name: str
    source: str
    target: str


@stored("graph.Term")
@dataclass(frozen=True)
class Term:
    """`function` is a name, an activation or typed. An argument is a `Ref` or a number."""

    function: str | Activation | Typed
    arguments: tuple[Any, ...]


Formula = tuple[Term, ...]  # its value is the last term's


def operand(index: int) -> Ref:
    return Ref("operand", index)


def result(index: int) -> Ref:
    return Ref("term", index)


def extend(terms: list[Term], formula: Formula, operands: Sequence[Ref]) -> Ref:
    """Append a formula of these operands. Returns its value."""
    first = len(terms)

    def moved(ref: Ref) -> Ref:
        return operands[ref.index] if ref.kind == "operand" else result(first + ref.index)

    for term in formula:
        arguments = (moved(a) if type(a) is Ref else a for a in term.arguments)
        terms.append(Term(term.function, tuple(arguments)))
    return result(len(terms) - 1)


def is_typed(formula: Formula) -> bool:
    return isinstance(formula[0].function, Typed)


COPY: Formula = (Term("copy", (operand(0),)),)
