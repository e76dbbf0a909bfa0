"""Direct summation. It serves every problem, and can do so without any workspace."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from faltung.algorithms.base import Family, Request
from faltung.algorithms.direct.fill import FillSchedule
from faltung.algorithms.direct.plain import plain_families
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest


class Direct:
    name = "direct"
    kinds: tuple[str, ...] = ("forward", "wgrad", "fill")

    def families(self, nest: Nest, request: Request) -> Iterable[Family]:
        if nest.kind == "fill":
            return [Family("fill", lambda: FillSchedule(nest), {}, [()])]
        if prod(nest.kernel) == 1 and not request.forced:
            raise UnsupportedError("pointwise does the same sums over longer runs")
        return plain_families(nest, request)
