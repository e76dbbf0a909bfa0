"""The ways to sum directly, which the direct and the pointwise algorithm share."""

from __future__ import annotations

from faltung.algorithms.arithmetic import family_name, in_lanes, on_special_units
from faltung.algorithms.base import Family, Request
from faltung.algorithms.direct.clipped import clipped_families
from faltung.algorithms.direct.dots import dots_families
from faltung.algorithms.direct.families import direct_families
from faltung.algorithms.direct.matrix import matrix_family
from faltung.algorithms.direct.planar import planar_families
from faltung.algorithms.direct.rows import rows_families
from faltung.algorithms.wgrad.paired import paired_family
from faltung.algorithms.wgrad.summing import summing_families
from faltung.problem.nest import Nest


def plain_families(nest: Nest, request: Request) -> list[Family]:
    special = on_special_units(nest, request)
    if nest.kind == "wgrad":
        paired = [paired_family(nest, special, request)] if special else []
        return summing_families(nest, request) + paired
    families = direct_families(nest, request)
    if request.deterministic:  # whether the others apply, or fit a limit, depends on the strides
        return families
    if special and special.matrix:
        families.append(matrix_family(special, request))
    elif special:
        families.append(direct_families(special, request)[0]._replace(name=family_name(special)))
    if (nest := in_lanes(nest)).dtype.kind == "f":
        for offer in (dots_families, planar_families, rows_families, clipped_families):
            families += offer(nest, request)
    return families
