"""ONNX models on faltung. `InferenceSession` stands in for ONNX Runtime's.

Its other names, such as `OrtValue`, `RunOptions` and `__version__`, are ONNX Runtime's own.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("onnx") is None:
    raise ModuleNotFoundError('faltung.onnx needs onnx: pip install "faltung[onnx]"', name="onnx")

from faltung.onnx import _runtime
from faltung.onnx._errors import InvalidModelError
from faltung.onnx._patching import patch, unpatch
from faltung.onnx._session import InferenceSession
from faltung.onnx._settings import ExecutionMode, GraphOptimizationLevel, SessionOptions, get_device
from faltung.ort.interface import get_available_providers
from faltung.pickles import name_publicly
from faltung.system.fork import no_fork

if TYPE_CHECKING:
    from faltung.onnx import backend
    from faltung.onnx._report import Report

    __version__: str
    OrtValue: Any
    RunOptions: Any
    disable_telemetry_events: Any
    enable_telemetry_events: Any
    set_default_logger_severity: Any
    set_default_logger_verbosity: Any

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
    "patch",
    "unpatch",
]
name_publicly(__name__, map(globals().get, __all__))


if not TYPE_CHECKING:  # A type checker that saw it would accept any misspelt name.

    def __getattr__(name: str) -> object:
        if name == "backend":  # It loads all of onnx, and so only on first use.
            return import_module(f"{__name__}.backend")
        if name == "Report":  # With it comes all that opens a model, which a recipe does without.
            with no_fork:
                return import_module(f"{__name__}._opened").Report
        message = f"module 'faltung.onnx' has no attribute {name!r}; it has {', '.join(__all__)}"
        if name.startswith("_") and name != "__version__":
            raise AttributeError(message)
        if not _runtime.is_installed():
            raise AttributeError(f"{message}, and ONNX Runtime's other names if that is installed")
        if not hasattr(_runtime.onnxruntime(), name):
            raise AttributeError(message)
        return getattr(_runtime.onnxruntime(), name)
