"""Settings and calls that ONNX Runtime takes, each with ONNX Runtime's own result."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from support.onnx_models import Builder, compare, reference

import faltung.dask
import faltung.onnx
from faltung.onnx import InferenceSession, _runtime

X, ONES = np.float32([[[1, 2, 3, 4]]]), np.ones((1, 1, 3), np.float32)
SUMS = [[[6, 9]]]  # of X, by ONES
either = pytest.mark.parametrize("ort", [faltung.onnx, onnxruntime])


def value(array):
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def parsed(text, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 21]> g {text}')
    tensors = (onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items())
    model.graph.initializer.extend(tensors)
    return model


def convolution(inputs=""):
    return parsed(f"(float[1,1,N] x{inputs}) => (float[] y) {{ y = Conv(x, w) }}", w=0 * ONES)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(convolution(), path, save_as_external_data=True, location="w", size_threshold=0)
    return path


@either
@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize("way", ["initializers", "initializers_from_files_in_memory"])
def test_external_tensors_of_the_options_answer(ort, external, has_file, way):
    settings, ones, content = ort.SessionOptions(), value(ONES), ONES.tobytes()
    arguments = [[content], [len(content)]] if "files" in way else [[ones]]
    getattr(settings, f"add_external_{way}")(["w"], *arguments)
    if not has_file:
        external.with_name("w").unlink()
    session = InferenceSession(external, settings)
    assert session.run(None, {"x": X})[0].tolist() == SUMS
    assert not session.report().is_native


@either
def test_an_added_initializer_answers(ort):
    settings, ones = ort.SessionOptions(), value(ONES)
    settings.add_initializer("w", ones)
    session = InferenceSession(convolution(), settings)
    assert session.run(["y"], {"x": X})[0].tolist() == SUMS
    assert session.get_inputs() == [("x", "tensor(float)", [1, 1, "N"])]
    assert session.get_modelmeta().graph_name == "g"
    assert "add_initializer" in str(session.report())
    assert session.profile({"x": X}) == []
    assert faltung.dask.apply(session, X, tile=4, overlap=0).compute().tolist() == SUMS


@either
def test_ordinary_options_leave_a_model_native(ort, external, tmp_path):
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = -1
    settings.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert InferenceSession(external, settings).report().is_native
    assert [n.op_type for n in onnx.load(tmp_path / "optimized.onnx").graph.node] == ["Conv"]


@either
@pytest.mark.parametrize("as_bytes", [True, False])
def test_external_data_in_a_folder_that_is_named(ort, external, as_bytes):
    (folder := external.with_name("weights")).mkdir()
    ONES.tofile(folder / "w")
    settings, key = ort.SessionOptions(), "session.model_external_initializers_file_folder_path"
    settings.add_session_config_entry(key, str(folder))
    session = InferenceSession(external.read_bytes() if as_bytes else external, settings)
    assert session.run(None, {"x": X})[0].tolist() == SUMS
    assert session.report().is_native


@either
@pytest.mark.parametrize(("way", "name"), [("name", "N"), ("denotation", "data_time")])
def test_a_free_dimension_is_overridden(ort, way, name):
    model, settings = convolution(), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[2].denotation = "DATA_TIME"
    getattr(settings, f"add_free_dimension_override_by_{way}")(name, 5)
    session = InferenceSession(model, settings)
    assert (session.get_inputs()[0].shape, session.get_outputs()[0].shape) == ([1, 1, 5], [1, 1, 3])
    with pytest.raises(ValueError, match="must have shape"):
        session.run(None, {"x": X})
    assert session.report().is_native


@either
def test_an_entry_reaches_the_parts_even_in_a_tile(ort):
    text = (
        "(float[1,1,N] x) => (float[] y) { s = com.microsoft.Trilu(x) y = com.microsoft.Gelu(s) }"
    )
    settings, theirs = ort.SessionOptions(), onnxruntime.SessionOptions()
    for each in (settings, theirs):
        each.add_session_config_entry(key := "optimization.enable_gelu_approximation", "1")
    model, x = parsed(text).SerializeToString(), X[..., :2]
    session = InferenceSession(model, settings)
    (wanted,) = onnxruntime.InferenceSession(model, theirs).run(None, {"x": x})
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], wanted)
    np.testing.assert_array_equal(faltung.dask.apply(session, x, tile=2, overlap=0), wanted)
    copied = pickle.loads(pickle.dumps(session._partitions._setup))
    assert copied.options(1).get_session_config_entry(key) == "1"


def test_a_library_that_is_missing_is_not_ignored():
    settings = faltung.onnx.SessionOptions()
    settings.register_custom_ops_library("absent.so")
    with pytest.raises(ValueError, match=r"absent\.so"):
        InferenceSession(parsed("(float[2] x) => (float[2] y) { y = own.Op(x) }"), settings)


def test_a_profile_of_onnx_runtime(tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = InferenceSession(convolution(), settings)
    session.run(None, {"x": X})
    assert [session.end_profiling()] == list(map(str, tmp_path.iterdir()))


def test_initializers_are_fed_by_a_call_or_an_adapter(tmp_path):
    session, run = InferenceSession(convolution(", float[1,1,3] w")), onnxruntime.RunOptions()
    assert session.get_overridable_initializers() == [("w", "tensor(float)", [1, 1, 3])]
    assert not session.run(None, {"x": value(X)}, run)[0].any()
    assert session.run(None, {"x": X, "w": ONES})[0].tolist() == SUMS
    assert session.run(None, {"x": X, "w": -ONES})[0].tolist() == np.negative(SUMS).tolist()
    assert session.report().is_native

    stored, adapter = onnxruntime.AdapterFormat(), onnxruntime.LoraAdapter()
    stored.set_parameters({"w": value(ONES)})
    stored.export_adapter(str(tmp_path / "adapter"))
    adapter.Load(str(tmp_path / "adapter"))
    run.add_active_adapter(adapter)
    assert session.run(None, {"x": X}, run)[0].tolist() == SUMS
    assert len(session.report().handed_over) == 1
    assert not session.run(None, {"x": X})[0].any()
    run.terminate = True
    with pytest.raises(ValueError, match="terminate"):
        session.run(None, {"x": X}, run)


def test_other_methods_are_those_of_onnx_runtime():
    session = InferenceSession(convolution())
    assert list(session.get_provider_options()) == ["CPUExecutionProvider"]
    assert not hasattr(session, "runn")


def test_a_call_that_a_graph_refuses_goes_to_onnx_runtime(tmp_path, monkeypatch):
    b = Builder()
    x = b.input("x", [1, 1, "n"])
    model = b.model(b.Relu(x), b.Add(b.ReduceMax(x), b.normal(300_000)))
    onnx.save(model, path := tmp_path / "m.onnx")
    session, feed = InferenceSession(path), {"x": X}
    path.unlink()
    attempts = []

    def refuse(*_):
        attempts.append(1)
        raise ValueError("not this size")

    monkeypatch.setattr("faltung.graph.compiled.CompiledGraph.__call__", refuse)
    for _ in range(2):
        np.testing.assert_equal(session.run(None, feed), reference(model).run(None, feed))
    assert (attempts, session.report().handed_over) == ([1], ("not this size",))
    monkeypatch.undo()
    np.testing.assert_equal(pickle.loads(pickle.dumps(session)).run(None, feed)[0], X)


def test_an_interruption_or_a_forced_algorithm_is_not_handed_over(monkeypatch):
    with faltung.options(algorithm="pointwise"), pytest.raises(faltung.UnsupportedError):
        InferenceSession(convolution()).run(None, {"x": X})

    def expire(*_):
        raise TimeoutError

    monkeypatch.setattr("faltung.graph.compiled.CompiledGraph.__call__", expire)
    with pytest.raises(TimeoutError):
        InferenceSession(convolution()).run(None, {"x": X})


@pytest.mark.parametrize(
    ("text", "feed"),
    [
        ("(optional(float[2]) x) => (bool y) { y = OptionalHasElement(x) }", {}),
        ("(optional(float[1,1,4]) x) => (bool y) { y = OptionalHasElement(x) }", {"x": X}),
        ("(float x) => (float[] y) { y = Relu(x) }", {"x": X}),
        ("(float[1,1,4] x, float[2] u) => (float[] y) { y = Atan(x) }", {"x": X, "u": None}),
    ],
)
def test_odd_feeds(text, feed):
    compare(parsed(text), feed, native=False)


def test_a_model_in_onnx_runtimes_own_format(tmp_path):
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath = path = str(tmp_path / "m.ort")
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(convolution().SerializeToString(), settings)
    assert str(compare(path, {"x": X}, native=False).report()).startswith("The whole model")


def test_without_onnx_runtime_what_needs_it_is_refused(monkeypatch):
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    settings = faltung.onnx.SessionOptions()
    settings.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(faltung.UnsupportedError, match="set_denormal_as_zero"):
        InferenceSession(convolution(), settings)
    with pytest.raises(faltung.UnsupportedError, match="pip install onnxruntime"):
        InferenceSession(parsed("(float x) => (float[] y) { y = Relu(x) }")).run(None, {"x": X})


@pytest.mark.parametrize("stated", ["[]", "[?,?,?]", "[A,B,C]", "[B,7,6]", "[5]", "[B,2,6]"])
def test_outputs_are_inferred(stated):
    text = f"(float[B,1,8] x) => (float{stated} y) {{ y = Conv(x, w) }}"
    model = parsed(text, w=np.ones((2, 1, 3), np.float32))
    wanted = [(each.name, each.type, each.shape) for each in reference(model).get_outputs()]
    assert InferenceSession(model).get_outputs() == wanted


@pytest.mark.parametrize(("kind", "wanted"), [("INT8", [33, 67, 5]), ("INT4", [1, 2, 3])])
def test_external_data_without_a_length(tmp_path, kind, wanted):
    model = parsed("() => (float[3] y) { y = DequantizeLinear(k, s) }", s=np.float32(1))
    tensor = model.graph.initializer.add(name="k", dims=[3], data_location="EXTERNAL")
    tensor.data_type = onnx.TensorProto.DataType.Value(kind)
    tensor.external_data.add(key="location", value="data")
    (tmp_path / "data").write_bytes(b"\x21\x43\x05 and the next tensor")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    session = InferenceSession(tmp_path / "m.onnx")
    assert session.run(None, {})[0].tolist() == wanted
    assert not session.report().handed_over
