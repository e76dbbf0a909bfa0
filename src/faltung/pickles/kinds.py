"""The classes and functions that pickles hold, by their lasting names."""

from __future__ import annotations

from importlib import import_module
from operator import attrgetter
from typing import Any

KINDS: dict[str, Any] = {}  # filled as their modules load

# The part before a dot says what loads a kind's module. `faltung.Conv` loads those without one.
_LOADED_BY = {"graph": "Graph", "saved": "load", "gpu": "torch", "onnx": "onnx.Report"}
_FRONT_ENDS = "dask", "torch"


def find(kind: str) -> Any:
    """None if this release has no such kind."""
    if kind not in KINDS:
        part = kind.partition(".")[0]
        name = part if part in _FRONT_ENDS else _LOADED_BY.get(part, "Conv")
        attrgetter(name)(import_module("faltung"))
    return KINDS.get(kind)
