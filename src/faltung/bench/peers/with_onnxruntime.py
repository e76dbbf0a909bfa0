"""ONNX Runtime's CPU provider."""

import os
from functools import partial
from typing import Any

from faltung.bench.cases import Case, QuantizedCase
from faltung.bench.peers.onnx_model import onnx_model, quantized_call, quantized_model
from faltung.bench.peers.terms import is_inference, is_requantized
from faltung.bench.timing import Runnable

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read as the library loads.

import onnxruntime

onnxruntime.disable_telemetry_events()


def calls(case: Case, threads: int) -> list[Runnable]:
    if isinstance(case, QuantizedCase):
        return _quantized_calls(case, threads)
    if not is_inference(case.problem):
        return []
    session = _session(onnx_model(case), threads)
    return [lambda: session.run(["y"], {"x": case.x})[0]]


def model_call(model: str | bytes, feeds: dict[str, Any], threads: int) -> Runnable:
    session = _session(model, threads)
    return lambda: session.run(None, feeds)


def _quantized_calls(case: QuantizedCase, threads: int) -> list[Runnable]:
    """Its int8 kernels keep the dtype of x, and none is transposed."""
    problem = case.problem
    if not is_requantized(problem) or problem.transposed or problem.dtype_of("y") != problem.dtype:
        return []
    session = _session(quantized_model(case, as_operator=True), threads)
    return [quantized_call(case, partial(session.run, ["y"]))]


def _session(model: str | bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
