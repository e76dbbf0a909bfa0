"""The classes and functions that pickles hold, by their lasting names."""

from __future__ import annotations

from importlib import import_module
from typing import Any

KINDS: dict[str, Any] = {}  # filled as their modules load

# The part before a dot says what loads a kind's module. `import faltung` loads those without one.
_LOADED_BY = {"graph": "Graph", "dask": "dask", "onnx": "onnx", "torch": "torch", "gpu": "torch"}


def find(kind: str) -> Any:
    """None if this release has no such kind."""
    if kind not in KINDS and (name := _LOADED_BY.get(kind.partition(".")[0])):
        getattr(import_module("faltung"), name)
    return KINDS.get(kind)
