"""One switch that moves the sessions of a whole program from ONNX Runtime to faltung."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

from faltung.ort.sessions import session_class

_PATCHED = "_faltung_replaced"  # on our constructor, it has the one that was there before


def patch() -> None:
    """Make every later `onnxruntime.InferenceSession` run its convolutions on faltung.

    It reaches libraries whenever and however they import ONNX Runtime, and their subclasses. It
    leaves alone a session that asks for another device, and a model that faltung cannot load or
    in which it finds no convolution to take. A second call changes nothing.
    """
    kind = session_class()
    if not hasattr(kind.__init__, _PATCHED):
        kind.__init__ = _constructor(kind.__init__)


def unpatch() -> None:
    """Undo `patch` for later sessions. Those that exist go on as they are."""
    kind = session_class()
    kind.__init__ = getattr(kind.__init__, _PATCHED, kind.__init__)


def _constructor(original: Callable[..., None]) -> Callable[..., None]:
    from faltung.onnx._accelerated import accelerate  # which loads ONNX Runtime

    @wraps(original)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        if not accelerate(self, *arguments, **keywords):
            original(self, *arguments, **keywords)

    setattr(__init__, _PATCHED, original)
    return __init__
