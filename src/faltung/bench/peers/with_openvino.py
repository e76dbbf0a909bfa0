"""OpenVINO's CPU plugin."""

import sys
from functools import partial
from typing import Any

from faltung.bench.cases import Case, QuantizedCase
from faltung.bench.peers.onnx_model import onnx_model, quantized_call, quantized_model
from faltung.bench.peers.terms import is_inference, is_requantized
from faltung.bench.timing import Runnable
from faltung.problem.options import current_options

# OpenVINO reports its import to the vendor, unless this package fails to load. None makes it fail.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

CORE = openvino.Core()


def calls(case: Case, threads: int) -> list[Runnable]:
    if isinstance(case, QuantizedCase):
        return _quantized_calls(case, threads)
    if not is_inference(case.problem):
        return []
    request = _compiled(CORE.read_model(onnx_model(case)), threads).create_infer_request()
    return [lambda: _infer(request, {"x": case.x})[0]]


def model_call(model: str | bytes, feeds: dict[str, Any], threads: int) -> Runnable:
    network = CORE.read_model(model)
    network.reshape({name: list(array.shape) for name, array in feeds.items()})
    request = _compiled(network, threads).create_infer_request()
    return lambda: _infer(request, feeds).to_tuple()


def _quantized_calls(case: QuantizedCase, threads: int) -> list[Runnable]:
    problem = case.problem
    # ONNX cannot give a transposed layer's groups scales of their own.
    if not is_requantized(problem) or (problem.transposed and problem.groups > 1):
        return []
    compiled = _compiled(CORE.read_model(quantized_model(case, as_operator=False)), threads)
    if not _convolves_bytes(compiled):
        raise NotImplementedError("it would compute this layer in floating point")
    return [quantized_call(case, partial(_infer, compiled.create_infer_request()))]


def _convolves_bytes(compiled: Any) -> bool:
    nodes = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    return any(
        node["layerType"].astype(str) in ("Convolution", "Deconvolution", "FullyConnected")
        and node["runtimePrecision"].astype(str) in ("u8", "i8")
        for node in nodes
    )


def _compiled(network: Any, threads: int) -> Any:
    has_bfloat16 = "BF16" in CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    rounds = has_bfloat16 and current_options().allows_bfloat16
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "bf16" if rounds else "f32",
    }
    return CORE.compile_model(network, "CPU", properties)


def _infer(request: Any, feeds: dict[str, Any]) -> Any:
    return request.infer(feeds, share_inputs=True, share_outputs=True)
