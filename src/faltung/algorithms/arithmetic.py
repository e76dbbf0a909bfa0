"""The types that factors are multiplied in, and on which unit. Bytes are exact in all."""

from __future__ import annotations

from collections.abc import Iterator

from faltung.algorithms.base import Request
from faltung.problem.dtypes import FLOAT32
from faltung.problem.nest import Nest
from faltung.problem.precision import largest_sum
from faltung.problem.values import changed

FORMS = "matrix split", "matrix bfloat16", "matrix uint8", "vector bfloat16", "vector int8"
_FEWEST_MATRIX_CHANNELS = 8


def in_pairs(nest: Nest) -> Nest:
    """Less their zero points, any bytes fit 16 bits."""
    return changed(nest, terms="int16")


def in_words(nest: Nest, request: Request) -> Nest:
    """The densest dot product of the vector units."""
    terms = next((terms for terms in ("uint8", "int8") if terms in request.target.dots), None)
    able = terms and _is_centred(nest) and nest.inputs > 2
    dense = changed(nest, terms=terms)
    return dense if able and _is_trusted(dense, request) else in_pairs(nest)


def in_lanes(nest: Nest) -> Nest:
    """One product a lane. In float32 it takes one instruction, and sums are exact up to 2**24."""
    if nest.quantized and largest_sum(nest) <= 1 << 24:
        return changed(nest, dtype=FLOAT32)
    return nest


def on_special_units(nest: Nest, request: Request) -> Nest | None:
    """The fastest form that this CPU has beside those above, and that the options allow."""
    forms = () if request.deterministic else _special_forms(nest, request)
    return next((form for form in forms if _is_trusted(form, request)), None)


def form_of(terms: str | None, matrix: bool) -> str | None:
    """The name under which such products are tried on a CPU. Those of x86's VNNI are not."""
    if matrix or terms in ("bfloat16", "int8"):
        return f"{'matrix' if matrix else 'vector'} {terms}"
    return None


def family_name(nest: Nest) -> str:
    return "split" if nest.terms == "split" else "matrix" if nest.matrix else "bfloat16"


def math_of(terms: str | None) -> str:
    return {"bfloat16": "bfloat16", "split": "split bfloat16"}.get(terms or "", "ieee")


def _is_trusted(nest: Nest, request: Request) -> bool:
    form = form_of(nest.terms, nest.matrix)
    return form is None or request.trusts(form)


def _special_forms(nest: Nest, request: Request) -> Iterator[Nest]:
    wide = request.forced or min(nest.inputs, nest.outputs) >= _FEWEST_MATRIX_CHANNELS
    matrix = request.target.has_matrix_unit and wide
    if nest.quantized:
        if matrix and _is_centred(nest):
            yield changed(nest, terms="uint8", matrix=True)
    elif nest.dtype == FLOAT32 and not request.strict:
        if _may_round(nest, request):
            if matrix:
                yield changed(nest, terms="bfloat16", matrix=True)
            if "bfloat16" in request.target.dots:
                yield changed(nest, terms="bfloat16")
        elif matrix:
            yield changed(nest, terms="split", matrix=True)


def _may_round(nest: Nest, request: Request) -> bool:
    if nest.x.dtype == nest.w.dtype == "bfloat16" and not nest.changes_inputs:
        return True  # which changes nothing
    return request.bfloat16 and "float16" not in (nest.x.dtype, nest.w.dtype)


def _is_centred(nest: Nest) -> bool:
    """Dot products of bytes need weights whose zero point is mid-range."""
    return nest.w_zero is None and nest.w.zero == (128 if nest.w.dtype == "uint8" else None)
