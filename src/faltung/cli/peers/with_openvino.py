"""OpenVINO's CPU plugin."""

import sys

from faltung.cli.cases import Case
from faltung.cli.peers.onnx_model import onnx_model
from faltung.cli.peers.terms import is_inference
from faltung.cli.timing import Call

# OpenVINO reports its import to the vendor, unless this package fails to load. None makes it fail.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402

CORE = openvino.Core()


def calls(case: Case, threads: int) -> list[Call]:
    if not is_inference(case.problem):
        return []
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 where the CPU has it.
    }
    compiled = CORE.compile_model(CORE.read_model(onnx_model(case)), "CPU", properties)
    request = compiled.create_infer_request()
    return [lambda: request.infer({"x": case.x}, share_inputs=True, share_outputs=True)[0]]
