"""The session's interface, its loading, and its errors."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import pytest
from onnx import helper
from support.onnx_models import Builder, compare, reference
from support.systems import posix_only

import faltung
from faltung.onnx import InferenceSession, InvalidModelError, SessionOptions, _runtime
from faltung.onnx._files import DataFolder

X = Builder().normal(2, 3, 8, 8)


@pytest.fixture
def model():
    b = Builder()
    y = b.Conv(b.input("x", ["batch", 3, None, 8]), b.weights(16, 3, 3, 3))
    model = b.model(y, b.Relu(y))
    for output in model.graph.output:
        output.type.CopyFrom(helper.make_tensor_type_proto(1, ["batch", 16, None, 6]))
    model.producer_name, model.model_version = "tests", 3
    helper.set_model_props(model, {"labels": "a,b"})
    return model


@pytest.fixture
def external(model, tmp_path):
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


def relocate(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(location)
    path.write_bytes(model.SerializeToString())


def test_it_describes_itself_as_onnxruntime_does(model):
    ours, theirs = InferenceSession(model.SerializeToString()), reference(model)
    for method in ("get_inputs", "get_outputs"):
        expected = [(each.name, each.type, each.shape) for each in getattr(theirs, method)()]
        assert getattr(ours, method)() == expected
    for field, value in ours.get_modelmeta()._asdict().items():
        assert value == getattr(theirs.get_modelmeta(), field)
    assert "CPUExecutionProvider" in ours.get_providers()


def test_outputs_come_by_name_and_inputs_as_lists(model):
    session = InferenceSession(model)
    names = [output.name for output in session.get_outputs()]
    np.testing.assert_array_equal(
        session.run(names[::-1], {"x": X.tolist()}), session.run([], {"x": X})[::-1]
    )


def test_outputs_that_are_inputs_or_constants_are_copies():
    b = Builder()
    x = b.input("x", [2])
    session = InferenceSession(b.model(x, b.Identity(x), b.Add([1.0], [2.0]), b.Shape(x)))
    feed = {"x": np.ones(2, np.float32)}
    for output in session.run(None, feed):
        output[...] = 0
    assert [each.tolist() for each in session.run(None, feed)] == [[1, 1], [1, 1], [3], [2]]


def test_it_keeps_its_options(model):
    with faltung.options(numerics="strict", threads=2):
        session = InferenceSession(model, SessionOptions(intra_op_num_threads=1))
    (graph,) = session.report().graphs
    assert (graph._options.numerics, graph._options.threads) == ("strict", 1)


def test_sizes_of_one_name_may_differ():
    b = Builder()
    compare(b.model(b.Relu(b.input("x", ["?", "?"]))), {"x": b.normal(2, 3)})


def test_nodes_may_be_out_of_order_or_in_functions():
    b = Builder()
    y = b.Neg(b.Twice(b.input("x", [3]), domain="local"))
    b.nodes.reverse()
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    graph = helper.make_graph(b.nodes, "g", b.inputs, [helper.make_empty_tensor_value_info(y)])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
    function = helper.make_function("local", "Twice", ["a"], ["b"], body, opsets[:1])
    model = helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=10)
    compare(model, {"x": b.normal(3)})


def test_only_what_is_needed_is_imported(external):
    script = f"""
import sys, numpy, faltung
assert "onnx" not in sys.modules
import faltung.onnx
session = faltung.onnx.InferenceSession({str(external)!r})
session.run(None, {{"x": numpy.ones((1, 3, 8, 8), "float32")}})
assert not {{"onnx", "onnxruntime", "ml_dtypes"}} & sys.modules.keys()
import onnx
assert faltung.onnx._messages.ModelProto is onnx.ModelProto
faltung.onnx.backend.prepare(onnx.load({str(external)!r}))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_external_data(external):
    compare(str(external), {"x": X})
    with pytest.raises(InvalidModelError, match="must be given by its path"):
        InferenceSession(external.read_bytes())
    data = external.with_name("m.data")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(InvalidModelError, match=r"m\.data has 1724 bytes"):
        InferenceSession(external)
    data.unlink()
    with pytest.raises(InvalidModelError, match=r"m\.data cannot be read"):
        InferenceSession(external)


