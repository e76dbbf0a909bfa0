"""Einstein's notation, as in `"...ij,...jk->...ik"`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from faltung.problem.errors import UnsupportedError

Labels = tuple[str, ...]  # one for each axis: a letter, or a place in the ellipsis from its end
_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def parse_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand, and of the result."""
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string such as 'ij,jk->ik', got {subscripts!r}")
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(texts := given.split(",")) != len(ranks):
        raise ValueError(f"{subscripts!r} is for {len(texts)} operands, got {len(ranks)}")
    terms = [_labels(text, rank) for text, rank in zip(texts, ranks, strict=True)]
    for text, labels, rank in zip(texts, terms, ranks, strict=True):
        if len(labels) != rank:
            raise ValueError(f"{text!r} does not fit an operand with {rank} axes")
        if len(set(labels)) < rank:
            raise UnsupportedError(f"{text!r} takes a diagonal")
    counts = Counter(chain(*terms))
    if not arrow:
        output = "..." + "".join(sorted(c for c, n in counts.items() if c.isalpha() and n == 1))
    wanted = _labels(output, sum(map(str.isalpha, output)) + sum(map(str.isdigit, counts)))
    if len(set(wanted)) < len(wanted) or not counts.keys() >= set(wanted):
        raise ValueError(f"the result's letters must differ, and be the operands', got {output!r}")
    return terms, wanted


def _labels(text: str, rank: int) -> Labels:
    if not (match := _TERM.fullmatch(text)):
        raise ValueError(f"subscripts must be letters and at most one '...', got {text!r}")
    before, ellipsis, after = match.groups()
    hidden = rank - len(before) - len(after) if ellipsis else 0
    return (*before, *map(str, reversed(range(hidden))), *after)
