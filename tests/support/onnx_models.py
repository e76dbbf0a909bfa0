"""Small ONNX models for the tests, and their comparison with ONNX Runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from faltung.onnx import InferenceSession


class Builder:
    """`builder.Conv(x, w, group=2)` adds a node. An operand that is no name becomes a constant."""

    def __init__(self, opset=21):
        self.opset, self.random = opset, np.random.default_rng(0)
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, name, shape, dtype="float32"):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, code, shape))
        return name

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def weights(self, *shape):
        return self.normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))

    def __getattr__(self, operator):
        def add(*operands, results=1, **attributes):
            names = [f"{operator}{len(self.nodes)}_{index}" for index in range(results)]
            inputs = list(map(self._name, operands))
            self.nodes.append(helper.make_node(operator, inputs, names, **attributes))
            return names[0] if results == 1 else names

        return add

    def model(self, *outputs):
        declared = list(map(helper.make_empty_tensor_value_info, outputs))
        graph = helper.make_graph(self.nodes, "test", self.inputs, declared, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model_gen_version(graph, opset_imports=opsets)

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        if array.dtype == np.float64 and not isinstance(operand, np.ndarray):
            array = array.astype(np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name


def quantized(source, target, feed, **settings):
    """By ONNX Runtime's `quantize_static`, calibrated on one feed."""
    from onnxruntime.quantization import quantize_static

    feeds = iter([feed])
    quantize_static(source, target, SimpleNamespace(get_next=lambda: next(feeds, None)), **settings)
    return str(target)


def reference(model, widened=False):
    """Unless they are `widened`, its products of uint8 and full-range int8 may saturate."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(widened)))
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options)


def compare(model, *feeds, native=True, tolerance=2e-5):
    """Run both on each of the feeds. Returns our session."""
    session, expected = InferenceSession(model), reference(model)
    for feed in feeds:
        for ours, theirs in zip(session.run(None, feed), expected.run(None, feed), strict=True):
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
    assert session.report().is_native == native, session.report()
    return session


def runtimes(session):
    return [part.runtime for part in session.report().parts]