@pytest.mark.parametrize("way", ["parent", "absolute", pytest.param("link", marks=posix_only)])
def test_external_data_outside_the_folder(external, tmp_path, way):
    outside = external.with_name("m.data").rename(tmp_path / "m.data")
    if way == "link":
        external.with_name("m.data").symlink_to(outside)
    else:
        relocate(external, "../m.data" if way == "parent" else outside)
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        InferenceSession(external)


def test_a_name_outside_the_folder_is_refused_before_it_is_looked_up(tmp_path):
    folder = DataFolder(tmp_path / "m.onnx")
    with patch.object(Path, "resolve", None), pytest.raises(InvalidModelError, match="outside"):
        folder.path(str(tmp_path.parent / "m.data"))


@posix_only
def test_a_download_cache_links_both_files(external, tmp_path):
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(external.with_name(name))
    linked = InferenceSession(tmp_path / "snapshot" / "m.onnx").run(None, {"x": X})
    for ours, theirs in zip(linked, reference(str(external)).run(None, {"x": X}), strict=True):
        np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5)


def test_a_model_that_is_cut_short_or_none(model, tmp_path):
    content = model.SerializeToString()
    for broken in (b"", b"not a model", *(content[:end] for end in range(1, 2000, 97))):
        with pytest.raises(InvalidModelError, match="truncated"):
            InferenceSession(broken)
    with pytest.raises(FileNotFoundError):
        InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="a path or bytes, got int"):
        InferenceSession(3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g: g.node[1].input.__setitem__(0, "typo"), "reads 'typo', which nothing defines"),
        (lambda g: g.node[0].input.__setitem__(0, g.node[1].output[0]), "depends on itself"),
        (lambda g: g.node[1].output.__setitem__(0, "x"), "'x' is defined twice"),
        (lambda g: g.initializer[0].dims.append(2), "tensor 'constant0'"),
        (lambda g: setattr(g.node[1], "op_type", "Rellu"), "Rellu"),
        (lambda g: g.node[1].attribute.append(helper.make_attribute("slope", 1)), "slope"),
    ],
)
def test_an_inconsistent_model(model, damage, message):
    damage(model.graph)
    with pytest.raises(InvalidModelError, match=message):
        InferenceSession(model)


@pytest.mark.parametrize(
    ("names", "feed", "error", "message"),
    [
        (None, {"input": X}, ValueError, r"takes the inputs \['x'\], got \['input'\]"),
        (None, {"x": X[0]}, ValueError, r"'x' must have shape \('batch', 3, None, 8\), got \(3,"),
        (None, {"x": X[:, :2]}, ValueError, "'x' must have shape"),
        (None, {"x": X[:, :, :2]}, ValueError, r"node 'Conv0_0' \(Conv\)"),
        (None, {"x": X.astype(float)}, TypeError, "'x' must have dtype float32, got float64"),
        (None, {"x": None}, TypeError, "'x' must be a NumPy array"),
        (None, [X], TypeError, "input_feed must map"),
        (["y"], {"x": X}, ValueError, "output_names must be None or a list of some of"),
    ],
)
def test_a_wrong_call(model, names, feed, error, message):
    with pytest.raises(error, match=message):
        InferenceSession(model).run(names, feed)


def test_providers_in_the_place_of_the_options_are_refused(model):
    with pytest.raises(TypeError, match="sess_options must be a SessionOptions"):
        InferenceSession(model, ["CPUExecutionProvider"])


def test_without_onnxruntime_the_missing_operators_are_listed(monkeypatch):
    monkeypatch.setattr(_runtime, "is_installed", lambda: False)
    b = Builder()
    y = b.Atan(b.Relu(b.Asinh(b.input("x", [3]))))
    with pytest.raises(faltung.UnsupportedError, match=r"(?s)pip install onnxruntime.*Asinh.*Atan"):
        InferenceSession(b.model(y))
