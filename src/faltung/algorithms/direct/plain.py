"""The ways to sum directly, which the direct and the pointwise algorithm share."""

from __future__ import annotations

from faltung.algorithms.arithmetic import in_lanes, on_special_units
from faltung.algorithms.base import Family, Request
from faltung.algorithms.direct.blocking import direct_families
from faltung.algorithms.direct.clipped import clipped_families
from faltung.algorithms.direct.dots import dots_families
from faltung.algorithms.direct.matrix import matrix_family
from faltung.algorithms.direct.planar import planar_families
from faltung.algorithms.wgrad.summing import summing_families
from faltung.problem.nest import Nest


def plain_families(nest: Nest, request: Request) -> list[Family]:
    if nest.kind == "wgrad":
        return summing_families(nest, request)
    families = direct_families(nest, request)
    if request.deterministic:  # whether the others apply, or fit a limit, depends on the strides
        return families
    if (special := on_special_units(nest, request)) and special.matrix:
        families.append(matrix_family(special, request))
    elif special:
        families.append(direct_families(special, request)[0]._replace(name="bfloat16"))
    if (nest := in_lanes(nest)).dtype.kind == "f":
        for special in (dots_families, planar_families, clipped_families):
            families += special(nest, request)
    return families
