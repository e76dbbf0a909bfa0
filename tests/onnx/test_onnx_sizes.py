"""What depends only on constants and sizes, whichever operators it uses."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper
from support.onnx_models import Builder, compare

from faltung.onnx import InferenceSession
from faltung.onnx._converters import evaluation


def images(b, *sizes):
    return [{"x": b.normal(1, 2, *size)} for size in sizes]


def anchors(b):
    """As a detector's head has them."""
    x = b.input("x", [1, 2, "h", "w"])
    height, width = (b.Gather(b.Shape(x), axis) for axis in (2, 3))
    rows, columns = (b.Add(b.Range(0.0, b.Cast(n, to=1), 1.0), 0.5) for n in (height, width))
    grid = b.Slice(b.Shape(x), [2], [4])
    places = b.Expand(b.Reshape(rows, [-1, 1]), grid), b.Expand(columns, grid)
    return b.model(b.Sub(b.Concat(*(b.Unsqueeze(p, [0]) for p in places), axis=0), b.Relu(x)))


def encoding(b, shape=(1, 2, "h", "w")):
    """Of positions, by sums over a mask."""
    x = b.input("x", shape)
    mask = b.Not(b.ConstantOfShape(b.Shape(x), value=numpy_helper.from_array(np.array([False]))))
    angles = b.Div(b.CumSum(b.Cast(mask, to=1), 2), b.CumSum(b.Cast(mask, to=1), 3, reverse=1))
    return b.model(b.Add(x, b.Conv(b.Atan(b.Sin(angles)), b.weights(2, 2, 1, 1))))


@pytest.mark.parametrize("build", [anchors, encoding])
def test_arrays_of_sizes_are_native(build):
    b = Builder()
    session = compare(build(b), *images(b, (3, 5), (20, 9), (1, 1), (3, 5)))
    assert "once for each size" in str(session.report().graphs[0])
    feed = images(b, (4, 7))[0]
    copy = pickle.loads(pickle.dumps(session))
    np.testing.assert_array_equal(copy.run(None, feed), session.run(None, feed))


def test_constants_are_folded_whatever_their_operators():
    b = Builder()
    session = compare(encoding(b, (1, 2, 4, 6)), *images(b, (4, 6)))
    assert session.report().parts[0].operators == {"Add": 1}


def test_each_size_is_evaluated_once(monkeypatch):
    b, seen, evaluate = Builder(), [], evaluation.evaluate
    monkeypatch.setattr(evaluation, "evaluate", lambda n, *a: seen.append(n) or evaluate(n, *a))
    compare(encoding(b), *images(b, (3, 5), (6, 5), (3, 5), (6, 5)))
    assert [node.operator for node in seen].count("Atan") == 2


def test_a_table_may_decide_a_size_or_be_an_output():
    b = Builder()
    x = b.input("x", [1, 2, "h", "w"])
    counts = b.CumSum(b.Range(2**40, b.Add(b.Gather(b.Shape(x), 3), 2**40), 1), 0)
    odd = b.NonZero(b.Mod(counts, 2))
    y = b.Slice(x, [0], b.ReduceMax(odd, [1], keepdims=0), [3])
    compare(b.model(y, counts, odd), *images(b, (2, 7), (2, 100)))


def test_random_numbers_are_drawn_in_each_call():
    b = Builder()
    session = InferenceSession(b.model(b.RandomNormalLike(b.normal(50))))
    assert not np.array_equal(session.run(None, {}), session.run(None, {}))


def test_the_reference_is_imported_only_for_operators_that_need_it(tmp_path):
    script = """
import sys, numpy as np, faltung.onnx
faltung.onnx.InferenceSession(sys.argv[1]).run(None, {"x": np.ones((1, 2, 3, 3), "float32")})
sys.exit("onnx" in sys.modules)
"""
    (path := tmp_path / "m.onnx").write_bytes(anchors(Builder()).SerializeToString())
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=60)


def test_constants_that_the_reference_would_get_wrong_are_left_to_onnx_runtime():
    b = Builder(11)
    x, w, r = b.normal(3, 1, 2), b.normal(1, 2, 2), b.normal(1, 2, 2)
    short = b.RNN(x, w, r, "", np.int32([2]), hidden_size=2)
    compare(b.model(short, b.Hardmax(b.normal(2, 5, 3))), {}, native=False)
