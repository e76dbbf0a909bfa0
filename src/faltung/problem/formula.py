"""Pointwise arithmetic as a value: a list of terms, each computed from those before it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from faltung.pickles import stored
from faltung.problem.activation import Activation


@stored("graph.Ref")
@dataclass(frozen=True)
class Ref:
    """One of the formula's operands, or the result of one of its terms."""

    kind: str
    index: int


@stored("graph.Term")
@dataclass(frozen=True)
class Term:
    """`function` is a name or an activation. An argument is a `Ref` or a number."""

    function: str | Activation
    arguments: tuple[Any, ...]


Formula = tuple[Term, ...]  # its value is the last term's


def operand(index: int) -> Ref:
    return Ref("operand", index)


def result(index: int) -> Ref:
    return Ref("term", index)


COPY: Formula = (Term("copy", (operand(0),)),)
