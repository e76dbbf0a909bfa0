"""Winograd's minimal filtering: fewer multiplications, paid for with transforms and accuracy."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from faltung.algorithms.arithmetic import in_pairs
from faltung.algorithms.base import Family, Request
from faltung.algorithms.transformed.families import stacked_families, transformed_families
from faltung.algorithms.transformed.tilings import winograd_menu
from faltung.problem.nest import Nest


class Winograd:
    name = "winograd"
    kinds: tuple[str, ...] = ("forward", "wgrad")

    def families(self, nest: Nest, request: Request) -> Iterable[Family]:
        menu = partial(winograd_menu, whole=nest.quantized)
        nest = in_pairs(nest) if nest.quantized else nest
        return transformed_families(nest, request, menu, stacked_families(nest, request, menu))
