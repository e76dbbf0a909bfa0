"""`scipy.signal`'s `convolve` and `correlate` on faltung, with `scipy.ndimage`'s edge modes."""

from typing import TYPE_CHECKING

from faltung.signal._functions import convolve, correlate

__all__ = ["convolve", "correlate"]

_INSTEAD = {
    "convolve2d": "convolve",
    "correlate2d": "correlate, whose mode 'same' centres an even kernel differently",
    "fftconvolve": "convolve, which takes an FFT where that is faster",
    "oaconvolve": "convolve, which takes an FFT where that is faster",
}

if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        advice = f"use {_INSTEAD[name]}" if name in _INSTEAD else "it has convolve and correlate"
        raise AttributeError(f"module 'faltung.signal' has no attribute {name!r}; {advice}")
