"""The ways to sum directly, which the direct and the pointwise algorithm share."""

from __future__ import annotations

from faltung.algorithms.base import Family, Request
from faltung.algorithms.blocking import direct_families
from faltung.algorithms.clipped import clipped_families
from faltung.algorithms.dots import dots_families
from faltung.algorithms.planar import planar_families
from faltung.algorithms.wgrad import summing_families
from faltung.problem.nest import Nest


def plain_families(nest: Nest, request: Request) -> list[Family]:
    if nest.kind == "wgrad":
        return summing_families(nest, request)
    families = direct_families(nest, request)
    if not request.deterministic:  # whether these apply, or fit a limit, depends on the strides
        for special in (dots_families, planar_families, clipped_families):
            families += special(nest, request)
    return families
