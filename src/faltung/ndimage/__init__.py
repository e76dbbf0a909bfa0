"""`scipy.ndimage`'s linear filters on faltung."""

from typing import TYPE_CHECKING

from faltung.ndimage._derivatives import laplace, prewitt, sobel
from faltung.ndimage._gaussian import (
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
)
from faltung.ndimage._uniform import uniform_filter, uniform_filter1d
from faltung.ndimage._weighted import convolve, convolve1d, correlate, correlate1d
from faltung.pickles import name_publicly

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "laplace",
    "prewitt",
    "sobel",
    "uniform_filter",
    "uniform_filter1d",
]
name_publicly(__name__, map(globals().get, __all__))

if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"module 'faltung.ndimage' has no attribute {name!r}; "
            f"it has SciPy's linear filters: {', '.join(__all__)}"
        )
