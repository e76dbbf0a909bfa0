"""ONNX's own node tests, with ONNX Runtime out of reach."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from faltung import UnsupportedError
from faltung.onnx import _runtime, backend
from faltung.onnx._converters import ON_TENSORS, OPERATORS

LEAST_PASSING = 821  # of the 1003 in onnx 1.24; later releases add cases
# Its expected values count the window's overhang as padding, which ONNX Runtime does not do either.
WRONG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def arrays(values):
    return [onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values]


def failure(case):
    prepared = backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        for ours, expected in zip(prepared.run(arrays(inputs)), arrays(outputs), strict=True):
            # As in ONNX's own runner.
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            try:
                np.testing.assert_allclose(ours, expected, rtol, case.atol, strict=True)
            except AssertionError as error:
                return str(error)
    return None


def test_each_case_passes_natively_or_is_refused(monkeypatch):
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case
            for case in load_model_tests(kind="node")
            if "_expanded" not in case.name and case.model.graph.node[0].op_type in ON_TENSORS
        ]
    failures, passed = {}, []
    for case in cases:
        try:
            if message := failure(case):
                failures[case.name] = message
            else:
                passed.append(case.model.graph.node[0].op_type)
        except UnsupportedError:
            pass

    assert failures.keys() <= {WRONG}, failures
    assert {name for name in ON_TENSORS if "." not in name} - set(passed) <= {"Not"}  # in opset 1
    assert len(passed) >= LEAST_PASSING


def test_the_manual_names_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text("utf-8")
    names = [name.removeprefix("com.microsoft.") for name in OPERATORS]
    assert not [name for name in names if not re.search(rf"\b{name}\b", manual)]


def test_run_node():
    node = onnx.helper.make_node("Split", ["x", "parts"], ["a", "b"])
    outputs = backend.run_node(node, [np.arange(5, dtype=np.float32), np.array([2, 3])])
    assert (outputs[0].tolist(), outputs["b"].tolist()) == ([0, 1], [2, 3, 4])
    assert not backend.supports_device("CUDA")
