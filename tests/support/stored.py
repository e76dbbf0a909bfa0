"""Write the pickles that test_pickles.py loads: `python -m support.stored FOLDER`.

It uses only the public interface, so that it runs on any release. Files are never written again:
a new version of the format gets a new folder.
"""

import pickle
import sys
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np

import faltung

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


X, W, BIAS = normal(1, 3, 6, 6), normal(3, 3, 3, 3), normal(3)
X_BYTES, W_BYTES = (40 * abs(X)).astype(np.uint8), (30 * W).astype(np.int8)


def quantization():
    return faltung.Quantization(
        x_scale=0.1, x_zero_point=3, w_scale=[0.1, 0.2, 0.3], w_zero_point=[0, 1, 2], y_scale=9.0
    )


def values():
    activations = faltung.LeakyReLU(0.2), faltung.Clip(-1, 2)
    problems = [
        faltung.Problem(X.shape, W.shape, padding="same", activation=activations[0], bias=True),
        faltung.Problem(X.shape, W.shape, stride=2, direction="dgrad"),
        faltung.Problem(X.shape, W.shape, dtype="uint8", quantization=quantization()),
    ]
    return {"activations": activations, "problems": problems, "quantization": quantization()}


def layers():
    """Each with an input. So are all the models below."""
    last = {"data_format": "channels_last", "padding": 1, "padding_mode": "reflect"}
    return {
        "conv": (faltung.Conv(W, BIAS, padding="same", activation=faltung.LeakyReLU(0.2)), X),
        "channels_last": (faltung.Conv(W, **last), X.transpose(0, 2, 3, 1).copy()),
        "transposed": (faltung.ConvTranspose(W, BIAS, stride=2, output_padding=1), X),
        "quantized": (faltung.Conv(W_BYTES, quantization=quantization()), X_BYTES),
        "function": (partial(faltung.conv, w=W), X),
    }


def network():
    """A graph with every kind of node, and its outputs."""
    graph = faltung.Graph()
    x = graph.input("x", ("batch", 3, None, None))
    y = graph.conv(x, W, BIAS, padding=1, activation="relu6")
    y = graph.concat([y, graph.resize(graph.max_pool(y, 2), scales=2)])
    y = graph.pad(graph.slice(y, 1, 1, 4), [1, 1])
    mean = graph.expand(graph.mean(graph.adaptive_avg_pool(y, 2), (2, 3), keepdims=True), y.shape)
    rows = graph.reshape(graph.transpose(y - mean, (0, 1, 3, 2)), (x.shape[0] * 3, -1))
    _, rows = graph.split(rows, [2, 62], 1)
    levels = graph.quantize(x, 0.05, np.uint8(128))
    return graph, [graph.sum(rows * rows, 1), graph.conv_integer(levels, W_BYTES, 128)]


def graphs():
    graph, outputs = network()
    with faltung.options(numerics="strict", threads=1):
        return {"compiled": (graph.compile(outputs), X), "open": (network(), X)}


def onnx_model(*nodes):
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [
            helper.make_node("Constant", [], ["bias"], value=numpy_helper.from_array(BIAS)),
            helper.make_node("Conv", ["x", "w", "bias"], ["c"], auto_pad="SAME_UPPER"),
            *(helper.make_node(*node) for node in nodes),
        ],
        "stored",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 3, "h", "w"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(W, "w")],
    )
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def shared_model():
    return onnx_model(("Hardmax", ["c"], ["h"]), ("Add", ["c", "h"], ["y"]))


def sessions():
    from faltung.onnx import InferenceSession, SessionOptions

    native = onnx_model(("Flatten", ["c"], ["f"]), ("Relu", ["f"], ["y"]))
    made = {"native": (InferenceSession(native, SessionOptions(intra_op_num_threads=1)), X)}
    if hasattr(faltung, "unpickle"):  # release 0.1.0 could not pickle one
        made["shared"] = InferenceSession(shared_model()), X
    return made


def lazy_arrays():
    import dask.array

    x = dask.array.from_array(X, chunks=3)
    native = onnx_model(("Relu", ["c"], ["y"]))
    made = {
        "conv": faltung.dask.conv(x, W, BIAS, padding=1, padding_mode="reflect"),
        "native": faltung.dask.apply(native, X, tile=5),
        "shared": faltung.dask.apply(shared_model(), x, tile=4, overlap=2),
    }
    (made["optimised"],) = dask.optimize(made["conv"])
    return {name: (y, None) for name, y in made.items()}


def models():
    import torch
    from torch import nn

    def model(freeze):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), nn.ConvTranspose2d(3, 3, 3)
        return faltung.torch.accelerate(nn.Sequential(*layers).eval(), freeze=freeze)

    x = torch.from_numpy(X)
    function = partial(faltung.torch.conv2d, weight=torch.from_numpy(W))
    return {"accelerated": (model(False), x), "frozen": (model(True), x), "function": (function, x)}


GROUPS = {each.__name__: each for each in (layers, graphs, sessions, lazy_arrays, models)}


def results(model, x):
    """A list of arrays, from any of the above."""
    if x is None:
        return [model.compute(scheduler="sync")]
    if isinstance(model, tuple):
        return list(model[0].compile(model[1])(x))
    if hasattr(model, "run"):
        return model.run(None, {"x": x})
    if isinstance(x, np.ndarray):
        return list(y) if isinstance(y := model(x), tuple) else [y]
    with sys.modules["torch"].no_grad():
        return [model(x).numpy()]


def dumps(group, value):
    if group != "models":
        return pickle.dumps(value)
    sys.modules["torch"].save(value, file := BytesIO())
    return file.getvalue()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    (folder / "values.pickle").write_bytes(pickle.dumps(values()))
    for group, make in GROUPS.items():
        entries = {name: (*entry, results(*entry)) for name, entry in make().items()}
        (folder / f"{group}.pickle").write_bytes(dumps(group, entries))
