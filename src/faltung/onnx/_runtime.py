"""ONNX Runtime's sessions, as a model's parts and its fallback use them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from faltung.onnx._errors import InvalidModelError
from faltung.ort.library import is_installed as is_installed
from faltung.ort.library import onnxruntime as onnxruntime
from faltung.ort.sessions import Content, Session, session_class


def has_method(name: str) -> bool:
    return is_installed() and hasattr(session_class(), name)


class HostSession(Session):
    """A model that ONNX Runtime refuses is an `InvalidModelError`."""

    content: Content | None = None  # if faltung has written its model

    def __init__(self, name: str, opening: Callable[[], Any], repeatable: bool = True) -> None:
        try:
            super().__init__(opening, repeatable)
        except Exception as error:  # its errors have no common base
            raise InvalidModelError(f"{name} is refused by ONNX Runtime: {error}") from error
