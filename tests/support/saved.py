"""Small models to save. As a script, it writes the files of a new version of the format:

PYTHONPATH=tests python -m support.saved tests/data/saved/2
"""

import sys
from pathlib import Path

import numpy as np

import faltung
import faltung.onnx
from support.onnx_models import Builder


def values(*shape):
    """Without a random generator, whose stream may change."""
    return np.sin(np.arange(np.prod(shape)) ** 1.1).astype(np.float32).reshape(shape)


W, BIAS, X = values(8, 8, 1, 1), values(8), values(1, 8, 6, 6)


def expected(x):
    """Of both models."""
    return np.maximum(np.einsum("kc,nchw->nkhw", W[..., 0, 0], x) + BIAS[:, None, None], 0)


def graph():
    g = faltung.Graph()
    x = g.input("x", ("n", 8, None, None))
    return g.compile(g.conv(x, W, BIAS, activation="relu", name="y"))


def onnx_model():
    b = Builder()
    model = b.model(b.Relu(b.Conv(b.input("x", ["n", 8, "h", "w"]), W, BIAS)))
    model.metadata_props.add(key="labels", value="cat dog")
    return model


def session():
    return faltung.onnx.InferenceSession(onnx_model())


if __name__ == "__main__":
    faltung.__version__ += "+fixture"  # whose machine code no release will take for its own
    for make in graph, session:
        make().save(Path(sys.argv[1], f"{make.__name__}.faltung"), {"x": X}, isa="sse")
