"""`scipy.signal`'s convolutions on faltung, with `scipy.ndimage`'s edge modes."""

from typing import TYPE_CHECKING

from faltung.pickles import name_publicly
from faltung.signal._functions import convolve, correlate, fftconvolve, oaconvolve

__all__ = ["convolve", "correlate", "fftconvolve", "oaconvolve"]
name_publicly(__name__, map(globals().get, __all__))

_INSTEAD = {
    "convolve2d": "convolve",
    "correlate2d": "correlate, whose mode 'same' centres an even kernel differently",
}

if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        advice = f"use {_INSTEAD[name]}" if name in _INSTEAD else f"it has {', '.join(__all__)}"
        raise AttributeError(f"module 'faltung.signal' has no attribute {name!r}; {advice}")
