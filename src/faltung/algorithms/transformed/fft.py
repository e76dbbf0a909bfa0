"""Convolution by the fast Fourier transform, tile by tile (overlap-save)."""

from __future__ import annotations

from collections.abc import Iterable

from faltung.algorithms.base import Family, Request
from faltung.algorithms.transformed.families import transformed_families
from faltung.algorithms.transformed.spectral import spectral_families
from faltung.algorithms.transformed.tilings import fourier_menu
from faltung.problem.errors import UnsupportedError
from faltung.problem.nest import Nest

_FEWEST_TAPS = 4  # in a phase


class Fft:
    name = "fft"
    kinds: tuple[str, ...] = ("forward", "wgrad")

    def families(self, nest: Nest, request: Request) -> Iterable[Family]:
        if nest.quantized:
            raise UnsupportedError("its sums of integers would not be exact")
        if not request.forced and all(a.taps <= (_FEWEST_TAPS - 1) * a.stride for a in nest.axes):
            raise UnsupportedError("Winograd's transforms do better on so few taps")
        long = [] if request.strict else spectral_families(nest, request)
        return transformed_families(nest, request, fourier_menu, long)
