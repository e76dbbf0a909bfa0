"""The only module that loads ONNX Runtime."""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from faltung.problem.errors import UnsupportedError
from faltung.system.fork import delaying_forks


def is_installed() -> bool:
    return find_spec("onnxruntime") is not None


@cache
def onnxruntime() -> Any:
    if not is_installed():
        raise UnsupportedError("this needs ONNX Runtime: pip install onnxruntime")
    if "onnxruntime" not in sys.modules:  # A forked child would wait at exit for that thread.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with delaying_forks():  # a child would wait for ever on the half-done import
        import onnxruntime

    return onnxruntime
