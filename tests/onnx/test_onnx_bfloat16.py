"""Models of bfloat16, and float32 models whose session may round to it."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto
from support.onnx_models import Builder, reference, runtimes

import faltung
from faltung.onnx import InferenceSession
from faltung.problem.dtypes import numpy_dtype

BFLOAT16 = numpy_dtype("bfloat16")
X = Builder().normal(1, 16, 18, 18).astype(BFLOAT16)


def network(dtype, last="Relu"):
    b = Builder(22)
    y = b.input("x", ["n", 16, 18, 18], dtype)
    for _ in range(2):
        y = b.Relu(b.Conv(y, b.weights(16, 16, 1, 1).astype(BFLOAT16).astype(dtype)))
    return b.model(getattr(b, last)(y))


def assert_near(ours, theirs):
    assert np.linalg.norm(ours.astype(np.float32) - theirs) < 2.0**-7 * np.linalg.norm(theirs)


@pytest.mark.parametrize(("last", "runtime"), [("Relu", "faltung"), ("Det", "onnxruntime")])
def test_a_model_of_bfloat16(last, runtime):
    session = InferenceSession(network(BFLOAT16, last))
    (expected,) = reference(network(np.float32, last)).run(None, {"x": X.astype(np.float32)})
    for each in session, pickle.loads(pickle.dumps(session)):
        (y,) = each.run(None, {"x": X})
        assert y.dtype == BFLOAT16
        assert_near(y, expected)
    assert runtime in runtimes(session)
    assert session.get_inputs()[0].type == session.get_outputs()[0].type == "tensor(bfloat16)"


def test_a_cast_to_bfloat16_and_back_rounds():
    b = Builder()
    y = b.Cast(b.Cast(b.input("x", [3]), to=TensorProto.BFLOAT16), to=TensorProto.FLOAT)
    (rounded,) = InferenceSession(b.model(y)).run(None, {"x": np.float32([1.001, 257, 259])})
    assert rounded.tolist() == [1, 256, 260]


def test_a_session_keeps_the_precision_that_it_was_made_under():
    model, feed = network(np.float32), {"x": X.astype(np.float32)}
    with faltung.options(precision="bfloat16"):
        session = InferenceSession(model)
    assert_near(session.run(None, feed)[0], reference(model).run(None, feed)[0])
    assert [graph._options.precision for graph in session.report().graphs] == ["bfloat16"]
