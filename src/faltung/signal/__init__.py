"""`scipy.signal`'s convolutions on faltung, with `scipy.ndimage`'s edge modes."""

from typing import TYPE_CHECKING

from faltung.pickles import name_publicly
from faltung.signal._functions import (
    convolve,
    convolve2d,
    correlate,
    correlate2d,
    fftconvolve,
    oaconvolve,
)

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"]
name_publicly(__name__, map(globals().get, __all__))

if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"module 'faltung.signal' has no attribute {name!r}; it has {', '.join(__all__)}"
        )
