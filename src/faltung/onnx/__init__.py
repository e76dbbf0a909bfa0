"""ONNX models on faltung. `InferenceSession` stands in for ONNX Runtime's."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if find_spec("onnx") is None:
    raise ModuleNotFoundError('faltung.onnx needs onnx: pip install "faltung[onnx]"', name="onnx")

from faltung.onnx._errors import InvalidModelError
from faltung.onnx._report import Report
from faltung.onnx._session import InferenceSession
from faltung.onnx._settings import (
    ExecutionMode,
    GraphOptimizationLevel,
    SessionOptions,
    get_available_providers,
    get_device,
)
from faltung.pickles import name_publicly

if TYPE_CHECKING:
    from faltung.onnx import backend

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "InvalidModelError",
    "Report",
    "SessionOptions",
    "backend",
    "get_available_providers",
    "get_device",
]
name_publicly(__name__, map(globals().get, __all__))


if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "backend":  # It loads all of onnx, and so only on first use.
            return import_module(f"{__name__}.backend")
        raise AttributeError(
            f"module 'faltung.onnx' has no attribute {name!r}; it has {', '.join(__all__)}"
        )
