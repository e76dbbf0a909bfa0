"""ONNX Runtime's CPU provider."""

import os
from typing import Any

from faltung.cli.cases import Case
from faltung.cli.console import warn
from faltung.cli.peers.onnx_model import onnx_model
from faltung.cli.peers.terms import is_inference
from faltung.cli.timing import Call

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read as the library loads.

import onnxruntime

onnxruntime.disable_telemetry_events()


def calls(case: Case, threads: int) -> list[Call]:
    if not is_inference(case.problem):
        return []
    session = _session(onnx_model(case), threads)
    return [lambda: session.run(["y"], {"x": case.x})[0]]


def model_calls(path: str, feeds: dict[str, Any], threads: int) -> list[Call]:
    try:
        session = _session(path, threads)
        session.run(None, feeds)
    except Exception as error:  # Its errors have no common base.
        warn(f"ONNX Runtime is left out of the whole model's timing: {error}")
        return []
    return [lambda: session.run(None, feeds)]


def _session(model: str | bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
