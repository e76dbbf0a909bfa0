"""`scipy.signal`'s `convolve` and `correlate` on faltung, with `scipy.ndimage`'s edge modes."""

from faltung.signal._functions import convolve, correlate

__all__ = ["convolve", "correlate"]
