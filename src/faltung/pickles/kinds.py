"""The classes and functions that pickles hold, by their lasting names."""

from __future__ import annotations

from importlib import import_module
from typing import Any

KINDS: dict[str, Any] = {}  # filled as their modules load

# The part before a dot says what loads a kind's module. `faltung.Conv` loads those without one.
_LOADED_BY = {"graph": "Graph", "saved": "load", "gpu": "torch"}
_FRONT_ENDS = "dask", "onnx", "torch"


def find(kind: str) -> Any:
    """None if this release has no such kind."""
    if kind not in KINDS:
        part = kind.partition(".")[0]
        name = part if part in _FRONT_ENDS else _LOADED_BY.get(part, "Conv")
        getattr(import_module("faltung"), name)
    return KINDS.get(kind)
