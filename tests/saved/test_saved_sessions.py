"""Sessions with parts on ONNX Runtime, branches and sizes that are data, saved and loaded."""

import numpy as np
import onnx
import pytest
from support.harness import run_python
from support.onnx_models import Builder, runtimes
from support.saved import BIAS, W, X

import faltung
from faltung.onnx import InferenceSession, SessionOptions


@pytest.fixture(autouse=True)
def _any_convolution_pays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("faltung.onnx._gains.convolution_gain", lambda *_, **__: 1e10)


def layer(b, x):
    return b.Relu(b.Conv(x, W, BIAS))


def same(model, session, feed, at_once=True):
    for found, wanted in zip(model.run(None, feed), session.run(None, feed), strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)
    assert (model._opened is None) == at_once


def test_parts_on_onnx_runtime_need_neither_onnx_nor_the_models_files(tmp_path):
    b = Builder()
    middle = layer(b, b.Asinh(b.input("x", X.shape)))
    model = b.model(b.Atan(layer(b, b.Atan(middle))), middle, b.Shape(middle), "x")
    (folder := tmp_path / "source").mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    (settings := SessionOptions()).add_session_config_entry("session.x64quantprecision", "1")
    (session := InferenceSession(folder / "m.onnx", settings)).save("m")
    assert runtimes(session).count("onnxruntime") == 3
    np.savez("io.npz", X, *session.run(None, {"x": X}))
    folder.rename("gone")
    script = """
    import sys
    import numpy as np
    sys.modules.update(llvmlite=None, onnx=None)
    import faltung
    x, *results = np.load("io.npz").values()
    model = faltung.load("m")
    np.testing.assert_equal(model.run(None, {"x": x}), results)
    options = model._running._sessions[0].opened.get_session_options()
    print(options.get_session_config_entry("session.x64quantprecision"))
    """
    assert run_python(script) == "1"
    with faltung.options(numerics="strict"):
        (y, *_), (wanted, *_) = (each.run(None, {"x": X}) for each in (faltung.load("m"), session))
    np.testing.assert_allclose(y, wanted, atol=1e-5)


def test_both_branches_are_saved():
    text = """<ir_version: 9, opset_import: ["" : 21]> g (float[1,8,H,6] x, bool c) => (float[] z) {
        z = If(c) <then_branch = a () => (float[] y) { t = Conv(x, w, b) y = Relu(t) },
            else_branch = b () => (float[] y) { t = Conv(x, w, b) u = Relu(t) y = Atan(u) }> }"""
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, (W, BIAS), "wb"))
    session = InferenceSession(proto)
    session.save("m", {"x": X, "c": np.array(True)})
    model = faltung.load("m")
    for taken in False, True:
        same(model, session, {"x": X, "c": np.array(taken)})
    same(model, session, {"x": X[:, :, :4], "c": np.array(False)}, at_once=False)


def test_an_input_that_decides_sizes_is_part_of_the_size():
    b = Builder()
    y = b.Reshape(layer(b, b.input("x", X.shape)), b.input("shape", [2], "int64"))
    session = InferenceSession(b.model(y))
    first, second, third = ({"x": X, "shape": np.array([n, -1])} for n in (1, 2, 3))
    for feed in first, second:
        session.run(None, feed)
    session.save("m")
    same(model := faltung.load("m"), session, first)
    same(model, session, second)
    same(model, session, third, at_once=False)


def test_an_index_out_of_range_is_still_an_error():
    b = Builder()
    session = InferenceSession(b.model(b.Gather(W[..., 0, 0], b.input("i", [20], "int64"))))
    session.save("m")
    same(model := faltung.load("m"), session, {"i": np.arange(20) % 8})
    with pytest.raises(ValueError, match="out of"):
        model.run(None, {"i": np.arange(20)})


def test_a_quantised_model():
    b, scale, zero = Builder(), np.float32(0.02), np.uint8(128)
    x, w = b.input("x", X.shape, "uint8"), (W * 100).astype(np.int8)
    session = InferenceSession(
        b.model(b.QLinearConv(x, scale, zero, w, scale, np.int8(0), 0.1, zero))
    )
    session.save("m")
    assert session.report().is_native
    same(faltung.load("m"), session, {"x": (X * 100 + 128).astype(np.uint8)})


def test_an_initializer_may_still_be_fed():
    b = Builder()
    proto = b.model(layer(b, b.input("x", X.shape)))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("constant1", 1, [8]))
    (session := InferenceSession(proto)).save("m")
    model = faltung.load("m")
    assert model.get_overridable_initializers() == session.get_overridable_initializers()
    same(model, session, {"x": X})
    same(model, session, {"x": X, "constant1": -BIAS}, at_once=False)


@pytest.mark.filterwarnings("ignore:.*to ONNX Runtime")
def test_a_session_that_onnx_runtime_runs_whole_says_so():
    b, settings = Builder(), SessionOptions()
    settings.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = InferenceSession(b.model(layer(b, b.input("x", X.shape))), settings)
    with pytest.raises(faltung.UnsupportedError, match=r"nothing to save: .*keeps denormals"):
        session.save("m")
