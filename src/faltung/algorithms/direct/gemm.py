"""Unfolding: each block's patches are copied out as the rows of a matrix.

Where the taps of neighbouring pixels lie far apart, that copies less than a window around them.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from faltung.algorithms.base import Family, Request
from faltung.algorithms.direct.families import direct_families
from faltung.algorithms.wgrad.summing import summing_families
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest


class Gemm:
    name = "gemm"
    kinds: tuple[str, ...] = ("forward", "wgrad")

    def families(self, nest: Nest, request: Request) -> Iterable[Family]:
        sparse = any(a.stride >= a.taps > 1 or a.dilation > 1 for a in nest.axes)
        if not request.forced and (prod(nest.kernel) == 1 or not sparse):
            raise UnsupportedError("a window around the patches holds less than they do")
        if not request.forced and nest.kind == "wgrad":
            raise UnsupportedError("a weight gradient reads a window faster than its patches")
        offer = summing_families if nest.kind == "wgrad" else direct_families
        # A deterministic choice needs the last resort: a batch may not fit where one sample does.
        families = offer(nest, request, unfold=True)
        return families if request.deterministic else [f for f in families if f.knobs]
