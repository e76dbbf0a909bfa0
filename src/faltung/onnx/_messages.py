"""ONNX's message classes, without the rest of its package.

Importing that can take longer than a model takes to give its first result, and a native model
needs none of it.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

_MODULE = "onnx.onnx_ml_pb2"
_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t"}  # by an attribute's type
_LISTS = {6: "floats", 7: "ints"}


def _messages() -> Any:
    # This implementation gives a later import of the module the very same classes.
    shares_classes = import_module("google.protobuf.internal.api_implementation").Type() == "upb"
    package = None if "onnx" in sys.modules or not shares_classes else find_spec("onnx")
    spec = package and PathFinder.find_spec(_MODULE, package.submodule_search_locations)
    if not (spec and spec.loader):
        return import_module("onnx")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_loaded = _messages()
ModelProto, TensorProto = _loaded.ModelProto, _loaded.TensorProto
DecodeError = import_module("google.protobuf.message").DecodeError


def package() -> Any:
    """All of it, for what is rare."""
    return import_module("onnx")


def attribute_value(attribute: Any) -> Any:
    if attribute.type in _LISTS:
        return list(getattr(attribute, _LISTS[attribute.type]))
    if attribute.type not in _FIELDS:
        raise ValueError(f"attribute {attribute.name} has an unexpected type")
    value = getattr(attribute, _FIELDS[attribute.type])
    return value.decode() if isinstance(value, bytes) else value
