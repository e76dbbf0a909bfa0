"""A later start of a model from its recipe: what that skips, and what it must never get wrong."""

import logging
import os
import pickle

import numpy as np
import onnx
import pytest
from support.harness import run_python
from support.onnx_models import Builder

import faltung
from faltung.onnx import InferenceSession, SessionOptions
from faltung.runtime.code_cache import code_cache
from faltung.system import background

X = np.random.default_rng(1).standard_normal((1, 16, 8, 8), np.float32)


def network(seed=0):
    """Its norms are folded into its weights, and some of its filters are dead."""
    b = Builder()
    b.random = np.random.default_rng([seed, *os.environ["PYTEST_CURRENT_TEST"].split()[0].encode()])
    y, channels = b.input("x", [1, 16, "height", 8]), 16
    for outputs in [48, *[16] * 9]:
        w = b.weights(outputs, channels, 1, 1)
        w[16:] = 0
        statistics = *(b.normal(outputs) / 4 for _ in range(3)), b.normal(outputs) ** 2 + 1
        y, channels = b.Relu(b.BatchNormalization(b.Conv(y, w), *statistics)), outputs
    return b.model(y)


def write(path, model, is_external=False):
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=is_external, location="data", size_threshold=0)


def start(path, x=X, settings=None):
    """A session, its first result, and whether that came from a recipe."""
    session = InferenceSession(path, settings)
    (y,) = session.run(None, {"x": x})
    background.wait()
    return session, y, session._start._opened is None


@pytest.fixture(params=[False, True], ids=["embedded", "external"])
def model(request, tmp_path, caplog):
    """It has been started once."""
    caplog.set_level(logging.INFO, "faltung.onnx")
    write(path := tmp_path / "model.onnx", network(), request.param)
    _, y, is_recalled = start(path)
    assert (is_recalled, caplog.messages) == (False, [])
    return path, y, request.param


def test_a_later_process_needs_neither_the_parser_nor_the_engine(model, pytestconfig):
    path, y, _ = model
    np.save(path.with_name("x.npy"), X)
    script = f"""
        import sys, numpy as np, faltung.onnx
        if cores := {pytestconfig.getoption("--cores")}:  # a recipe is for one number of threads
            from support.many_cores import pretend
            pretend(cores)
        session = faltung.onnx.InferenceSession({str(path)!r})
        feed = {{session.get_inputs()[0].name: np.load({str(path.with_name("x.npy"))!r})}}
        print(session.run(None, feed)[0].tobytes().hex())
        assert not {{"google.protobuf", "llvmlite", "faltung.graph"}} & sys.modules.keys()
    """
    ours = {name: text for name, text in os.environ.items() if name.startswith("FALTUNG_")}
    assert run_python(script, **ours) == y.tobytes().hex()


def test_new_weights_are_never_missed(model):
    path, y, is_external = model
    before = path.stat()
    write(path, network(seed=1), is_external)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    _, other, is_recalled = start(path)
    assert not is_recalled
    assert np.array_equal(other, start(network(seed=1).SerializeToString())[1])
    assert not np.array_equal(other, y)


def test_it_goes_beyond_its_recipe_without_its_files(model):
    path, y, _ = model
    session, again, is_recalled = start(path)
    assert is_recalled
    assert np.array_equal(again, y)
    for each in path.parent.iterdir():
        each.write_bytes(b"overwritten")
    (smaller,) = session.run(None, {"x": X[:, :, :5]})
    np.testing.assert_allclose(smaller, y[:, :, :5], rtol=1e-5, atol=1e-6)
    assert session.report().is_native
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert np.array_equal(each.run(None, {"x": X})[0], y)


def test_the_cache_holds_no_weights(model):
    path, _, _ = model
    kept = b"".join(each.read_bytes() for each in code_cache.folder.glob("?" * 64))
    graph = start(path)[0].report().graphs[0]
    folded = [node.value for node in graph._network.nodes.values() if node.value is not None]
    stated = list(map(onnx.numpy_helper.to_array, network().graph.initializer))
    samples = [array.ravel()[:2] for array in (*folded, *stated)]
    assert not [each for each in samples if each[0] != each[1] and each.tobytes() in kept]


def test_the_cache_holds_no_biases_of_dead_filters(tmp_path):
    b, bias = Builder(), np.linspace(1.1, 1.9, 48, dtype=np.float32)
    (w := b.weights(48, 16, 1, 1))[15:] = 0
    y = b.Relu(b.Conv(b.input("x", X.shape), w, bias))
    for channels in [48, *[16] * 8]:
        y = b.Relu(b.Conv(y, b.weights(16, channels, 1, 1)))
    write(path := tmp_path / "model.onnx", b.model(y))
    (_, first, _), (_, again, is_recalled) = start(path), start(path)
    assert (is_recalled, again.tobytes()) == (True, first.tobytes())
    kept = b"".join(each.read_bytes() for each in code_cache.folder.glob("?" * 64))
    assert not [kind for kind in "fd" if bias[-2:].astype(kind).tobytes() in kept]


def test_a_first_call_in_the_other_byte_order_is_answered(model):
    path, y, _ = model
    assert np.array_equal(start(path, X.astype(X.dtype.newbyteorder()))[1], y)


def test_other_terms_do_not_take_it(model, monkeypatch):
    path, _, _ = model
    with pytest.raises(TypeError, match="must have dtype float32"):
        start(path, X.astype(np.float64))
    with faltung.options(numerics="strict"):
        assert not start(path)[2]
    assert not start(path, settings=SessionOptions(intra_op_num_threads=1))[2]
    assert start(path)[2]
    (code_cache.folder.parent / "tuning.sqlite").touch()
    assert not start(path)[2]
    monkeypatch.setenv("FALTUNG_RECIPES", "0")
    assert not any(start(path)[2] for _ in range(2))


def test_a_constant_of_unknown_origin_leaves_no_recipe(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "faltung.onnx")
    monkeypatch.setattr("faltung.graph.passes.convolutions.derived", lambda f, *given: f(*given))
    write(path := tmp_path / "model.onnx", network())
    assert not any(start(path)[2] for _ in range(2))
    assert "is not in its files" in caplog.messages[0]
